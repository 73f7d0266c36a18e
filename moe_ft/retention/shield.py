"""Keeps low-rank updates in the input directions that the new data uses and ordinary text does not.

An update B A changes a layer's output by B A x. If A x is small on replay, that text is left nearly untouched
whatever B learns, and this costs no pass through the model during training.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moe_ft.engine.state import running_batch
from moe_ft.retention.lora_pairs import LoraPair
from moe_ft.routing.capture import CAPTURE_BYTES, Reservoir

MAX_AXES = 512
# Most attention lands on a text's first token, and a shared prefix is in every conversation, so an update that reads
# those would reach all text.
_COMMON_TOKEN_WEIGHT = 30.0
_COMMON_USES = 4
UNSHIELDED_RATE = 0.25  # experts' down projections each have inputs of their own, so they learn slowly instead
_AIMED_AXES = 32


@dataclass
class Damper:
    axes: Tensor  # (inputs, axes), orthonormal
    variances: Tensor  # (axes,), rising

    @classmethod
    def fit(cls, samples: Tensor) -> "Damper":
        samples = samples.float()
        variances, axes = torch.linalg.eigh(samples.T @ samples)
        keep = min(MAX_AXES, len(variances) // 2)
        return cls(axes[:, -keep:].contiguous(), variances[-keep:].clamp(min=1e-7 * float(variances[-1]) + 1e-20))

    def __call__(self, a: Tensor) -> Tensor:
        """Scale each axis by about the inverse root of its variance, relative to the weakest one kept."""
        gains = (2 * self.variances[0] / (self.variances + self.variances[0])).sqrt()
        removed = ((a.to(self.axes) @ self.axes) * (1 - gains)) @ self.axes.T
        return a - removed.to(a)

    def aimed(self, a: Tensor, new: Tensor, rank: int) -> Tensor:
        """Random rows `a`, turned into the directions where `new` inputs are largest relative to replay."""
        new = new.to(a)
        even = self(F.normalize(new, dim=1))  # so that no single token decides a direction
        axes = torch.linalg.eigh(even.T @ even).eigenvectors[:, -max(_AIMED_AXES, 2 * rank) :]
        directions, mix = self(axes.T), a @ axes
        codes = new @ directions.T
        sizes = ((mix @ (codes.T @ codes / len(new))) * mix).sum(-1, keepdim=True).sqrt()
        return mix @ directions * (new.square().mean().sqrt() / sizes.clamp(min=1e-20))


@contextmanager
def capture_lora_inputs(
    pairs: Sequence[LoraPair], expected_tokens: int, common_weight: float = _COMMON_TOKEN_WEIGHT
) -> Iterator[dict[tuple[str, ...], Tensor]]:
    """Run the base model inside this block; the yielded dictionary is filled when it ends.

    Its keys are the names of weights that read one tensor, such as query, key and value.
    """
    sites = {pair.name: pair.reader for pair in pairs if pair.reader}
    widths = sum(pair.a.shape[-1] for pair in pairs if pair.reader)
    stores: dict[str, Reservoir] = {}
    sources: dict[str, str] = {}
    previous_input, previous_source = None, ""

    def record(name: str, _: nn.Module, args: tuple[Tensor, ...]) -> None:
        nonlocal previous_input, previous_source
        source = sources.setdefault(name, previous_source if args[0] is previous_input else name)
        previous_input, previous_source = args[0], source
        if source != name:
            return
        rows, batch = args[0].flatten(0, -2), running_batch()
        store = stores.setdefault(name, Reservoir(CAPTURE_BYTES // (2 * widths), expected_tokens))
        if len(rows) != len(batch.uses):  # a map that does not read token by token
            return store.add(rows.bfloat16())
        common = (batch.positions == 0) | (batch.uses >= _COMMON_USES)
        scale = (batch.uses * common_weight).sqrt()[:, None]
        always = (rows * scale)[common & (scale[:, 0] > 0)]
        store.add(rows[~common & (batch.uses > 0)].bfloat16(), always.bfloat16())

    captured: dict[tuple[str, ...], Tensor] = {}
    with ExitStack() as stack:
        for name, module in sites.items():
            stack.enter_context(module.register_forward_pre_hook(partial(record, name)))
        yield captured
    for source, store in stores.items():
        captured[tuple(name for name in sources if sources[name] == source)] = store.pop()
