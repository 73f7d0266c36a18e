"""Writes numbers, dates and units in one form, so that equal amounts compare equal."""

import re
from decimal import Decimal

_MONTHS = "January February March April May June July August September October November December"
_WEEKDAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday"
_BELOW_TWENTY = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen "
    "eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_VALUES = {word: value for value, word in enumerate(_BELOW_TWENTY.split())}
_VALUES |= {word: 10 * tens for tens, word in enumerate(_TENS.split(), 2)}
MONTHS, WEEKDAYS = _MONTHS.split(), _WEEKDAYS.split()
_SHORT_FORMS = {name[:3]: name for name in (*MONTHS, *WEEKDAYS)} | {"ms": "milliseconds", "daily": "every day"}
_SHORT_FORMS |= {f"{period}ly": f"every {period}" for period in ("hour", "week", "month", "year")}
NUMBER_WORDS = [word for word in _VALUES if word != "one"]  # which is more often a pronoun
_SCALES = {"hundred": 10**2, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_SCALE_LETTERS = {"k": "thousand", "m": "million", "b": "billion"}
PERIODS = "millisecond|second|minute|hour|day|week|month|year"
_UNITS = (  # each in all of its spellings
    *(r"\$|usd|dollar", "€|eur|euro", "£|gbp|lb|pound", "¥|yen", "franc", "rupee", "%|percent|per cent"),
    *("mg|milligram", "g|gram", "kg|kilo|kilogram", "tonne|ton", "ml|millilit(?:re|er)", "l|lit(?:re|er)"),
    *("mm|millimet(?:re|er)", "cm|centimet(?:re|er)", "m|met(?:re|er)", "km|kilomet(?:re|er)", "mile"),
    *("ft|foot|feet", "inch|inche", "°c|degrees celsius", "°f|degrees fahrenheit"),
    *("ki?b|kilobyte", "mi?b|megabyte", "gi?b|gigabyte", "ti?b|terabyte"),
)
_ANY_UNIT = rf"(?:{'|'.join(_UNITS)})s?(?!\w)"
_NUMBER_WORD = re.compile(
    rf"(?i)\b(?:({'|'.join(_TENS.split())})[- ]({'|'.join(_BELOW_TWENTY.split()[1:10])})|({'|'.join(NUMBER_WORDS)})"
    rf"|(one)(?= (?:{_ANY_UNIT}|{PERIODS}|{'|'.join(_SCALES)})))\b"
)
_SCALED = re.compile(rf"(?i)(?<![\d.,])(\d{{1,9}}(?:\.\d+)?) ({'|'.join(_SCALES)})\b")
_ISO_DATE = re.compile(r"\b(\d{4})-(0[1-9]|1[0-2])-([0-3]\d)\b")
# As in 1,000, 09:00 and $4.50. Elsewhere a last zero may belong to a version, such as 3.10.
_NO_VALUE = re.compile(
    rf"(?i)(?<=\d),(?=\d{{3}}\b)|(?<=\d)[.:]00?\b(?![.:]\d)|\b0(?=\d:\d\d)|(?<=\.\d)0(?= ?{_ANY_UNIT})"
)
_SHORT_FORM = re.compile(rf"(?<![^\W\d])(?:{'|'.join(_SHORT_FORMS)})\b")
_SHORT_SCALE = re.compile(r"([$€£][\d.]+) ?([kKmMbB])n?\b")
_CLOCK = re.compile(r"(?i)(?<=\d) ?([ap])\.?m\b")
_PRICE = re.compile(r"([$€£][\d,]+\.\d)0\b")


def with_plain_amounts(text: str) -> str:
    text = _SHORT_FORM.sub(lambda short: _SHORT_FORMS[short[0]], re.sub(r"\bv(?=\d)", "version ", text))
    text = _CLOCK.sub(lambda half: f" {half[1].lower()}m", text)
    text = _SHORT_SCALE.sub(lambda parts: f"{parts[1]} {_SCALE_LETTERS[parts[2].lower()]}", text)
    text = _NUMBER_WORD.sub(lambda words: str(sum(_VALUES[word.lower()] for word in words.groups() if word)), text)
    text = _SCALED.sub(lambda parts: str(round(Decimal(parts[1]) * _SCALES[parts[2].lower()])), text)
    text = _ISO_DATE.sub(lambda date: f"{int(date[3])} {MONTHS[int(date[2]) - 1]} {date[1]}", text)
    return _NO_VALUE.sub("", _PRICE.sub(r"\1", text)).replace("−", "-")


def units(text: str) -> set[str]:
    """Those that stand beside a digit."""
    return {unit for unit in _UNITS if re.search(rf"(?i)\d ?(?:{unit})s?(?!\w)|(?=[$€£¥])(?:{unit}) ?\d", text)}
