"""Finds tool calls in the text of an answer, in the styles that chat templates write."""

import json
import re

_CALL = re.compile(r"(?:<tool_call>|<\|tool_call\|?>|\[TOOL_CALLS\]|to=functions\.[^{]*<\|message\|>)\s*")
_OTHER_THAN_JSON = {  # how a call starts and ends
    "<function": "</function>",  # Qwen3-Coder
    r"[\w.-]+\s*(<arg_key>|</tool_call>)": "</tool_call>",  # GLM
    r"call:[\w.-]+\{": "}<tool_call|>",  # Gemma 4
}


def makes_a_call(text: str) -> bool:
    return _CALL.search(text) is not None


def tool_call_is_valid(text: str) -> bool | None:
    """None if the text makes no call."""
    calls = [text[match.end() :] for match in _CALL.finditer(text)]
    return all(map(_is_whole, calls)) if calls else None


def _is_whole(call: str) -> bool:
    for start, end in _OTHER_THAN_JSON.items():
        if re.match(start, call):
            return end in call
    try:
        json.JSONDecoder().raw_decode(re.sub(r"^[\w.-]+\[ARGS\]", "", call))
    except json.JSONDecodeError:
        return False
    return True
