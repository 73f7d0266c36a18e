"""Fewer experts: by dropping those that contribute least, or by fusing those that are alike."""

import math
from functools import lru_cache, partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_ft import compat
from moe_ft.anatomy.layers import MoELayer
from moe_ft.errors import UserError
from moe_ft.files import PathLike
from moe_ft.progress import track
from moe_ft.reshape.job import DEFAULT_TOKENS, Figures, Job, Sources
from moe_ft.reshape.observed import Observed, observe
from moe_ft.reshape.renumbering import Renumbering, with_slices
from moe_ft.routing.fitting import least_squares
from moe_ft.storage.checkpoint import Checkpoint
from moe_ft.storage.writer import edited_config

_COMPARED_TOKENS = 128
_RIDGE = 0.3  # an expert sees about as many samples as it has neurons


def _shrinking(job: Job, experts: int) -> Renumbering:
    present = Renumbering(job)
    top_k = fewest = present.layers[0].top_k
    if present.groups > 1:
        # The groups that a token may use must hold its top-k, and a group is ranked by its two best experts.
        open_groups = getattr(job.text_config, "topk_group", None) or 1
        fewest = max(math.ceil(top_k / open_groups), 2) * present.groups
    if not fewest <= experts < present.old_count:
        raise UserError(f"--experts must be from {fewest} to {present.old_count - 1} for this model, not {experts}.")
    return Renumbering(job, experts)


def _contributions(seen: Observed) -> Tensor:
    """The squared size of all that each expert added. Unlike a count of picks, this spares rare but strong experts."""
    totals = []
    for expert, gates in enumerate(seen.gates().T):
        tokens = gates.nonzero()[:, 0]
        totals.append(float((seen.output(expert, tokens) * gates[tokens, None]).square().sum()))
    return torch.tensor(totals)


def prune(
    model: PathLike,
    to: PathLike,
    experts: int,
    data: Sources = None,
    tokens: int = DEFAULT_TOKENS,
    random_seed: int | None = None,
) -> Figures:
    """Keep the `experts` in each layer that contribute most on `data`. `random_seed` picks at random, as a baseline."""
    job = Job(model, to, data, tokens)
    plan = _shrinking(job, experts)
    if random_seed is None:
        observed = observe(job.model, job.fitting_data())
        scores = [_contributions(seen) for seen in track(observed, "Scoring experts", "layers")]
    else:
        generator = torch.Generator().manual_seed(random_seed)
        scores = list(torch.rand(len(plan.layers), plan.old_count, generator=generator))
    kept = {layer.index: sorted(plan.best(own, experts)) for layer, own in zip(plan.layers, scores, strict=True)}
    return job.finish(edited_config(job.source, plan.config_changes), plan.edits(kept), same_function=False)


def merge(model: PathLike, to: PathLike, experts: int, data: Sources = None, tokens: int = DEFAULT_TOKENS) -> Figures:
    """Fuse experts whose outputs are alike on `data`, until each layer has `experts`."""
    job = Job(model, to, data, tokens)
    plan = _shrinking(job, experts)
    observed = observe(job.model, job.fitting_data())
    families = [_families(seen, plan) for seen in track(observed, "Comparing experts", "layers")]
    strongest = {}
    for seen, own in zip(observed, families, strict=True):
        strongest[seen.layer.index] = [family[0] for family in own]
    edits = plan.edits(strongest)

    @lru_cache(maxsize=2)
    def fused(number: int) -> dict[int, dict[str, Tensor]]:
        layer = observed[number].layer
        tensors = _read_layer(job.source, layer)
        return {
            place: _fuse(observed[number], tensors, family)
            for place, family in enumerate(families[number])
            if len(family) > 1
        }

    def slices(number: int, name: str) -> dict[int, Tensor]:
        return {place: tensors[name] for place, tensors in fused(number).items()}

    for number, seen in enumerate(observed):
        for name in (*seen.layer.expert_names, seen.layer.router_weight_name):
            edits[name] = partial(with_slices, edits[name], partial(slices, number, name))
    return job.finish(edited_config(job.source, plan.config_changes), edits, same_function=False)


def _read_layer(source: Checkpoint, layer: MoELayer) -> dict[str, Tensor]:
    return {name: source.read(name) for name in (*layer.expert_names, layer.router_weight_name)}


def _families(seen: Observed, plan: Renumbering) -> list[list[int]]:
    """Ward's clustering of the experts' outputs, weighted by use. Each family starts with its strongest member."""
    sample = torch.linspace(0, len(seen.picks) - 1, _COMPARED_TOKENS).long()
    outputs = torch.stack([seen.output(expert, sample).flatten() for expert in range(plan.old_count)])
    strength = _contributions(seen)
    # Use is a contribution in units of the expert's ordinary output, so that rare, strong experts weigh a lot.
    use = strength / outputs.square().sum(1).clamp(min=1e-20) + 1e-12
    result = []
    for group in plan.by_group():
        families, centres, mass = [[int(expert)] for expert in group], outputs[group], use[group]
        while len(families) > plan.count // plan.groups:
            cost = torch.cdist(centres, centres).square() * torch.outer(mass, mass) / (mass[:, None] + mass)
            first, second = sorted(divmod(int(cost.fill_diagonal_(torch.inf).argmin()), len(cost)))
            centres[first] = centres[first].lerp(centres[second], mass[second] / (mass[first] + mass[second]))
            mass[first] += mass[second]
            families[first] += families.pop(second)
            others = torch.arange(len(mass)) != second
            centres, mass = centres[others], mass[others]
        result += [sorted(family, key=lambda expert: -float(strength[expert])) for family in families]
    return result


@torch.no_grad()
def _fuse(seen: Observed, tensors: dict[str, Tensor], family: list[int]) -> dict[str, Tensor]:
    """One expert and router row that stand in for a family."""
    layer, gates = seen.layer, seen.gates()[:, family]
    members = {name: tensor[family].float() for name, tensor in tensors.items()}
    best = {name: tensor[0] for name, tensor in members.items()}
    tokens = gates.any(1).nonzero()[:, 0]
    if not len(tokens):
        return best
    if not layer.experts.has_post_expert_norm:
        wanted = torch.stack(
            [seen.output(expert, tokens) * gates[tokens, place, None] for place, expert in enumerate(family)]
        ).sum(0)
        # An average suits experts that grew from one. Unrelated ones share no neurons, and the strongest does better.
        average = {name: torch.tensordot(gates.sum(0) / gates.sum(), tensor, 1) for name, tensor in members.items()}
        total_gate = gates[tokens].sum(1, keepdim=True)
        trials = [_refit_output(seen, start, tokens, total_gate, wanted) for start in (best, average)]
        best = min(trials, key=lambda trial: trial.error).tensors
    # The fused expert takes the weight of all its members, which under a softmax is their log-sum-exp.
    features, rows = seen.features.float(), members[layer.router_weight_name]
    logits = features @ rows.T
    missing = torch.where(gates != 0, logits, -torch.inf).logsumexp(1).maximum(logits[:, 0]) - logits[:, 0]
    return best | {layer.router_weight_name: rows[0] + least_squares(features, missing[:, None], _RIDGE)[0]}


class _Refit(NamedTuple):
    error: float
    tensors: dict[str, Tensor]


def _refit_output(seen: Observed, start: dict[str, Tensor], tokens: Tensor, gate: Tensor, wanted: Tensor) -> _Refit:
    """Solve for the down projection, and give the error that is left."""
    module, names = seen.layer.experts, seen.layer.expert_names
    up, down = (start[name].T if module.is_transposed else start[name] for name in names[:2])
    up_bias, down_bias = [start[name] for name in names[2:]] or (None, None)
    inner = compat.expert_activation(module)(F.linear(seen.hidden[tokens].float(), up, up_bias))
    missing = wanted - gate * F.linear(inner, down, down_bias)
    change = least_squares(inner * gate, missing, _RIDGE)
    error = float((missing - (inner * gate) @ change.T).square().sum())
    refitted = down + change
    return _Refit(error, start | {names[1]: refitted.T if module.is_transposed else refitted})
