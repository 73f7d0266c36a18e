"""Logits from final hidden states, in chunks, so that a tokens-by-vocabulary tensor never exists in full."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

_CHUNK_LOGITS = {"cpu": 1 << 23, "cuda": 1 << 26}


@dataclass(frozen=True)
class Head:
    weight: Tensor
    bias: Tensor | None
    scale: float
    cap: float | None

    def logits(self, hidden: Tensor) -> Tensor:
        logits = F.linear(hidden.to(self.weight) * self.scale, self.weight).float()
        if self.bias is not None:
            logits = logits + self.bias * self.scale
        return logits if self.cap is None else self.cap * torch.tanh(logits / self.cap)

    def log_probs(self, hidden: Tensor) -> Tensor:
        return self.logits(hidden).log_softmax(-1)

    def chunks(self, count: int) -> Iterator[slice]:
        step = max(_CHUNK_LOGITS.get(self.weight.device.type, 1 << 25) // len(self.weight), 64)
        return (slice(start, start + step) for start in range(0, count, step))

    def cross_entropy(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """Summed over tokens."""
        return self._summed(hidden, lambda logits, rows: F.cross_entropy(logits, targets[rows], reduction="sum"))

    def divergence(self, hidden: Tensor, teacher: "Head", teacher_hidden: Tensor) -> Tensor:
        """KL(teacher || this), summed over tokens."""

        def loss(logits: Tensor, rows: slice) -> Tensor:
            return kl_per_token(teacher.log_probs(teacher_hidden[rows]), logits.log_softmax(-1)).sum()

        return self._summed(hidden, loss)

    def _summed(self, hidden: Tensor, loss: Callable[[Tensor, slice], Tensor]) -> Tensor:
        return _ChunkedLoss.apply((self, loss, torch.is_grad_enabled()), hidden, self.weight, self.bias)


def kl_per_token(reference: Tensor, other: Tensor) -> Tensor:
    """KL(reference || other) from log-probabilities."""
    return (reference.exp() * (reference - other)).sum(-1)


class _ChunkedLoss(torch.autograd.Function):
    """Takes each chunk's gradient while its logits exist, so that they are neither kept nor recomputed."""

    @staticmethod
    def forward(ctx: Any, plan: tuple[Any, ...], hidden: Tensor, *parameters: Any) -> Tensor:
        head, loss, will_train = plan
        wanted = [will_train and want for want in ctx.needs_input_grad[2:]]
        leaves: list[Any] = [
            p if p is None else p.detach().requires_grad_(w) for p, w in zip(parameters, wanted, strict=True)
        ]
        head = Head(leaves[0], leaves[1], head.scale, head.cap)
        total, grad_hidden = torch.zeros((), device=hidden.device), torch.zeros_like(hidden)
        for rows in head.chunks(len(hidden)):
            with torch.set_grad_enabled(will_train):
                chunk = hidden[rows].detach().requires_grad_(will_train)
                value = loss(head.logits(chunk), rows)
            if will_train:
                value.backward()
                grad_hidden[rows] = chunk.grad  # type: ignore[assignment]
            total += value.detach()
        ctx.grads = [
            grad_hidden,
            *(leaf.grad if leaf is not None and want else None for leaf, want in zip(leaves, wanted, strict=True)),
        ]
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        return None, *(None if saved is None else saved * grad for saved in ctx.grads)
