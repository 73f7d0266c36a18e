"""The declarative description of an overlay, as saved in adapter_config.json."""

from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from moe_ft.errors import UserError
from moe_ft.files import PathLike, read_json

FORMAT_VERSION = 2  # a field that an earlier version lacks takes its default
CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
# Unknown to PEFT on purpose: it refuses the folder, where it would otherwise load it without the experts.
PEFT_TYPE = "MOE_FT_OVERLAY"


@dataclass
class OverlayConfig:
    base_model: str = ""
    base_revision: str | None = None
    base_fingerprint: str = ""
    base_config: dict[str, Any] | None = None  # its config.json
    base_template: str | None = None  # a digest of its chat template
    quantize: str | None = None
    lora_rank: int = 0
    lora_alpha: float = 0.0
    lora_linears: list[str] = field(default_factory=list)  # weight names
    lora_experts: dict[int, list[int]] = field(default_factory=dict)  # layer -> experts
    selected_experts: dict[int, list[int]] = field(default_factory=dict)
    copies: list[str] = field(default_factory=list)  # tensors outside the experts that are replaced whole
    frozen: list[str] = field(default_factory=list)  # copies that keep what they learned, and train no further
    new_experts: int = 0
    plugin_layers: list[int] = field(default_factory=list)  # elsewhere, new experts are empty and dormant
    warmed_up: bool = False
    chat_template: str | None = None  # the one that it was trained with
    added_tokens: list[dict[str, Any]] = field(default_factory=list)  # of the tokenizer that it was trained with
    token_digest: str | None = None  # of its other tokens
    token_roles: dict[str, str] = field(default_factory=dict)  # such as eos_token
    vocabulary: int | None = None  # rows of the embeddings, if they were resized; they are then among the copies

    def to_dict(self) -> dict[str, object]:
        return {"peft_type": PEFT_TYPE, "format_version": FORMAT_VERSION, **asdict(self)}

    @classmethod
    def read(cls, folder: PathLike) -> OverlayConfig:
        if not is_overlay(folder):
            raise UserError(f"{folder} is not a finished moe_ft run: it has no {CONFIG_FILE} of type {PEFT_TYPE}.")
        saved = read_json(Path(folder, CONFIG_FILE))
        if saved["format_version"] > FORMAT_VERSION:
            raise UserError(
                f"{folder} has format version {saved['format_version']}, and this moe_ft reads up to "
                f"{FORMAT_VERSION}. Upgrade moe_ft."
            )
        config = cls(**{item.name: saved[item.name] for item in fields(cls) if item.name in saved})
        config.lora_experts = {int(layer): ids for layer, ids in config.lora_experts.items()}
        config.selected_experts = {int(layer): ids for layer, ids in config.selected_experts.items()}
        return config

    def base_location(self, folder: PathLike) -> str:
        """The base's Hub id or folder. A base kept inside a run is named relative to the run, so both can move."""
        if not self.base_model.startswith("./"):
            return self.base_model
        inside = Path(folder, self.base_model)
        return str(inside if inside.exists() else Path(folder).absolute().parent / self.base_model)


def is_overlay(folder: PathLike) -> bool:
    path = Path(folder, CONFIG_FILE)
    return path.is_file() and read_json(path).get("peft_type") == PEFT_TYPE


def absolute_source(source: str) -> str:
    """A Hub id as it is, and a folder in a form that works from any directory."""
    return str(Path(source).absolute()) if source and Path(source).is_dir() else source
