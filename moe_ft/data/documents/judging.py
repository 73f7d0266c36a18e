"""Decides by their words whether written answers are supported and right, so that each decision can be checked."""

import re

from moe_ft.data.documents.amounts import MONTHS, PERIODS, WEEKDAYS, units, with_plain_amounts
from moe_ft.data.documents.passages import Passage
from moe_ft.data.documents.sentences import sentences
from moe_ft.data.documents.terms import has_word, literals, name_words, names, numbers, terms

REFUSAL = "The documents do not say."
_NOT = r"(?:\bnot|n['’]t|\bcannot)\s+(?:\w+\s+){0,2}?"
_SOURCE = r"(?:documents?|documentation|text|passage|context|information|details?)"
# "It does not have a lift" is a fact, and "I do not have that" is a refusal.
_DECLINES = re.compile(
    rf"(?i)(?<!you do )(?<!you do){_NOT}"
    rf"(?:say|mention|specif|stated?\b|know|aware|sure\b|listed|documented|(?:in|by) the \w* ?{_SOURCE})"
    rf"|\b(?:I|{_SOURCE})\b[^.,;]{{0,20}}?{_NOT}(?:provide|have|give|contain|include|find|available|able|cover)"
    r"|\bno (?:information|mention|record)|\bsorry\b|\bunknown\b"
)
_NEGATION = r"\b(?:no|not|never|cannot|nobody|none|neither|nor)\b|n['’]t\b"
_NEGATED = re.compile(rf"(?i)(?:{_NEGATION})([^.,;:!?]*)")
_IS_NEGATIVE = re.compile(
    rf"(?i){_NEGATION}|\b(?:without|avoid|ban(?:ned|s)?\b|forbid|prohibit|exclud|except|free\b"
    r"|up to\b|at most\b|at least\b)"
)
_VERDICT = re.compile(r"(?i)\s*(yes|no)\s*(?:[,.!]|$)")
# Within each of these, one word in the place of another makes another fact.
_RIVALS = [
    re.compile(rf"(?<![^\W\d])({words})s?\b")
    for words in (
        PERIODS,
        r"(?<=\d )[ap]m",
        "|".join(MONTHS),
        "|".join(WEEKDAYS),
    )
]
_FIELD = re.compile(r"(?:^|; )([^:;]+): ([^;]+?)\.?(?=;|$)")  # of a table's row
_ASKS_FOR_A_NAME = re.compile(r"(?i)\b(who|whom|whose|where|which|name|when)\b")
_NUMBERED_NAME = re.compile(r"(\w+) \d+\.\d")  # of a version, which its number gives well enough
_CHOICE_OF_NUMBERS = re.compile(r"\d,? or \W?\d")
_LEAST_SUPPORT, _MOST_STRAY_TERMS = 0.7, 2


def declines(answer: str) -> bool:
    return _DECLINES.search(answer) is not None


def _denies(text: str, other: str) -> bool:
    """Whether `text` negates a word that `other` uses without any negation."""
    if _IS_NEGATIVE.search(other):
        return False
    used, affirmed = terms(other), terms(_NEGATED.sub("", text))
    for clause in _NEGATED.findall(text):
        word = next(filter(None, map(terms, clause.split())), set())
        # In "covers fire but does not cover floods", it depends on what is covered.
        if word & used and (not word & affirmed or terms(clause) - word & used - affirmed):
            return True
    return False


def contradicts(answer: str, source: str, question: str = "") -> bool:
    """By a negation, or by another unit, month or the like. What the question says counts for neither."""
    verdicts = {found[1].lower() for text in (answer, source) if (found := _VERDICT.match(text))}
    is_denied = not _IS_NEGATIVE.search(question) and (_denies(answer, source) or _denies(source, answer))
    for given, meant, asked in zip(*map(_rival_words, (answer, source, question)), strict=True):
        if given - meant - asked and meant - given - asked:
            return True
    return len(verdicts) > 1 or is_denied or _changes_a_field(answer, source)


def _rival_words(text: str) -> list[set[str]]:
    text = with_plain_amounts(text)
    return [*(set(rivals.findall(text)) for rivals in _RIVALS), units(text), literals(text)]


def _changes_a_field(answer: str, source: str) -> bool:
    given, meant = (dict(_FIELD.findall(text)) for text in (answer, source))
    others = [(given[label], value) for label, value in meant.items() if given.get(label, value) != value]
    return any(not terms(one) & terms(other) for one, other in others)


def supporting_statement(passage: Passage, question: str, answer: str) -> int | None:
    """The place of the statement that backs what the answer adds to the question, if one does."""
    added, known = terms(answer) - terms(question), terms(passage.text)
    if not added or (declines(answer) and not declines(passage.text)):
        return None
    if not names(f"{question} {answer}") <= known or len(added & known) < _LEAST_SUPPORT * len(added):
        return None
    said = terms(f"{question} {answer}")
    scores = [(len(added & own), len(said & own)) for own in map(terms, passage.statements)]
    best = max(range(len(scores)), key=scores.__getitem__)
    backed = numbers(f"{question} {answer}") <= numbers(f"{passage.title} {passage.statements[best]}")
    from_elsewhere = added & known - terms(f"{passage.title} {passage.statements[best]}") - names(answer)
    if contradicts(answer, passage.statements[best], question):
        return None
    return best if backed and scores[best][0] and len(from_elsewhere) <= _MOST_STRAY_TERMS else None


def restates(text: str, statement: str, passage: Passage) -> bool:
    """Other words are the point, so only the numbers, the names and some of the rest must stay."""
    own = terms(statement)
    is_faithful = numbers(text) - numbers(passage.title) <= numbers(statement) <= numbers(text)
    has_its_names = names(statement) <= terms(text) and names(text) <= terms(passage.text)
    is_alike = len(terms(text) & own) >= len(own) / 3 and not contradicts(text, statement)
    return is_faithful and has_its_names and text != statement and is_alike


def draws_on(passage: Passage, question: str, answer: str) -> bool:
    """Whether an answer takes anything of weight from the passage, whatever else it adds."""
    taken = terms(answer) & terms(passage.text) - terms(f"{passage.title} {question}")
    return not declines(answer) and bool(len(taken) > 1 or taken & (numbers(answer) | names(answer)))


def is_right(answer: str, question: str, reference: str, passage: str) -> bool:
    """It must give what the reference adds to the question, and must not recite or invent other figures and names."""
    if (declines(answer) and not declines(reference)) or contradicts(answer, reference, question):
        return False
    return _gives(answer, question, reference, passage) and not _strays(answer, f"{question} {reference}", passage)


def _gives(answer: str, question: str, reference: str, passage: str) -> bool:
    given, added = terms(answer), terms(reference) - terms(question)
    wanted_numbers = numbers(reference) & added
    wanted_names = {name for name in name_words(with_plain_amounts(reference)) if not has_word(question, name)}
    wanted_names -= {name.lower() for name in _NUMBERED_NAME.findall(reference)}
    if wanted_numbers and not _ASKS_FOR_A_NAME.search(question):
        wanted_names = set()
    if wanted_numbers or wanted_names:
        beyond_the_title = {name for name in wanted_names if name not in passage.partition("\n")[0].lower()}
        wanted_names = beyond_the_title if beyond_the_title or wanted_numbers else wanted_names
        plain_answer = with_plain_amounts(answer)
        return wanted_numbers <= given and all(has_word(plain_answer, name) for name in wanted_names)
    if _VERDICT.match(reference) and _VERDICT.match(answer):  # and they agree, or this would be a contradiction
        return True
    wanted = added & terms(passage) or added or terms(reference)
    return len(wanted & given) >= 0.6 * len(wanted) > 0


def _strays(answer: str, expected: str, passage: str) -> bool:
    others = (numbers(answer) | names(answer)) - terms(expected) - terms(passage.partition("\n")[0])
    recited = sum(bool(others & terms(sentence)) for sentence in sentences(passage))
    other_numbers = others & numbers(answer)
    guesses = other_numbers and (_CHOICE_OF_NUMBERS.search(answer) or other_numbers - numbers(passage))
    return len(others) > 2 or recited > 1 or bool(guesses)
