"""Reads a safetensors checkpoint one tensor at a time, under the names that transformers uses in memory."""

import copy
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from moe_ft import compat
from moe_ft.anatomy.classes import weightless_model
from moe_ft.compat import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    get_model_conversion_mapping,
    rename_source_key,
)
from moe_ft.errors import UserError
from moe_ft.files import PathLike
from moe_ft.storage.repository import commit_of, config_folder, download, read_config, take_quantization, weight_files
from moe_ft.storage.stacks import MXFP4, QuantizedStack, byte_coding, expand_fp8, expand_mxfp4

_EXPERT_NUMBER = re.compile(r"\.experts\.\d+\.")


@dataclass
class Group:
    """Tensors on disk that together give one or more tensors in memory."""

    names: list[str]
    converter: WeightConverter | None
    keys: list[tuple[str, str | None]] = field(default_factory=list)  # key on disk, and the pattern that it matched


class Checkpoint:
    def __init__(self, source: PathLike, revision: str | None = None, trust_remote_code: bool = False) -> None:
        self.source, self.trust_remote_code = str(source), trust_remote_code
        self.folder = config_folder(source, revision)
        self.revision = commit_of(source, self.folder)
        self.config = read_config(source, self.revision, trust_remote_code)
        self.quantization = take_quantization(self.config, source, self.revision)
        self.model = weightless_model(self.config)
        if self.revision:
            download(self.source, self.revision)
        self.expert_dtype = torch.bfloat16  # that quantised experts are expanded to
        self.files = self._list_files()
        self.groups: dict[str, Group] = {}  # by name in memory
        self.extra_keys: list[str] = []  # on disk but not loaded, such as multi-token-prediction heads
        self._is_aligned: dict[torch.Size, bool] = {}  # whether FP8 stacks of a shape can stay as they are
        self._match_keys()

    def _list_files(self) -> dict[str, Path]:
        files: dict[str, Path] = {}
        for name in weight_files(self.folder):
            try:
                with safe_open(self.folder / name, "pt") as file:
                    files |= dict.fromkeys(file.keys(), self.folder / name)
            except (OSError, SafetensorError) as error:
                raise UserError(f"Cannot read {name} of {self.source}; weights must be safetensors. {error}") from error
        return files

    def _match_keys(self) -> None:
        expected = self.model.state_dict()
        transforms = get_model_conversion_mapping(self.model)
        renamings = [entry for entry in transforms if isinstance(entry, WeightRenaming)]
        converters = [entry for entry in transforms if isinstance(entry, WeightConverter)]
        by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        scales = ("_scale_inv", "_scales") if self.quantization else ()
        keys = [key.removesuffix("_blocks") for key in self.files if not key.endswith(scales)]
        for key in sorted(keys, key=dot_natural_key):
            name, pattern = rename_source_key(key, renamings, converters, self.model.base_model_prefix, expected)
            if name not in expected and key in expected:
                name, pattern = key, None
            if name not in expected:
                self.extra_keys.append(key)
                continue
            if name not in self.groups:
                converter = None if pattern is None else by_pattern.get(pattern)
                targets = converter.target_patterns if converter else [name]
                group = Group([name.replace(targets[0], target) for target in targets], converter)
                self.groups |= dict.fromkeys(group.names, group)
            self.groups[name].keys.append((key, pattern))
        self.conversions = [entry for entry in transforms if entry.was_used()]
        compat.set_weight_conversions(self.model, self.conversions)
        tied = self.model.all_tied_weights_keys
        if missing := sorted(set(expected) - set(self.groups) - set(tied)):
            raise UserError(f"{self.source} lacks {len(missing)} of its model's tensors, such as {missing[0]}.")
        self._require_every_expert(expected)

    def _require_every_expert(self, expected: dict[str, Tensor]) -> None:
        for name, group in self.groups.items():
            forms = Counter(
                _EXPERT_NUMBER.sub(".experts.{}.", key) for key, _ in group.keys if _EXPERT_NUMBER.search(key)
            )
            if not forms:
                continue
            count = max(*forms.values(), len(expected[name]))
            has_scales = f"{group.keys[0][0]}_scale_inv" in self.files
            suffixes = ("", "_scale_inv") if has_scales else ("",)
            for form, expert, suffix in product(forms, range(count), suffixes):
                if (key := form.format(expert) + suffix) not in self.files:
                    raise UserError(f"{self.source} lacks the tensor {key}.")

    def is_only_transposed(self, name: str) -> bool:
        """Whether a stack of experts lies on disk as one tensor, with its matrices the other way round."""
        (key, _), *others = self.groups[name].keys
        if others or key not in self.files:
            return False
        with safe_open(self.files[key], "pt") as file:
            on_disk = tuple(file.get_slice(key).get_shape())
        in_memory = self.model.state_dict()[name]
        return in_memory.ndim == 3 and on_disk == in_memory.mT.shape != in_memory.shape

    def _raw(self, key: str) -> Tensor:
        with safe_open(self.files[key], "pt") as file:
            return file.get_tensor(key)

    @property
    def _expand_fp8(self) -> Callable[[Tensor, Tensor, torch.dtype], Tensor]:
        return partial(expand_fp8, block=self._fp8_block)

    @property
    def _fp8_block(self) -> tuple[int, int]:
        rows, columns = self.quantization.get("weight_block_size") or (128, 128)
        return rows, columns

    def read_key(self, key: str) -> Tensor:
        """A tensor by its name on disk, expanded if it is quantised there."""
        dtype = self.expert_dtype if ".experts." in key else torch.bfloat16
        if f"{key}_blocks" in self.files:
            return expand_mxfp4(self._raw(f"{key}_blocks"), self._raw(f"{key}_scales"), dtype).mT.contiguous()
        if f"{key}_scale_inv" in self.files:
            return self._expand_fp8(self._raw(key), self._raw(f"{key}_scale_inv"), dtype)
        return self._raw(key)

    def read(self, name: str) -> Tensor:
        return self._convert(name, self.read_key)

    def _convert(self, name: str, load: Callable[[str], Tensor]) -> Tensor:
        group = self.groups[name]
        if group.converter is None:
            return load(group.keys[0][0])
        converter = copy.deepcopy(group.converter)
        for key, pattern in group.keys:
            # It takes a function as well as the Future that it declares.
            converter.add_tensor(group.names[0], key, pattern, partial(load, key))  # type: ignore[arg-type]
        value = converter.convert(group.names[0], model=self.model, config=self.model.config)[name]
        return value[0] if isinstance(value, list) else value

    def read_quantized(self, name: str, transposed: bool) -> QuantizedStack | None:
        """A stack of experts as it was published, if that was quantised."""
        key = self.groups[name].keys[0][0]
        if f"{key}_blocks" in self.files:
            codes, scales = self._raw(f"{key}_blocks").clone(), self._raw(f"{key}_scales").clone()
            found = torch.Size((len(codes), 2 * codes.shape[2:].numel(), codes.shape[1]))
            stack = QuantizedStack(codes, scales, expand_mxfp4, MXFP4, found, transposed)
        elif f"{key}_scale_inv" in self.files and not transposed:
            codes = self._convert(name, self._raw)
            scales = self._convert(name, lambda key: self._raw(f"{key}_scale_inv"))
            coding = byte_coding(codes.dtype, self._fp8_block)
            stack = QuantizedStack(codes, scales, self._expand_fp8, coding, codes.shape, False)
            # Joining gate and up keeps their scale blocks aligned only if they end on a block's border.
            if codes.shape not in self._is_aligned:
                self._is_aligned[codes.shape] = torch.equal(stack.matrices(0, torch.bfloat16), self.read(name)[0])
            if not self._is_aligned[codes.shape]:
                return None
        else:
            return None
        stack.sample = stack.decoded_sample()
        return stack
