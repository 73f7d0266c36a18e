"""Writes a run as a checkpoint that needs no moe_ft."""

from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from moe_ft import compat
from moe_ft.anatomy.growth import weightless_model
from moe_ft.errors import UserError
from moe_ft.files import PathLike, atomic, require_unused
from moe_ft.loading import base_checkpoint
from moe_ft.overlay.config import OverlayConfig
from moe_ft.overlay.fold import changed_names, fold
from moe_ft.overlay.model import digest_of, require_base
from moe_ft.overlay.tensors import Overlay
from moe_ft.publish.card import write_card
from moe_ft.publish.peft_format import write_peft_adapter
from moe_ft.publish.tokenizer import write_tokenizer
from moe_ft.storage.checkpoint import Checkpoint
from moe_ft.storage.stacks import weight_sample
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
    """`merged` is a stock checkpoint and `peft` a stock adapter. The card's example loads `repo_id` at `revision`."""
    if format not in ("merged", "peft"):
        raise UserError(f"The format is merged or peft, not {format}.")
    require_unused(to)
    config = OverlayConfig.read(run)
    checkpoint = base_checkpoint(run, base, trust_remote_code)
    names = [name for name, _ in checkpoint.model.named_parameters()]
    require_base(config, digest_of({name: weight_sample(checkpoint.read(name)) for name in names}))
    overlay = Overlay(checkpoint.model, config, torch.device("cpu"))
    overlay.load(run)
    with atomic(to, folder=True) as folder:
        if format == "peft":
            write_peft_adapter(overlay, folder, checkpoint.read)
        else:
            _write_merged(overlay, checkpoint, folder, dtype)
        write_tokenizer(Path(run), checkpoint, folder, only_if_changed=format == "peft")
        write_card(Path(run), folder, format, checkpoint.folder, repo_id, revision)


def _write_merged(overlay: Overlay, checkpoint: Checkpoint, folder: Path, dtype: torch.dtype | None) -> None:
    def merged(source: str) -> Tensor:
        tensor = checkpoint.read(source)
        return fold(overlay, source, tensor.float() if dtype == torch.float32 else tensor)

    changed = changed_names(overlay)
    edits = {name: partial(merged, name) for name in changed}
    for tied, source in checkpoint.model.all_tied_weights_keys.items():
        if tied in checkpoint.groups and source in changed:
            edits[tied] = partial(merged, source)
    growth = overlay.growth
    config = edited_config(checkpoint, dict.fromkeys(growth.count_keys, growth.new_count) if growth else {})
    target = weightless_model(growth.config(checkpoint.config)) if growth else checkpoint.model
    compat.set_weight_conversions(target, checkpoint.conversions)
    write_checkpoint(checkpoint, folder, edits, config, target, dtype=dtype)
