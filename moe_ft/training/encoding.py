"""Sets up a run's encoder from its flags and its model."""

import copy
from bisect import bisect_left
from collections.abc import Callable
from pathlib import Path

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from moe_ft.data.encoder import TEXT_LENGTH, Encoder, Limit
from moe_ft.data.layouts import Columns
from moe_ft.errors import UserError
from moe_ft.settings import DataSettings

_MOST_POSITIONS = 1 << 20  # for a model that names no limit


def encoder_for(tokenizer: PreTrainedTokenizerBase, settings: DataSettings, limit: Limit | None = None) -> Encoder:
    """The caller's tokenizer keeps its own template."""
    if settings.chat_template:
        tokenizer = copy.copy(getattr(tokenizer, "tokenizer", tokenizer))
        tokenizer.chat_template = _read_template(settings.chat_template)
    columns = Columns(
        settings.text_column,
        settings.prompt_column,
        settings.completion_column,
        settings.messages_column,
        settings.ignore_columns,
    )
    encoder = Encoder(tokenizer, settings.max_length, columns, settings.template_date, limit)
    if settings.chat_template:
        try:
            encoder.load([{"prompt": "Question", "completion": "Answer"}])
        except UserError as error:
            raise UserError(
                f"{settings.chat_template} fails on a question and its answer: {error.__cause__}"
            ) from error
    return encoder


def _read_template(file: str) -> str:
    try:
        template = Path(file).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"--chat_template takes a UTF-8 Jinja file. Cannot read {file}: {error}") from error
    if "messages" not in template or template.lstrip().startswith('{"') or template.lstrip().startswith("{\n"):
        raise UserError(f"{file} is not a chat template: that is Jinja text which reads `messages`.")
    return template


def length_limit(config: PreTrainedConfig, fits_in_memory: Callable[[int], bool] = lambda _: True) -> Limit:
    """The longest example that the model and the memory allow.

    Memory never cuts below the length of a text's pieces: a run that tight is better told which flags make it fit.
    """
    positions = getattr(config.get_text_config(), "max_position_embeddings", None) or _MOST_POSITIONS
    lengths = range(TEXT_LENGTH, positions, 256)  # in steps, so that a little more or less memory changes nothing
    if not lengths or fits_in_memory(positions):
        return Limit(positions, f"the model's {positions} positions")
    fitting = bisect_left(lengths, True, key=lambda length: not fits_in_memory(length))
    tokens = lengths[max(fitting - 1, 0)]
    return Limit(tokens, f"the {tokens} tokens that fit in memory")
