"""Preference pairs and rated answers as examples: each is one prompt, and one answer that is desirable or not."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from moe_ft.data.chat.transcript import Transcript
from moe_ft.data.conversation import Conversation, Notes, Preference, Rated, Text
from moe_ft.data.layouts import Record, is_empty
from moe_ft.data.layouts.surroundings import as_context
from moe_ft.data.objective import Objective
from moe_ft.data.plain import segmented_example
from moe_ft.data.tokens import Tokens
from moe_ft.errors import UserError
from moe_ft.example import Example


def judged_conversations(record: Record, objective: Objective) -> list[tuple[Conversation, bool]]:
    if isinstance(record, Preference):
        return [(_last_answer_only(record.chosen), True), (_last_answer_only(record.rejected), False)]
    if isinstance(record, Rated) and objective == "kto":
        return [(_last_answer_only(record.conversation), record.desirable)]
    if is_empty(record):
        return []
    needs = "`chosen` and `rejected`" if objective == "dpo" else "a `label` of true or false"
    raise UserError(f"--objective {objective} needs {needs} in every row. To imitate answers, pass --objective sft.")


def _last_answer_only(conversation: Conversation) -> Conversation:
    return replace(conversation, turns=(*as_context(list(conversation.turns[:-1])), *conversation.turns[-1:]))


@dataclass(frozen=True)
class Judged:
    answers: Sequence[tuple[Text | Transcript, bool]]
    is_pair: bool  # its two examples make one row, the chosen one first

    def texts(self) -> Iterator[str]:
        return (text for answer, _ in self.answers for text in answer.texts())

    def rows(
        self, tokens: Tokens, cut: Callable[[Example], Iterable[Example]], notes: Notes
    ) -> Iterator[list[Example]]:
        examples: list[Example] = []
        for answer, desirable in self.answers:
            *_, whole = [segmented_example(answer, tokens)] if isinstance(answer, Text) else answer.examples(tokens)
            examples += cut(replace(whole, labelled=_last_run(whole), desirable=desirable))
        if not self.is_pair:
            yield from ([example] for example in examples)
        elif len(examples) == 2:
            chosen, rejected = examples
            if np.array_equal(chosen.ids, rejected.ids):
                notes["pairs dropped: their two answers are the same"] += 1
            elif not np.array_equal(_prompt_ids(chosen), _prompt_ids(rejected)):
                notes["pairs dropped: their two answers do not follow the same prompt"] += 1
            else:
                yield examples


def _prompt_ids(example: Example) -> np.ndarray:
    return example.ids[: example.last_answer.start]


def _last_run(example: Example) -> np.ndarray:
    return example.labelled & (np.arange(len(example)) >= example.last_answer.start)
