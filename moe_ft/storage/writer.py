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
from moe_ft.files import read_json, write_json
from moe_ft.progress import track
from moe_ft.storage.checkpoint import INDEX_FILE, Checkpoint, ConfigJson

SHARD_BYTES = 1 << 30
# All that a model needs beside its weights and config. Nothing else in the base's folder is copied.
COMPANIONS = (
    "generation_config.json",
    "tokenizer*.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.*",
    "*processor_config.json",
    "LICENSE*",
)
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

    def flush() -> None:
        save_file(shard, folder / f"{len(shards)}.safetensors", {"format": "pt"})
        shards.append(list(shard))
        shard.clear()

    for key, tensor in _disk_tensors(source, edits, target or source.model, dropped):
        if dtype and tensor.is_floating_point() and tensor.dtype != torch.float32:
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
        config = config | {key: str(dtype).removeprefix("torch.") for key in ("dtype", "torch_dtype") if key in config}
    write_json(folder / "config.json", config, indent=2)
    for pattern in COMPANIONS:
        for file in source.folder.glob(pattern):
            shutil.copyfile(file, folder / file.name)


def _disk_tensors(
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
        else:
            yield from revert_weight_conversion(target, tensors).items()
    for name in track([name for name in edits if name not in source.groups], "Writing", "tensors"):
        yield from revert_weight_conversion(target, {name: edits[name]()}).items()
    yield from ((key, source.read_key(key)) for key in source.extra_keys)


def edited_config(source: Checkpoint, changes: Mapping[str, object]) -> ConfigJson:
    """The source's config.json with new values, each under the spelling that the file already uses."""
    config = read_json(source.folder / "config.json")
    for key in ("quantization_config", compat.NAME_IN_CONFIG_FILE):
        config.pop(key, None)
    text = config.get("text_config", config)
    aliases = source.config.get_text_config().attribute_map
    for key, value in changes.items():
        spellings = [other for other in text if aliases.get(other, other) == aliases.get(key, key)]
        text.update(dict.fromkeys(spellings or [key], value))
    return config
