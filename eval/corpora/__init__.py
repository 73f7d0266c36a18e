"""Documents that a model cannot know, with questions that share no wording or code with moe_ft's own study."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Question:
    text: str
    page: str
    key: str | None  # a pattern that a right answer has; None if the documents do not answer it


@dataclass(frozen=True)
class Corpus:
    pages: dict[str, str]  # by file name
    questions: list[Question]
