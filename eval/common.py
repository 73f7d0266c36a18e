"""What the benchmarks share."""

import hashlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from tokenizers import ByteLevelBPETokenizer
from transformers import PreTrainedTokenizerFast

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
_NO_BEARING = {"cli", "report", "reshape", "studies", "gpu", "distillation.py", "records.py", "speed.py", "waits.py"}


def code_digest() -> str:
    """Of all code that can change a benchmark's figures."""
    root = Path(__file__).parent.parent
    files = [
        file for name in ("moe_ft", "eval") for file in (root / name).rglob("*") if file.suffix in (".py", ".yaml")
    ]
    bearing = [file for file in sorted(files) if not _NO_BEARING & set(file.relative_to(root).parts)]
    return hashlib.sha256(b"".join(file.read_bytes() for file in bearing)).hexdigest()


def small_tokenizer(texts: Iterable[str] = (), vocabulary: int = 257) -> Any:
    core = ByteLevelBPETokenizer()
    core.train_from_iterator(texts, vocabulary, show_progress=False, special_tokens=["<end>"])
    return PreTrainedTokenizerFast(tokenizer_object=core._tokenizer, eos_token="<end>", pad_token="<end>")


def markdown(rows: Sequence[Sequence[Any]]) -> str:
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in rows]
    return "\n".join([lines[0], "|" + " --- |" * len(rows[0]), *lines[1:]]) + "\n"
