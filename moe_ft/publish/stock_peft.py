"""Loads an adapter in stock PEFT, which by itself only warns when tensors find no place."""

from pathlib import Path

from peft import PeftConfig, PeftModel
from peft.utils import load_peft_weights
from transformers import PreTrainedConfig, PreTrainedModel

from moe_ft.anatomy.classes import ModelClass, published_class, text_class, text_name
from moe_ft.errors import UserError, first_line


def class_of_adapter(folder: str, config: PreTrainedConfig) -> ModelClass | None:
    """A multimodal family's adapter may have been made on its text-only class."""
    is_of_the_whole = any(text_name(key) != key for key in load_peft_weights(folder, device="cpu"))
    return published_class(config) if is_of_the_whole else text_class(config)


def load_whole_adapter(model: PreTrainedModel, folder: Path | str, advice: str) -> PeftModel:
    try:
        adapted = PeftModel(model, PeftConfig.from_pretrained(str(folder)), low_cpu_mem_usage=True)
        result = adapted.load_adapter(folder, "default", torch_device="cpu", low_cpu_mem_usage=True)
    except (ValueError, RuntimeError) as error:
        raise UserError(f"Stock PEFT cannot load this adapter: {first_line(error)} {advice}") from error
    if lost := [*result.missing_keys, *result.unexpected_keys]:
        raise UserError(f"Stock PEFT would load this adapter without {len(lost)} tensors, such as {lost[0]}. {advice}")
    return adapted
