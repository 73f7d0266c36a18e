"""Which of transformers' classes a config stands for, and models of that class without weights."""

import copy
from typing import cast

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    PreTrainedConfig,
    PreTrainedModel,
)

from moe_ft import compat
from moe_ft.errors import UserError

ModelClass = type[PreTrainedModel]
_TEXT_PART = "language_model."


def text_class(config: PreTrainedConfig) -> ModelClass | None:
    """The smallest class that writes text. It holds a vision tower only where there is none without."""
    mappings = MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return next((cast(ModelClass, mapping[type(config)]) for mapping in mappings if type(config) in mapping), None)


def published_class(config: PreTrainedConfig) -> ModelClass | None:
    """The class that holds the whole checkpoint."""
    if is_multimodal(config) and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return cast(ModelClass, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)])
    return text_class(config)


def is_multimodal(config: PreTrainedConfig) -> bool:
    return config.get_text_config() is not config


def text_name(name: str) -> str:
    """A tensor's name as the text-only class of its family has it."""
    return name.replace(_TEXT_PART, "")


def text_names(names: list[str]) -> list[str]:
    """Those of a model's tensors that belong to its language model."""
    has_other_parts = any(_TEXT_PART in name for name in names)
    return [name for name in names if not has_other_parts or _TEXT_PART in name or name.startswith("lm_head.")]


def build_model(config: PreTrainedConfig, kind: ModelClass | None = None, **options: object) -> PreTrainedModel:
    """Of the class `kind`, or else the text class. The config is the model's own from here on."""
    kind = kind or text_class(config)
    if kind is None and "AutoModelForCausalLM" in getattr(config, "auto_map", {}):
        # A config of the repository's own class has loaded, so its code is already trusted.
        return AutoModelForCausalLM.from_config(config, trust_remote_code=True, **options)
    if kind is None:
        raise UserError(f"This {config.model_type} model is not a causal language model.")
    takes_the_whole = kind.config_class is not type(config.get_text_config())
    return compat.model_from_config(kind, config if takes_the_whole else config.get_text_config(), **options)


def weightless_model(config: PreTrainedConfig, kind: ModelClass | None = None) -> PreTrainedModel:
    with torch.device("meta"):
        return build_model(copy.deepcopy(config), kind)
