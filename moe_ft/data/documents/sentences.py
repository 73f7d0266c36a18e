"""Cuts text into sentences. In doubt it does not cut, since half a sentence is a false statement."""

import re

_SHORT_FORMS = (
    "Dr Mr Mrs Ms St Prof No Fig Inc Ltd Co approx ca vs incl excl Jan Feb Mar Apr Jun Jul Aug Sep Sept Oct Nov Dec "
    "bzw ggf inkl evtl sog vgl zzgl Str Mme Sr Sra"
)
_BEFORE_AN_ORDINAL = "am im vom zum zur ab bis seit der die das dem den des jeden"  # German writes 3rd as `3.`
_END = re.compile(
    r"(?<=[.!?])\s+(?=[^a-z])"
    r"|(?<=[。！？।])(?![”」])|(?<=[。！？][”」])"
    r"|\n(?=\s*[-*•] )|(?P<field>\n)(?=[^\n:]{1,30}: )"  # a line of a list, or of a fact sheet
)
_IS_CUT_SHORT = re.compile(
    rf"(?m)(?:\b(?:{'|'.join(_SHORT_FORMS.split())}|[^\W\d_]|\w\.\w)|^\d"
    rf"|\b(?i:{'|'.join(_BEFORE_AN_ORDINAL.split())}) \d\d?)\.\Z"
)
_MAY_LEAD_TO_A_NUMBER = re.compile(r"\b[^\W\d_]{1,4}\.\Z")  # as in `max. 30` and `ext. 204`
_LOOKED_BACK = 12


def _is_wrapped_prose(end: re.Match[str]) -> bool:
    """In a fact sheet, the line before has a label too."""
    if not end["field"]:
        return False
    line_start = end.string.rfind("\n", 0, end.start()) + 1
    return not re.match(r"[^\n:]{1,30}:(\s|$)", end.string[line_start : end.start()])


def sentences(text: str) -> list[str]:
    found, start = [], 0
    for end in _END.finditer(text):
        before = text, max(end.start() - _LOOKED_BACK, 0), end.start()
        precedes_a_number = re.match(r" [$€£]?\d", text[end.start() : end.end() + 2])
        is_bare_no = text[start : end.start()] == "No." and not precedes_a_number
        goes_on = _IS_CUT_SHORT.search(*before) or (precedes_a_number and _MAY_LEAD_TO_A_NUMBER.search(*before))
        if is_bare_no or not (goes_on or _is_wrapped_prose(end)):
            found.append(text[start : end.start()])
            start = end.end()
    return [*found, text[start:]]
