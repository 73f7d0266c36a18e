"""What the benchmarks share."""

from collections.abc import Iterable, Sequence
from typing import Any

from tokenizers import ByteLevelBPETokenizer
from transformers import PreTrainedTokenizerFast

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def small_tokenizer(texts: Iterable[str] = (), vocabulary: int = 257) -> Any:
    core = ByteLevelBPETokenizer()
    core.train_from_iterator(texts, vocabulary, show_progress=False, special_tokens=["<end>"])
    return PreTrainedTokenizerFast(tokenizer_object=core._tokenizer, eos_token="<end>", pad_token="<end>")


def markdown(rows: Sequence[Sequence[Any]]) -> str:
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in rows]
    return "\n".join([lines[0], "|" + " --- |" * len(rows[0]), *lines[1:]]) + "\n"
