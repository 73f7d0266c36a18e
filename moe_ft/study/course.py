"""Finds the documents among a run's sources, and puts study material in their place."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice
from pathlib import Path

from moe_ft.anatomy.layers import ModelLike
from moe_ft.data.conversation import Json, Text
from moe_ft.data.documents.material import Item, is_material, items_of
from moe_ft.data.documents.passages import Passage, passages_of
from moe_ft.data.encoder import Encoder
from moe_ft.data.examples import Examples
from moe_ft.data.files import file_parts
from moe_ft.data.layouts import recognise
from moe_ft.data.rows import Part, Row, numbered
from moe_ft.data.sources import Source, Splits, open_source
from moe_ft.engine.hardware import profile_of
from moe_ft.engine.runner import Runner
from moe_ft.errors import UserError
from moe_ft.example import Example
from moe_ft.files import real_path
from moe_ft.overlay.model import identity_of
from moe_ft.progress import begin_phase, duration, say
from moe_ft.retention.writer import Writer
from moe_ft.settings import StudySettings
from moe_ft.study.author import Author, questions_wanted

MAX_CHARACTERS = 50_000_000
_CHARACTERS_A_STATEMENT = 90
_WORK_OF_A_QUESTION = 110  # with its answer, and its share of the passage and the restatement
_NAMES_LISTED = 8
_ROWS_SEARCHED = 200  # of each file, for material


class Course:
    """The `rows` are the material, once it has been written or restored. Until then, stand-ins of about its size."""

    def __init__(self, sources: Sequence[Source], encoder: Encoder, settings: StudySettings) -> None:
        self.encoder, self.settings, self.notes = encoder, settings, Counter[str]()
        self._sources: list[Source | Splits] = list(sources)
        self._documents: dict[int, list[tuple[str, str]]] = {}  # for each source: names and texts
        self._reused: dict[int, list[Row]] = {}  # for each source: material that was given as data
        for number, source in enumerate(sources):
            if isinstance(source, str | Path) or (settings.study == "true" and not isinstance(source, Examples)):
                self._take_documents(number, self._open(source))
        if settings.study == "true" and not encoder.tokenizer.chat_template:
            raise UserError("--study true needs a model that can chat. Use an instruct model, or --chat_template FILE.")
        if settings.study == "true" and not self._documents:
            raise UserError("--study true needs documents or plain text, and --data has none.")
        if self._characters > MAX_CHARACTERS:
            raise UserError(
                f"The documents have {self._characters:,} characters, and at most {MAX_CHARACTERS:,} can be studied. "
                "Pass --study false to train on them as plain text."
            )
        self._require_distinct_documents()

    @staticmethod
    def _open(source: Source) -> Splits:
        """A file of material is divided by this class, whatever splits its rows name."""
        if isinstance(source, str | Path) and (path := Path(source).expanduser()).is_file() and path.suffix == ".jsonl":
            (part,) = file_parts(path, Counter())
            if _holds_material(part):
                return Splits(str(source), [part])
        return open_source(source)

    def _require_distinct_documents(self) -> None:
        seen = Counter(real_path(name) for documents in self._documents.values() for name, _ in documents)
        if repeated := [path for path, count in seen.items() if count > 1]:
            raise UserError(f"--data holds {repeated[0]} twice. To repeat a source, give it a larger --data_weights.")
        texts = {row.get("text") for rows in self._reused.values() for _, row in rows if is_material(row)}
        if texts and (twice := [one.file for own in self._passages.values() for one in own if one.text in texts]):
            raise UserError(
                f"--data holds {twice[0]}, and study material that was written from it. Give only one of the two."
            )

    def _take_documents(self, number: int, splits: Splits) -> None:
        has_files = isinstance(self._sources[number], str | Path)  # a stream can be read only once
        documents, others = list[tuple[str, str]](), list[Part]()
        can_study = self.settings.study != "false" and self.encoder.tokenizer.chat_template
        for part in splits.train:
            if can_study and part.is_document:
                documents += part.rows()
            elif has_files and not part.is_document and _holds_material(part):
                self._reused.setdefault(number, []).extend(part.rows())
            elif self.settings.study == "true":
                rows = [(place, row, self._plain_text(row)) for place, row in part.rows()]
                documents += [(place, text) for place, _, text in rows if text]
                others.append(Part(part.name, [(place, row) for place, row, text in rows if not text].__iter__))
            else:
                others.append(part)
        if any(text.strip() for _, text in documents):
            self._documents[number] = documents
        if number in self._documents or number in self._reused:
            blank = [name for name, text in documents if not text.strip()]
            notes = splits.notes + Counter({f"documents without text: {_listed(blank)}": len(blank)})
            self._sources[number] = replace(splits, train=others, notes=notes, trains_whole=True)
        else:
            self._sources[number] = replace(splits, train=others) if not documents else splits

    def _plain_text(self, row: Json) -> str:
        try:
            record = recognise(row, self.encoder.columns, Counter(), self.encoder.used_flags)
        except UserError:
            return ""  # reading the data reports it, with its place
        return record.segments[0][0] if isinstance(record, Text) and len(record.segments) == 1 else ""

    @property
    def has_documents(self) -> bool:
        return bool(self._documents)

    @property
    def _characters(self) -> int:
        return sum(len(text) for documents in self._documents.values() for _, text in documents)

    @property
    def preview(self) -> dict[str, int]:
        """A note for `moe-ft data`, which has no weights to write with."""
        count = questions_wanted(self._characters // _CHARACTERS_A_STATEMENT + 1, self.settings.study_questions)
        note = f"documents that training will study, writing about {count:,} questions; --study false trains their text"
        return {note: sum(map(len, self._documents.values()))} if self._documents else {}

    @property
    def _texts(self) -> dict[str, str]:
        return {name: text for documents in self._documents.values() for name, text in documents}

    @cached_property
    def _cut_documents(self) -> dict[str, list[Passage]]:
        """Files that share a title, but not their content, have their paths in front of it."""
        texts = self._texts
        cut = {name: passages_of(name, text) for name, text in texts.items()}
        namesakes = defaultdict[str, list[str]](list)
        for name, own in cut.items():
            for title in {passage.title for passage in own}:
                namesakes[title].append(name)
        contexts: dict[str, str] = {}
        for names in namesakes.values():
            if len({_content(cut[name]) for name in names}) > 1:
                contexts = _distinct_parts([name for name in names if Path(name).is_file()]) | contexts
        return cut | {name: passages_of(name, texts[name], context) for name, context in contexts.items()}

    @cached_property
    def _passages(self) -> dict[int, list[Passage]]:
        cut = self._cut_documents | {name: list[Passage]() for name in self._copies}
        return {number: [one for name, _ in own for one in cut[name]] for number, own in self._documents.items()}

    @cached_property
    def _copies(self) -> list[str]:
        """A second copy of a document would train on the questions that are held out of the first."""
        contents = {name: _content(own) for name, own in self._cut_documents.items() if own}
        first_with = {content: name for name, content in reversed(contents.items())}
        return [name for name, content in contents.items() if first_with[content] != name]

    @cached_property
    def _author(self) -> Author:
        passages = [passage for own in self._passages.values() for passage in own]
        return Author(passages, self.settings.study_questions)

    @cached_property
    def rows(self) -> list[Json]:
        return self._as_rows(self._author.stand_ins()) if self._documents else []

    def _as_rows(self, items: Sequence[Item]) -> list[Json]:
        source_of = {passage.file: number for number, own in self._passages.items() for passage in own}
        return [item.to_row(source_of[item.file]) for item in items]

    @property
    def text(self) -> list[str]:
        """What the material is made from."""
        return [passage.text for own in self._passages.values() for passage in own]

    @property
    def items(self) -> list[Item]:
        """Those of material that was given as data as well."""
        return items_of([*(row for own in self._reused.values() for _, row in own), *self.rows])

    @property
    def work(self) -> dict[str, float]:
        return {"Study": self._author.questions * _WORK_OF_A_QUESTION} if self._documents else {}

    def write(self, model: ModelLike) -> None:
        base = Runner.base_of(model)
        seconds = self.work["Study"] * _seconds_a_token(base)
        begin_phase("Study")
        say(
            f"Writing up to {self._author.questions:,} questions on {len(self._author.facts):,} statements, in about "
            f"{duration(seconds)}. --study_questions sets the amount, and --study false trains on the text alone."
        )
        self.rows = self._as_rows(self._author.write(Writer(base, self.encoder, identity_of(model))))
        copies = self._copies
        left_out = Counter({f"copies of another document, which are left out: {_listed(copies)}": len(copies)})
        self.notes = self._author.notes + left_out

    def sources(self, holds_out: bool) -> list[Source | Splits]:
        """With the material in the place of the documents."""
        sources = list(self._sources)
        for place, number in enumerate({**self._documents, **self._reused}):
            splits = sources[number]
            assert isinstance(splits, Splits)
            train, test = (Part("", partial(self._rows_of, number, is_held_out)) for is_held_out in (False, True))
            apart = [test] if holds_out and any(test.rows()) else []
            sources[number] = replace(
                splits,
                train=[*splits.train, train, *([] if holds_out else [test])],
                evaluation=[*splits.evaluation, *apart],
                notes=splits.notes + (Counter() if place else self.notes),
            )
        return sources

    def _rows_of(self, source: int, is_held_out: bool) -> Iterator[Row]:
        written = numbered("the study material", self.rows)
        own = [(place, row) for place, row in written if row.get("metadata", {}).get("source", source) == source]
        for place, row in (*self._reused.get(source, ()), *own):
            if (isinstance(row, dict) and row.get("split") in ("test", "validation")) == is_held_out:
                yield place, row


def _content(passages: Sequence[Passage]) -> tuple[str, ...]:
    return tuple(passage.text for passage in passages)


def _distinct_parts(files: Sequence[str]) -> dict[str, str]:
    """For each file, the folders and the stem that the others do not all share."""
    parts = {file: Path(file).absolute().with_suffix("").parts for file in files}
    shared = set.intersection(*map(set, parts.values())) if parts else set()
    return {file: " ".join(part for part in own if part not in shared) for file, own in parts.items()}


def _listed(paths: Sequence[str]) -> str:
    return ", ".join(Path(path).name for path in paths[:_NAMES_LISTED])


def _holds_material(part: Part) -> bool:
    return any(is_material(row) for _, row in islice(part.rows(), _ROWS_SEARCHED))


def _seconds_a_token(runner: Runner) -> float:
    tokens = min(profile_of(runner.device).timed_tokens, runner.token_budget)
    rows = [Example.of(range(start, start + 32)) for start in range(3, 3 + max(tokens // 32, 1))]
    runner.share_prefixes, started = False, time.perf_counter()
    runner.mean_loss(rows)
    runner.share_prefixes = True
    return (time.perf_counter() - started) / sum(map(len, rows))
