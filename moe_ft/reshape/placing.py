"""Renumbers experts, so that those that fire together share a device under expert parallelism."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from moe_ft.errors import UserError
from moe_ft.files import PathLike
from moe_ft.progress import track
from moe_ft.reshape.job import DEFAULT_TOKENS, Figures, Job, Sources
from moe_ft.reshape.observed import Observed, observe
from moe_ft.reshape.renumbering import Renumbering
from moe_ft.routing.usage import co_activation, imbalance
from moe_ft.storage.writer import edited_config

_EVEN_ENOUGH = 1.05  # a device's load over the mean
_OVERLOAD_COST = 4.0
_RESTARTS = 8


def place(model: PathLike, to: PathLike, devices: int, data: Sources = None, tokens: int = DEFAULT_TOKENS) -> Figures:
    """Order each layer's experts for `devices`, each of which holds a run of them. Predictions stay the same."""
    job = Job(model, to, data, tokens)
    plan = Renumbering(job)
    if devices < 2 or plan.count % devices:
        raise UserError(f"--devices must be at least 2 and divide the {plan.count} experts; {devices} does not.")
    if plan.groups % devices == 0:
        raise UserError(
            f"Experts cannot leave their {plan.groups} routing groups, and each device already holds whole groups."
        )
    orders = {
        seen.layer.index: _order(seen, devices, plan.groups)
        for seen in track(observe(job.model, job.fitting_data()), "Placing", "layers")
    }
    held_out = observe(job.model, job.held_out)
    before = _traffic(held_out, dict.fromkeys(orders, range(plan.count)), devices)
    after = _traffic(held_out, orders, devices)
    figures = job.finish(edited_config(job.source, {}), plan.edits(orders), same_function=True)
    for key in before:
        figures[f"{key}_before"], figures[f"{key}_after"] = before[key], after[key]
    return figures


def _traffic(observed: Sequence[Observed], orders: Mapping[int, Sequence[int]], devices: int) -> dict[str, float]:
    reached, overload = [], []
    for seen in observed:
        order = torch.tensor(orders[seen.layer.index])
        device_of_expert = order.argsort() // (len(order) // devices)
        slots = torch.nn.functional.one_hot(device_of_expert[seen.picks], devices).float()  # (tokens, top_k, devices)
        reached.append(slots.amax(1).sum(1).mean())
        overload.append(imbalance(slots.sum((0, 1))))
    return {
        "devices_per_token": float(torch.stack(reached).mean()),
        "device_imbalance": float(torch.stack(overload).mean()),
    }


def _order(seen: Observed, devices: int, groups: int) -> list[int]:
    count = seen.layer.num_experts
    together = co_activation(seen.picks, seen.weights, count)
    load = together.diagonal() / together.diagonal().sum() * devices
    together = together.fill_diagonal_(0) / together.sum().clamp(min=1)
    generator, group = torch.Generator().manual_seed(seen.layer.index), torch.arange(count) // (count // groups)
    starts = [(group + torch.rand(count, generator=generator) / 2).argsort() for _ in range(_RESTARTS)]
    placements = [_swap_until_best(start, together, load, devices, group) for start in starts]
    return max(placements, key=lambda placement: placement.score).order


class _Placement(NamedTuple):
    score: float
    order: list[int]


def _swap_until_best(order: Tensor, together: Tensor, load: Tensor, devices: int, group: Tensor) -> _Placement:
    """Maximises the share of co-activation that stays inside a device, less a cost for overloaded devices."""

    def cost(device_load: Tensor) -> Tensor:
        return _OVERLOAD_COST / devices * (device_load - _EVEN_ENOUGH).relu().square()

    device = torch.arange(len(order)) // (len(order) // devices)
    holds = torch.nn.functional.one_hot(device).float()
    allowed = (device[:, None] != device) & (group[:, None] == group)
    while True:
        pairs, own_load = together[order][:, order], load[order]
        affinity, totals = (pairs @ holds)[:, device], own_load @ holds  # affinity[i, j]: of i to j's device
        # What place i's side of a swap with place j gains.
        half = 2 * (affinity - affinity.diagonal()[:, None] - pairs)
        half += cost(totals[device])[:, None] - cost(totals[device][:, None] - own_load[:, None] + own_load)
        gains = torch.where(allowed, half + half.T, 0)
        if gains.max() <= 1e-6:
            return _Placement(float(affinity.diagonal().sum() - cost(totals).sum()), order.tolist())
        first, second = divmod(int(gains.argmax()), len(order))
        order[[first, second]] = order[[second, first]]
