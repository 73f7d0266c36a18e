"""Adds or widens the always-on shared expert."""

from functools import partial
from typing import cast

import torch
from torch import Tensor

from moe_ft.anatomy.growth import inner_width
from moe_ft.anatomy.layers import find_layers
from moe_ft.errors import UserError
from moe_ft.files import PathLike
from moe_ft.reshape.job import DEFAULT_TOKENS, Figures, Job, Sources, first_key
from moe_ft.storage.writer import edited_config

_WIDTH_KEYS = ("shared_intermediate_size", "shared_expert_intermediate_size", "moe_shared_expert_intermediate_size")
_COUNT_KEYS = ("n_shared_experts", "num_shared_experts", "moe_num_shared_experts")
# The same model, in a family that has a place for a shared expert.
_SIBLINGS = {"granitemoe": {"model_type": "granitemoeshared", "architectures": ["GraniteMoeSharedForCausalLM"]}}


def share(
    model: PathLike, to: PathLike, width: int | None = None, data: Sources = None, tokens: int = DEFAULT_TOKENS
) -> Figures:
    """Give the shared expert `width` more neurons (by default one routed expert's), whose output starts at zero."""
    job = Job(model, to, data, tokens)
    expert_width = inner_width(find_layers(job.source.model)[0])
    width = expert_width if width is None else width
    if width < 1:
        raise UserError(f"--width must be above 0, not {width}.")
    changes: dict[str, object]
    if job.family in _SIBLINGS:
        changes = {**_SIBLINGS[job.family], "shared_intermediate_size": width}
    elif key := first_key(job.text_config, _WIDTH_KEYS):
        changes = {key: getattr(job.text_config, key) + width}
    elif key := first_key(job.text_config, _COUNT_KEYS):
        if width % expert_width:
            raise UserError(
                f"{job.family} counts shared experts whole, so --width must be a multiple of {expert_width}."
            )
        changes = {key: getattr(job.text_config, key) + width // expert_width}
    else:
        raise UserError(f"The config of {job.family} has no place for a shared expert.")
    config = edited_config(job.source, changes)
    target = job.target(config)
    shapes = {name: target.state_dict()[name].shape for name in job.changed_shapes(target) if "shared" in name}
    edits = {
        name: partial(_widened, job, name, shape, width, seed) for seed, (name, shape) in enumerate(shapes.items())
    }
    return job.finish(config, edits, same_function=True)


def _widened(job: Job, name: str, shape: torch.Size, added: int, seed: int) -> Tensor:
    """New neurons read at random and write nothing, so that they change no output but get a gradient."""
    axis = 1 if "down" in name or "output" in name else 0
    if name in job.source.groups:
        old = job.source.read(name)
    else:
        old = torch.zeros(shape, dtype=cast(torch.dtype | None, job.source.config.dtype)).narrow(axis, 0, 0)
    if axis:
        return torch.nn.functional.pad(old, (0, shape[1] - old.shape[1]))
    halves = (shape[0] - len(old)) // added  # two where gate and up are one matrix
    new = torch.randn(halves, added, *shape[1:], generator=torch.Generator().manual_seed(seed))
    new *= old.float().std() if len(old) else 0.5 * shape[-1] ** -0.5
    return torch.cat([old.view(halves, len(old) // halves, *shape[1:]), new.to(old.dtype)], 1).flatten(0, 1)
