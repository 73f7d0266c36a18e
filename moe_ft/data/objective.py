"""Tells from the data whether it is to be imitated, or holds preferences."""

from collections import Counter
from collections.abc import Sequence
from typing import Literal, cast

from moe_ft.data.conversation import Preference, Rated
from moe_ft.data.layouts import Columns, is_empty, recognise
from moe_ft.data.sources import Source, open_source, rows_of
from moe_ft.errors import UserError
from moe_ft.settings import SourceSettings

Objective = Literal["sft", "dpo", "kto"]
_ROWS_TO_JUDGE_BY = 200
_CONTENTS = {"sft": "answers to imitate", "dpo": "preference pairs", "kto": "rated answers"}


def objective_of(settings: SourceSettings, columns: Columns) -> Objective:
    if settings.objective == "auto":
        return detect_objective(settings.data, columns)
    return cast(Objective, settings.objective)


def detect_objective(sources: Sequence[Source], columns: Columns) -> Objective:
    found = {str(source): _objectives(source, columns) for source in sources}
    objectives = set().union(*found.values())
    if objectives == {"dpo", "kto"}:
        return "kto"
    if len(objectives) > 1:
        holds = [f"{name} holds {' and '.join(_CONTENTS[kind] for kind in sorted(own))}" for name, own in found.items()]
        raise UserError(
            f"{'; '.join(holds)}. Train on them in turn, or pass --objective sft to imitate the good answers."
        )
    return objectives.pop() if objectives else "sft"


def _objectives(source: Source, columns: Columns) -> set[Objective]:
    """Ratings make it KTO only if some answer is rated as bad, which may be far down a sorted file."""
    found, has_ratings = set[Objective](), False
    for number, (_, row) in enumerate(rows_of(open_source(source).train)):
        if number >= _ROWS_TO_JUDGE_BY and (not has_ratings or "kto" in found):
            break
        try:
            record = recognise(row, columns, Counter(), set())
        except UserError:
            continue  # reading the data reports it, with its place
        has_ratings = has_ratings or isinstance(record, Rated)
        if isinstance(record, Preference):
            found.add("dpo")
        elif isinstance(record, Rated) and not record.desirable:
            found.add("kto")
        elif not (record is None or isinstance(record, Rated) or is_empty(record)):
            found.add("sft")
    return found or ({"sft"} if has_ratings else found)
