"""Turns a conversation's exchanges into examples."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from re import Pattern

import numpy as np

from moe_ft.data.chat.exchanges import Exchange, prompts_of
from moe_ft.data.tokens import Tokens
from moe_ft.example import Example


@dataclass(frozen=True)
class _Step:
    """An exchange whose prompt is the first `kept` pieces of the prompt before, then `pieces`."""

    kept: int
    pieces: list[str]
    answer: str


class Transcript:
    """Prompts are cut where tokenisation starts afresh, so that no piece is tokenised again for a later answer."""

    def __init__(self, exchanges: Sequence[Exchange], cut: Pattern[str]) -> None:
        self._steps: list[_Step] = []
        starts: list[int] = []  # of the current prompt's pieces
        for exchange, prompt in zip(exchanges, prompts_of(exchanges), strict=True):
            # Go back to a piece whose opening token lies wholly in the part that is kept.
            while len(starts) > 1 and not cut.match(prompt, starts[-1], exchange.kept):
                starts.pop()
            resume = starts.pop() if starts else 0
            kept = len(starts)
            starts += [resume, *(token.start() for token in cut.finditer(prompt, resume + 1))]
            ends = [*starts[kept + 1 :], len(prompt)]
            pieces = [prompt[start:end] for start, end in zip(starts[kept:], ends, strict=True)]
            self._steps.append(_Step(kept, pieces, exchange.answer))

    def texts(self) -> Iterator[str]:
        """What `examples` will have tokenised."""
        for step in self._steps:
            yield from step.pieces
            yield step.pieces[-1] + step.answer

    def examples(self, tokens: Tokens) -> Iterator[Example]:
        """Answers share an example for as long as each prompt goes on from the text before it."""
        prompt, ends = np.zeros(0, np.int64), [0]  # where each of the prompt's pieces ends
        example: Example | None = None
        for step in self._steps:
            pieces = [tokens.encode(piece) for piece in step.pieces]
            del ends[step.kept + 1 :]
            prompt = np.concatenate([prompt[: ends[-1]], *pieces])
            for piece in pieces:
                ends.append(ends[-1] + len(piece))
            ids = np.concatenate([prompt, tokens.continuation(step.pieces[-1], step.answer)])
            labelled = np.zeros(len(ids), bool)
            labelled[max(len(prompt), 1) :] = True
            if example is not None and np.array_equal(prompt[: len(example)], example.ids):
                labelled[: len(example)] = example.labelled
            elif example is not None:
                yield example
            example = Example(ids, labelled)
        if example is not None:
            yield example
