"""Turns any data source into tokenised examples."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypedDict, Unpack

import numpy as np
from transformers import PreTrainedTokenizerBase

from moe_ft.data.chat.exchanges import Exchange
from moe_ft.data.chat.format import MARK, ChatFormat, any_of
from moe_ft.data.chat.renderer import Renderer
from moe_ft.data.chat.transcript import Transcript
from moe_ft.data.conversation import Conversation, Json, Notes, Preference, Rated, Text, Turn
from moe_ft.data.examples import Examples, NothingUsable
from moe_ft.data.judged import Judged, judged_conversations
from moe_ft.data.layouts import Columns, Record, recognise, sft_conversation
from moe_ft.data.objective import Objective
from moe_ft.data.plain import document_ids, pair_as_text, segmented_example, windows
from moe_ft.data.rows import Part, Row
from moe_ft.data.sources import Source, open_source, rows_of, several_sources
from moe_ft.data.tokens import Tokens
from moe_ft.errors import UserError
from moe_ft.example import Example
from moe_ft.progress import say, track

TEXT_LENGTH = 2048  # plain text is split at this length unless --max_length says otherwise
_ROWS_AT_ONCE, _CHARACTERS_AT_ONCE = 512, 1 << 18
_NO_ANSWER = "rows dropped: blank, or without an answer to learn"
Prepared = Example | Text | Transcript | Judged


@dataclass(frozen=True)
class Limit:
    tokens: int
    reason: str  # completes "cut to ..."


@dataclass
class Encoder:
    """How rows become examples. One encoder serves a whole run, so that every part of it sees the same tokens."""

    tokenizer: PreTrainedTokenizerBase
    max_length: int | None = None
    columns: Columns = field(default_factory=Columns)
    date: str | None = None
    limit: Limit | None = None  # the length that the model and the memory allow; `max_length` takes its place

    def __post_init__(self) -> None:
        if self.max_length is not None:
            if self.max_length < 2:
                raise UserError(f"--max_length must be at least 2, not {self.max_length}.")
            self.limit = Limit(self.max_length, f"--max_length {self.max_length}")
        self.tokenizer = getattr(self.tokenizer, "tokenizer", self.tokenizer)  # a processor holds one
        self.chat, self.tokens = ChatFormat(self.tokenizer, self.date), Tokens(self.tokenizer)
        self._text_length = self.max_length or min(TEXT_LENGTH, self.limit.tokens if self.limit else TEXT_LENGTH)
        self.used_flags: set[str] = set()

    def load(self, source: Source, evaluation: bool = False, objective: Objective = "sft") -> Examples:
        """The source's training rows, or with `evaluation` its validation or test split if it has one."""
        if isinstance(source, Examples):
            return source
        if len(sources := several_sources(source)) > 1:
            return Examples.join({number: self.load(one, evaluation, objective) for number, one in enumerate(sources)})
        splits = open_source(sources[0])
        parts = splits.evaluation if evaluation and splits.evaluation else splits.train
        examples = self.load_parts(splits.name, parts, splits.notes, objective)
        announce(splits.name, examples)
        return examples

    def load_parts(
        self, name: str, parts: Sequence[Part], earlier_notes: Notes | None = None, objective: Objective = "sft"
    ) -> Examples:
        notes = Counter(earlier_notes)
        try:
            return Examples.store_rows(self._encode(rows_of(parts), notes, objective), notes)
        except NothingUsable:
            reasons = "".join(f" {count} {what}." for what, count in notes.items())
            raise NothingUsable(f"{name} has no usable rows.{reasons}") from None

    def prompt_text(self, conversation: Conversation) -> str:
        """What the model is given to answer `conversation`, as `tokens.encode` takes it."""
        context = (replace(turn, learn=False) for turn in conversation.turns)
        answered = replace(conversation, turns=(*context, Turn("assistant", "Answer")))
        return self.first_exchange(answered).added

    def first_exchange(self, conversation: Conversation) -> Exchange:
        """The first answer that is trained and its prompt, as text."""
        return self._renderer.exchanges(conversation, Counter())[0]

    def answer_markup(self, **options: object) -> str:
        """What the template begins every answer with, such as an empty thinking block."""
        if self.tokenizer.chat_template:
            with suppress(UserError):
                exchange = self.first_exchange(
                    Conversation((Turn("user", "?"), Turn("assistant", MARK)), options=options)
                )
                return exchange.answer.partition(MARK)[0].rstrip(" ")  # a space is part of the next word's token
        return ""

    def require_named_columns(self) -> None:
        """Call this once the data that the column flags are for has been loaded."""
        unused = [f"{flag} {name}" for flag, name in self.columns.named().items() if flag not in self.used_flags]
        if unused:
            raise UserError(f"No row was read by {' with '.join(unused)}. Check the name against the data's columns.")

    def _encode(self, rows: Iterable[Row], notes: Notes, objective: Objective) -> Iterator[Iterable[Example]]:
        waiting, texts, characters = list[Prepared](), list[str](), 0
        for place, row in track(rows, "Tokenising", "rows"):
            try:
                prepared = self._prepare(row, notes, objective)
            except UserError as error:
                raise UserError(f"{place}: {error}") from error
            if prepared is None:
                continue
            waiting.append(prepared)
            if not isinstance(prepared, Example):
                own = list(prepared.texts())
                texts += own
                characters += sum(map(len, own))
            if len(waiting) == _ROWS_AT_ONCE or characters > _CHARACTERS_AT_ONCE:
                yield from self._tokenise(waiting, texts, notes)
                waiting, texts, characters = [], [], 0
        yield from self._tokenise(waiting, texts, notes)

    def _prepare(self, row: Json, notes: Notes, objective: Objective) -> Prepared | None:
        if isinstance(row, Example):
            return row
        record = recognise({} if row is None else row, self.columns, notes, self.used_flags)
        if record is not None and objective != "sft":
            return self._prepare_judged(record, notes, objective)
        if record is None or (isinstance(record, Rated) and not record.desirable):
            notes["rows dropped: marked as not to be learned"] += 1
            return None
        if isinstance(record, Preference):
            notes["preference pairs: the chosen answer is learned, and the rejected one is not used"] += 1
        prepared = self._prepare_record(record, notes)
        if prepared is None:
            notes[_NO_ANSWER] += 1
        return prepared

    def _prepare_judged(self, record: Record, notes: Notes, objective: Objective) -> Judged | None:
        answers: list[tuple[Text | Transcript, bool]] = []
        for conversation, desirable in judged_conversations(record, objective):
            prepared = self._prepare_record(conversation, notes)
            if not isinstance(prepared, Text | Transcript):
                answers.clear()
                break
            answers.append((prepared, desirable))
        if not answers:
            notes[_NO_ANSWER] += 1
        return Judged(answers, is_pair=objective == "dpo") if answers else None

    def _prepare_record(self, record: Record, notes: Notes) -> Prepared | None:
        if isinstance(record, Example):
            beyond = record.ids[(record.ids < 0) | (record.ids >= self._vocabulary)]
            if len(beyond):
                raise UserError(f"the id {beyond[0]} is not among the {self._vocabulary} of this model's tokenizer.")
            return record
        if isinstance(record, Text):
            return record if any(learn and text.strip() for text, learn in record.segments) else None
        conversation = _through_last_answer(sft_conversation(record), notes)
        if conversation is None:
            return None
        if not self.tokenizer.chat_template:
            return pair_as_text(conversation, self.tokenizer)
        exchanges = self._renderer.exchanges(conversation, notes)
        return Transcript(exchanges, self._fresh_start) if exchanges else None

    @cached_property
    def _vocabulary(self) -> int:
        return len(self.tokenizer)

    @cached_property
    def _renderer(self) -> Renderer:
        return Renderer(self.chat)

    @cached_property
    def _fresh_start(self) -> re.Pattern[str]:
        return re.compile(any_of(filter(self.tokens.starts_afresh, self.chat.own_tokens)))

    def _tokenise(self, waiting: list[Prepared], texts: list[str], notes: Notes) -> Iterator[Iterable[Example]]:
        self.tokens.prefetch(texts)
        for prepared in waiting:
            if isinstance(prepared, Judged):
                yield from prepared.rows(self.tokens, lambda example: self._cut([example], notes), notes)
            elif isinstance(prepared, Transcript):
                yield self._cut(prepared.examples(self.tokens), notes)
            elif isinstance(prepared, Text) and len(prepared.segments) == 1:
                document, _ = prepared.segments[0]
                yield from self._split(document_ids(document, self.tokens), notes)
            else:
                example = prepared if isinstance(prepared, Example) else segmented_example(prepared, self.tokens)
                if not example.label_count:
                    notes[_NO_ANSWER] += 1
                elif example.has_prompt:
                    yield self._cut([example], notes)
                else:
                    yield from self._split([example.ids], notes)

    def _split(self, blocks: Iterable[np.ndarray], notes: Notes) -> Iterator[list[Example]]:
        for number, ids in enumerate(windows(blocks, self._text_length)):
            if number == 1:
                notes[f"long texts split into pieces of {self._text_length} tokens"] += 1
            yield [Example(ids, np.arange(len(ids)) > 0)]

    def _cut(self, examples: Iterable[Example], notes: Notes) -> Iterator[Example]:
        limit, kept, shortened = self.limit, 0, False
        for example in examples:
            if limit and len(example) > limit.tokens:
                example, shortened = example.cut(limit.tokens), True
            if example.labelled.any():
                kept += 1
                yield example
        if limit and shortened and kept:
            notes[f"rows cut to {limit.reason}"] += 1
        elif limit and shortened:
            notes[f"rows dropped: the answer starts beyond {limit.reason}"] += 1
        if kept > 1:
            notes["conversations whose answers each train in their own context, since the template rewrites turns"] += 1


def _through_last_answer(conversation: Conversation | None, notes: Notes) -> Conversation | None:
    if conversation is None:
        return None
    turns = conversation.turns
    if turns and turns[0].is_answer:
        notes["opening turns by the assistant, which no prompt comes before: kept as context"] += 1
        turns = replace(turns[0], learn=False), *turns[1:]
    answers = [index for index, turn in enumerate(turns) if turn.is_answer]
    if not answers:
        return None
    if empty := sum(turn.role == "assistant" and turn.learn and not turn.is_answer for turn in turns):
        notes["empty answers, which carry no loss"] += empty
    if answers[-1] < len(turns) - 1:
        notes["conversations with turns after their last answer, which are left out"] += 1
    return replace(conversation, turns=turns[: answers[-1] + 1])


def announce(name: str, examples: Examples) -> None:
    if examples.notes:
        lines = [f"  {count} {what}" for what, count in examples.notes.items()]
        say("\n".join([f"{name}: {len(examples)} examples", *lines]))


class ColumnNames(TypedDict, total=False):
    """The fields of `Columns`, as keywords."""

    text: str | None
    prompt: str | None
    completion: str | None
    messages: str | None
    ignore: Sequence[str]


def load_examples(
    source: Source, tokenizer: PreTrainedTokenizerBase, max_length: int | None = None, **columns: Unpack[ColumnNames]
) -> Examples:
    """Tokenise a file, folder, Hub id, `datasets.Dataset` or list of rows. `columns` are `text`, `prompt`,
    `completion`, `messages` and `ignore`. `Example.to_row` gives `input_ids` and `labels` for other trainers."""
    encoder = Encoder(tokenizer, max_length, Columns(**columns))
    examples = encoder.load(source)
    encoder.require_named_columns()
    return examples
