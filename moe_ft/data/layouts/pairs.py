"""A request and its answer in two columns: Alpaca, question and answer, labelled text, multiple choice."""

import re
from string import ascii_uppercase

from moe_ft.data.conversation import Conversation, Json, Preference, Rated, Turn
from moe_ft.data.layouts.fields import Fields, decoded, is_blank, text_of
from moe_ft.data.layouts.parts import plain_text
from moe_ft.data.layouts.surroundings import CHOSEN, answer_turns, as_context, complete, paragraphs_of
from moe_ft.data.layouts.turns import are_turns, read_turns, spelled_turns
from moe_ft.errors import UserError

REQUESTS = ("instruction", "prompt", "question", "query", "problem", "input", "inputs", "user", "human")
CHOICES = ("choices", "options")
_ANSWERS = (
    *("completion", "output", "response", "answer", "solution", "answers", "answer_key"),
    *("outputs", "target", "targets", "assistant"),
)
_LABELS = ("label", "labels", "category", "intent", "sentiment", "class")
# Where a row has several of each, these go together.
_USUAL_PAIRS = (
    *(("instruction", "output"), ("instruction", "response"), ("prompt", "completion"), ("prompt", "response")),
    *(("question", "answer"), ("input", "output"), ("problem", "solution"), ("text", "label_text")),
)
_CHOICE_COLUMN = re.compile(r"(?:(?:option|choice)_?|op)?([a-j])|(?:option|choice|sol|ending)_?(\d+)")


def read_pair(row: Fields) -> Conversation | Preference | Rated | None:
    """None if the row has no such columns."""
    usual = [(request, answer) for request, answer in _USUAL_PAIRS if request in row and answer in row]
    if usual:
        # In a file of mixed layouts, every row has every column.
        filled = [(request, answer) for request, answer in usual if not is_blank(row.peek(request))]
        request, answer = (filled or usual)[0]
        if answer == "label_text":
            row.take("label")  # its number
        return read_named_pair(row, request, answer)
    found = row.find(*REQUESTS, "text")
    if row.find(*CHOSEN):
        return complete(_request_turns(row, found, [], "") if found else [], row)
    answers = [name for name in _ANSWERS if name in row] or [name for name in _LABELS if name in row]
    return read_named_pair(row, found, answers[0]) if found and len(answers) == 1 else None


def read_named_pair(row: Fields, request: str, answer: str) -> Conversation | Preference | Rated:
    value, is_pair = row.take(answer), not are_turns(spelled_turns(row.peek(request)))
    choices = _choices(row)
    if answer == "answers":
        value = _first_accepted(value)
    if choices and text_of(value).isdecimal() and not any(text_of(value) in choice for choice in choices):
        raise UserError(
            f"`{answer}` is the number {value}, and the choices may count from 0 or from 1. Give the choice's letter "
            "or its text."
        )
    lines = [": ".join(filter(None, choice)) for choice in choices]
    turns = _request_turns(row, request, lines, text_of(value))
    return complete(turns + answer_turns(value, row.padded) if turns else [], row, is_pair)


def _first_accepted(answers: Json) -> Json:
    """Of SQuAD's `answers`, any of which is right."""
    if isinstance(answers, str) and answers.startswith(("[", "{")):
        answers = decoded(answers, "`answers`")
    if isinstance(answers, dict) and "text" in answers:
        answers = answers["text"]
    return next(iter(answers), None) if isinstance(answers, list) else answers


def _request_turns(row: Fields, name: str, choices: list[str], answer: str) -> list[Turn]:
    value = spelled_turns(row.take(name))
    if are_turns(value):
        return as_context(read_turns(value, row.padded))
    main = plain_text(value, typed_only=True)

    passage = row.peek("text")
    if isinstance(passage, str) and main.strip() and main in passage and answer not in passage.partition(main)[2]:
        main = row.take_text("text")  # it holds the request and more, but is no copy of the whole row

    def repeats_request(text: str) -> bool:
        return bool(main.strip()) and (main.strip() in text or text.strip() in main)

    def others(*names: str) -> list[str]:
        """A column that holds the request again, as in a formatted copy of the row, adds nothing."""
        texts = (paragraphs_of(row.take(other)) for other in names if other in row)
        return [text for text in texts if not repeats_request(text)]

    before, after = others("instruction", "prompt", "text"), others("question", "query", "problem")
    after += [paragraphs_of(row.take(other)) for other in ("input", "inputs")]
    if name == "instruction":
        after.append(paragraphs_of(row.take("context")))
    text = "\n\n".join(part for part in (*before, main, *after, "\n".join(choices)) if part.strip())
    return [Turn("user", text)] if text else []


def _choices(row: Fields) -> list[tuple[str, str]]:
    """Each choice's letter and text."""
    value: Json = row.take(*CHOICES)
    if is_blank(value):
        matches = filter(None, map(_CHOICE_COLUMN.fullmatch, row.left_over()))
        columns = {(match[1] or match[2]).upper(): match[0] for match in matches}
        are_choices = {"A", "B"} <= set(columns) or {"1", "2"} <= set(columns)
        value = {mark: row.take(name) for mark, name in columns.items()} if are_choices else {}
    if isinstance(value, str):
        if not value.lstrip().startswith(("[", "{")):
            return [("", value)]
        value = decoded(value, "the list of choices")
    if isinstance(value, dict) and {"label", "text"} <= set(value):  # ARC's
        value = dict(zip(value["label"], value["text"], strict=False))
    if isinstance(value, dict):
        return [(str(letter), text_of(text)) for letter, text in value.items() if text is not None]
    if not isinstance(value, list):
        raise UserError("the choices must be a list, or an object of letters and texts.")
    letters = ascii_uppercase if len(value) <= len(ascii_uppercase) else [""] * len(value)
    return list(zip(letters, map(text_of, value), strict=False))
