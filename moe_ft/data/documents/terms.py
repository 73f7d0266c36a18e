"""The words that carry a text's content, in a form that compares equal however they were written."""

import re

from moe_ft.data.documents.amounts import with_plain_amounts

_SPACELESS = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # Thai, Japanese and Chinese
# A number may be negative, or part of a code such as A12.
_NUMBER = r"(?:(?<![^\s(])-|\b[a-z]{1,2})?\d+(?:[.,:]\d+)*"
_WORD = re.compile(rf"{_NUMBER}|[{_SPACELESS}]+|(?:(?![{_SPACELESS}])[^\W\d_])+")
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
_CHINESE_NUMBER = re.compile("[零一二两三四五六七八九十百千万]{2,}|[二两三四五六七八九十](?=[个天周月年元次人岁])")
_INITIALS = r"(?<!\d )\b[A-Z]{2}\b"  # such as HR; after a number they are a unit
_LITERAL = re.compile(
    _INITIALS + r"|[\w.+-]+@[\w.-]+\w|\b[A-Za-z\d]+_\w+|\b[A-Z](?:\+\+|#)|(?<=[a-z] )[A-HJ-Z](?=[ ,;]|\.?$)"
)
_STEM = 5


def terms(text: str) -> set[str]:
    """Numbers, the starts of words that are not small ones, and pairs of characters where a script has no spaces."""
    found = {short.lower() for short in re.findall(_INITIALS, text)}
    for word in _WORD.findall(with_plain_amounts(text).lower()):
        if word[-1].isdigit():
            found.add(word)
        elif re.match(f"[{_SPACELESS}]", word):
            found.update(word[place : place + 2] for place in range(max(len(word) - 1, 1)))
            found.update(f"0{numeral}" for numeral in _CHINESE_NUMBER.findall(word))  # the digit marks a number
        elif len(word) > 2 and word not in _SMALL_WORDS:
            found.add(re.sub(r"(?<=...)(ing|ed|es|e|s)$", "", word)[:_STEM])
    return found


def numbers(text: str) -> set[str]:
    return {term for term in terms(text) if term[0].isdigit() or term[-1].isdigit()}


def name_words(text: str) -> set[str]:
    """In lower case: the words with a capital letter, but the first of a sentence only if another such follows."""
    inner = re.findall(r"(?:(?<=[\w,;(\"'] )|(?<=\b[DM][rs]\. ))[\"'(]?([^\W\d_]+)\b", text)
    values = re.findall(r": ([^\W\d_]+)(?=[;.,]|$| [A-Z])", text)  # as in a table's row
    first = re.findall(r"^([^\W\d_]+) [A-Z]", text)
    return {word.lower() for word in inner + values + first if word[0].isupper() and terms(word)}


def literals(text: str) -> set[str]:
    """In lower case: addresses, identifiers and letters such as that of `plan B`, which only count whole."""
    return {literal.lower() for literal in _LITERAL.findall(text)}


def has_word(text: str, word: str) -> bool:
    return re.search(rf"(?<![a-z]){re.escape(word)}(?:e?s)?(?![a-z])", text.lower()) is not None


def names(text: str) -> set[str]:
    return terms(" ".join(name_words(text)))
