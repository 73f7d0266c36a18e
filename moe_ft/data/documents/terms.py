"""The words that carry a text's content, in a form that compares equal however they were written."""

import re

_SPACELESS = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # Thai, Japanese and Chinese
# A number may be negative, or part of a code such as A12.
_NUMBER = r"(?:(?<![^\s(])-|\b[a-z]{1,2})?\d+(?:[.,:]\d+)*"
_WORD = re.compile(rf"{_NUMBER}|[{_SPACELESS}]+|(?:(?![{_SPACELESS}])[^\W\d_])+")
_UNITS = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen "
    "eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_VALUES = {word: value for value, word in enumerate(_UNITS.split())}
_VALUES |= {word: 10 * tens for tens, word in enumerate(_TENS.split(), 2)}
NUMBERS = {word: str(value) for word, value in _VALUES.items() if word != "one"}
_COMPOUND = re.compile(rf"\b({'|'.join(_TENS.split())})[- ]({'|'.join(_UNITS.split()[1:10])})\b")
_NO_VALUE = re.compile(r",(?=\d{3}\b)|[.:]00?$|(?<=\.\d)0$")  # as in 1,000, 9:00 and 4.50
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


def terms(text: str) -> set[str]:
    """Numbers, the starts of words that are not small ones, and pairs of characters where a script has no spaces."""
    found = set()
    text = _COMPOUND.sub(lambda parts: str(_VALUES[parts[1]] + _VALUES[parts[2]]), text.lower().replace("−", "-"))
    for word in _WORD.findall(text):
        if word[-1].isdigit() or word in NUMBERS:
            found.add(NUMBERS.get(word) or _NO_VALUE.sub("", word))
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
    inner = re.findall(r"(?<=[\w,;(\"'] )[\"'(]?([^\W\d_]+)\b", text)
    return {
        word.lower() for word in inner + re.findall(r"^([^\W\d_]+) [A-Z]", text) if word[0].isupper() and terms(word)
    }


def names(text: str) -> set[str]:
    return terms(" ".join(name_words(text)))
