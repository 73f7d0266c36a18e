"""A run's data: several sources, weighted, with the rows to evaluate on kept apart."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from moe_ft.data.encoder import Encoder, announce
from moe_ft.data.examples import Examples, NothingUsable
from moe_ft.data.objective import Objective
from moe_ft.data.sources import Source, Splits, open_source
from moe_ft.errors import UserError
from moe_ft.progress import say
from moe_ft.report.schema import SourceFigures

HELD_OUT_SHARE, MAX_HELD_OUT = 0.1, 200
MAX_REPEATS = 1000
_OVERLAP = "rows left out of the evaluation, since they are also trained on"


@dataclass
class SourceData:
    name: str
    train: Examples
    test: Examples | None = None
    notes: Counter[str] = field(default_factory=Counter)
    trains_whole: bool = False

    def figures(self) -> SourceFigures:
        return {
            "rows": self.train.row_count,
            "examples": len(self.train),
            "tokens": int(self.train.lengths.sum()),
            "evaluation_rows": self.test.row_count if self.test else 0,
            "notes": dict(self.notes),
        }


@dataclass
class Data:
    """The `sources` of `train` and `test` index `parts`; evaluation data that was given by itself is source 0."""

    train: Examples
    test: Examples | None
    parts: list[SourceData]
    test_is_by_source: bool = True

    def figures(self) -> dict[str, SourceFigures]:
        return {part.name: part.figures() for part in self.parts}


def load_data(
    encoder: Encoder,
    sources: Sequence[Source | Splits],
    weights: Sequence[float] = (),
    evaluation: Source | None = None,
    most_held_out: int = 0,
    objective: Objective = "sft",
    announces: bool = True,
) -> Data:
    """Without `evaluation`, a source is evaluated on its own split, or else on rows that are held out of it."""
    if weights and (len(weights) != len(sources) or not all(0 < weight < np.inf for weight in weights)):
        raise UserError(f"--data_weights takes a number above 0 for each of the {len(sources)} sources of --data.")
    parts = [_load_source(encoder, source, evaluation is None, objective) for source in sources]
    _name_apart(parts)
    was_read = not all(isinstance(source, Examples) for source in sources)
    if was_read:
        encoder.require_named_columns()
    if evaluation is None and most_held_out:
        _hold_out(parts, most_held_out, objective)
    if weights:
        _repeat(parts, weights)
    train = _joined({number: part.train for number, part in enumerate(parts)})
    notes, test = Counter[str](), None
    if evaluation is not None:
        given = encoder.load(evaluation, True, objective)
        notes.update(_evaluation_notes(given))
        test = _without_trained(given, train, notes)
        if overlap := notes[_OVERLAP]:
            say(f"{overlap} {_OVERLAP}.")
    for part in parts:
        part.test = _without_trained(part.test, train, part.notes) if part.test else None
        part.train.notes = dict(part.notes)
        if was_read and announces:
            announce(part.name, part.train)
        notes.update(part.notes)
    if tests := {number: part.test for number, part in enumerate(parts) if part.test}:
        test = _joined(tests)
    if not test and notes[_OVERLAP] and (most_held_out or evaluation is not None):
        raise UserError("Every row of the evaluation data is also trained on. Give --eval_data other rows.")
    train.notes = dict(notes)
    return Data(train, test or None, parts, evaluation is None)


def _name_apart(parts: list[SourceData]) -> None:
    """Number the sources that have no name of their own, and refuse a name that comes twice."""
    for number, part in enumerate(parts):
        if part.name == "The data set" and len(parts) > 1:
            part.name = f"Data set {number + 1}"
        elif part.name in [other.name for other in parts[:number]]:
            raise UserError(f"--data names {part.name} twice. To repeat a source, give it a larger --data_weights.")


def _joined(parts: dict[int, Examples]) -> Examples:
    if set(parts) == {0}:
        return parts[0][:]  # the same files, but notes of its own
    return Examples.join(parts)


def _evaluation_notes(examples: Examples) -> dict[str, int]:
    return {f"evaluation {what}": count for what, count in examples.notes.items()}


def _load_source(encoder: Encoder, source: Source | Splits, with_test: bool, objective: Objective) -> SourceData:
    if isinstance(source, Examples):
        return SourceData("The data set", source, notes=Counter(source.notes))
    splits = open_source(source)
    train = encoder.load_parts(splits.name, splits.train, splits.notes, objective)
    part = SourceData(splits.name, train, notes=Counter(train.notes), trains_whole=splits.trains_whole)
    if splits.evaluation and with_test:
        try:
            part.test = encoder.load_parts(f"The evaluation split of {splits.name}", splits.evaluation, None, objective)
            part.notes.update(_evaluation_notes(part.test))
        except NothingUsable:  # benchmarks often publish their test split without its answers
            part.notes["evaluation splits without a usable row"] += 1
    return part


def _hold_out(parts: list[SourceData], most: int, objective: Objective) -> None:
    each = max(min(most, MAX_HELD_OUT) // len(parts), 1)
    for part in parts:
        if part.test is None and not part.trains_whole and part.train.distinct_rows > 1:
            before = part.train.row_count
            usual = max(round(HELD_OUT_SHARE * before), 1)
            count = min(usual, each, part.train.distinct_rows - 1)
            split = part.train.hold_out_prompts if objective == "kto" else part.train.hold_out
            part.train, part.test = split(count)
            if duplicates := before - part.test.row_count - part.train.row_count:
                part.notes["duplicates of held-out rows, which are left out with them"] += duplicates
    if not any(part.test or part.trains_whole for part in parts):
        raise UserError("There are too few distinct rows to hold any out. Pass --eval_data, or --report false.")


def _repeat(parts: list[SourceData], weights: Sequence[float]) -> None:
    """Bring each source's share of the rows to its weight by repeating rows, so that none is left out."""
    rows_per_weight = max(part.train.row_count / weight for part, weight in zip(parts, weights, strict=True))
    for part, weight in zip(parts, weights, strict=True):
        have, wanted = part.train.row_count, round(weight * rows_per_weight)
        if wanted > MAX_REPEATS * have:
            raise UserError(f"--data_weights would repeat each row of {part.name} over {MAX_REPEATS} times an epoch.")
        if wanted > have:
            repeats = np.resize(np.random.default_rng(0).permutation(have), wanted - have)
            part.train = part.train.select_rows(np.concatenate([np.arange(have), repeats]))
            part.notes["repeats of rows in each epoch, for --data_weights"] = wanted - have


def _without_trained(test: Examples, train: Examples, notes: Counter[str]) -> Examples:
    apart = test.without(train)
    if overlap := test.row_count - apart.row_count:
        notes[_OVERLAP] += overlap
    return apart
