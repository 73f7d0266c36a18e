"""What is asked for, and the choice of each next token."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

TOP_K, TEMPERATURE = 50, 0.9


@dataclass(frozen=True)
class Request:
    prompt: np.ndarray
    limit: int
    stops: Collection[int]
    seed: int | None = None  # None takes the likeliest token; a seed samples
    on_token: Callable[[int], None] | None = None


class Row:
    """A request under way. It has its own draws, so its tokens do not depend on its batch."""

    def __init__(self, request: Request, vocabulary: int) -> None:
        self.request, self.vocabulary = request, vocabulary
        self.tokens: list[int] = []
        self._draws = None if request.seed is None else np.random.default_rng(request.seed)

    @property
    def has_ended(self) -> bool:
        return bool(self.tokens) and (self.tokens[-1] in self.request.stops or len(self.tokens) >= self.request.limit)

    @property
    def most_length(self) -> int:
        return len(self.request.prompt) + self.request.limit

    def draw(self) -> float:
        return self._draws.random() if self._draws else 0.0


def add_tokens(rows: Sequence[Row], logits: Tensor) -> None:
    """One for each row that has not ended."""
    logits = logits[:, : rows[0].vocabulary].float()
    top = logits.topk(min(TOP_K, logits.shape[-1]))
    cumulative = (top.values / TEMPERATURE).softmax(-1).cumsum(-1).cpu()
    points = torch.tensor([[row.draw()] for row in rows])
    choice = (cumulative < points).sum(-1, keepdim=True).clamp(max=cumulative.shape[1] - 1)
    for row, token in zip(rows, top.indices.cpu().gather(1, choice)[:, 0].tolist(), strict=True):
        if not row.has_ended:
            row.tokens.append(token)
            if row.request.on_token:
                row.request.on_token(token)
