"""A model's files other than its weights, in a folder or on the Hub."""

import hashlib
import json
import re
import tempfile
from pathlib import Path
from typing import Any, TypedDict, cast

from huggingface_hub import constants, hf_hub_download, snapshot_download
from huggingface_hub.errors import HFValidationError
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.repocard import metadata_load
from tqdm.auto import tqdm
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig
from transformers.dynamic_module_utils import get_relative_import_files
from transformers.utils import CHAT_TEMPLATE_DIR, CHAT_TEMPLATE_FILE
from yaml import YAMLError

from moe_ft import compat
from moe_ft.errors import UserError, first_line
from moe_ft.files import PathLike, json_or_none, read_json, write_json

INDEX_FILE, CONFIG_NAME, CARD_FILE = "model.safetensors.index.json", "config.json", "README.md"
PROCESSOR_TEMPLATE = "chat_template.json"
ConfigJson = dict[str, Any]  # the content of a config.json, whose keys differ from family to family
# All that a model needs beside its weights, config and code. Nothing else in the base's folder is copied.
COMPANIONS = (
    *("generation_config.json", "*processor_config.json", "LICENSE*", "NOTICE*", "USE_POLICY*"),
    *("tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "vocab.json", "vocab.txt", "merges.txt"),
    *("tokenizer.model*", "spiece.model", "tiktoken.model", "*.tiktoken", "tekken.json"),
    *("chat_template.*", f"{CHAT_TEMPLATE_DIR}/*.jinja"),
)
_FIND_FAILURES = OSError, ValueError, HFValidationError


class PublishedQuantization(TypedDict, total=False):
    """What moe_ft reads of a config's `quantization_config`."""

    quant_method: str
    weight_block_size: tuple[int, int]


class _Unseen(tqdm):
    def __init__(self, *arguments: object, **options: object) -> None:
        super().__init__(*arguments, **options | {"disable": True})


def config_folder(source: PathLike, revision: str | None = None) -> Path:
    """The folder itself, or the snapshot of a Hub id, which is named after its commit. Only the config is fetched."""
    if Path(source).is_dir():
        return Path(source)
    if str(source).startswith((".", "/", "~")) or Path(source).exists():
        raise UserError(f"{source} is not a model folder.")
    try:
        return Path(hf_hub_download(str(source), CONFIG_NAME, revision=revision)).parent
    except _FIND_FAILURES as error:
        raise UserError(f"Cannot load the model {source}: {first_line(error)}") from error


def commit_of(source: PathLike, folder: Path) -> str | None:
    return None if Path(source).is_dir() else folder.name


def download(source: str, commit: str) -> None:
    """The weights that the index names, whatever they are called, and no other format of them."""
    patterns = [*COMPANIONS, INDEX_FILE, CARD_FILE, "*.py"]
    folder = Path(snapshot_download(source, revision=commit, allow_patterns=patterns, tqdm_class=_Unseen))
    if missing := [name for name in weight_files(folder) if not (folder / name).exists()]:
        snapshot_download(source, revision=commit, allow_patterns=missing)


def weight_files(folder: Path) -> list[str]:
    index = folder / INDEX_FILE
    return sorted(set(read_json(index)["weight_map"].values())) if index.exists() else ["model.safetensors"]


def cached_snapshots(repo_id: str) -> list[Path]:
    """Those that hold weights. The main branch comes first, and then the newest."""
    repo = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=repo_id, repo_type="model"))
    main = [file.read_text() for file in repo.glob("refs/main")]
    folders = sorted(repo.glob("snapshots/*"), key=lambda folder: (folder.name not in main, -folder.stat().st_mtime))
    return [folder for folder in folders if all((folder / name).exists() for name in weight_files(folder))]


def read_config(source: PathLike, revision: str | None = None, trust_remote_code: bool = False) -> PreTrainedConfig:
    """A family that transformers knows is built from transformers' own code, whose experts moe_ft can run."""
    folder = config_folder(source, revision)
    is_known = (json_or_none(folder / CONFIG_NAME) or {}).get("model_type") in CONFIG_MAPPING
    options = {"revision": commit_of(source, folder), "trust_remote_code": trust_remote_code and not is_known}
    try:
        return AutoConfig.from_pretrained(source, **options)
    except _FIND_FAILURES as error:
        raise UserError(f"Cannot load the model {source}: {first_line(error)}{trust_advice(error)}") from error


def config_from(content: ConfigJson, kind: type[PreTrainedConfig] | None = None) -> PreTrainedConfig:
    """Read as a config.json with this content would be."""
    with tempfile.TemporaryDirectory() as folder:
        write_json(Path(folder, CONFIG_NAME), content)
        return kind.from_json_file(Path(folder, CONFIG_NAME)) if kind else read_config(folder)


def trust_advice(error: Exception) -> str:
    return " Pass --trust_remote_code true if you trust it." if "trust_remote_code" in str(error) else ""


def card_metadata(folder: Path) -> dict[str, Any]:
    try:
        return metadata_load(folder / CARD_FILE) or {}
    except OSError, ValueError, YAMLError:
        return {}


def take_quantization(config: PreTrainedConfig, source: PathLike, revision: str | None) -> PublishedQuantization:
    """Remove and return how the checkpoint was published: moe_ft expands FP8 and MXFP4 itself."""
    found = [vars(part).pop("quantization_config", None) for part in (config, config.get_text_config())]
    quantization = dict(found[0] or found[1] or {})
    if quantization and quantization.get("quant_method") not in ("fp8", "mxfp4"):
        raise UserError(_quantization_refusal(quantization, source, revision))
    return cast(PublishedQuantization, quantization)


def _quantization_refusal(quantization: ConfigJson, source: PathLike, revision: str | None) -> str:
    folder = Path(source)
    if not folder.is_dir():
        folder = Path(snapshot_download(str(source), revision=revision, allow_patterns=[CARD_FILE], tqdm_class=_Unseen))
    named = card_metadata(folder).get("base_model") or []
    originals = [name for name in (named if isinstance(named, list) else [named]) if isinstance(name, str)]
    original = f"--model {originals[0]}" if len(originals) == 1 else "the model that it was made from"
    # compressed-tensors gives the width of activations first, and of weights last.
    widths = re.findall(r'"(?:bits|w_bit|num_bits)": (\d+)', json.dumps(quantization, sort_keys=True))
    has_8_bits = quantization.get("load_in_8bit") or (widths and widths[-1] == "8")
    method = quantization.get("quant_method") or ("bitsandbytes" if "load_in_4bit" in quantization else "another tool")
    return (
        f"{source} is quantised with {method}, which moe_ft cannot train. Start from {original} with --quantize "
        f"{'int8' if has_8_bits else 'nf4'}, which shrinks the experts as they load."
    )


def companion_files(folder: Path, with_all_code: bool = False) -> list[str]:
    """In a folder of the user's, other Python files are not the model's: only those that a config names count."""
    files = {file for pattern in COMPANIONS for file in folder.glob(pattern) if file.is_file()}
    named = [(json_or_none(file) or {}).get("auto_map") for file in folder.glob("*config.json")]
    for module in re.findall(r'"(\w+)\.\w+"', json.dumps(named)):
        if (file := folder / f"{module}.py").exists():
            files |= {file, *map(Path, get_relative_import_files(file))}
    files |= set(folder.glob("*.py") if with_all_code else ())
    return sorted(file.relative_to(folder).as_posix() for file in files)


def public_config(folder: Path) -> ConfigJson:
    """config.json, without the paths that transformers may have written into it."""

    def cleaned(part: ConfigJson) -> ConfigJson:
        kept = {key: value for key, value in part.items() if key != compat.NAME_IN_CONFIG_FILE}
        return {key: cleaned(value) if isinstance(value, dict) else value for key, value in kept.items()}

    return cleaned(read_json(folder / CONFIG_NAME))


def template_digest(folder: Path) -> str:
    file = folder / CHAT_TEMPLATE_FILE
    holders = (json_or_none(folder / name) or {} for name in ("tokenizer_config.json", PROCESSOR_TEMPLATE))
    in_settings = next(filter(None, (holder.get("chat_template") for holder in holders)), None)
    if isinstance(in_settings, list):
        in_settings = next((named["template"] for named in in_settings if named["name"] == "default"), None)
    template = file.read_text(encoding="utf-8") if file.exists() else in_settings or ""
    return hashlib.sha256(template.strip().encode()).hexdigest()[:16]
