"""Logits from final hidden states, in chunks, so that a tokens-by-vocabulary tensor never exists in full."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from moe_ft.engine import hardware, host_products

ChunkLoss = Callable[[Tensor, slice], Tensor]  # from a chunk's logits, and the rows that it covers


@dataclass(frozen=True)
class Head:
    weight: Tensor
    bias: Tensor | None
    scale: float
    cap: float | None

    def logits(self, hidden: Tensor) -> Tensor:
        logits = host_products.linear(hidden.to(self.weight) * self.scale, self.weight).float()
        if self.bias is not None:
            logits = logits + self.bias * self.scale
        return logits if self.cap is None else self.cap * torch.tanh(logits / self.cap)

    def log_probs(self, hidden: Tensor) -> Tensor:
        return self.logits(hidden).log_softmax(-1)

    def chunks(self, count: int) -> Iterator[slice]:
        step = max(hardware.profile_of(self.weight.device).chunk_logits // len(self.weight), 64)
        return (slice(start, start + step) for start in range(0, count, step))

    def cross_entropy(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """Summed over tokens."""
        return self._summed(hidden, lambda logits, rows: F.cross_entropy(logits, targets[rows], reduction="sum"))

    def divergence(
        self,
        hidden: Tensor,
        teacher: Head,
        teacher_hidden: Tensor,
        weights: Tensor | None = None,
        terms: Tensor | None = None,
    ) -> Tensor:
        """KL(teacher || this), summed over tokens with their `weights`. `terms` is filled with each token's part."""

        def loss(logits: Tensor, rows: slice) -> Tensor:
            kl = kl_per_token(teacher.log_probs(teacher_hidden[rows]), logits.log_softmax(-1))
            kl = kl if weights is None else kl * weights[rows]
            if terms is not None:
                terms[rows] = kl.detach()
            return kl.sum()

        return self._summed(hidden, loss)

    def _summed(self, hidden: Tensor, loss: ChunkLoss) -> Tensor:
        return _ChunkedLoss.apply(self, loss, torch.is_grad_enabled(), hidden, self.weight, self.bias)


def kl_per_token(reference: Tensor, other: Tensor) -> Tensor:
    """KL(reference || other) from log-probabilities."""
    return (reference.exp() * (reference - other)).sum(-1)


class _ChunkedLoss(torch.autograd.Function):
    """Takes each chunk's gradient while its logits exist, so that they are neither kept nor recomputed."""

    @staticmethod
    def forward(
        ctx: Any, head: Head, loss: ChunkLoss, will_train: bool, hidden: Tensor, weight: Tensor, bias: Tensor | None
    ) -> Tensor:
        # Detached, so that each chunk's backward pass stops here and its gradients add up in `grad`.
        weight = weight.detach().requires_grad_(will_train and weight.requires_grad)
        if bias is not None:
            bias = bias.detach().requires_grad_(will_train and bias.requires_grad)
        head = Head(weight, bias, head.scale, head.cap)
        for tensor in (weight, bias):
            if tensor is not None and tensor.requires_grad and not len(hidden):
                tensor.grad = torch.zeros_like(tensor)  # every rank must bring a gradient to the all-reduce
        total, grad_hidden = torch.zeros((), device=hidden.device), torch.zeros_like(hidden)
        for rows in head.chunks(len(hidden)):
            with torch.set_grad_enabled(will_train):
                chunk = hidden[rows].detach().requires_grad_(will_train)
                value = loss(head.logits(chunk), rows)
            if will_train:
                value.backward()
                assert chunk.grad is not None
                grad_hidden[rows] = chunk.grad
            total += value.detach()
        ctx.grads = grad_hidden, weight.grad, None if bias is None else bias.grad
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        scaled = [None if saved is None else saved * grad for saved in ctx.grads]
        return None, None, None, *scaled
