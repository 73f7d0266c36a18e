"""Assembles a run's replay from self-written samples and the user's own files."""

from collections.abc import Sequence
from itertools import chain

from moe_ft.anatomy.layers import ModelLike
from moe_ft.data.examples import Examples
from moe_ft.data.inputs import own_inputs
from moe_ft.data.suite import built_in_suite
from moe_ft.engine.runner import Runner
from moe_ft.errors import UserError
from moe_ft.example import Example, take_tokens
from moe_ft.overlay.model import identity_of
from moe_ft.progress import say
from moe_ft.retention.job import Job
from moe_ft.retention.near import lookalike_samples, near_samples, near_starts, same_opening_samples
from moe_ft.retention.sampling import BARE_CALL, broad_sample, kind_of
from moe_ft.retention.selection import applies_everywhere, unlike, without_overlap
from moe_ft.retention.writer import Writer

_COMPARED_EXAMPLES = 512
_KEPT_UNDER_ANY_CHANGE = "text", "tools", "refusal"
_CALLS = "tools", BARE_CALL


def _samples(sources: Sequence[Examples], tokens: int) -> list[Example]:
    return [example for source in sources for example in take_tokens(source.shuffled(), tokens, labelled_only=True)]


def gather_replay(model: ModelLike, job: Job, tokens: int, given: Sequence[Examples] = ()) -> list[Example]:
    """`given` is added as it is, up to `tokens` from each source. Nothing that is measured, or in the suite, stays."""
    writer, new = Writer(Runner.base_of(model), job.encoder, identity_of(model)), job.some_examples
    broad = broad_sample(writer, tokens)
    kept = unlike(broad.samples, new[:_COMPARED_EXAMPLES])
    is_broad = not job.questions and applies_everywhere(broad.samples, new[:_COMPARED_EXAMPLES])
    if is_broad:
        say("The new data answers ordinary requests, so replay leaves those to it.")
        kept = [sample for sample in kept if kind_of(sample) in _KEPT_UNDER_ANY_CHANGE]
    calls_tools = job.calls_tools
    if calls_tools:
        kept = [sample for sample in kept if kind_of(sample) not in _CALLS]  # the base may write them another way
    left_out = len(broad.samples) - len(kept)
    if job.questions:
        kept += lookalike_samples(writer, job.questions, tokens)
    elif not is_broad:
        inputs = own_inputs(new, job.encoder)
        kept += near_samples(writer, broad, inputs, tokens) + near_starts(job.encoder, broad, inputs, tokens)
        if not calls_tools:
            kept += same_opening_samples(writer, broad, new[:_COMPARED_EXAMPLES], tokens)
    own, earlier = (_samples(sources, tokens) for sources in (given, job.earlier_domains))
    measured = [*job.measured, *built_in_suite(job.encoder).values()]
    replay = without_overlap(kept + own, chain(*measured, *job.earlier_tests))
    if own and not set(map(id, own)) & set(map(id, replay)):
        raise UserError("All of --replay is also measured for forgetting. Replay and --original_data must differ.")
    # An earlier domain's held-out rows are other rows, but often have the same answers.
    replay += without_overlap(earlier, chain(*measured)) if earlier else []
    say(
        f"Replay: {len(replay)} samples. Left out {left_out} that resemble the new data and "
        f"{len(kept) + len(own) + len(earlier) - len(replay)} that overlap the evaluation."
    )
    return replay
