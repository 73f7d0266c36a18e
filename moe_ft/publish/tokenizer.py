"""Gives an export the tokenizer and the chat template that the run was trained with."""

import shutil
from pathlib import Path

from transformers import GenerationConfig
from transformers.utils import CHAT_TEMPLATE_DIR, CHAT_TEMPLATE_FILE

from moe_ft import compat
from moe_ft.data.chat.format import ChatFormat
from moe_ft.files import read_json, write_json
from moe_ft.loading import load_tokenizer
from moe_ft.overlay.config import OverlayConfig
from moe_ft.storage.checkpoint import Checkpoint
from moe_ft.storage.writer import COMPANIONS


def write_tokenizer(run: Path, base: Checkpoint, folder: Path, only_if_changed: bool) -> None:
    saved = run / CHAT_TEMPLATE_FILE
    template = saved.read_text(encoding="utf-8") if saved.exists() else OverlayConfig.read(run).chat_template
    tokenizer = load_tokenizer(base.folder, trust_remote_code=base.trust_remote_code) if template else None
    is_changed = tokenizer is not None and template != tokenizer.chat_template
    if only_if_changed and not is_changed:
        return
    for source in (base.folder, run):  # a tokenizer that was saved with the run wins
        for file in (file for pattern in COMPANIONS for file in source.glob(pattern)):
            shutil.copyfile(file, folder / file.name)
    # The base's named templates, such as `tool_use`, would be chosen over the one that was trained.
    for named in ((run if is_changed else base.folder) / CHAT_TEMPLATE_DIR).glob("*.jinja"):
        (folder / CHAT_TEMPLATE_DIR).mkdir(exist_ok=True)
        shutil.copyfile(named, folder / CHAT_TEMPLATE_DIR / named.name)
    if template and tokenizer is not None and is_changed:
        tokenizer.chat_template = template
        _replace_template(folder, template)
        _stop_where_answers_end(folder, base, ChatFormat(tokenizer))


def _replace_template(folder: Path, template: str) -> None:
    """Some loaders prefer the older places of a template, so those are emptied."""
    (folder / CHAT_TEMPLATE_FILE).write_text(template, encoding="utf-8")
    (folder / "chat_template.json").unlink(missing_ok=True)
    settings = folder / "tokenizer_config.json"
    if settings.exists():
        write_json(settings, {key: value for key, value in read_json(settings).items() if key != "chat_template"}, 2)


def _stop_where_answers_end(folder: Path, base: Checkpoint, chat: ChatFormat) -> None:
    has_own = (folder / "generation_config.json").exists()
    settings = GenerationConfig.from_pretrained(folder) if has_own else GenerationConfig.from_model_config(base.config)
    written = read_json(folder / "generation_config.json") if has_own else settings.to_diff_dict()
    written.pop(compat.MADE_FROM_MODEL_CONFIG, None)  # or transformers would take the model config's end token instead
    write_json(folder / "generation_config.json", written | {"eos_token_id": sorted(chat.stop_tokens(settings))}, 2)
