"""Recognises what a row is, and reads it."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from moe_ft.data.conversation import Conversation, Json, Notes, Preference, Rated, Text
from moe_ft.data.layouts import surroundings
from moe_ft.data.layouts.fields import Fields, canonical, is_blank, is_media, listed, mark_of, text_of
from moe_ft.data.layouts.pairs import CHOICES, REQUESTS, read_named_pair, read_pair
from moe_ft.data.layouts.parts import LEARNING_MARKS, TEXT_ONLY, plain_text
from moe_ft.data.layouts.tokenised import read_tokenised
from moe_ft.data.layouts.turns import read_turns
from moe_ft.errors import UserError
from moe_ft.example import Example

Record = Text | Conversation | Preference | Rated | Example
_CONVERSATIONS = ("messages", "conversations", "conversation", "contents", "chat")
# A row is refused if one of these is left over, since the answer may depend on it.
_MEANINGFUL = re.compile(
    "|".join(
        {*REQUESTS, *CHOICES, *surroundings.SYSTEM, *surroundings.HISTORY, *surroundings.CONTEXT}
        - {"user", "human"}  # which may also name a person
        | {*surroundings.REASONING, *surroundings.REJECTED, "tools", "functions", "documents", "premise", "hypothesis"}
        | {r"\w+_(context|reasoning|passage)", r"(source|target|src|tgt)_(text|lang|language)"}
    )
)
# Beside plain text these describe it, and are no answer to it.
_DESCRIPTIVE = re.compile(r"title|topic|subject|domain|(\w+_)?(source|date|time|year|language)")
_NAME_YOURS = (
    "Preference pairs need `chosen` and `rejected`. "
    "Name yours with --text_column, --messages_column, or --prompt_column and --completion_column"
)


@dataclass(frozen=True)
class Columns:
    """Column names for rows that are not in a known layout."""

    text: str | None = None
    prompt: str | None = None
    completion: str | None = None
    messages: str | None = None
    ignore: Sequence[str] = ()

    def __post_init__(self) -> None:
        if bool(self.prompt) != bool(self.completion):
            raise UserError("--prompt_column and --completion_column go together.")

    def named(self) -> dict[str, str]:
        """Each flag that was given, with the column's name as rows are searched for it."""
        kinds = ("text", "prompt", "completion", "messages")
        return {f"--{kind}_column": canonical(getattr(self, kind)) for kind in kinds if getattr(self, kind)}


def recognise(value: Json, columns: Columns, notes: Notes, used_flags: set[str]) -> Record | None:
    """None for a row that is marked as not to be learned. The column flags that apply to it join `used_flags`."""
    if isinstance(value, str):
        return Text(((text_of(value), True),))
    row = Fields(value)
    for name in columns.ignore:
        row.take(canonical(name))
    marks = [name for name in LEARNING_MARKS if name in row and name not in columns.named().values()]
    if not row.take_mark(*(name for name in marks if mark_of(row.peek(name)) is not None)):
        return None
    record = _by_name(row, columns, used_flags)
    is_named = record is not None
    for read in _LAYOUTS:
        if record is None:
            record = read(row)
    if record is None:
        names = ", ".join(name[:40] for name in row.spellings if name)
        raise UserError(
            f"the columns {names} match no known layout. {_NAME_YOURS}. In a table, the header comes first."
        )
    _account_for(row, record, is_named, notes)
    return record


def _by_name(row: Fields, columns: Columns, used_flags: set[str]) -> Record | None:
    named = {flag: name for flag, name in columns.named().items() if name in row}
    if "--messages_column" in named:
        used_flags.add("--messages_column")
        return _conversation(row, named["--messages_column"])
    if {"--prompt_column", "--completion_column"} <= set(named):
        used_flags.update(("--prompt_column", "--completion_column"))
        return read_named_pair(row, named["--prompt_column"], named["--completion_column"])
    if "--text_column" in named:
        used_flags.add("--text_column")
        return _text(row, named["--text_column"])
    return None


def _conversation(row: Fields, name: str) -> Record:
    turns = read_turns(row.take(name), row.padded)
    if len(turns) == 1 and turns[0].is_answer and not (turns[0].calls or turns[0].reasoning or row.left_over()):
        return Text(((turns[0].content, True),))  # ms-swift's form of plain text
    if turns and turns[-1].role != "assistant" and (answer := row.find("completion", "response", "output", "answer")):
        turns = surroundings.as_context(turns) + surroundings.answer_turns(row.take(answer), row.padded)
    return surroundings.complete(turns, row)


def _text(row: Fields, name: str) -> Text:
    return Text(((plain_text(row.take(name), typed_only=True), True),))


def _token_ids(row: Fields) -> Record | None:
    return None if row.peek("input_ids") is None else read_tokenised(row)


def _segments(row: Fields) -> Record | None:
    """Axolotl's rows without a template."""
    if is_blank(row.peek("segments")):
        return None
    segments = [Fields(segment, "a segment") for segment in listed(row.take_json("segments"))]
    return Text(tuple((segment.take_text("text"), segment.take_mark("label")) for segment in segments))


def _openai_preference(row: Fields) -> Record | None:
    """Its `input` holds what is elsewhere the row itself."""
    if not (isinstance(row.peek("input"), dict) and "preferred_output" in row):
        return None
    outputs = {name: row.take(name) for name in ("preferred_output", "non_preferred_output")}
    return _conversation(Fields(row.take("input") | outputs, padded=row.padded), "messages")


def _turns(row: Fields) -> Record | None:
    name = row.find(*_CONVERSATIONS)
    if name is None or (is_blank(row.peek(name)) and row.left_over()):
        return None
    is_prose = isinstance(row.peek(name), str) and not row.peek(name).lstrip().startswith("[")
    return None if is_prose and name not in ("messages", "conversations") else _conversation(row, name)


def _plain_text(row: Fields) -> Record | None:
    return _text(row, "text") if "text" in row else None


def _nothing(row: Fields) -> Record | None:
    return Text(()) if all(is_blank(row.peek(name)) for name in row.spellings) else None


# The first that gives a record reads the row.
_LAYOUTS: tuple[Callable[[Fields], Record | None], ...] = (
    _token_ids,
    _segments,
    _openai_preference,
    _turns,
    read_pair,
    _plain_text,
    _nothing,
)


def is_meaningful(name: str) -> bool:
    return _MEANINGFUL.fullmatch(name) is not None


def _account_for(row: Fields, record: Record, is_named: bool, notes: Notes) -> None:
    left = row.left_over()
    unknown = [name for name in left if not _DESCRIPTIVE.fullmatch(name)]
    if unknown and isinstance(record, Text) and not is_named:
        raise UserError(
            f"beside the text there is {', '.join(f'`{name[:40]}`' for name in unknown)}. To learn the text alone, "
            "pass --text_column text. To learn an answer to it, pass --prompt_column text --completion_column NAME."
        )
    conversation = sft_conversation(record)
    for name, value in left.items():
        if conversation and is_media(name):
            raise UserError(f"the row has `{name}`, and {TEXT_ONLY}")
        if conversation and _repeats(value, conversation):
            continue
        if conversation and is_meaningful(name) and any(turn.is_answer for turn in conversation.turns):
            raise UserError(
                f"the answer may depend on `{name}`, which has no place in this row's layout. Put it into the "
                f"conversation, or pass --ignore_columns {name}."
            )
        notes[f"rows with the column `{name[:40]}`, which is not used"] += 1


def _repeats(value: Json, conversation: Conversation) -> bool:
    """Data sets often keep a turn, or the whole conversation as text, in a column of its own as well."""
    texts = [text for turn in conversation.turns for text in (turn.content, turn.reasoning) if text.strip()]
    copy = surroundings.paragraphs_of(value).strip() if isinstance(value, str | list) else None
    requests = [turn.content.strip() for turn in conversation.turns if turn.role == "user"]
    if copy is None or not requests:
        return False
    if len(copy) > 20:
        is_a_turn = any(copy in text for text in texts)
    else:  # a short text may be part of a turn by chance, so it must be a whole paragraph
        is_a_turn = any(copy in text.strip().split("\n\n") for text in texts)
    return is_a_turn or requests[0] in copy


def is_empty(record: Record) -> bool:
    """Whether a row was blank, or lacks its answer."""
    if isinstance(record, Conversation):
        return not any(turn.is_answer for turn in record.turns)
    return isinstance(record, Text) and not any(text.strip() for text, _ in record.segments)


def sft_conversation(record: Record) -> Conversation | None:
    """The conversation that a record offers to imitate, which is without an answer if that was rated as bad."""
    if isinstance(record, Preference):
        return record.chosen
    if isinstance(record, Rated):
        return record.conversation if record.desirable else replace(record.conversation, turns=())
    return record if isinstance(record, Conversation) else None
