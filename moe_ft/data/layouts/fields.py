"""Keeps account of a row's fields, so that none is passed over in silence."""

import ast
import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache

from moe_ft.data.conversation import Json
from moe_ft.errors import UserError

_METADATA = re.compile(
    r"|unnamed:_\d+|__index_level_\d+__|#|no\.?|row|meta|metadata|split|dump|channel|author|annotator|tags|lang|language"
    r"|subset|difficulty|created|updated|schema_version|parallel_tool_calls|cache_control|annotations"
    r"|(.*_)?(id|ids|uid|uuid|idx|index|hash|dataset|url|link|path|file|filename|timestamp|at"
    r"|licen[cs]e|version|model|generator|count|length|tokens|score|set_name)"
)
_MEDIA = re.compile(r"(image|img|photo|picture|audio|video)s?(_(path|url|file|filename|name)s?)?")
_MARKS = {"true": True, "yes": True, "1": True, "1.0": True, "false": False, "no": False, "0": False, "0.0": False}


class Padded(dict[str, Json]):
    """A row from Arrow, which gives every nested object the keys of all the others, filled with nulls."""


@lru_cache(maxsize=4096)
def canonical(name: object) -> str:
    """`systemInstruction`, `System instruction` and `system_instruction` are one name."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[\s-]+", "_", str(name).strip()).lower()


@lru_cache(maxsize=4096)
def is_metadata(name: str) -> bool:
    return _METADATA.fullmatch(name) is not None and not is_media(name)


def is_media(name: str) -> bool:
    return _MEDIA.fullmatch(name) is not None


def is_missing(value: Json) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def is_blank(value: Json) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return is_missing(value) or (isinstance(value, list | dict) and not value)


class Fields:
    """The fields of a row, a turn or a part. Whatever is not taken is left over."""

    def __init__(self, value: Json, what: str = "a row", padded: bool = False) -> None:
        if not isinstance(value, Mapping):
            raise UserError(f"{what} must be an object with named fields, not {type(value).__name__}.")
        self.padded = padded or isinstance(value, Padded)
        self._left: dict[str, Json] = {}
        self.spellings: dict[str, str] = {}
        for key, inner in value.items():
            name = canonical(key)
            if is_blank(self._left.get(name)):
                self._left[name], self.spellings[name] = inner, key
            elif name and not is_blank(inner):
                raise UserError(f"{what} has both `{self.spellings[name]}` and `{key}`. Keep one.")

    def __contains__(self, name: str) -> bool:
        return name in self._left

    def peek(self, name: str) -> Json:
        return self._left.get(name)

    def find(self, *names: str) -> str | None:
        """The first of `names` that holds something, or else the first that is there at all."""
        present = [name for name in names if name in self._left]
        if len(present) > 1:
            present.sort(key=lambda name: is_blank(self._left[name]))
        return present[0] if present else None

    def take(self, *names: str) -> Json:
        """The value of the field that `find` gives, or None."""
        name = self.find(*names)
        value = None if name is None else self._left.pop(name)
        return None if is_missing(value) else value

    def take_text(self, *names: str) -> str:
        return text_of(self.take(*names))

    def take_json(self, *names: str) -> Json:
        name = self.find(*names)
        return decoded(self.take(*names), f"`{name}`")

    def take_mark(self, *names: str) -> bool:
        """False if one of these fields says not to learn."""
        marks = []
        for name in names:
            if name in self._left and not is_blank(value := self.take(name)):
                if mark_of(value) is None:
                    raise UserError(f"`{name}` is {value!r}. Only 0 or 1, or true or false, can be honoured.")
                marks.append(mark_of(value))
        return all(marks)

    def left_over(self) -> dict[str, Json]:
        return {name: value for name, value in self._left.items() if not (is_blank(value) or is_metadata(name))}


def mark_of(value: Json) -> bool | None:
    return _MARKS.get(str(value).strip().lower())


def text_of(value: Json) -> str:
    """Anything other than a string is written as JSON."""
    if is_missing(value):
        return ""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=_plain_value)
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError as error:
        raise UserError("the text holds half of a Unicode surrogate pair.") from error
    return text


def _plain_value(value: object) -> object:
    if isinstance(value, bytes):
        raise UserError("only text is supported, not binary data such as images or audio.")
    return value.tolist() if hasattr(value, "tolist") else str(value)


def decoded(value: Json, what: str) -> Json:
    """Tables and some data sets keep nested values as JSON text. A blank gives None."""
    if is_blank(value):
        return None
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except json.JSONDecodeError as error:
        if value.lstrip().startswith(("[", "{")):  # pandas writes a nested value to a CSV as Python does
            with suppress(ValueError, SyntaxError, TypeError):
                return ast.literal_eval(value.strip())
        raise UserError(f"{what} is not valid JSON ({error.msg}).") from error


def listed(value: Json) -> list[Json]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def without_nulls(value: Json, keep: tuple[str, ...] = ()) -> Json:
    if isinstance(value, Mapping):
        return {key: without_nulls(inner, keep) for key, inner in value.items() if inner is not None or key in keep}
    return [without_nulls(inner, keep) for inner in value] if isinstance(value, list) else value
