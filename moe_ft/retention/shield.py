"""Keeps low-rank updates out of the input directions that ordinary text uses most.

An update B A changes a layer's output by B A x. Damping A along the main axes of x on replay text leaves that text
nearly untouched, and costs no pass through the model during training.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from moe_ft.model.anatomy import owner_of
from moe_ft.model.overlay import Overlay
from moe_ft.routing.capture import CAPTURE_BYTES, Reservoir

MAX_AXES = 512
UNSHIELDED_RATE = 0.25  # experts' down projections each have inputs of their own, so they learn slowly instead
FLOOR = 0.05  # variance, relative to the mean, below which an axis is hardly damped


@dataclass
class Damper:
    axes: Tensor  # (inputs, axes), orthonormal
    variances: Tensor  # (axes,) relative to the mean over all inputs

    @classmethod
    def fit(cls, samples: Tensor) -> "Damper":
        samples = samples.float()
        moments = samples.T @ samples
        variances, axes = torch.linalg.eigh(moments / moments.diagonal().mean().clamp(min=1e-20))
        keep = min(MAX_AXES, len(variances) // 2)
        return cls(axes[:, -keep:].contiguous(), variances[-keep:].clamp(min=0))

    def __call__(self, a: Tensor) -> Tensor:
        """Scale each axis by the inverse root of its variance, relative to the weakest one kept."""
        gains = ((self.variances[0] + FLOOR) / (self.variances + FLOOR)).sqrt()
        return a - ((a @ self.axes) * (1 - gains)) @ self.axes.T


@contextmanager
def capture_dampers(overlay: Overlay, expected_tokens: int) -> Iterator[dict[str, Damper]]:
    """Run the base model inside this block; the yielded dictionary, by weight name, is filled when it ends."""
    sites = {name: owner_of(overlay.base, name)[0] for name in overlay.config.lora_linears}
    sites |= {
        layer.expert_names[0]: layer.experts for layer in overlay.layers if layer.index in overlay.config.lora_experts
    }
    widths = sum(overlay.get("lora_a", name).shape[-1] for name in sites)
    stores: dict[str, Reservoir] = {}
    sources: dict[str, str] = {}  # maps that read one tensor, such as query, key and value, share a damper
    previous: list[Any] = [None, None]

    def record(name: str, _: Any, args: tuple[Tensor, ...]) -> None:
        source = sources.setdefault(name, previous[1] if args[0] is previous[0] else name)
        previous[:] = args[0], source
        rows, uses = args[0].flatten(0, -2), overlay.base.moe_ft_current_batch.uses
        if source == name:
            store = stores.setdefault(name, Reservoir(CAPTURE_BYTES // (2 * widths), expected_tokens))
            # A shared prefix counts once for each example: an update that reads it would change every conversation.
            store.add(((rows * uses[:, None].sqrt())[uses > 0] if len(rows) == len(uses) else rows).bfloat16())

    dampers: dict[str, Damper] = {}
    with ExitStack() as stack:
        for name, module in sites.items():
            stack.enter_context(module.register_forward_pre_hook(partial(record, name)))
        yield dampers
    fitted = {name: Damper.fit(store.pop().to(overlay.get("lora_a", name).device)) for name, store in stores.items()}
    dampers.update({name: fitted[source] for name, source in sources.items()})
