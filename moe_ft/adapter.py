"""MoEAdapter: the public face of a wrapped model."""

import tempfile
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Unpack

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from moe_ft.anatomy.layers import LayerSpec, MoELayer
from moe_ft.data.encoder import Encoder
from moe_ft.data.sources import Source
from moe_ft.engine.runner import Runner
from moe_ft.errors import UserError
from moe_ft.example import take_tokens
from moe_ft.files import PathLike
from moe_ft.loading import TrainedOptions, as_trained, load_tokenizer, load_trained
from moe_ft.methods import presets
from moe_ft.overlay.config import OverlayConfig
from moe_ft.overlay.fold import merged_model
from moe_ft.overlay.model import OverlayModel
from moe_ft.overlay.tensors import Overlay
from moe_ft.progress import phases
from moe_ft.publish import hub
from moe_ft.report.schema import WarmUpFigures
from moe_ft.retention.job import Job
from moe_ft.routing.usage import PROFILE_TOKENS, measure_usage
from moe_ft.settings import WARM_UP_STEPS, RetentionSettings
from moe_ft.training.prepare import expected_work, warm_up_early


class MoEAdapter:
    """Wraps a transformers MoE causal LM, whose weights it freezes and never changes.

    `model` is what to train and generate with. Each method adds a piece to the overlay, and they combine.
    """

    def __init__(self, model: PreTrainedModel | OverlayModel) -> None:
        self.model = model if isinstance(model, OverlayModel) else OverlayModel(model)

    @property
    def config(self) -> OverlayConfig:
        return self.model.overlay.config

    @property
    def layers(self) -> list[MoELayer]:
        return self.model.overlay.layers

    @property
    def trainable_parameters(self) -> int:
        return sum(tensor.numel() for tensor in self.model.parameters() if tensor.requires_grad)

    def _overlay_to_edit(self) -> Overlay:
        self.model.unmerge_adapter()  # or new pieces would start from folded weights
        return self.model.overlay

    def _rebuilt(self) -> MoEAdapter:
        self.model.rebuild()
        return self

    def freeze_routers(self, layers: LayerSpec = None) -> MoEAdapter:
        """The default. A router that has already trained keeps what it learned."""
        presets.set_routers(self._overlay_to_edit(), layers, train=False)
        return self._rebuilt()

    def unfreeze_routers(self, layers: LayerSpec = None) -> MoEAdapter:
        presets.set_routers(self._overlay_to_edit(), layers, train=True)
        return self._rebuilt()

    def add_lora(
        self,
        rank: int = 8,
        alpha: float | None = None,
        targets: Iterable[str] = presets.DEFAULT_LORA_TARGETS,
        experts: presets.ExpertChoice | None = None,
        layers: LayerSpec = None,
    ) -> MoEAdapter:
        """`experts` limits the routed experts that are adapted, for example to `busiest_experts(data)`."""
        presets.add_lora(self._overlay_to_edit(), rank, alpha or 2 * rank, targets, experts, layers)
        return self._rebuilt()

    def add_experts(self, count: int | None = None, layers: LayerSpec = None) -> MoEAdapter:
        """Add dormant experts to every layer; those in `layers` will train. `warm_up` connects them.

        By default there are 2, or more to make the total a multiple of 4, as servers need.
        """
        presets.add_experts(self._overlay_to_edit(), count, layers)
        return self._rebuilt()

    def busiest_experts(
        self, data: Source, tokenizer: PreTrainedTokenizerBase | None = None, top_p: float = 0.2, score: str = "picks"
    ) -> dict[int, list[int]]:
        """In each layer, the experts that make up `top_p` of the `picks` or of the `gate` weight on `data`."""
        sample = take_tokens(self._encoder(tokenizer).load(data).shuffled(), PROFILE_TOKENS)
        return presets.top_experts(self.layers, measure_usage(Runner.base_of(self.model), sample).by(score), top_p)

    def select_experts(
        self,
        data: Source | None = None,
        tokenizer: PreTrainedTokenizerBase | None = None,
        top_p: float = 0.2,
        score: str = "picks",
        experts: presets.ExpertChoice | None = None,
        layers: LayerSpec = None,
    ) -> MoEAdapter:
        """Train in full the busiest experts on `data`, or the given `experts` ({layer: [ids]})."""
        if data is not None and experts is None:
            experts = self.busiest_experts(data, tokenizer, top_p, score)
        elif data is not None or experts is None:
            raise UserError("select_experts takes either data to profile or a list of experts.")
        presets.select_experts(self._overlay_to_edit(), experts, layers)
        return self._rebuilt()

    def train_layers(self, layers: LayerSpec = "last:2") -> MoEAdapter:
        """Train all of some layers, apart from their routers."""
        presets.train_layers(self._overlay_to_edit(), layers)
        return self._rebuilt()

    def train_everything(self) -> MoEAdapter:
        """Full fine-tuning, apart from the routers."""
        presets.train_layers(self._overlay_to_edit(), None, whole_model=True)
        return self._rebuilt()

    def train_shared_experts(self, layers: LayerSpec = None) -> MoEAdapter:
        presets.train_shared_experts(self._overlay_to_edit(), layers)
        return self._rebuilt()

    def _encoder(self, tokenizer: PreTrainedTokenizerBase | None) -> Encoder:
        if tokenizer is None:
            tokenizer = as_trained(load_tokenizer(self.config.base_model, self.config.base_revision), self.config)
        return Encoder(tokenizer)

    def warm_up(
        self,
        dataset: Source,
        tokenizer: PreTrainedTokenizerBase | None = None,
        replay: Source | None = RetentionSettings.replay,
        replay_tokens: int | None = None,
        tokens: int = RetentionSettings.warm_up_tokens,
        steps: Sequence[str] = WARM_UP_STEPS,
    ) -> WarmUpFigures:
        """Connect the plug-in experts, and return each step's figures. `replay` is "self", None, or data to add.

        A trainer whose run needs other replay repeats the warm-up on that.
        """
        if not self.config.new_experts:
            raise UserError("There is nothing to warm up. Call add_experts first.")
        encoder = self._encoder(tokenizer)
        keyword = replay if isinstance(replay, str) and replay in ("self", "none") else None
        settings = RetentionSettings(
            "none" if replay is None or keyword == "none" else "self",
            replay_tokens,
            warm_up="+".join(steps) or "none",
            warm_up_tokens=tokens,
        )
        settings.check()
        sources = [] if replay is None or keyword else [encoder.load(replay)]
        job = Job(encoder.load(dataset), encoder)
        with phases(expected_work(job, settings, warms_up=True)):
            return warm_up_early(self.model, job, settings, sources)

    def disabled(self) -> AbstractContextManager[None]:
        """Inside this block, `model` is exactly the base model."""
        return self.model.disable_adapter()

    def save_pretrained(self, folder: PathLike) -> None:
        self.model.overlay.save(folder)

    @classmethod
    def from_pretrained(
        cls,
        run: PathLike,
        base: PreTrainedModel | PathLike | None = None,
        revision: str | None = None,
        **load_options: Unpack[TrainedOptions],
    ) -> MoEAdapter:
        """Load a run folder or a Hub id. `base` is a model, or a place to find it other than the recorded one."""
        return cls(load_trained(hub.fetch_overlay(run, revision), base, **load_options))

    def merge(self) -> PreTrainedModel:
        """A stock transformers model with the overlay folded in. This adapter stays usable."""
        with self.model.unmerged():
            return merged_model(self.model.overlay)

    def push_to_hub(
        self,
        repo_id: str,
        format: str = "merged",
        private: bool = True,
        token: str | None = None,
        revision: str | None = None,
    ) -> str:
        """Publish the `merged` model, a `peft` adapter or the `overlay`, with a model card. Returns the URL.

        `revision` is a branch, which is created if need be. A public repository takes `private=False`.
        """
        with tempfile.TemporaryDirectory() as folder:
            self.save_pretrained(folder)
            return hub.push(folder, hub.Destination(repo_id, revision, private, token), format)
