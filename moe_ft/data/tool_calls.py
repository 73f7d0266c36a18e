"""Finds tool calls in the text of an answer, in the styles that chat templates write."""

import json
import re

_CALL = re.compile(r"(?:<\|?tool_call\|?>|\[TOOL_CALLS\]|to=functions\.[^{]*<\|message\|>)\s*")


def makes_a_call(text: str) -> bool:
    return _CALL.search(text) is not None


def tool_call_is_valid(text: str) -> bool | None:
    """None if the text makes no call."""
    calls = [text[match.end() :] for match in _CALL.finditer(text)]
    for call in calls:
        if call.startswith("<function"):  # the XML style
            if "</function>" not in call:
                return False
            continue
        try:
            json.JSONDecoder().raw_decode(re.sub(r"^[\w.-]+\[ARGS\]", "", call))
        except json.JSONDecodeError:
            return False
    return True if calls else None
