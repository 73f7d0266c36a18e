"""Compares texts by the words that carry their content. No model judges here, so each decision can be checked."""

import re

from moe_ft.data.documents.passages import SENTENCE_END, Passage

REFUSAL = "The documents do not say."
_SPACELESS = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # Thai, Japanese and Chinese
_WORD = re.compile(rf"\d+(?:[.,:]\d+)*|[{_SPACELESS}]+|(?:(?![{_SPACELESS}])[^\W\d_])+")
_NUMBER_WORDS = "zero one two three four five six seven eight nine ten eleven twelve".split()  # noqa: SIM905
NUMBERS = {word: str(value) for value, word in enumerate(_NUMBER_WORDS) if word != "one"}
_SMALL_WORDS = frozenset(
    re.findall(
        r"\w+",
        "the and are was were been being has have had does did for from with into onto that this these those there "
        "their they them its his her she him you your our who whom whose what when where which why how many much "
        "can could will would should may might must not but also than then each every any all one some about "
        "according known called named type kind name used use made approximately specific specifically typically "
        "only per out via both such other while during primary primarily main located",
    )
)
_CHINESE_NUMBER = re.compile("[零一二两三四五六七八九十百千万]{2,}")
_STEM = 5
_DECLINES = re.compile(
    r"(?i)(\bnot|n't|\bcannot)\s+(\w+\s+){0,2}?(say|mention|specif|provide|state|know|have|give|contain|include|find|"
    r"available|aware|able)|\bno (information|mention|record)|\bsorry\b|\bunknown\b"
)
_LEAST_SUPPORT, _MOST_STRAY_TERMS = 0.7, 2


def terms(text: str) -> set[str]:
    """Numbers, the starts of words that are not small ones, and pairs of characters where a script has no spaces."""
    found = set()
    for word in _WORD.findall(text.lower()):
        if word[0].isdigit() or word in NUMBERS:
            found.add(NUMBERS.get(word) or re.sub(r",(?=\d{3}\b)", "", word))
        elif re.match(f"[{_SPACELESS}]", word):
            found.update(word[place : place + 2] for place in range(max(len(word) - 1, 1)))
            found.update(f"0{numeral}" for numeral in _CHINESE_NUMBER.findall(word))  # the digit marks a number
        elif len(word) > 2 and word not in _SMALL_WORDS:
            found.add(re.sub(r"(?<=...)(ing|ed|es|e|s)$", "", word)[:_STEM])
    return found


def numbers(text: str) -> set[str]:
    return {term for term in terms(text) if term[0].isdigit()}


def names(text: str) -> set[str]:
    """Of the words with a capital letter that do not begin a sentence."""
    inner = re.findall(r"(?<=[\w,;(\"'] )[\"'(]?([^\W\d_]+)", text)
    return terms(" ".join(word for word in inner if word[0].isupper()))


def declines(answer: str) -> bool:
    return _DECLINES.search(answer) is not None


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
    return best if backed and scores[best][0] and len(from_elsewhere) <= _MOST_STRAY_TERMS else None


def restates(text: str, statement: str, passage: Passage) -> bool:
    """Other words are the point, so only the numbers, the names and some of the rest must stay."""
    own = terms(statement)
    is_faithful = numbers(text) - numbers(passage.title) <= numbers(statement) <= numbers(text)
    has_its_names = names(statement) <= terms(text) and names(text) <= terms(passage.text)
    return is_faithful and has_its_names and text != statement and len(terms(text) & own) >= len(own) / 3


def draws_on(passage: Passage, question: str, answer: str) -> bool:
    """Whether an answer takes anything of weight from the passage, whatever else it adds."""
    taken = terms(answer) & terms(passage.text) - terms(f"{passage.title} {question}")
    return not declines(answer) and bool(len(taken) > 1 or taken & (numbers(answer) | names(answer)))


def is_right(answer: str, question: str, reference: str, passage: str) -> bool:
    """It must give what the reference adds to the question, and must not recite or invent other figures and names."""
    given, asked = terms(answer), terms(question)
    wanted = terms(reference) - asked
    wanted = wanted & terms(passage) or wanted or terms(reference)
    exact = wanted & (numbers(reference) | names(reference))
    others = (numbers(answer) | names(answer)) - asked - terms(reference) - terms(passage.partition("\n")[0])
    recited = sum(bool(others & terms(sentence)) for sentence in SENTENCE_END.split(passage))
    if len(others) > 2 or recited > 1 or (declines(answer) and not declines(reference)):
        return False
    return exact <= given if exact else len(wanted & given) >= 0.6 * len(wanted) > 0
