"""Study material as rows of ordinary training data, which a user can read, edit and train on again."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from moe_ft.data.conversation import Json
from moe_ft.files import atomic

Kind = Literal["passage", "restatement", "question", "unanswerable"]


@dataclass(frozen=True)
class Item:
    kind: Kind
    file: str
    text: str  # the answer, if there is a question
    question: str = ""
    passage: str = ""  # only for a question that is held out

    @property
    def is_held_out(self) -> bool:
        return bool(self.passage)

    def to_row(self, source: int) -> dict[str, Json]:
        about = {"study": self.kind, "source": source, "file": self.file}
        about |= {"passage": self.passage} if self.passage else {}
        turns = [{"role": "user", "content": self.question}, {"role": "assistant", "content": self.text}]
        content: dict[str, Json] = {"messages": turns} if self.question else {"text": self.text}
        return {**content, "split": "test" if self.is_held_out else "train", "metadata": about}


def is_material(row: Json) -> bool:
    about = row.get("metadata") if isinstance(row, Mapping) else None
    return isinstance(about, Mapping) and about.get("study") in get_args(Kind)


def items_of(rows: Iterable[Json]) -> list[Item]:
    """The questions among rows that may have been edited."""
    items = []
    for row in rows:
        is_added_test = isinstance(row, Mapping) and row.get("split") == "test"
        if not (is_material(row) or is_added_test):
            continue
        about: Json = row["metadata"] if is_material(row) else {"study": "question"}
        turns = row.get("messages")
        if isinstance(turns, list) and len(turns) >= 2 and all(isinstance(turn, Mapping) for turn in turns):
            question, answer = (str(turn.get("content") or "") for turn in turns[-2:])
            passage = str(about.get("passage") or answer) if row.get("split") == "test" else ""
            items.append(Item(about["study"], str(about.get("file", "")), answer, question, passage))
    return [item for item in items if item.question.strip() and item.text.strip()]


def write_material(rows: Iterable[Json], path: Path) -> None:
    with atomic(path) as staged:
        staged.touch(mode=0o600)
        staged.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
