"""Assembles a run's replay from self-written samples and the user's own files."""

from collections.abc import Sequence
from itertools import chain

from moe_ft.anatomy.layers import ModelLike
from moe_ft.data.examples import Examples
from moe_ft.data.suite import built_in_suite
from moe_ft.engine.runner import Runner
from moe_ft.errors import UserError
from moe_ft.example import Example, take_tokens
from moe_ft.overlay.model import identity_of
from moe_ft.progress import say
from moe_ft.retention.job import Job
from moe_ft.retention.sampling import sample_replay
from moe_ft.retention.selection import unlike, without_overlap

_COMPARED_EXAMPLES = 512


def gather_replay(model: ModelLike, job: Job, tokens: int, given: Sequence[Examples] = ()) -> list[Example]:
    """`given` is added as it is, up to `tokens` from each source. Nothing that is measured, or in the suite, stays."""
    written = sample_replay(Runner.base_of(model), job.encoder, tokens, identity_of(model))
    kept = unlike(written, job.examples.shuffled()[:_COMPARED_EXAMPLES])
    sources = [*given, *job.earlier_domains]
    own = [example for source in sources for example in take_tokens(source.shuffled(), tokens, labelled_only=True)]
    replay = without_overlap(kept + own, chain(*job.measured, *built_in_suite(job.encoder).values()))
    if own and not set(map(id, own)) & set(map(id, replay)):
        raise UserError("All of --replay is also measured for forgetting. Replay and --original_data must differ.")
    say(
        f"Replay: {len(replay)} samples. Left out {len(written) - len(kept)} that resemble the new data and "
        f"{len(kept) + len(own) - len(replay)} that overlap the evaluation."
    )
    return replay
