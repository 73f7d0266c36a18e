"""Writes a changed copy of a checkpoint, shard by shard, under the original's tensor names and config keys."""

import shutil
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel

from moe_ft import compat
from moe_ft.compat import revert_weight_conversion
from moe_ft.files import share_like_its_folder, write_json
from moe_ft.progress import track
from moe_ft.storage.checkpoint import Checkpoint
from moe_ft.storage.draft_layers import unloaded_tensors
from moe_ft.storage.repository import INDEX_FILE, ConfigJson, companion_files, public_config

SHARD_BYTES = 1 << 30
Edits = Mapping[str, Callable[[], Tensor]]


def write_checkpoint(
    source: Checkpoint,
    folder: Path,
    edits: Edits,
    config: ConfigJson,
    target: PreTrainedModel | None = None,
    dropped: Collection[str] = (),
    dtype: torch.dtype | None = None,
) -> None:
    """`edits` give changed or new tensors by their names in memory. `target` is a weightless model of a new shape."""
    shards: list[list[str]] = []
    shard: dict[str, Tensor] = {}
    total = size = 0

    stays_precise = _precision_rule(source, dtype)

    def flush() -> None:
        file = folder / f"{len(shards)}.safetensors"
        save_file(shard, file, {"format": "pt"})
        share_like_its_folder(file)
        shards.append(list(shard))
        shard.clear()

    for key, tensor in _disk_tensors(source, edits, target or source.model, dropped):
        if dtype and tensor.is_floating_point() and not stays_precise(key, tensor):
            tensor = tensor.to(dtype)
        if shard and size + tensor.nbytes > SHARD_BYTES:
            flush()
            size = 0
        # Per-expert slices share their stack's memory, which safetensors refuses.
        shard[key] = tensor.clone() if tensor._is_view() and tensor.is_contiguous() else tensor.contiguous()
        total, size = total + tensor.nbytes, size + tensor.nbytes
    flush()
    names = [f"model-{number + 1:05d}-of-{len(shards):05d}.safetensors" for number in range(len(shards))]
    for number, name in enumerate(names if len(names) > 1 else ["model.safetensors"]):
        (folder / f"{number}.safetensors").rename(folder / name)
    if len(names) > 1:
        weight_map = {key: name for name, keys in zip(names, shards, strict=True) for key in keys}
        write_json(folder / INDEX_FILE, {"metadata": {"total_size": total}, "weight_map": weight_map})
    if dtype:
        config = _with_dtype({"dtype": None} | config, str(dtype).removeprefix("torch."))
    write_json(folder / "config.json", config, indent=2)
    copy_companions(source.folder, folder, with_all_code=bool(source.revision))


def copy_companions(source: Path, folder: Path, with_all_code: bool = False) -> None:
    for name in companion_files(source, with_all_code):
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(source / name, folder / name)


def _precision_rule(source: Checkpoint, dtype: torch.dtype | None) -> Callable[[str, Tensor], bool]:
    """A float32 tensor stays so if the family needs that, or if it stands out among others of a smaller type."""
    needed = [*compat.names_kept_in_float32(source.model, dtype or torch.float32), "correction_bias"]
    first, _ = next(source.model.named_parameters())
    is_mixed = bool(dtype) and source.read(first).dtype != torch.float32
    return lambda key, tensor: tensor.dtype == torch.float32 and (is_mixed or any(part in key for part in needed))


def _with_dtype(config: ConfigJson, name: str) -> ConfigJson:
    nested = {key: _with_dtype(value, name) for key, value in config.items() if isinstance(value, dict)}
    return config | nested | {key: name for key in ("dtype", "torch_dtype") if key in config}


def _disk_tensors(
    source: Checkpoint, edits: Edits, target: PreTrainedModel, dropped: Collection[str]
) -> Iterator[tuple[str, Tensor]]:
    shapes: dict[str, torch.Size] = {}
    for key, tensor in _loaded_tensors(source, edits, target, dropped):
        shapes[key] = tensor.shape
        yield key, tensor
    yield from unloaded_tensors(source, target, shapes)


def _loaded_tensors(
    source: Checkpoint, edits: Edits, target: PreTrainedModel, dropped: Collection[str]
) -> Iterator[tuple[str, Tensor]]:
    groups = list({id(group): group for group in source.groups.values()}.values())
    for group in track(groups, "Writing", "tensors"):
        if any(name in dropped for name in group.names):
            continue
        if not any(name in edits for name in group.names):
            yield from ((key, source.read_key(key)) for key, _ in group.keys)
            continue
        tensors = {name: edits[name]() if name in edits else source.read(name) for name in group.names}
        if group.converter is None:
            yield group.keys[0][0], tensors[group.names[0]]
        elif source.is_only_transposed(group.names[0]):  # transformers reads either way, and would not turn it back
            yield group.keys[0][0], tensors[group.names[0]].mT
        else:
            yield from revert_weight_conversion(target, tensors).items()
    for name in track([name for name in edits if name not in source.groups], "Writing", "tensors"):
        yield from revert_weight_conversion(target, {name: edits[name]()}).items()


def edited_config(source: Checkpoint, changes: Mapping[str, object]) -> ConfigJson:
    """The source's config.json with new values, each under the spelling that the file already uses."""
    config = public_config(source.folder)
    text = config.get("text_config", config)
    for part in (config, text):
        part.pop("quantization_config", None)
    aliases = source.config.get_text_config().attribute_map
    for key, value in changes.items():
        spellings = [other for other in text if aliases.get(other, other) == aliases.get(key, key)]
        text.update(dict.fromkeys(spellings or [key], value))
    return config
