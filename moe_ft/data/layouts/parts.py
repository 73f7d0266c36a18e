"""Content that is a list of parts, as OpenAI, Anthropic, Bedrock and Gemini write it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from moe_ft.data.conversation import Call, Json, Turn
from moe_ft.data.layouts.fields import Fields, text_of
from moe_ft.data.layouts.tools import read_call
from moe_ft.errors import UserError

LEARNING_MARKS = ("weight", "loss", "loss_scale", "train", "training", "trainable")
TEXT_ONLY = "only text is supported, not images, audio, video or files."
_TEXT_TYPES = ("text", "input_text", "output_text", "refusal")
_MEDIA = (
    *("image", "image_url", "input_image", "audio", "audio_url", "input_audio", "video", "video_url"),
    *("file", "input_file", "document", "inline_data", "file_data"),
)


@dataclass(frozen=True)
class Words:
    text: str
    is_reasoning: bool = False
    learn: bool = True


Part = Words | Call | Turn  # a Turn is a tool's result


def read_content(content: Json, padded: bool = False, typed_only: bool = False) -> list[Part]:
    """A list in which no item is a known part is an answer in JSON, such as a list of entities."""
    if isinstance(content, list):
        readers = (_typed,) if typed_only else (_typed, _bedrock, _gemini)
        parts = [_read_part(item, readers, padded) for item in content]
        known = [part for part in parts if part is not None]
        if known and len(known) < len(parts):
            raise UserError(f"a part of the content is of no known kind: {text_of(content[parts.index(None)])[:80]}")
        if known:
            return known
    return [Words(text_of(content))]


def plain_text(content: Json, separator: str = "", typed_only: bool = False) -> str:
    parts = read_content(content, typed_only=typed_only)
    if not all(isinstance(part, Words) and not part.is_reasoning for part in parts):
        raise UserError("calls and reasoning belong in the assistant's turns.")
    return separator.join(part.text for part in parts if isinstance(part, Words))


def _read_part(item: Json, readers: tuple[Callable[[Fields], Part | None], ...], padded: bool) -> Part | None:
    if not isinstance(item, Mapping):
        return None
    present = {key: value for key, value in item.items() if value is not None}
    return next(filter(None, (read(Fields(present, "a part", padded)) for read in readers)), None)


def _typed(part: Fields) -> Part | None:
    """OpenAI, Anthropic and Axolotl."""
    kind = part.take("type")
    if kind in _MEDIA:
        raise UserError(TEXT_ONLY)
    if kind in _TEXT_TYPES and (name := part.find("text", "value", "content", "refusal")):
        return Words(part.take_text(name), learn=part.take_mark(*LEARNING_MARKS))
    if kind in ("thinking", "reasoning"):
        return Words(plain_text(part.take("thinking", "reasoning", "text")), is_reasoning=True)
    if kind == "tool_use":
        return read_call({name: part.take(name) for name in ("id", "name", "input")}, part.padded)
    if kind == "tool_result":
        failure = {"is_error": True} if part.take("is_error") else {}
        return Turn("tool", plain_text(part.take("content")), call_id=part.take("tool_use_id"), extras=failure)
    return None


def _bedrock(part: Fields) -> Part | None:
    if set(part.spellings) == {"text"}:
        return Words(part.take_text("text"))
    if set(part.spellings) == {"json"}:
        return Words(part.take_text("json"))
    if len(part.spellings) == 1 and part.find(*_MEDIA):
        raise UserError(TEXT_ONLY)
    if "tool_use" in part:
        return read_call(part.take("tool_use"), part.padded)
    if "tool_result" in part:
        result = Fields(part.take("tool_result"), "`toolResult`")
        return Turn("tool", plain_text(result.take("content")), call_id=result.take("tool_use_id"))
    if "reasoning_content" in part:
        reasoning = Fields(part.take("reasoning_content"), "`reasoningContent`").take("reasoning_text")
        return Words(Fields(reasoning, "`reasoningText`").take_text("text"), is_reasoning=True)
    return None


def _gemini(part: Fields) -> Part | None:
    if "text" in part and set(part.spellings) <= {"text", "thought", "thought_signature"}:
        return Words(part.take_text("text"), is_reasoning=bool(part.take("thought")))
    if "function_call" in part:
        return read_call(part.take("function_call"), part.padded)
    if "function_response" in part:
        result = Fields(part.take("function_response"), "`functionResponse`")
        return Turn("tool", result.take_text("response"), call_id=result.take("id"), name=result.take("name"))
    return None
