"""Loads a base model in the form that suits this machine."""

from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import TypedDict, Unpack

import torch
from torch import Tensor, nn
from transformers import AutoTokenizer, GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import cached_file

from moe_ft import compat
from moe_ft.anatomy.layers import find_layers, has_experts, owner_of, vocabulary_of
from moe_ft.engine.experts import use_fast_experts
from moe_ft.engine.hardware import default_device, default_dtype, profile_of
from moe_ft.engine.state import state_of
from moe_ft.engine.tiles import Stack
from moe_ft.errors import UserError, first_line
from moe_ft.files import PathLike, read_json
from moe_ft.overlay.config import OverlayConfig, absolute_source, is_overlay
from moe_ft.overlay.fold import unfilled_model
from moe_ft.overlay.identity import require_same_files
from moe_ft.overlay.model import OverlayModel
from moe_ft.overlay.vocabulary import fill_new_rows, restore_tokens
from moe_ft.progress import track
from moe_ft.settings import ATTENTIONS
from moe_ft.storage.checkpoint import Checkpoint
from moe_ft.storage.repository import PROCESSOR_TEMPLATE, trust_advice
from moe_ft.storage.stacks import DiskStack, StoredStack
from moe_ft.storage.stacks import quantize as quantize_stack


class LoadOptions(TypedDict, total=False):
    """The keywords of `load_model`."""

    dtype: torch.dtype | None
    device: torch.device | None
    quantize: str | None
    fsdp_size: int
    ep_size: int
    experts_on_disk: bool
    attn_implementation: str | None


class TrainedOptions(LoadOptions, total=False):
    trust_remote_code: bool


def load_tokenizer(
    source: PathLike, revision: str | None = None, trust_remote_code: bool = False
) -> PreTrainedTokenizerBase:
    try:
        tokenizer = AutoTokenizer.from_pretrained(source, revision=revision, trust_remote_code=trust_remote_code)
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot load the tokenizer of {source}: {first_line(error)}{trust_advice(error)}") from error
    if not tokenizer("a", add_special_tokens=False).input_ids:
        raise UserError(f"{source} has no tokenizer files.")
    if not tokenizer.chat_template:
        with suppress(OSError):  # where processors used to keep it
            file = cached_file(source, PROCESSOR_TEMPLATE, revision=revision)
            tokenizer.chat_template = read_json(str(file))["chat_template"]
    return tokenizer


def load_served_tokenizer(
    source: PathLike, revision: str | None = None, trust_remote_code: bool = False, base: PathLike | None = None
) -> PreTrainedTokenizerBase:
    """A checkpoint's tokenizer, or that of a run's base with the template and tokens that the run was trained with."""
    if not is_overlay(source):
        return load_tokenizer(source, revision, trust_remote_code)
    config = OverlayConfig.read(source)
    place = source if Path(source, "tokenizer_config.json").exists() else base or config.base_location(source)
    return as_trained(load_tokenizer(place, config.base_revision, trust_remote_code), config)


def as_trained(tokenizer: PreTrainedTokenizerBase, config: OverlayConfig) -> PreTrainedTokenizerBase:
    restore_tokens(config, tokenizer)
    tokenizer.chat_template = config.chat_template or tokenizer.chat_template
    return tokenizer


def load_model(
    source: PathLike | Checkpoint,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    quantize: str | None = None,
    fsdp_size: int = 1,
    ep_size: int = 1,
    experts_on_disk: bool = False,
    attn_implementation: str | None = None,
) -> PreTrainedModel:
    """Load an MoE for moe_ft, one tensor at a time.

    Experts stay in the checkpoint's own type where that is smaller than `dtype` (bfloat16 under float32, FP8,
    MXFP4), or are quantised to `int8` or `nf4` as they arrive. Only moe_ft's experts function can run those.
    `experts_on_disk` is for comparisons: it holds one layer's experts at a time, and also takes dense models.
    """
    checkpoint = source if isinstance(source, Checkpoint) else Checkpoint(source)
    device = device or default_device()
    dtype = dtype or default_dtype(device)
    if not experts_on_disk:
        find_layers(checkpoint.model)
    if quantize not in (None, "int8", "nf4"):
        raise UserError(f"--quantize is int8 or nf4, not {quantize}.")
    require_attention(attn_implementation, device)
    if max(fsdp_size, ep_size) > 1:
        model = _load_sharded(checkpoint, dtype, fsdp_size, ep_size)
    else:
        model = _load_streaming(checkpoint, dtype, device, quantize, experts_on_disk)
    model.name_or_path = model.config.name_or_path = checkpoint.source
    state_of(model).folder = checkpoint.folder
    use_attention(model, attn_implementation)
    vars(model)["expert_quantization"] = quantize
    if has_experts(model):
        use_fast_experts(model)
    return model.eval()


def require_attention(name: str | None, device: torch.device) -> None:
    if name not in (None, *ATTENTIONS):
        raise UserError(f"--attn_implementation is one of {', '.join(ATTENTIONS)}; not {name}.")
    if name not in (None, "eager", "sdpa") and not profile_of(device).is_gpu:
        raise UserError(f"--attn_implementation {name} needs a GPU. Here, it can be eager or sdpa.")


def use_attention(model: PreTrainedModel, name: str | None) -> None:
    if name is None:
        return
    try:
        model.set_attn_implementation(name)
    except (ImportError, ValueError) as error:
        raise UserError(f"Cannot use --attn_implementation {name}: {first_line(error)}") from error
    state_of(model).keeps_stock_attention = True


def base_checkpoint(run: PathLike, base: PathLike | None = None, trust_remote_code: bool = False) -> Checkpoint:
    """The checkpoint that a run was trained on, or `base` in its place."""
    config = OverlayConfig.read(run)
    if not (base or config.base_model):
        raise UserError(f"{run} does not say where its base model is. Name it with --base.")
    is_recorded = not base or str(base) == config.base_model
    revision = config.base_revision if is_recorded else None
    checkpoint = Checkpoint(base or config.base_location(run), revision, trust_remote_code)
    require_same_files(config, checkpoint)
    return checkpoint


def load_trained(
    run: PathLike,
    base: PreTrainedModel | PathLike | None = None,
    trust_remote_code: bool = False,
    **options: Unpack[LoadOptions],
) -> OverlayModel:
    """A saved overlay on its base, which may be given as a loaded model. `options` are `load_model`'s."""
    config = OverlayConfig.read(run)
    if not isinstance(base, nn.Module):
        checkpoint = base_checkpoint(run, base, trust_remote_code)
        options.setdefault("quantize", config.quantize)
        base = load_model(checkpoint, **options)
        config.base_model = absolute_source(checkpoint.source)
    rows = vocabulary_of(base)
    if config.vocabulary and config.vocabulary != rows:
        base.resize_token_embeddings(config.vocabulary, mean_resizing=False)
    model = OverlayModel(base, config)
    model.overlay.load(run)
    if config.vocabulary:
        fill_new_rows(model.overlay, rows)
    return model


def _load_sharded(checkpoint: Checkpoint, dtype: torch.dtype, fsdp_size: int, ep_size: int) -> PreTrainedModel:
    from transformers.distributed import DistributedConfig

    sharding = DistributedConfig(fsdp_size=max(fsdp_size, ep_size), ep_size=ep_size)
    return type(checkpoint.model).from_pretrained(checkpoint.folder, dtype=dtype, distributed_config=sharding)


def _load_streaming(
    checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device, quantize: str | None, on_disk: bool
) -> PreTrainedModel:
    model = unfilled_model(checkpoint.config, type(checkpoint.model), dtype)
    layers = find_layers(model) if has_experts(model) else []
    stacks = {name for layer in layers for name in layer.expert_names[:2]}
    read_cached = lru_cache(maxsize=2)(checkpoint.read)
    keep_float32 = compat.names_kept_in_float32(model, dtype)
    for name in track(checkpoint.groups, "Loading weights", "tensors"):
        owner, attribute = owner_of(model, name)
        empty = getattr(owner, attribute)
        is_transposed = name in stacks and bool(owner.is_transposed)
        value: Stack | None = None
        if name in stacks and on_disk:
            value = DiskStack(partial(read_cached, name), is_transposed)
        elif name in stacks and not quantize:
            value = checkpoint.read_quantized(name, is_transposed)
        if value is None:
            value = checkpoint.read(name)
        if value.shape != empty.shape:
            raise UserError(
                f"{name} in {checkpoint.source} is {tuple(value.shape)}; its config says {tuple(empty.shape)}."
            )
        if name in stacks and quantize:
            assert isinstance(value, Tensor), "experts on disk are not quantised"
            value = quantize_stack(value.to(device), quantize, is_transposed)
        if isinstance(value, StoredStack):
            delattr(owner, attribute)
        else:
            wanted = torch.float32 if any(part in name for part in keep_float32) else empty.dtype
            if name not in stacks or value.dtype.itemsize >= wanted.itemsize:
                value = value.to(wanted)
            # The copy lets go of the file, whose mapped pages would otherwise count as this process's memory.
            value = value.to(device, copy=True)
            value = nn.Parameter(value, requires_grad=False) if isinstance(empty, nn.Parameter) else value
        setattr(owner, attribute, value)
    model.tie_weights()
    compat.set_weight_conversions(model, checkpoint.conversions)
    if (checkpoint.folder / "generation_config.json").exists():
        model.generation_config = GenerationConfig.from_pretrained(checkpoint.folder)
    return model.to(device)
