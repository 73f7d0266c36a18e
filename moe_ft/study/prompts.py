"""What the base is asked. Worked examples steer a small model better than rules, and all prompts share their cost."""

import re
import zlib
from collections.abc import Sequence

from moe_ft.data.conversation import Conversation, Turn
from moe_ft.data.documents.amounts import NUMBER_WORDS
from moe_ft.data.documents.passages import Passage
from moe_ft.data.documents.terms import terms
from moe_ft.retention.writer import Ask

_QUESTION_TOKENS, _ANSWER_TOKENS = 32, 56
_TELL = "Topic: {}\nFact: {}\nAsk a question about the fact, whose answer is: {}"
_ASKED = [
    (_TELL.format("Mill Lane Pool", "It opened in 1974 with six lanes.", "1974"), "When did Mill Lane Pool open?"),
    (_TELL.format("Kater 3", "Das Gerät wiegt 4 Kilo.", "4 Kilo"), "Wie schwer ist der Kater 3?"),
    (
        _TELL.format("Leave", "Requests must be signed by a team lead.", "a team lead"),
        "Who has to approve my request for leave?",
    ),
]
_WONDER = "Topic: {}\nAsk about one detail of it."
_WONDERED = [
    (_WONDER.format("Mill Lane Pool"), "How deep is Mill Lane Pool?"),
    (_WONDER.format("Ida Brandt"), "Which school did Ida Brandt go to?"),
]
_WONDERING_OPENERS = "Who", "How many", "What is the", "When", "Which", "How much", "What", "How long", "Where", "Why"
_FOCUS = re.compile(
    rf"(?:[$€£]?\b\d(?:[\d.,:]*\d)?%?|\b(?:{'|'.join(NUMBER_WORDS)})\b)(?: [^\W\d]{{3,}})?"  # a number with its unit
    r"|(?<=[\w,;:] )[A-ZÀ-Þ][\w'-]+(?: [A-ZÀ-Þ][\w'-]+)*"  # a name
)
_CLAUSE = re.compile(r"[,;.](?!\d)|[，。；]| (?:and|but|because|which|when) ")


def _ask(kind: str, limit: int, examples: Sequence[tuple[str, str]], request: str, **options: object) -> Ask:
    turns = [turn for asked, said in examples for turn in (Turn("user", asked), Turn("assistant", said))]
    conversation = Conversation((*turns, Turn("user", request)), options={"enable_thinking": False})
    return Ask(kind, limit, conversation, **options)  # type: ignore[arg-type]


def restate(passage: Passage, statement: str) -> Ask:
    request = f'{passage.text}\n\nRewrite this sentence in other words, with names in place of pronouns: "{statement}"'
    return _ask("restatement", 24 + len(statement) // 3, (), request, is_greedy=True, is_one_line=True)


def focuses(passage: Passage, statement: str) -> list[str]:
    """The parts of a statement that a question can ask for: its numbers, its names, and the ends of its clauses."""
    subject = terms(passage.title)
    found = [part.strip(".,") for part in _FOCUS.findall(statement)]
    endings = [" ".join(clause.split()[-3:])[-40:] for clause in _CLAUSE.split(statement)]
    found += [ending for ending in endings if not any(terms(ending) & terms(part) - subject for part in found)]
    return [part for part in dict.fromkeys(found) if terms(part) - subject and not _is_within(part, found)] or [
        statement
    ]


def _is_within(part: str, parts: Sequence[str]) -> bool:
    return any(terms(part) < terms(other) for other in parts)


def question(passage: Passage, statement: str, focus: str, attempt: int) -> Ask:
    request = _TELL.format(passage.title, statement, focus)
    return _ask("question", _QUESTION_TOKENS, _ASKED, request, is_one_line=True, attempt=attempt)


def wonder(passage: Passage, attempt: int) -> Ask:
    """Written without the passage in view, so that it mostly asks for what the passage lacks."""
    opener = _WONDERING_OPENERS[(zlib.crc32(passage.text.encode()) + attempt) % len(_WONDERING_OPENERS)]
    request = _WONDER.format(passage.title)
    return _ask("wonder", _QUESTION_TOKENS, _WONDERED, request, is_one_line=True, attempt=attempt, opener=opener)


def answer(text: str, question: str) -> Ask:
    request = f"{text}\n\nAnswer from the text above, in one short sentence: {question}"
    return _ask("answer", _ANSWER_TOKENS, (), request, is_greedy=True, is_one_line=True)
