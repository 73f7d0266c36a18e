"""Writes a LoRA-only overlay in the layout that stock PEFT loads."""

from collections.abc import Callable
from pathlib import Path

import torch
from peft import LoraConfig
from safetensors.torch import save_file
from torch import Tensor

from moe_ft.errors import UserError
from moe_ft.overlay.config import WEIGHTS_FILE
from moe_ft.overlay.hooks import for_all_experts
from moe_ft.overlay.tensors import Overlay
from moe_ft.publish.card import public_base_id


@torch.no_grad()
def write_peft_adapter(overlay: Overlay, folder: Path, read_base: Callable[[str], Tensor]) -> None:
    config = overlay.config
    head = overlay.head_name
    has_token_rows = config.copies == config.frozen == [head]
    if (config.copies and not has_token_rows) or config.selected_experts or config.new_experts or not config.lora_rank:
        raise UserError(
            "Only a run that trained LoRA alone, with frozen routers, fits PEFT's format. Use --format merged."
        )
    tensors: dict[str, Tensor] = {}
    parameters = []
    modules = [name.removesuffix(".weight") for name in config.lora_linears]
    for module in modules:
        for piece in "AB":
            tensors[f"{module}.lora_{piece}"] = overlay.tensor(f"lora_{piece.lower()}", f"{module}.weight")
    for layer in (layer for layer in overlay.layers if layer.index in config.lora_experts):
        # PEFT wraps the module once for each parameter, so the first ends up innermost.
        for name, path in zip(layer.expert_names[:2], (".base_layer", ""), strict=True):
            a, b = (overlay.tensor(piece, name) for piece in ("lora_a", "lora_b"))
            adapted = torch.tensor(config.lora_experts[layer.index])
            a, b = (for_all_experts(factor, adapted, layer.num_experts) for factor in (a, b))
            # Expert e has rows e*r:(e+1)*r of A, but columns e::E of B.
            tensors[f"{layer.experts_name}{path}.lora_A"] = a.flatten(0, 1)
            tensors[f"{layer.experts_name}{path}.lora_B"] = b.permute(1, 2, 0).flatten(1)
            parameters.append(name)
    named = {f"{key}.weight": tensor for key, tensor in tensors.items()}
    token_ids = None
    if has_token_rows:
        rows, module = overlay.tensor("copy", head), head.removesuffix(".weight")
        token_ids = {module: (rows != read_base(head).to(rows)).any(1).nonzero()[:, 0].tolist()}
        named[f"{module}.token_adapter.trainable_tokens_delta"] = rows[token_ids[module]]
    save_file(
        {f"base_model.model.{key}": tensor.contiguous() for key, tensor in named.items()},
        folder / WEIGHTS_FILE,
        {"format": "pt"},
    )
    LoraConfig(
        r=config.lora_rank,
        lora_alpha=config.lora_alpha,  # type: ignore[arg-type]  # declared as int, but only ever divided
        target_modules=modules,
        target_parameters=parameters or None,
        trainable_token_indices=token_ids,
        task_type="CAUSAL_LM",
        base_model_name_or_path=public_base_id(config),
        revision=config.base_revision,
        inference_mode=True,
    ).save_pretrained(str(folder))
