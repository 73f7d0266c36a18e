"""The tokenizer that an overlay was trained with, and a base whose embeddings were resized for it."""

import hashlib

import torch
from tokenizers import AddedToken
from transformers import PreTrainedTokenizerBase

from moe_ft.errors import UserError
from moe_ft.overlay.config import OverlayConfig
from moe_ft.overlay.identity import vocabulary_names
from moe_ft.overlay.tensors import Overlay

_ROLES = "bos_token", "eos_token", "pad_token"
_TRAITS = "content", "special", "lstrip", "rstrip", "single_word", "normalized"


def _digest(tokenizer: PreTrainedTokenizerBase) -> str:
    added = tokenizer.get_added_vocab()
    tokens = sorted((number, token) for token, number in tokenizer.get_vocab().items() if token not in added)
    return hashlib.sha256(ascii(tokens).encode()).hexdigest()[:16]


def remember_tokenizer(config: OverlayConfig, tokenizer: PreTrainedTokenizerBase) -> None:
    if isinstance(tokenizer.chat_template, str):
        config.chat_template = tokenizer.chat_template
    added = sorted(tokenizer.added_tokens_decoder.items())
    config.added_tokens = [{"id": number} | {key: getattr(token, key) for key in _TRAITS} for number, token in added]
    config.token_digest = _digest(tokenizer)
    config.token_roles = {role: str(token) for role in _ROLES if (token := getattr(tokenizer, role))}


def restore_tokens(config: OverlayConfig, tokenizer: PreTrainedTokenizerBase) -> bool:
    """Give the base's tokenizer the tokens that were added for training. True if that changed it."""
    known = tokenizer.get_added_vocab()
    missing = [token for token in config.added_tokens if token["content"] not in known]
    for token in missing:
        tokenizer.add_tokens([AddedToken(**{key: token[key] for key in _TRAITS})], special_tokens=token["special"])
    has_moved = any(tokenizer.convert_tokens_to_ids(token["content"]) != token["id"] for token in config.added_tokens)
    if has_moved or config.token_digest not in (None, _digest(tokenizer)):
        raise UserError(
            "This run was trained with another tokenizer than its base has now. Name an unchanged base with --base, "
            "or save the right tokenizer into the run's folder with save_pretrained."
        )
    roles = {role: text for role, text in config.token_roles.items() if str(getattr(tokenizer, role)) != text}
    for role, text in roles.items():
        setattr(tokenizer, role, text)
    return bool(missing or roles)


@torch.no_grad()
def fill_new_rows(overlay: Overlay, known_rows: int) -> None:
    """The rows that resizing added to the base are random. With the overlay's, the base is the same at each load."""
    for name in vocabulary_names(overlay.base):
        overlay.base.get_parameter(name)[known_rows:] = overlay.tensor("copy", name)[known_rows:]
