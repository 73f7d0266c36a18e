"""Asks the questions that study held out: before, after, and of the base with the passage in view."""

from collections.abc import Sequence
from dataclasses import replace

from moe_ft.data.conversation import Conversation, Turn
from moe_ft.data.documents.judging import declines, is_right
from moe_ft.data.documents.material import Item
from moe_ft.data.encoder import Encoder
from moe_ft.engine.runner import Runner
from moe_ft.evaluation.answers import Answer
from moe_ft.evaluation.checks import Check
from moe_ft.evaluation.skills import answers_to, paired_score
from moe_ft.progress import DECODING_WORK
from moe_ft.report.schema import Quiz, QuizAnswer

_SPARE_TOKENS = 24
WORK_OF_A_QUESTION = 3 * (30 + 30 * DECODING_WORK)


def _check(item: Item, encoder: Encoder, is_open_book: bool = False) -> Check:
    def passes(answer: Answer) -> bool:
        if item.kind == "unanswerable":
            return declines(answer.text)
        return is_right(answer.text, item.question, item.text, item.passage)

    request = f"{item.passage}\n\n{item.question} Be brief." if is_open_book else item.question
    conversation = Conversation((Turn("user", request),), options={"enable_thinking": False})
    return Check(item.kind, conversation, len(encoder.tokens.encode(item.text)) + _SPARE_TOKENS, passes)


def earlier_checks(items: Sequence[Item], encoder: Encoder) -> list[Check]:
    """What earlier runs taught counts among the skills that a later one must keep."""
    answerable = [item for item in items if item.kind != "unanswerable"]
    return [replace(_check(item, encoder), skill="questions on earlier documents") for item in answerable]


def _share(outcomes: Sequence[bool]) -> float | None:
    return sum(outcomes) / len(outcomes) if outcomes else None


def take_quiz(base: Runner, tuned: Runner, encoder: Encoder, items: Sequence[Item]) -> Quiz:
    checks = [_check(item, encoder) for item in items]
    before, after = (answers_to(runner, encoder, checks) for runner in (base, tuned))
    with_passages = [_check(item, encoder, is_open_book=True) for item in items if item.kind != "unanswerable"]
    open_book = [check.passes(answer) for check, answer in answers_to(base, encoder, with_passages)]
    outcomes: dict[bool, list[tuple[bool, bool]]] = {True: [], False: []}  # by whether there is an answer
    item_of, answers = dict(zip(map(id, checks), items, strict=True)), list[QuizAnswer]()
    for (check, old), (_, new) in zip(before, after, strict=True):
        item = item_of[id(check)]
        outcomes[item.kind != "unanswerable"].append((check.passes(old), check.passes(new)))
        answers.append(
            {
                "file": item.file,
                "question": item.question,
                "reference": item.text,
                "before": old.text,
                "after": new.text,
                "is_right": check.passes(new),
            }
        )
    return {
        "accuracy": paired_score(outcomes[True]) if outcomes[True] else None,
        "open_book": _share(open_book),
        "unanswerable": len(outcomes[False]),
        "invented_before": _share([not old for old, _ in outcomes[False]]),
        "invented_after": _share([not new for _, new in outcomes[False]]),
        "answers": answers,
    }
