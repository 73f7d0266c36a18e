"""Profiles a model's routing on some data, with no training."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from moe_ft.anatomy.layers import find_layers
from moe_ft.engine.runner import Runner
from moe_ft.evaluation.comparison import compare
from moe_ft.evaluation.difficulty import difficulty_buckets
from moe_ft.evaluation.harness import hit_rates
from moe_ft.example import Example
from moe_ft.routing.capacity import within_capacity
from moe_ft.routing.usage import Routed, co_activation, entropy, idle, imbalance, shares, watch_routing

CAPACITY_FACTORS = (1.0, 1.1, 1.25, 1.5, 2.0)
_LISTED = 10


def inspect_routing(runner: Runner, domains: Mapping[str, Sequence[Example]]) -> dict[str, Any]:
    layers = find_layers(runner.model)
    indices, width = [layer.index for layer in layers], layers[0].width
    together = torch.zeros(len(layers), width, width)
    comparisons, drops = {}, {}
    for name, examples in domains.items():
        slots = torch.zeros(len(CAPACITY_FACTORS), 2)

        def tally(latest: dict[int, Routed], uses: Tensor, slots: Tensor = slots) -> None:
            for place, index in enumerate(indices):
                # Capacity applies to a pass in which every example has its own copy of a shared prefix.
                picks, weights = (part.repeat_interleave(uses, 0) for part in latest[index][1:])
                together[place] += co_activation(picks, weights, width).cpu()
                for row, factor in enumerate(CAPACITY_FACTORS):
                    kept = within_capacity(picks, weights, weights != 0, width, factor)
                    slots[row] += torch.stack([kept.sum(), (weights != 0).sum()]).cpu()

        with watch_routing(layers) as latest:
            comparisons[name] = compare(
                runner, runner, examples, f"Profiling {name}", lambda batch: tally(latest, batch.uses)
            )  # noqa: B023
        drops[name] = {
            str(factor): float(1 - kept / offered)
            for factor, (kept, offered) in zip(CAPACITY_FACTORS, slots, strict=True)
        }
    counts = {name: comparison.routing["usage_after"] for name, comparison in comparisons.items()}
    everywhere_idle = torch.stack([idle(own) for own in counts.values()]).all(0)
    return {
        "layers": indices,
        "domains": {
            name: {
                "tokens": sum(map(len, domains[name])),
                "nll": comparisons[name].mean("nll_after"),
                "hit_rate": hit_rates(own),
                "imbalance": imbalance(own).tolist(),
                "entropy": entropy(own).tolist(),
                "idle_experts": int(idle(own).sum()),
                "relies_on": _relied_on(indices, own, [other for key, other in counts.items() if key != name]),
                "capacity_drops": drops[name],
            }
            for name, own in counts.items()
        },
        "dead_experts": [[indices[place], expert] for place, expert in everywhere_idle.nonzero().tolist()],
        "overlap": {
            name: {
                other: float(torch.minimum(shares(own), shares(theirs)).sum(1).mean())
                for other, theirs in counts.items()
            }
            for name, own in counts.items()
        },
        "co_activation": _pairs(indices, together),
        "difficulty": difficulty_buckets(list(comparisons.values())),
    }


def _relied_on(indices: list[int], own: Tensor, others: list[Tensor]) -> list[dict[str, Any]]:
    """The experts whose share most exceeds their share in the other domains, or an even share if there are none."""
    mine = shares(own)
    elsewhere = (
        torch.stack([shares(other) for other in others]).mean(0) if others else torch.full_like(mine, 1 / own.shape[1])
    )
    top = (mine - elsewhere).flatten().topk(min(_LISTED, mine.numel())).indices
    return [
        {
            "layer": indices[place],
            "expert": expert,
            "share": float(mine[place, expert]),
            "elsewhere": float(elsewhere[place, expert]),
        }
        for place, expert in (divmod(flat, own.shape[1]) for flat in top.tolist())
    ]


def _pairs(indices: list[int], together: Tensor) -> list[dict[str, Any]]:
    """The pairs most often picked together, as a share of the tokens that picked either."""
    alone = together.diagonal(dim1=1, dim2=2)
    jaccard = (together / (alone[:, :, None] + alone[:, None, :] - together).clamp(min=1)).triu(1)
    top = jaccard.flatten().topk(min(_LISTED, int((jaccard > 0).sum())))
    places = zip(
        *(axis.tolist() for axis in torch.unravel_index(top.indices, jaccard.shape)), top.values.tolist(), strict=True
    )
    return [
        {"layer": indices[place], "experts": [first, second], "share": share} for place, first, second, share in places
    ]
