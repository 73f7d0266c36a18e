"""Gives an export the tokenizer and the chat template that the run was trained with."""

from pathlib import Path

from transformers import GenerationConfig
from transformers.utils import CHAT_TEMPLATE_DIR, CHAT_TEMPLATE_FILE

from moe_ft import compat
from moe_ft.data.chat.format import ChatFormat
from moe_ft.files import read_json, remove, write_json
from moe_ft.loading import load_tokenizer
from moe_ft.overlay.config import OverlayConfig
from moe_ft.overlay.vocabulary import restore_tokens
from moe_ft.storage.checkpoint import Checkpoint
from moe_ft.storage.repository import PROCESSOR_TEMPLATE
from moe_ft.storage.writer import copy_companions


def write_tokenizer(run: Path, base: Checkpoint, folder: Path, only_if_changed: bool) -> None:
    config, saved = OverlayConfig.read(run), run / CHAT_TEMPLATE_FILE
    template = saved.read_text(encoding="utf-8") if saved.exists() else config.chat_template
    has_own = (run / "tokenizer_config.json").exists()  # a tokenizer that was saved with the run wins
    if not (template or config.added_tokens):
        tokenizer, has_new_tokens = None, False
    else:
        tokenizer = load_tokenizer(base.folder, trust_remote_code=base.trust_remote_code)
        has_new_tokens = not has_own and restore_tokens(config, tokenizer)
    has_new_template = tokenizer is not None and bool(template) and template != tokenizer.chat_template
    if only_if_changed and not (has_new_template or has_new_tokens or has_own):
        return
    copy_companions(base.folder, folder)
    if tokenizer is not None and has_new_tokens:
        tokenizer.save_pretrained(folder)
    if has_new_template or has_new_tokens:
        remove(folder / "tekken.json")  # Mistral's own tokenizer file, which some loaders would choose instead
    if has_new_template:
        remove(folder / CHAT_TEMPLATE_DIR)  # and so with the base's named templates, such as `tool_use`
    copy_companions(run, folder)
    if template and has_new_template:
        _replace_template(folder, template)
    if has_new_template or has_new_tokens:
        served = load_tokenizer(folder, trust_remote_code=base.trust_remote_code)
        _stop_where_answers_end(folder, base, ChatFormat(served))


def _replace_template(folder: Path, template: str) -> None:
    """Some loaders prefer the older places of a template, so those are emptied."""
    (folder / CHAT_TEMPLATE_FILE).write_text(template, encoding="utf-8")
    (folder / PROCESSOR_TEMPLATE).unlink(missing_ok=True)
    settings = folder / "tokenizer_config.json"
    if settings.exists():
        write_json(settings, {key: value for key, value in read_json(settings).items() if key != "chat_template"}, 2)


def _stop_where_answers_end(folder: Path, base: Checkpoint, chat: ChatFormat) -> None:
    has_own = (folder / "generation_config.json").exists()
    settings = GenerationConfig.from_pretrained(folder) if has_own else GenerationConfig.from_model_config(base.config)
    written = read_json(folder / "generation_config.json") if has_own else settings.to_diff_dict()
    written.pop(compat.MADE_FROM_MODEL_CONFIG, None)  # or transformers would take the model config's end token instead
    write_json(folder / "generation_config.json", written | {"eos_token_id": sorted(chat.stop_tokens(settings))}, 2)
