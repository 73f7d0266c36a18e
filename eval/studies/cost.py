"""Studies of time: the router's share of a step, generation, and stopping the router early."""

import timeit
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from eval.studies.lab import LARGER, SMALL, VOCABULARY, Figures, Lab, Table, build
from moe_ft.anatomy.layers import find_layers
from moe_ft.callbacks import BalanceCallback
from moe_ft.engine.runner import Runner
from moe_ft.routing.tap import tap_router

_GROUPS = 4
_DECODED = 8


def _seconds(call: Callable[[], Any]) -> float:
    return min(timeit.repeat(call, number=1, repeat=4))


def _step(experts: int, _: int) -> Figures:
    model = build(LARGER, experts)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    ids, hidden = (
        torch.randint(VOCABULARY, (LARGER.batch, LARGER.length)),
        torch.randn(LARGER.batch, LARGER.length, LARGER.hidden),
    )

    def step() -> None:
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    whole = _seconds(step)
    routers = _seconds(
        lambda: [layer.router(hidden.requires_grad_())[1].sum().backward() for layer in find_layers(model)]
    )
    return {"step, ms": 1000 * whole, "routers' share": routers / whole}


@torch.no_grad()
def _generation(batch: int, _: int) -> Figures:
    model, ids = build(LARGER, 32).eval(), torch.randint(VOCABULARY, (batch, LARGER.length))
    prefill = partial(model, input_ids=ids, use_cache=True, logits_to_keep=1)
    held = prefill().cache
    decode = _seconds(
        lambda: [model(input_ids=ids[:, place, None], cache=held, use_cache=True) for place in range(_DECODED)]
    )
    return {"decode, tokens/s": batch * _DECODED / decode, "prefill, tokens/s": ids.numel() / _seconds(prefill)}


def early_logits(features: Tensor, rows: Tensor, lead: float) -> Tensor:
    """Score groups in turn. A token stops once its best group is `lead` ahead; the rest of its logits are -inf."""
    logits = features.new_full((len(features), _GROUPS, len(rows) // _GROUPS), -torch.inf)
    going = torch.arange(len(features))
    for group, own in enumerate(rows.chunk(_GROUPS)):
        logits[going, group] = features[going] @ own.T
        if group:
            best = logits[going].sigmoid().topk(2).values.sum(-1).topk(2).values  # as the family ranks groups
            going = going[best[:, 0] - best[:, 1] < lead]
    return logits.flatten(1)


def cost(lab: Lab) -> list[Table]:
    @cache
    def trained(seed: int) -> Any:
        model = build(experts=16, groups=_GROUPS)
        lab.train(model, seed, SMALL, [BalanceCallback()])
        return model

    def early(lead: float, seed: int) -> Figures:
        runner, scored, times = Runner(trained(seed)), [], []

        def edit(rows: Tensor, features: Tensor, _: Tensor) -> Tensor:
            logits = early_logits(features, rows, lead)
            scored.append(logits.isfinite().float().mean())
            times.append(_seconds(partial(early_logits, features, rows, lead)) / _seconds(lambda: features @ rows.T))
            return logits

        full = runner.mean_loss(lab.test_rows())
        with ExitStack() as stack:
            for layer in find_layers(runner.model):
                tap_router(stack, layer, partial(edit, layer.tensor(layer.router_weight_name)))
            loss = runner.mean_loss(lab.test_rows())
        return {
            "rise in loss": loss - full,
            "groups scored": float(torch.stack(scored).mean()),
            "time over one product": sum(times) / len(times),
        }

    return [
        lab.table({f"{experts} experts": partial(_step, experts) for experts in (8, 16, 32, 64)}),
        lab.table({f"batch {batch}": partial(_generation, batch) for batch in (1, 4, 16, 64)}),
        lab.table({f"stop at a lead of {lead}": partial(early, lead) for lead in (1.0, 0.5, 0.25)}),
    ]
