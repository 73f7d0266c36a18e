"""TRL's chat templates on a tokenizer with merges, and conversations to put through them."""

import json
import re
from functools import cache
from importlib.resources import files

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

FOLDER = files("trl") / "chat_templates"
NAMES = sorted(file.name.removesuffix(".jinja") for file in FOLDER.iterdir() if file.name.endswith(".jinja"))
PARAMETERS = {"type": "object", "properties": {"port": {"type": "string", "description": "Harbour."}}}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "Next high tide.", "parameters": PARAMETERS}}]
# Each joins the end of some generation prompt to the start of some answer.
_MERGES = [("Ċ", "Ċ"), (":", "Ġ"), ("Ġ", "N"), ("Ċ", "<"), ("t", "Ġ")]
_MARKUP = r"<\|[\w▁]+\|?>|<\w+\|>|<｜[\w▁]+｜>|\[/?[A-Z_]{4,}\]|</?(?:think|assistant)>|<(?:start|end)_of_\w+>"


def template(name):
    return (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")


@cache
def tokenizer_for(name):
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, _MERGES)]
    core = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, _MERGES))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = template(name)
    roles = ["<|user|>", "<|assistant|>", "<|system|>"]  # some templates assemble these from pieces
    tokenizer.add_tokens(sorted({*re.findall(_MARKUP, tokenizer.chat_template), *roles}), special_tokens=True)
    return tokenizer


def turn(role, content, **extra):
    return {"role": role, "content": content, **extra}


def calling(*ports, content="", first=1, **extra):
    calls = [
        {"id": f"call{number:05d}", "type": "function", "function": {"name": "tide", "arguments": {"port": port}}}
        for number, port in enumerate(ports, first)
    ]
    return turn("assistant", content, tool_calls=calls, **extra)


def result(content, number=1):
    return turn("tool", content, tool_call_id=f"call{number:05d}", name="tide")


def with_arguments_as_text(messages):
    copy = json.loads(json.dumps(messages))
    for call in (call for message in copy for call in message.get("tool_calls", ())):
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    return copy


def answers(tokenizer, examples):
    """For each run of labelled tokens: the ids before it, and its text."""
    return [
        (example.ids[:start].tolist(), tokenizer.decode(example.ids[start:end]))
        for example in examples
        for start, end in np.flatnonzero(np.diff(np.r_[0, example.labelled.astype(int), 0])).reshape(-1, 2)
    ]
