"""Writes study material, and keeps only what the passages support."""

import re
from bisect import bisect_left, bisect_right, insort
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import cycle, islice
from os.path import commonprefix

import numpy as np

from moe_ft.data.documents.judging import REFUSAL, draws_on, restates, supporting_statement
from moe_ft.data.documents.material import Item
from moe_ft.data.documents.passages import Passage
from moe_ft.data.documents.terms import names, terms
from moe_ft.retention.writer import Ask, Writer
from moe_ft.study import prompts

# Each fact must be met often enough in a few epochs, and a small folder needs enough steps.
_FEWEST_QUESTIONS, _MOST_QUESTIONS, _QUESTIONS_IN_A_SMALL_FOLDER = 5, 10, 180
_WONDERING_SHARE = 0.25  # of the questions; about half turn out to be unanswerable
_USUALLY_KEPT = 0.6
_MOST_OWN_TERMS = 2  # a question with more that the passage lacks often rests on a false premise
_MOST_HELD_OUT = 200
_REFERS_TO_THE_TEXT = re.compile(
    r"(?i)\b(the|this) (text|passage|sentence|fact|statement|topic|question|answer)\b|\b(mentioned|given|above)\b"
)
_CITES_THE_TEXT = re.compile(r"(?i)^(according to|based on) the (text|passage)[^,]*, |,? as \w+ in the (text|passage)")
_OWN_QUESTION = re.compile(r"(?:Q: )?([^.`]+[?？]) (?:A: )?(.+)")  # of an FAQ
_PLAIN_QUESTIONS = "{title}: what should I know about {cue}?", "{title}: what is said about {cue}?", "{title}: {cue}?"


@dataclass
class Fact:
    passage: Passage
    place: int
    restatement: str = ""
    answers: dict[str, str] = field(default_factory=dict)  # by question

    @property
    def statement(self) -> str:
        return self.passage.statements[self.place]

    @property
    def open_focuses(self) -> list[str]:
        """The parts of the statement that no answer has yet given."""
        given = set().union(*(terms(answer) - terms(question) for question, answer in self.answers.items()))
        return [focus for focus in prompts.focuses(self.passage, self.statement) if not terms(focus) & given]


def questions_wanted(statements: int, most: int) -> int:
    each = np.clip(_QUESTIONS_IN_A_SMALL_FOLDER // max(statements, 1), _FEWEST_QUESTIONS, _MOST_QUESTIONS)
    return min(int(each * statements * (1 + _WONDERING_SHARE)), most)


class Author:
    def __init__(self, passages: Sequence[Passage], most_questions: int) -> None:
        self.passages, self.notes = list(dict.fromkeys(passages)), Counter[str]()
        facts = [Fact(one, place) for one in self.passages for place, text in enumerate(one.statements) if terms(text)]
        self.left = self.questions = questions_wanted(len(facts), most_questions)
        self.wonderings = int(self.left * _WONDERING_SHARE / (1 + _WONDERING_SHARE))
        self.left -= self.wonderings
        chosen = np.unique(np.linspace(0, len(facts) - 1, min(self.left, len(facts))).round().astype(int))
        self.facts = [facts[place] for place in chosen]
        self._fact_at = {(fact.passage, fact.place): fact for fact in self.facts}
        if skipped := len(facts) - len(self.facts):
            self.notes["statements without a question, for --study_questions; they train as text"] = skipped
        if not self.facts:
            self.notes["passages with nothing to ask about, which train as text"] = len(self.passages)
        self._passages_with: defaultdict[str, set[int]] = defaultdict(set)
        self._statements_under: defaultdict[str, list[str]] = defaultdict(list)  # by title, sorted
        for place, passage in enumerate(self.passages):
            for statement in passage.statements:
                insort(self._statements_under[passage.title], statement)
            for term in terms(passage.text):
                self._passages_with[term].add(place)

    def stand_ins(self) -> list[Item]:
        """About as much as `write` will give, to check and to plan with before the weights load."""
        items = [Item("passage", passage.file, passage.text) for passage in self.passages]
        for number, fact in zip(range(int(_USUALLY_KEPT * self.questions) + 2), cycle(self.facts)):
            question, passage = f"{number}. {fact.passage.title}?", fact.passage
            is_held = number < min(len(self.facts), _MOST_HELD_OUT)
            items.append(Item("question", passage.file, fact.statement, question, passage.text * is_held))
        return items

    def write(self, writer: Writer) -> list[Item]:
        self.writer = writer
        self._restate()
        each = self.left // max(len(self.facts), 1)
        self._ask([(fact, max(each - 1, 1)) for fact in self.facts], attempt=0)
        lacking = [fact for fact in self.facts if fact.open_focuses or len(fact.answers) < 3]
        spare = min(self.left // max(len(lacking), 1), each)
        self._ask([(fact, spare) for fact in lacking], attempt=_MOST_QUESTIONS)
        items = [Item("passage", passage.file, passage.text) for passage in self.passages]
        stride = len(self.facts) // _MOST_HELD_OUT + 1
        answers = [fact.answers | self._plain_answers(fact) for fact in self.facts]
        uses = Counter(question for own in answers for question in own)
        for place, (fact, own) in enumerate(zip(self.facts, answers, strict=True)):
            # A question that another statement has too would be trained on, though held out here.
            may_be_held = {question for question in own if uses[question] == 1 and place % stride == 0}
            items += _items_of(fact, own, may_be_held)
        return items + self._unanswerable()

    def _texts(self, asks: Sequence[Ask], title: str) -> list[str]:
        """An empty text for each that the template refuses."""
        written = {id(one.ask): one.whole_sentences for one in self.writer.write(asks, f"Study: {title}", "study")}
        return [written.get(id(ask), "").strip('"“”') for ask in asks]

    def _restate(self) -> None:
        asks = [prompts.restate(fact.passage, fact.statement) for fact in self.facts]
        for fact, text in zip(self.facts, self._texts(asks, "restating"), strict=True):
            if restates(text, fact.statement, fact.passage):
                fact.restatement = text

    def _ask(self, wanted: Sequence[tuple[Fact, int]], attempt: int) -> None:
        asked: list[tuple[Passage, Ask]] = []
        for fact, count in wanted:
            focuses = fact.open_focuses or prompts.focuses(fact.passage, fact.statement)
            for number, focus in enumerate(islice(cycle(focuses), count)):
                wording = fact.restatement if number // len(focuses) % 2 and focus in fact.restatement else ""
                ask = prompts.question(fact.passage, wording or fact.statement, focus, attempt + number)
                asked.append((fact.passage, ask))
        self.left -= len(asked)
        for passage, question, answer in self._answered(asked):
            place = supporting_statement(passage, question, answer)
            if place is None:
                self.notes["written answers dropped: the passage does not support them"] += 1
            elif fact_asked := self._fact_at.get((passage, place)):
                fact_asked.answers.setdefault(self._standing_alone(passage, question), answer)

    def _answered(self, asked: Sequence[tuple[Passage, Ask]]) -> list[tuple[Passage, str, str]]:
        """Each distinct question that makes sense without the text, and its answer with the passage in view."""
        texts = self._texts([ask for _, ask in asked], "asking")
        distinct = dict.fromkeys((passage, text) for (passage, _), text in zip(asked, texts, strict=True))
        usable = [(passage, text) for passage, text in distinct if _is_a_question(text)]
        self.notes["written questions dropped: they make no sense alone"] += len(distinct) - len(usable)
        answers = self._texts([prompts.answer(passage.text, text) for passage, text in usable], "answering")
        return [(*pair, _without_citation(answer)) for pair, answer in zip(usable, answers, strict=True)]

    def _holding(self, wanted: set[str]) -> list[Passage]:
        places = set.intersection(*(self._passages_with.get(term, set()) for term in wanted)) if wanted else set()
        return [self.passages[place] for place in sorted(places)]

    def _standing_alone(self, passage: Passage, question: str) -> str:
        """With the title in front, if it could as well be about another passage, or names nothing."""
        known = terms(question) & terms(passage.text)
        is_ambiguous = any(other.title != passage.title for other in self._holding(known))
        dangles = re.search(r"(?i)\b(it|its|they|their|he|she|his|her|this|these)\b", question) or len(known) < 2
        is_placed = terms(passage.title) <= known or (not is_ambiguous and (not dangles or names(question)))
        return question if is_placed else f"{passage.title}: {question}"

    def _plain_answers(self, fact: Fact) -> dict[str, str]:
        """So that every statement is covered, whatever the base wrote."""
        if not fact.open_focuses:
            return {}
        self.notes["statements that the written questions miss a part of, which also train word for word"] += 1
        title = fact.passage.title
        if asked := _OWN_QUESTION.fullmatch(fact.statement):
            return {asked[1] if asked[1] in title else f"{title}: {asked[1]}": asked[2]}
        cue = _cue(fact.statement, self._statements_under[title])
        forms = _PLAIN_QUESTIONS[: 1 if fact.answers else None]
        return {form.format(title=title, cue=cue): fact.statement for form in forms}

    def _unanswerable(self) -> list[Item]:
        spread = np.linspace(0, len(self.passages), self.wonderings, endpoint=False).astype(int)
        asked = [(self.passages[at], prompts.wonder(self.passages[at], number)) for number, at in enumerate(spread)]
        items: dict[str, Item] = {}
        for passage, question, answer in self._answered(asked):
            subject = terms(passage.title) & terms(question)
            about_it = self._holding(subject)
            is_new = subject and terms(question) - subject - terms(" ".join(other.text for other in about_it))
            if is_new and names(question) <= terms(passage.text) and not draws_on(passage, question, answer):
                is_held = len(items) % 5 == 4 and len(items) < _MOST_HELD_OUT
                items[question] = Item("unanswerable", passage.file, REFUSAL, question, passage.text * is_held)
        return list(items.values())


def _cue(statement: str, under_its_title: list[str]) -> str:
    """Its first words, and enough of them to tell it from the other items of a list. `under_its_title` is sorted."""
    before, after = bisect_left(under_its_title, statement), bisect_right(under_its_title, statement)
    words = " ".join(statement.split())
    nearest = [*under_its_title[max(before - 1, 0) : before], *under_its_title[after : after + 1]]
    shared = max((len(commonprefix([words, " ".join(other.split())])) for other in nearest), default=0)
    usual = " ".join(words.split()[:5])[:40]
    distinct = words[:shared] + " ".join(words[shared:].split(" ")[:2])[:20]
    return (usual if shared < len(usual) else distinct).rstrip(".,:;。")


def _items_of(fact: Fact, answers: dict[str, str], may_be_held: set[str]) -> list[Item]:
    passage = fact.passage
    items = [Item("question", passage.file, answer, question) for question, answer in answers.items()]
    if may_be_held and (held := _most_distinct(items, may_be_held, passage, bool(fact.answers))) is not None:
        items[held] = replace(items[held], passage=passage.text)
    restated = [Item("restatement", passage.file, fact.restatement)] if fact.restatement else []
    return restated + items


def _is_a_question(text: str) -> bool:
    return text.endswith(("?", "？")) and bool(terms(text)) and not _REFERS_TO_THE_TEXT.search(text)


def _without_citation(answer: str) -> str:
    text = _CITES_THE_TEXT.sub("", answer)
    return text[:1].upper() + text[1:] if text != answer else answer


def _most_distinct(items: Sequence[Item], among: set[str], passage: Passage, is_written: bool) -> int | None:
    """The question that is worded least like the others, among sound ones whose answer another one teaches.

    Where none `is_written` by the base, any of the plain ones will do.
    """
    if len(items) < 3:
        return None
    likeness = {}
    for place, item in enumerate(items):
        others, asked = [other for other in items if other is not item], terms(item.question)
        tests_something = terms(item.text) & terms(passage.text) - asked - terms(passage.title)
        is_open = tests_something and not re.match(r"(?i)(yes|no)\b", item.text)
        is_sound = (is_open and len(asked - terms(passage.text)) <= _MOST_OWN_TERMS) or not is_written
        if (
            is_sound
            and item.question in among
            and any(terms(item.text) - asked <= terms(other.text) for other in others)
        ):
            likeness[place] = max(len(asked & terms(o.question)) / len(asked | terms(o.question)) for o in others)
    return min(likeness, key=likeness.__getitem__, default=None)
