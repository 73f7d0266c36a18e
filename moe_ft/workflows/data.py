"""What `moe-ft data` shows: the examples that `train` would make."""

from itertools import zip_longest

import numpy as np
from rich.console import Console
from rich.text import Text

from moe_ft.data.encoder import Limit
from moe_ft.data.mix import load_data
from moe_ft.data.objective import objective_of
from moe_ft.engine.hardware import default_device, total_memory
from moe_ft.errors import UserError
from moe_ft.example import Example
from moe_ft.loading import load_served_tokenizer
from moe_ft.progress import printable
from moe_ft.report.tables import print_rows, source_rows
from moe_ft.settings import DataSettings, RunSettings, StudySettings
from moe_ft.study.course import Course
from moe_ft.training.arguments import MoETrainingArguments
from moe_ft.training.encoding import encoder_for
from moe_ft.training.planning import Planner

_SHOWN_CHARACTERS = 1200  # of each stretch of an example


class Preview:
    def __init__(self, settings: RunSettings, data: DataSettings, study: StudySettings) -> None:
        tokenizer = load_served_tokenizer(settings.model, settings.revision, settings.trust_remote_code)
        self.encoder = encoder_for(tokenizer, data, _limit_of_a_default_run(settings))
        objective = objective_of(settings, self.encoder.columns)
        self.data = load_data(
            self.encoder, settings.data, settings.data_weights, settings.eval_data, objective=objective
        )
        self.data.train.notes |= Course(settings.data, self.encoder, study).preview

    def to_dict(self, count: int) -> dict[str, object]:
        examples = list(map(self._described, self.data.train[:count]))
        return {"examples": examples, "notes": self.data.train.notes, "sources": self.data.figures()}

    def _described(self, example: Example) -> dict[str, object]:
        answers = [text for text, learn in self._stretches(example) if learn]
        roles = {"trained": answers} if example.desirable else {"trained": [], "rejected": answers}
        return {"text": self._decode(example.ids), **roles}

    def print(self, count: int) -> None:
        """Sources take turns, so that each is seen."""
        console = Console(soft_wrap=True)
        turns = zip_longest(*([(part.name, example) for example in part.train[:count]] for part in self.data.parts))
        for name, example in [shown for turn in turns for shown in turn if shown][:count]:
            role = "trained" if example.desirable else "rejected"
            console.print(Text(f"── {name}: {len(example)} tokens, {example.label_count} {role}", style="bold"))
            console.print(Text.assemble(*(_styled(*stretch, console) for stretch in self._stretches(example))), "")
        print_rows(source_rows({"training": {"sources": self.data.figures()}}))
        quantiles = {"Shortest": 0, "Median": 0.5, "95%": 0.95, "Longest": 1}
        lengths = np.quantile(self.data.train.lengths, list(quantiles.values()), method="nearest")
        print_rows([["Length", *quantiles], ["tokens", *(f"{length:,}" for length in lengths)]])
        for note, number in self.data.train.notes.items():
            console.print(Text(f"{number:,} {note}"))

    def _decode(self, ids: np.ndarray) -> str:
        return self.encoder.tokens.decode(ids)

    def _stretches(self, example: Example) -> list[tuple[str, bool]]:
        """Each run of tokens that carry loss, or that do not."""
        changes = np.flatnonzero(np.diff(example.labelled)) + 1
        runs = zip(np.split(example.ids, changes), example.labelled[np.r_[0, changes]], strict=True)
        return [(self._decode(ids), bool(learn)) for ids, learn in runs]


def _limit_of_a_default_run(settings: RunSettings) -> Limit | None:
    device = default_device()
    try:
        return Planner(settings, MoETrainingArguments(), device, total_memory(device)).length_limit()
    except UserError:  # a tokenizer by itself, or a dense model's, shows the examples just as well
        return None


def _styled(text: str, learn: bool, console: Console) -> tuple[str, str]:
    if len(text) > _SHOWN_CHARACTERS:
        text = f"{text[: _SHOWN_CHARACTERS // 2]} […] {text[-_SHOWN_CHARACTERS // 2 :]}"
    text = printable(text)
    if not console.color_system or console.no_color:
        return f"⟦{text}⟧" if learn else text, ""
    return text, "black on green" if learn else "dim"
