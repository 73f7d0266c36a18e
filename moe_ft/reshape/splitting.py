"""More experts: by cutting each into finer ones, or by dividing the most overloaded in two."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from moe_ft.anatomy.growth import cut_experts, inner_width, split_gain
from moe_ft.anatomy.layers import TOP_K_KEYS, MoELayer
from moe_ft.errors import UserError
from moe_ft.files import PathLike
from moe_ft.progress import track
from moe_ft.reshape.job import DEFAULT_TOKENS, Figures, Job, Sources, first_key
from moe_ft.reshape.observed import Observed, observe
from moe_ft.reshape.renumbering import Renumbering, with_slices
from moe_ft.routing.clusters import cluster
from moe_ft.routing.fitting import minimise
from moe_ft.storage.writer import edited_config

_WIDTH_KEYS = ("moe_intermediate_size", "expert_ffn_hidden_size", "intermediate_size")
_TWIN_MARGIN = 0.5  # logits by which a twin should miss the top-k on the other's tokens


def split(
    model: PathLike,
    to: PathLike,
    factor: int | None = None,
    overloaded: int | None = None,
    data: Sources = None,
    tokens: int = DEFAULT_TOKENS,
) -> Figures:
    """Cut every expert into `factor` finer ones, keeping the function, or divide each layer's `overloaded` busiest."""
    if (factor is None) == (overloaded is None):
        raise UserError("split takes either --factor or --overloaded.")
    job = Job(model, to, data, tokens)
    return _into_finer(job, factor) if factor is not None else _divide_busiest(job, overloaded or 0)


def _into_finer(job: Job, factor: int) -> Figures:
    first = Renumbering(job).layers[0]
    width, config = inner_width(first), job.text_config
    if factor < 2 or width % factor:
        raise UserError(f"--factor must be at least 2 and divide the experts' width of {width}; {factor} does not.")
    plan = Renumbering(job, first.num_experts * factor)
    if first.experts.has_post_expert_norm:
        raise UserError(f"{job.family} normalises each expert's output, so its parts would not add up to it.")
    if first.selection_bias_name and (getattr(config, "topk_group", None) or plan.groups) < plan.groups:
        raise UserError(f"{job.family} ranks groups by their two best experts, which would become parts of one.")
    changes = plan.config_changes | {str(first_key(config, _WIDTH_KEYS)): width // factor}
    changes |= {key: first.top_k * factor for key in TOP_K_KEYS if key in vars(config)}
    changed_by_both = job.changed_shapes(job.target(edited_config(job.source, changes)))
    changed_by_count = job.changed_shapes(job.target(edited_config(job.source, plan.config_changes)))
    if changed_by_both != changed_by_count:
        # The shared expert is counted in routed experts' widths.
        changes |= {
            key: getattr(config, key) * factor
            for key in ("n_shared_experts", "num_shared_experts", "moe_num_shared_experts")
            if vars(config).get(key)
        }
    copies = torch.arange(plan.old_count).repeat_interleave(factor).tolist()
    edits = plan.edits({layer.index: copies for layer in plan.layers})
    gain = split_gain(first, config, factor)
    for layer in plan.layers:
        for role, name in zip(("up", "down", "up bias"), layer.expert_names, strict=False):
            edits[name] = partial(_cut, partial(job.source.read, name), layer, role, factor, gain)
    return job.finish(edited_config(job.source, changes), edits, same_function=True)


def _cut(read: Callable[[], Tensor], layer: MoELayer, role: str, factor: int, gain: int) -> Tensor:
    module = layer.experts
    output_axis, input_axis = (2, 1) if module.is_transposed else (1, 2)
    axis = {"up": output_axis, "down": input_axis, "up bias": 1}[role]  # the one that counts the neurons
    halves = 2 if role != "down" and module.has_gate and module.is_concatenated else 1
    return cut_experts(read(), axis, halves, factor) * (gain if role == "down" else 1)


def _divide_busiest(job: Job, count: int) -> Figures:
    old_count = Renumbering(job).old_count
    if not 1 <= count <= old_count:
        raise UserError(f"--overloaded must be from 1 to {old_count}, not {count}.")
    plan = Renumbering(job, old_count + count)
    chosen, rows = {}, {}
    for seen in track(observe(job.model, job.fitting_data()), "Fitting router rows", "layers"):
        layer, load = seen.layer, (seen.gates() != 0).sum(0)
        busiest = plan.best(load, count)
        chosen[layer.index] = sorted([*range(old_count), *busiest])
        router = job.source.read(layer.router_weight_name).float()
        rows[layer.router_weight_name] = {
            chosen[layer.index].index(expert) + twin: row
            for expert in busiest
            for twin, row in enumerate(_twin_rows(seen, router, expert))
        }
    edits = plan.edits(chosen)
    edits |= {name: partial(with_slices, edits[name], own.copy) for name, own in rows.items()}
    return job.finish(edited_config(job.source, plan.config_changes), edits, same_function=False)


def _twin_rows(seen: Observed, router: Tensor, expert: int) -> Tensor:
    """Each twin keeps the expert's logit on one cluster of its tokens, and stays out of the top-k elsewhere."""
    features, picked = seen.features.float(), (seen.picks == expert).any(1)
    if picked.sum() < 2:
        raise UserError(f"Expert {expert} of layer {seen.layer.index} gets too few tokens to divide. Give more --data.")
    logits = features @ router.T
    own = torch.zeros(len(features), 2, dtype=torch.bool)
    theirs, first = features[picked], cluster(features[picked], 2) == 0
    # The border between the clusters moves to the median, so that the load is halved.
    side = theirs @ (theirs[first].mean(0) - theirs[~first].mean(0))
    own[picked] = torch.stack([side > side.median(), side <= side.median()], 1)
    old, weakest = logits[:, expert, None], logits.gather(1, seen.picks).amin(1, keepdim=True)
    ceiling = torch.where(picked[:, None], weakest - _TWIN_MARGIN, torch.maximum(old, weakest - _TWIN_MARGIN))

    def loss(rows: Tensor) -> Tensor:
        twins = features @ rows.T
        return torch.where(own, (twins - old).square(), 4 * (twins - ceiling).relu().square()).sum() / picked.sum()

    return minimise(loss, router[[expert, expert]], features)
