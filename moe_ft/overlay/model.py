"""The module that trainers see: a PeftModel whose adapter is the overlay."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import cast

from peft import LoraConfig, PeftConfig, PeftModelForCausalLM
from torch import Tensor
from transformers import PreTrainedModel
from transformers.trainer import TRAINER_STATE_NAME

from moe_ft import compat
from moe_ft.anatomy.layers import LayerForward, ModelLike, find_layers, owner_of, stock_model, unwrapped
from moe_ft.errors import UserError
from moe_ft.files import PathLike
from moe_ft.overlay.config import OverlayConfig
from moe_ft.overlay.fold import changed_names, folded_state, merged_model
from moe_ft.overlay.hooks import OverlayHooks
from moe_ft.overlay.identity import describe, fingerprint, require_base, samples_of, settings_digest
from moe_ft.overlay.reference import Reference
from moe_ft.overlay.tensors import Overlay
from moe_ft.ranks import is_sharded
from moe_ft.storage.stacks import StoredStack


class OverlayModel(PeftModelForCausalLM):
    """Being a PeftModel makes Trainer and SFTTrainer save, resume and disable the overlay alone."""

    def __init__(self, base: PreTrainedModel, config: OverlayConfig | None = None) -> None:
        has_overlay = any(isinstance(layer.experts.forward, LayerForward) for layer in find_layers(base))
        if has_overlay or hasattr(base, "peft_config"):
            raise UserError("This model already carries an adapter. Merge that first, or load the model again.")
        if config is None:
            config = describe(base)
        else:
            require_base(config, base, samples_of(base))
        super().__init__(base, LoraConfig(target_modules=compat.DUMMY_TARGET_MODULES, task_type="CAUSAL_LM"))
        base.requires_grad_(False)
        self.overlay = Overlay(base, config)
        self.hooks = OverlayHooks(self.overlay)
        self.reference = Reference(self.hooks)
        self.adapter_marks = compat.asks_for_a_reference()
        # PEFT's own tools must not take this for LoRA alone: TRL would send vLLM an adapter that is empty.
        cast(LoraConfig, self.peft_config["default"]).modules_to_save = ["overlay"]
        self._switched, self._merged = ExitStack(), ExitStack()
        self._is_merged = False
        compat.give_vllm_folded_weights()
        self.train(base.training)

    def rebuild(self) -> None:
        self.overlay.rebuild()
        self.hooks.refresh()
        self.reference.forget()

    @contextmanager
    def unmerged(self) -> Iterator[None]:
        was_merged = self._is_merged
        self.unmerge_adapter()
        try:
            yield
        finally:
            if was_merged:
                self.merge_adapter()

    @contextmanager
    def disable_adapter(self) -> Iterator[None]:
        with self.unmerged(), self.hooks.switched("off"):
            yield

    def add_adapter(self, adapter_name: str, peft_config: PeftConfig, *_: object, **__: object) -> None:
        """Only the reference that TRL's trainers ask for. It is copied when they first look at it."""
        if adapter_name != compat.REFERENCE_ADAPTER:
            raise UserError("A model has one overlay. Add pieces to it through MoEAdapter.")
        self.peft_config[adapter_name], self.reference.is_pending = peft_config, True
        compat.give_vllm_folded_weights()

    def set_adapter(self, adapter_name: str, *_: object, **__: object) -> None:
        self._switched.close()
        if adapter_name == compat.REFERENCE_ADAPTER:
            self._switched.enter_context(self.reference.active())

    def save_pretrained(self, save_directory: PathLike, **_: object) -> None:
        """As trainers call it: with the reference, which a resume needs."""
        self.reference.save(save_directory)
        self.overlay.save(save_directory)

    def load_adapter(self, model_id: PathLike, *_: object, **__: object) -> None:
        saved = OverlayConfig.read(model_id)
        if saved.base_fingerprint != self.overlay.config.base_fingerprint:
            require_base(saved, self.overlay.base, samples_of(self.overlay.base))
        for key in ("lora_alpha", "lora_experts", "selected_experts"):  # the rest shows in the tensors' shapes
            if getattr(saved, key) != getattr(self.overlay.config, key):
                raise UserError(f"{model_id} was saved with another {key} than this overlay has.")
        self.overlay.load(model_id)
        self.overlay.config.warmed_up = saved.warmed_up
        if Path(model_id, TRAINER_STATE_NAME).exists():
            self.reference.load(model_id)

    def merge_adapter(self, *_: object, **__: object) -> None:
        """Put folded tensors in the place of the base's, which are kept so that `unmerge_adapter` is exact."""
        if self._is_merged:
            return
        base, changed = self.overlay.base, changed_names(self.overlay)
        self._require_same_experts("merge_adapter() cannot change the model's shape. Use adapter.merge()")
        if is_sharded(base) or any(isinstance(module, StoredStack) for module in base.modules()):
            raise UserError("merge_adapter() cannot write into quantised or sharded weights. Use adapter.merge().")
        for name, folded in dict(folded_state(self.overlay, changed)).items():
            tensor = getattr(*owner_of(base, name))
            self._merged.callback(setattr, tensor, "data", tensor.data)
            tensor.data = folded
        self._merged.enter_context(self.hooks.switched("off"))
        self._is_merged = True

    def unmerge_adapter(self) -> None:
        self._merged.close()
        self._is_merged = False

    def folded_weights(self) -> Iterator[tuple[str, Tensor]]:
        """The trained model's tensors under the base's names, for a server that holds the base."""
        self._require_same_experts("vLLM, which holds the base, cannot take its weights. Use LoRA or use_vllm=False")
        base = self.overlay.base
        stacks = [name for name, module in base.named_modules() if isinstance(module, StoredStack)]
        skipped = (*base.all_tied_weights_keys, *(f"{name}." for name in stacks))
        names = [*(name for name in base.state_dict() if not name.startswith(skipped)), *stacks]
        if self._is_merged:
            return ((name, self.overlay.base_tensor(name)) for name in names)
        return folded_state(self.overlay, names)

    def _require_same_experts(self, otherwise: str) -> None:
        if self.overlay.growth:
            raise UserError(f"This overlay changes the number of experts, so {otherwise}.")

    def merge_and_unload(self, **_: object) -> PreTrainedModel:
        self.unmerge_adapter()
        return merged_model(self.overlay)


def overlay_model_of(model: ModelLike) -> OverlayModel | None:
    """The OverlayModel in an MoEAdapter or a DDP wrapper, if there is one."""
    module = unwrapped(model)
    return module if isinstance(module, OverlayModel) else None


def identity_of(model: ModelLike) -> str:
    """Equal for models whose base computes the same function."""
    wrapped, base = overlay_model_of(model), stock_model(model)
    if wrapped is None:
        weights = fingerprint(samples_of(base))
    else:
        weights = wrapped.overlay.config.base_fingerprint + (wrapped.overlay.config.quantize or "")
    return weights + settings_digest(base.config)
