"""What an overlay records about its base, so that it is never put on another."""

import hashlib
import json
from collections.abc import Collection, Mapping
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from moe_ft.anatomy.classes import text_name, text_names
from moe_ft.anatomy.layers import vocabulary_of
from moe_ft.engine.state import state_of
from moe_ft.errors import UserError
from moe_ft.overlay.config import OverlayConfig, absolute_source
from moe_ft.ranks import whole
from moe_ft.storage.checkpoint import Checkpoint
from moe_ft.storage.repository import (
    CONFIG_NAME,
    ConfigJson,
    cached_snapshots,
    commit_of,
    config_from,
    public_config,
    template_digest,
)
from moe_ft.storage.stacks import StoredStack, weight_sample

Samples = Mapping[str, Tensor]
# These do not change what the weights compute.
_IDLE_KEYS = {"transformers_version", "use_cache", "dtype", "architectures", "auto_map", "output_router_logits"}
_IDLE_KEYS |= {"pad_token_id", "quantization_config"}


def samples_of(base: PreTrainedModel) -> Samples:
    """A few values of each weight, the same whatever its float type, quantisation or sharding."""
    own = {name: tensor for name, tensor in base.named_parameters() if "lora_" not in name}  # not PEFT's
    samples = {name: weight_sample(whole(tensor.detach())) for name, tensor in own.items()}
    return samples | {name: module.sample for name, module in base.named_modules() if isinstance(module, StoredStack)}


def samples_on_disk(checkpoint: Checkpoint) -> Samples:
    return {name: weight_sample(checkpoint.read(name)) for name, _ in checkpoint.model.named_parameters()}


def _digest(samples: Samples, names: Collection[str]) -> str:
    digest = hashlib.sha256()
    for name in names:
        digest.update(samples[name].view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()[:16]


def fingerprint(samples: Samples, without: Collection[str] = ()) -> str:
    """Of the language model, so that it is the same with and without a vision tower."""
    names = [name for name in text_names(list(samples)) if name not in without]
    return _digest(samples, sorted(names, key=text_name))


def vocabulary_names(base: PreTrainedModel) -> list[str]:
    """The tensors with a row for each token. Tied ones come once."""
    modules = base.get_input_embeddings(), base.get_output_embeddings()
    own = {id(tensor) for module in modules for tensor in module.parameters(recurse=False)}
    return [name for name, tensor in base.named_parameters() if id(tensor) in own]


def require_base(config: OverlayConfig, base: PreTrainedModel, samples: Samples) -> None:
    identity = fingerprint(samples, vocabulary_names(base) if config.vocabulary else ())
    with_towers = _digest(samples, sorted(samples))  # as format 1 took it
    if config.base_fingerprint not in (identity, with_towers):
        revision = f" at revision {config.base_revision}" if config.base_revision else ""
        raise UserError(
            f"This overlay was trained on another base model: {config.base_model}{revision}, whose weights have "
            f"the fingerprint {config.base_fingerprint}, not {identity}."
        )


def describe(base: PreTrainedModel) -> OverlayConfig:
    """An empty overlay for this model."""
    source, samples = absolute_source(base.name_or_path or ""), samples_of(base)
    config = OverlayConfig(source, quantize=getattr(base, "expert_quantization", None))
    if folder := state_of(base).folder or _folder_of(source, base, samples):
        config.base_revision = commit_of(source, folder)
        config.base_config = public_config(folder)
        if (folder / "tokenizer_config.json").exists():  # a model that was fetched alone has no template yet
            config.base_template = template_digest(folder)
        rows = vocabulary_of(base)
        if config.base_config.get("text_config", config.base_config).get("vocab_size", rows) != rows:
            # The user has resized the embeddings, so the overlay must carry them.
            config.vocabulary, config.copies, config.frozen = rows, vocabulary_names(base), vocabulary_names(base)
    config.base_fingerprint = fingerprint(samples, config.copies)
    return config


def _folder_of(source: str, base: PreTrainedModel, samples: Samples) -> Path | None:
    """Where `from_pretrained` read a model. It keeps no commit, so that is the cached one which matches."""
    if not source or Path(source).is_dir():
        return Path(source) if source and Path(source, CONFIG_NAME).exists() else None
    folders = cached_snapshots(source)
    if len(folders) > 1:
        resizable = [text_name(name) for name in vocabulary_names(base)]
        ours = {text_name(name): sample for name, sample in samples.items() if text_name(name) not in resizable}

        def matches(folder: Path) -> bool:
            checkpoint = Checkpoint(folder)
            names = [name for name in checkpoint.groups if text_name(name) in ours]
            return all(weight_sample(checkpoint.read(name)).equal(ours[text_name(name)]) for name in names)

        live = json.loads(base.config.to_json_string(use_diff=False))
        folders.sort(key=lambda folder: len(_differences(public_config(folder), base.config, live)))
        return next(filter(matches, folders), None)
    return folders[0] if folders else None


def _is_setting(key: str) -> bool:
    return key not in _IDLE_KEYS and not key.startswith("_")


def settings_digest(config: PreTrainedConfig) -> str:
    """Of what else decides a model's outputs besides its weights, such as how many experts a token picks."""
    settings = {key: value for key, value in config.get_text_config().to_dict().items() if _is_setting(key)}
    return hashlib.sha256(json.dumps(settings, sort_keys=True, default=str).encode()).hexdigest()[:16]


def _differences(saved: ConfigJson, like: PreTrainedConfig, other: ConfigJson) -> list[str]:
    """Both go through the config's class, so that defaults and other spellings make no difference."""
    old, new = (config_from(given, type(like)).get_text_config().to_dict() for given in (saved, other))
    keys = filter(_is_setting, old.keys() & new.keys())
    return [f"{key} was {old[key]} and is now {new[key]}" for key in sorted(keys) if old[key] != new[key]]


def require_same_files(config: OverlayConfig, checkpoint: Checkpoint) -> None:
    """Overlays of format 1 recorded neither the config nor the template."""
    if config.base_config is None:
        return
    now = public_config(checkpoint.folder)
    if now.get("model_type") != config.base_config.get("model_type"):
        changes = [f"it was of the type {config.base_config.get('model_type')}"]
    else:
        changes = _differences(config.base_config, checkpoint.config, now)
    if config.base_template not in (None, template_digest(checkpoint.folder)):
        changes.append("its chat template differs")
    if changes:
        raise UserError(
            f"{checkpoint.source} is not the base model as this run was trained on it: {'; '.join(changes[:4])}. "
            "Undo that change, or name an unchanged copy with --base."
        )
