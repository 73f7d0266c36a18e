"""Profiles a model's routing on some data, with no training."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from moe_ft.anatomy.layers import find_layers
from moe_ft.engine.batch import Batch
from moe_ft.engine.runner import Runner
from moe_ft.evaluation.comparison import Comparison, compare
from moe_ft.evaluation.difficulty import difficulty_buckets
from moe_ft.evaluation.harness import hit_rates
from moe_ft.example import Example
from moe_ft.report.schema import ExpertPair, Inspection, ReliedOnExpert
from moe_ft.routing.capacity import within_capacity
from moe_ft.routing.usage import co_activation, entropy, idle, imbalance, shares, watch_routing

CAPACITY_FACTORS = (1.0, 1.1, 1.25, 1.5, 2.0)
_LISTED = 10


def inspect_routing(runner: Runner, domains: Mapping[str, Sequence[Example]]) -> Inspection:
    layers = find_layers(runner.model)
    indices, width = [layer.index for layer in layers], layers[0].width
    together = torch.zeros(len(layers), width, width)

    def profile(name: str, examples: Sequence[Example]) -> tuple[Comparison, dict[str, float]]:
        """Also gives the share of picks that each capacity factor would drop, and adds to `together`."""
        kept, offered = torch.zeros(len(CAPACITY_FACTORS)), torch.zeros(())

        def tally(batch: Batch) -> None:
            for place, index in enumerate(indices):
                # Capacity applies to a pass in which every example has its own copy of a shared prefix.
                picks = latest[index].picks.repeat_interleave(batch.uses, 0)
                weights = latest[index].weights.repeat_interleave(batch.uses, 0)
                is_used = weights != 0
                together[place] += co_activation(picks, weights, width).cpu()
                offered.add_(is_used.sum().cpu())
                for row, factor in enumerate(CAPACITY_FACTORS):
                    kept[row] += within_capacity(picks, weights, is_used, width, factor).sum().cpu()

        with watch_routing(layers) as latest:
            comparison = compare(runner, runner, examples, f"Profiling {name}", tally)
        dropped = (1 - kept / offered).tolist()
        return comparison, dict(zip(map(str, CAPACITY_FACTORS), dropped, strict=True))

    comparisons, drops = {}, {}
    for name, examples in domains.items():
        comparisons[name], drops[name] = profile(name, examples)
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


def _relied_on(indices: list[int], own: Tensor, others: list[Tensor]) -> list[ReliedOnExpert]:
    """The experts whose share most exceeds their share in the other domains, or an even share if there are none."""
    mine = shares(own)
    if others:
        elsewhere = torch.stack([shares(other) for other in others]).mean(0)
    else:
        elsewhere = torch.full_like(mine, 1 / own.shape[1])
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


def _pairs(indices: list[int], together: Tensor) -> list[ExpertPair]:
    """The pairs most often picked together, as a share of the tokens that picked either."""
    alone = together.diagonal(dim1=1, dim2=2)
    either = alone[:, :, None] + alone[:, None, :] - together
    jaccard = (together / either.clamp(min=1)).triu(1)
    top = jaccard.flatten().topk(min(_LISTED, int((jaccard > 0).sum())))
    places = torch.stack(torch.unravel_index(top.indices, jaccard.shape), 1)
    return [
        {"layer": indices[place], "experts": [first, second], "share": share}
        for (place, first, second), share in zip(places.tolist(), top.values.tolist(), strict=True)
    ]
