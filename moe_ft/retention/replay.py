"""Assembles a run's replay from self-written samples and the user's own files."""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

from moe_ft.data.encoder import Encoder
from moe_ft.data.examples import Examples
from moe_ft.data.suite import built_in_suite
from moe_ft.engine.runner import Runner
from moe_ft.errors import UserError
from moe_ft.example import Example, take_tokens
from moe_ft.overlay.model import identity_of
from moe_ft.progress import say
from moe_ft.retention.sampling import sample_replay
from moe_ft.retention.selection import unlike, without_overlap

MIN_TOKENS, MAX_TOKENS = 10_000, 500_000
_SHARE_OF_RUN = 0.04
_COMPARED_EXAMPLES = 512


def replay_budget(training_tokens: int) -> int:
    """Replay grows with the run, so that a long run does not learn a small sample by heart."""
    return int(min(max(_SHARE_OF_RUN * training_tokens, MIN_TOKENS), MAX_TOKENS))


def gather_replay(
    model: Any,
    encoder: Encoder,
    new: Examples,
    tokens: int,
    given: Sequence[Examples] = (),
    measured: Iterable[Example] = (),
) -> list[Example]:
    """`given` is added as it is, up to `tokens` from each source. Nothing in `measured` or the built-in suite stays."""
    written = sample_replay(Runner.base_of(model), encoder, tokens, identity_of(model))
    kept = unlike(written, new.shuffled()[:_COMPARED_EXAMPLES])
    own = [example for source in given for example in take_tokens(source.shuffled(), tokens, labelled_only=True)]
    replay = without_overlap(kept + own, chain(measured, *built_in_suite(encoder).values()))
    if own and not set(map(id, own)) & set(map(id, replay)):
        raise UserError("All of --replay is also measured for forgetting. Replay and --original_data must differ.")
    say(
        f"Replay: {len(replay)} samples. Left out {len(written) - len(kept)} that resemble the new data and "
        f"{len(kept) + len(own) - len(replay)} that overlap the evaluation."
    )
    return replay
