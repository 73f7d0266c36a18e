"""Writes a LoRA-only overlay as an adapter: `peft` for stock PEFT and vLLM, and `sglang` for SGLang."""

from collections.abc import Iterator
from pathlib import Path

import torch
from peft import LoraConfig
from safetensors.torch import save_file
from torch import Tensor

from moe_ft.anatomy.classes import published_class, text_name, weightless_model
from moe_ft.anatomy.layers import MoELayer
from moe_ft.errors import UserError
from moe_ft.files import share_like_its_folder
from moe_ft.overlay.config import WEIGHTS_FILE
from moe_ft.overlay.hooks import for_all_experts
from moe_ft.overlay.tensors import Overlay
from moe_ft.publish.card import public_base_id
from moe_ft.publish.stock_peft import load_whole_adapter
from moe_ft.storage.checkpoint import Checkpoint

_SGLANG_MODULES = {
    *("q_proj", "k_proj", "v_proj", "qkv_proj", "o_proj", "q_a_proj", "kv_a_proj_with_mqa", "q_b_proj", "kv_b_proj"),
    *("gate_proj", "up_proj", "down_proj", "in_proj", "in_proj_qkvz", "out_proj", "fc1_latent_proj", "fc2_latent_proj"),
}
Named = Iterator[tuple[str, Tensor]]


class Adapter:
    """Without a `checkpoint`, tensors keep the names that they have in the overlay's own base."""

    def __init__(self, overlay: Overlay, checkpoint: Checkpoint | None = None) -> None:
        self.overlay, self.config, self.checkpoint = overlay, overlay.config, checkpoint
        config = self.config
        self.has_token_rows = config.copies == config.frozen == [overlay.head_name] and not config.vocabulary
        is_more = config.selected_experts or config.new_experts or (config.copies and not self.has_token_rows)
        if is_more or not config.lora_rank:
            raise UserError(
                "Only a run that trained LoRA alone, with frozen routers and the base's vocabulary, fits PEFT's "
                "format. Use --format merged."
            )
        self._whole = weightless_model(checkpoint.config, published_class(checkpoint.config)) if checkpoint else None
        self._names = {text_name(name): name for name in (self._whole.state_dict() if self._whole else ())}
        self.layers = [layer for layer in overlay.layers if layer.index in config.lora_experts]

    def _published(self, name: str) -> str:
        return self._names.get(text_name(name), name)

    def _module(self, weight_name: str) -> str:
        return self._published(weight_name).rpartition(".")[0]

    def _experts_key(self, layer: MoELayer) -> str:
        """With the block named as on disk. vLLM passes over a name that it lacks, and PEFT takes either."""
        name = layer.expert_names[1]
        on_disk = self.checkpoint.groups[name].keys[0][0] if self.checkpoint else name
        stem, block, experts = self._module(name).rsplit(".", 2)
        is_renamed = ".block_sparse_moe.experts." in on_disk
        return ".".join([stem, "block_sparse_moe" if is_renamed else block, experts])

    def _linears(self) -> Named:
        for name in self.config.lora_linears:
            for piece in "AB":
                yield f"{self._module(name)}.lora_{piece}.weight", self.overlay.tensor(f"lora_{piece.lower()}", name)

    def _factors(self, layer: MoELayer, name: str) -> list[Tensor]:
        adapted = torch.tensor(self.config.lora_experts[layer.index])
        factors = (self.overlay.tensor(piece, name) for piece in ("lora_a", "lora_b"))
        return [for_all_experts(factor, adapted, layer.num_experts) for factor in factors]

    def _fused_experts(self, layer: MoELayer) -> Named:
        # PEFT wraps the module once for each parameter, so the first ends up innermost.
        for name, path in zip(layer.expert_names[:2], (".base_layer", ""), strict=True):
            a, b = self._factors(layer, name)
            if getattr(layer.experts, "scales_inputs", False):  # PEFT cannot tell that Llama 4's are transposed
                a, b = b.mT, a.mT
            # Expert e has rows e*r:(e+1)*r of A, but columns e::E of B.
            yield f"{self._experts_key(layer)}{path}.lora_A.weight", a.flatten(0, 1)
            yield f"{self._experts_key(layer)}{path}.lora_B.weight", b.permute(1, 2, 0).flatten(1)

    def _separate_experts(self, layer: MoELayer) -> Named:
        (up_a, up_b), down = (self._factors(layer, name) for name in layer.expert_names[:2])
        projections = {"up_proj": [up_a, up_b], "down_proj": down}
        if layer.experts.has_gate:
            gate_b, up_b = up_b.chunk(2, 1) if layer.experts.is_concatenated else (up_b[:, ::2], up_b[:, 1::2])
            projections |= {"gate_proj": [up_a, gate_b], "up_proj": [up_a, up_b]}
        for projection, factors in projections.items():
            for piece, stack in zip("AB", factors, strict=True):
                for expert, tensor in enumerate(stack):
                    yield f"{self._experts_key(layer)}.{expert}.{projection}.lora_{piece}.weight", tensor

    @torch.no_grad()
    def write_for_peft(self, folder: Path, dtype: torch.dtype | None = None) -> None:
        tensors = dict(self._linears()) | {key: t for layer in self.layers for key, t in self._fused_experts(layer)}
        token_ids = None
        if self.has_token_rows:
            head = self.overlay.head_name
            rows, module = self.overlay.tensor("copy", head), self._module(head)
            before = self.checkpoint.read(head) if self.checkpoint else self.overlay.base_tensor(head)
            token_ids = {module: (rows != before.to(rows)).any(1).nonzero()[:, 0].tolist()}
            tensors[f"{module}.token_adapter.trainable_tokens_delta"] = rows[token_ids[module]]
        modules = [self._module(name) for name in self.config.lora_linears]
        parameters = [self._published(name) for layer in self.layers for name in layer.expert_names[:2]]
        self._save(folder, tensors, dtype, modules, parameters, token_ids)
        if self._whole and not token_ids:  # PEFT reads the base's values to set trainable tokens up
            load_whole_adapter(self._whole, folder, "Use --format merged.")

    @torch.no_grad()
    def write_for_sglang(self, folder: Path, dtype: torch.dtype | None = None) -> None:
        tensors = dict(self._linears()) | {key: t for layer in self.layers for key, t in self._separate_experts(layer)}
        modules = sorted({key.split(".")[-3] for key in tensors})
        if unknown := [*(set(modules) - _SGLANG_MODULES), *["fitted output rows"] * self.has_token_rows]:
            raise UserError(
                f"SGLang takes no adapter with {', '.join(sorted(unknown))}. Use --format merged, or train with "
                "--lora_targets experts."
            )
        self._save(folder, tensors, dtype, modules, [], None)

    def _save(
        self,
        folder: Path,
        tensors: dict[str, Tensor],
        dtype: torch.dtype | None,
        modules: list[str],
        parameters: list[str],
        token_ids: dict[str, list[int]] | None,
    ) -> None:
        named = {f"base_model.model.{key}": t.to(dtype or t.dtype).contiguous().clone() for key, t in tensors.items()}
        save_file(named, folder / WEIGHTS_FILE, {"format": "pt"})
        share_like_its_folder(folder / WEIGHTS_FILE)
        LoraConfig(
            r=self.config.lora_rank,
            lora_alpha=self.config.lora_alpha,  # type: ignore[arg-type]  # declared as int, but only ever divided
            target_modules=modules,
            target_parameters=parameters or None,
            trainable_token_indices=token_ids,
            task_type="CAUSAL_LM",
            base_model_name_or_path=public_base_id(self.config),
            revision=self.config.base_revision,
            inference_mode=True,
        ).save_pretrained(str(folder))
