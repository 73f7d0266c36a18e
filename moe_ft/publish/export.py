"""Writes a run as a checkpoint that needs no moe_ft."""

import copy
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedModel

from moe_ft import compat
from moe_ft.anatomy.classes import weightless_model
from moe_ft.errors import UserError
from moe_ft.files import PathLike, atomic, require_unused
from moe_ft.loading import base_checkpoint
from moe_ft.overlay.config import OverlayConfig
from moe_ft.overlay.fold import changed_names, fold
from moe_ft.overlay.identity import require_base, samples_on_disk
from moe_ft.overlay.tensors import Overlay
from moe_ft.progress import say
from moe_ft.publish.adapters import Adapter
from moe_ft.publish.card import is_chained, write_card
from moe_ft.publish.tokenizer import write_tokenizer
from moe_ft.settings import EXPORT_FORMATS
from moe_ft.storage.checkpoint import Checkpoint
from moe_ft.storage.writer import edited_config, write_checkpoint


def export(
    run: PathLike,
    to: PathLike,
    format: str = "merged",
    base: PathLike | None = None,
    dtype: torch.dtype | None = None,
    trust_remote_code: bool = False,
    repo_id: str | None = None,
    revision: str | None = None,
) -> None:
    """`merged` is a stock checkpoint, and the others are adapters. The card's example loads `repo_id` at `revision`."""
    if format not in EXPORT_FORMATS:
        raise UserError(f"The format is one of {', '.join(EXPORT_FORMATS)}; not {format}.")
    require_unused(to)
    config = OverlayConfig.read(run)
    checkpoint = base_checkpoint(run, base, trust_remote_code)
    require_base(config, checkpoint.model, samples_on_disk(checkpoint))
    overlay = Overlay(_skeleton(checkpoint, config), config, torch.device("cpu"))
    overlay.load(run)
    with atomic(to, folder=True) as folder:
        if format == "merged":
            _write_merged(overlay, checkpoint, folder, dtype)
        elif format == "peft":
            Adapter(overlay, checkpoint).write_for_peft(folder, dtype)
        else:
            Adapter(overlay, checkpoint).write_for_sglang(folder, dtype)
        write_tokenizer(Path(run), checkpoint, folder, only_if_changed=format != "merged")
        write_card(Path(run), folder, format, checkpoint, repo_id, revision)
    if format != "merged" and is_chained(config, checkpoint):
        say(f"This adapter is right only on {checkpoint.source}, which an earlier run tuned, and not on the original.")


def _skeleton(checkpoint: Checkpoint, config: OverlayConfig) -> PreTrainedModel:
    if not config.vocabulary:
        return checkpoint.model
    resized = copy.deepcopy(checkpoint.config)
    resized.get_text_config().vocab_size = config.vocabulary
    return weightless_model(resized)


def _write_merged(overlay: Overlay, checkpoint: Checkpoint, folder: Path, dtype: torch.dtype | None) -> None:
    def merged(source: str) -> Tensor:
        tensor = checkpoint.read(source)
        return fold(overlay, source, tensor.float() if dtype == torch.float32 else tensor)

    checkpoint.expert_dtype = dtype or checkpoint.expert_dtype
    changed = changed_names(overlay)
    edits = {name: partial(merged, name) for name in changed}
    for tied, source in checkpoint.model.all_tied_weights_keys.items():
        if tied in checkpoint.groups and source in changed:
            edits[tied] = partial(merged, source)
    growth = overlay.growth
    changes = dict.fromkeys(growth.count_keys, growth.new_count) if growth else {}
    changes |= {"vocab_size": overlay.config.vocabulary} if overlay.config.vocabulary else {}
    config, target = edited_config(checkpoint, changes), growth.weightless(overlay.base) if growth else overlay.base
    compat.set_weight_conversions(target, checkpoint.conversions)
    write_checkpoint(checkpoint, folder, edits, config, target, dtype=dtype)
