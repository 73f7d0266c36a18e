"""Studies of test loss: kinds of routing, balance and capacity, and the shape of the experts."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from eval.studies.lab import LARGER, SMALL, VOCABULARY, Figures, Lab, Size, Table, build
from moe_ft.anatomy.layers import find_layers
from moe_ft.callbacks import BalanceCallback, CapacityCallback, TopKScheduleCallback
from moe_ft.routing.tap import tap_router


def _variant(lab: Lab, *callbacks: Callable[[], Any], size: Size = SMALL, **shape: Any) -> Callable[[int], Figures]:
    return lambda seed: lab.train(build(size, **shape), seed, size, [make() for make in callbacks])


def _uniform(lab: Lab, size: Size, by_token: bool, seed: int) -> Figures:
    """Experts are drawn evenly, afresh for each token or once for each entry of the vocabulary."""
    model, ids = build(size), [torch.empty(0)]

    def drawn(table: torch.Tensor, _: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        return table[ids[0]] if by_token else torch.rand_like(logits)

    with ExitStack() as stack:
        stack.enter_context(
            model.get_input_embeddings().register_forward_pre_hook(
                lambda _, args: ids.__setitem__(0, args[0].flatten())
            )
        )
        for layer in find_layers(model):
            tap_router(stack, layer, partial(drawn, torch.rand(VOCABULARY, layer.num_experts)))
        return lab.train(model, seed, size)


def routing(lab: Lab) -> list[Table]:
    return [
        lab.table(
            {
                f"{name}: dense": _variant(lab, size=size, experts=0),
                f"{name}: uniform, at random": partial(_uniform, lab, size, False),
                f"{name}: uniform, by token id": partial(_uniform, lab, size, True),
                f"{name}: learned": _variant(lab, BalanceCallback, size=size),
            }
        )
        for name, size in (("small", SMALL), ("larger", LARGER))
    ]


def balance(lab: Lab) -> list[Table]:
    weights = {"switch": (0.001, 0.01, 0.1), "kl": (0.01, 0.1), "dynamic": (0.01,), "bias": (0.001, 0.01)}
    strategies = {
        f"{name} {w}": _variant(lab, partial(BalanceCallback, name, w)) for name in weights for w in weights[name]
    }
    capacities = {
        f"capacity {factor}": _variant(lab, BalanceCallback, partial(CapacityCallback, factor))
        for factor in (1.0, 1.25, 1.5)
    }
    return [lab.table({"none": _variant(lab)} | strategies), lab.table(capacities)]


def shape(lab: Lab) -> list[Table]:
    balanced = partial(_variant, lab, BalanceCallback)
    variants = {
        "top-2 of 8": balanced(),
        "top-1 of the same 8": balanced(top_k=1, width=SMALL.hidden),
        "top-1, then top-2": balanced(TopKScheduleCallback),
        "coarse: top-1 of 4": balanced(experts=4, top_k=1),
        "fine: top-4 of 16": balanced(experts=16, top_k=4),
        "fine, with shared: 1 + top-3 of 15": balanced(experts=15, top_k=3, shared=1),
        "fine, two-level: top-4 in 1 of 2 groups": balanced(experts=16, top_k=4, groups=2),
    }
    return [lab.table(variants)]
