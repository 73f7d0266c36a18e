"""Continues many prompts at once."""

from collections.abc import Sequence

from moe_ft import ranks
from moe_ft.engine.generation import continuous, padded
from moe_ft.engine.generation.rows import TEMPERATURE, TOP_K, Request, Row
from moe_ft.engine.runner import Runner
from moe_ft.progress import track

__all__ = ["TEMPERATURE", "TOP_K", "Request", "generate"]


def generate(runner: Runner, requests: Sequence[Request], vocabulary: int, title: str | None) -> list[list[int]]:
    """Each request's tokens, ending in its stop token if it came to one. Every rank calls this, and gets them all.

    Tokens from `vocabulary` on are padding in the head, and are never chosen.
    """
    rows = [Row(request, vocabulary) for request in requests]
    mine = ranks.my_share(rows)
    with runner.inference():
        if ranks.is_sharded(runner.model):
            finished = padded.write_in_step(runner, rows)
        else:
            finished = (continuous if runner.traits.packs else padded).write(runner, mine)
        for _ in track(finished, title, "texts", total=len(mine)):
            pass
    written = ranks.from_all({place: row.tokens for place, row in enumerate(rows) if row.tokens})
    everyones = {place: tokens for part in written for place, tokens in part.items()}
    return [everyones[place] for place in range(len(rows))]
