"""What every reshape shares: its input and data, and writing and checking its result."""

import os
from collections.abc import Collection, Iterable
from functools import cached_property

from transformers import PreTrainedConfig, PreTrainedModel

from moe_ft import compat
from moe_ft.anatomy.classes import weightless_model
from moe_ft.data.encoder import Encoder, Limit
from moe_ft.data.sources import Source
from moe_ft.errors import UserError
from moe_ft.evaluation.drift import kl_to_checkpoint, suite_sample
from moe_ft.example import Example, take_tokens
from moe_ft.files import PathLike, atomic, require_unused
from moe_ft.loading import load_model, load_tokenizer
from moe_ft.overlay.config import is_overlay
from moe_ft.storage.checkpoint import Checkpoint
from moe_ft.storage.repository import ConfigJson, config_from
from moe_ft.storage.writer import Edits, write_checkpoint

Sources = Source | tuple[Source, ...] | None
Figures = dict[str, float]
DEFAULT_TOKENS = 4096
_MAX_LENGTH = 512  # so that a small budget still covers many rows
_SAME_FUNCTION_KL = 0.01  # well above bfloat16 rounding


class Job:
    """Each source gives an equal share of `tokens` to fit on, and half as many from other rows to measure on."""

    def __init__(self, model: PathLike, to: PathLike, data: Sources, tokens: int) -> None:
        require_unused(to)
        if is_overlay(model):
            raise UserError(f"{model} is a run. Make a checkpoint of it with `moe-ft export` first.")
        if tokens < 16:
            raise UserError(f"--tokens must be at least 16, not {tokens}.")
        self.source, self.to = Checkpoint(model), to
        self.family: str = self.source.config.model_type
        self.text_config = self.source.config.get_text_config()
        encoder = Encoder(
            load_tokenizer(self.source.folder), limit=Limit(_MAX_LENGTH, f"the {_MAX_LENGTH} tokens that reshape reads")
        )
        self.domains: list[list[Example]] = []
        self.held_out: list[Example] = []
        sources = _sources(data)
        for source in sources:
            examples, share = encoder.load(source), tokens // len(sources)
            rest, held = examples.hold_out(max(len(examples) // 3, 1))
            if not len(rest):
                raise UserError("--data needs at least two distinct rows: some to fit on, and others to measure on.")
            self.domains.append(take_tokens(rest.shuffled(), share))
            self.held_out += take_tokens(held.shuffled(), share // 2)
        self.held_out = self.held_out or suite_sample(encoder, tokens // 4)

    @cached_property
    def model(self) -> PreTrainedModel:
        return load_model(self.source, experts_on_disk=True)

    def fitting_data(self) -> list[Example]:
        if not self.domains:
            raise UserError("This reshape is fitted to text. Pass --data with a sample of what the model must keep.")
        return [example for examples in self.domains for example in examples]

    def target(self, config: ConfigJson) -> PreTrainedModel:
        """A weightless model of the result."""
        target = weightless_model(config_from(config))
        if config["model_type"] == self.family:
            compat.set_weight_conversions(target, self.source.conversions)
        return target

    def changed_shapes(self, target: PreTrainedModel) -> list[str]:
        old = {name: tensor.shape for name, tensor in self.source.model.state_dict().items()}
        return [name for name, tensor in target.state_dict().items() if old.get(name) != tensor.shape]

    def finish(self, config: ConfigJson, edits: Edits, same_function: bool, dropped: Collection[str] = ()) -> Figures:
        target = self.target(config)
        if others := [name for name in self.changed_shapes(target) if name not in edits]:
            raise UserError(f"The config of {self.family} cannot express this shape without also changing {others[0]}.")
        with atomic(self.to, folder=True) as folder:
            write_checkpoint(self.source, folder, edits, config, target, dropped)
            kl = kl_to_checkpoint(self.model, folder, self.held_out)
            if same_function and not kl <= _SAME_FUNCTION_KL:
                raise UserError(f"{self.family} cannot keep its predictions in this shape: the KL would be {kl:.3g}.")
        return {
            "parameters_before": self.source.model.num_parameters(),
            "parameters_after": target.num_parameters(),
            "kl": kl,
        }


def _sources(data: Sources) -> list[Source]:
    if data is None:
        return []
    if isinstance(data, tuple):
        return list(data)
    if isinstance(data, list) and all(isinstance(item, os.PathLike) for item in data):
        return list(data)
    return [data]  # any other list is rows


def first_key(config: PreTrainedConfig, keys: Iterable[str]) -> str | None:
    return next((key for key in keys if vars(config).get(key) is not None), None)
