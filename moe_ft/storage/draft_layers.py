"""Keeps multi-token-prediction layers in the shape of the others.

Servers build them from the same config. transformers does not load them, so they are changed by their names on disk,
and without data. They only draft tokens for the model to check, so a poor draft costs speed and nothing else.
"""

import re
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor
from transformers import PreTrainedModel

from moe_ft.anatomy.growth import DORMANT_BIAS, cut_experts, expert_groups, inner_width, is_bias, split_gain
from moe_ft.anatomy.layers import find_layers, has_experts, vocabulary_of
from moe_ft.errors import UserError
from moe_ft.storage.checkpoint import Checkpoint

_ONE_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(.*)")
_WRITES_OUTPUT = re.compile(r"down_proj|w2")


def unloaded_tensors(
    source: Checkpoint, target: PreTrainedModel, shapes: Mapping[str, torch.Size]
) -> Iterator[tuple[str, Tensor]]:
    """All that transformers does not load. `shapes` are those of the tensors that have been written, by key."""
    blocks = {key.partition(".experts.")[0] for key in source.extra_keys if ".experts." in key}
    blocks = blocks if has_experts(source.model) else set()
    in_blocks = tuple(f"{block}." for block in blocks)
    for key in source.extra_keys:
        if not key.startswith(in_blocks):
            yield key, _for_vocabulary(key, source.read_key(key), vocabulary_of(source.model), vocabulary_of(target))
    for block in sorted(blocks):
        yield from _Block(source, target, block, shapes).tensors()


def _for_vocabulary(key: str, tensor: Tensor, old: int, new: int) -> Tensor:
    """Some draft layers have embeddings and a head of their own."""
    has_token_rows = re.search(r"(embed_tokens|head)\.weight$", key) and tensor.ndim == 2 and len(tensor) == old
    return torch.nn.functional.pad(tensor, (0, 0, 0, new - old)) if has_token_rows and new != old else tensor


class _Block:
    def __init__(
        self, source: Checkpoint, target: PreTrainedModel, name: str, shapes: Mapping[str, torch.Size]
    ) -> None:
        self.source, self.name, self.shapes = source, name, shapes
        self.keys = [key for key in source.extra_keys if key.startswith(f"{name}.")]
        self.old, new = find_layers(source.model)[-1], find_layers(target)[-1]
        self.count, self.factor = new.num_experts, inner_width(self.old) // inner_width(new)
        self.order = self._order()

    def _order(self) -> list[int | None]:
        """The old expert at each new place, or None for one that is empty and never picked."""
        old_count, groups = self.old.num_experts, expert_groups(self.source.config)
        if self.factor > 1 or self.count == old_count:
            return [expert for expert in range(old_count) for _ in range(self.factor)]
        router = next((key for key in self.keys if re.search(r"\.(gate|router)\.weight$", key)), None)
        if router is None:
            raise UserError(f"Cannot change the number of experts in {self.name}, whose router has an unknown name.")
        strength, wanted = self.source.read_key(router).float().norm(dim=1), self.count // groups
        order: list[int | None] = []
        for group in torch.arange(old_count).chunk(groups):
            kept = group[strength[group].argsort(descending=True, stable=True)[:wanted]].sort().values
            order += [*kept.tolist(), *[None] * (wanted - len(kept))]
        return order

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        for key in self.keys:
            if one := _ONE_EXPERT.fullmatch(key):
                yield from self._of_one_expert(key, one[1], int(one[2]), one[3])
            elif "shared" in key.removeprefix(self.name):
                yield key, self._shared(key)
            elif ".experts." in key:
                yield key, self._stack(key)
            else:
                yield key, self._by_expert(self.source.read_key(key), _dormant_bias if is_bias(key) else _mean_row)

    def _of_one_expert(self, key: str, stem: str, expert: int, rest: str) -> Iterator[tuple[str, Tensor]]:
        tensor = self.source.read_key(key)
        parts = [tensor]
        if self.factor > 1:
            writes = bool(_WRITES_OUTPUT.match(rest))
            parts = list(cut_experts(tensor[None], 2 if writes else 1, 1, self.factor))
            parts = [part * self._gain for part in parts] if writes else parts
        places = [place for place, old in enumerate(self.order) if old == expert]
        yield from ((f"{stem}.{place}.{rest}", part) for place, part in zip(places, parts, strict=False))
        if expert == 0:
            empty = [place for place, old in enumerate(self.order) if old is None]
            yield from ((f"{stem}.{place}.{rest}", torch.zeros_like(tensor)) for place in empty)

    @property
    def _gain(self) -> int:
        return split_gain(self.old, self.source.config, self.factor)

    def _stack(self, key: str) -> Tensor:
        tensor = self.source.read_key(key)
        if self.factor == 1:
            return self._by_expert(tensor, torch.zeros_like)
        if _WRITES_OUTPUT.search(key):
            return cut_experts(tensor, 2, 1, self.factor) * self._gain
        return cut_experts(tensor, 1, 2 if "gate_up" in key else 1, self.factor)

    def _by_expert(self, tensor: Tensor, filler: Callable[[Tensor], Tensor]) -> Tensor:
        if self.old.num_experts not in tensor.shape:
            return tensor
        axis = tensor.shape.index(self.old.num_experts)
        slices = tensor.movedim(axis, 0)
        spare = filler(slices)[0]
        return torch.stack([spare if old is None else slices[old] for old in self.order]).movedim(0, axis)

    def _shared(self, key: str) -> Tensor:
        """Widened with neurons that do nothing, to the shape that the other layers' has."""
        tensor, ending = self.source.read_key(key), key.removeprefix(self.name)
        shape = next((shape for other, shape in self.shapes.items() if other.endswith(ending)), tensor.shape)
        padding = [side for new, old in zip(shape[::-1], tensor.shape[::-1], strict=True) for side in (0, new - old)]
        return torch.nn.functional.pad(tensor, padding)


def _dormant_bias(biases: Tensor) -> Tensor:
    return torch.full_like(biases, DORMANT_BIAS)


def _mean_row(rows: Tensor) -> Tensor:
    return rows.float().mean(0, keepdim=True).to(rows.dtype)
