"""What the requests of a dataset are about, apart from the instruction that they share."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

from moe_ft.data.encoder import Encoder
from moe_ft.example import Example

_MOST_CHARACTERS = 1200
_BOILERPLATE_SHARE, _MIN_REPEATS = 0.2, 3  # wording that this many requests share belongs to the task
_WORDS = re.compile(r"\S+\s*")
_CLAUSE_END = re.compile(r"""([.:?!。：？"']\s*|\n\s*)$""")


def own_inputs(examples: Iterable[Example], encoder: Encoder) -> list[str]:
    """Of each conversation's last request. Plain text has none."""
    if not encoder.tokenizer.chat_template:
        return []
    prompts = (encoder.tokens.decode(e.ids[: e.last_answer.start]) for e in examples if e.has_prompt)
    requests = [_WORDS.findall(request) for prompt in prompts if (request := encoder.chat.last_request(prompt))]
    starts, ends = _boilerplate(requests, from_end=False), _boilerplate(requests, from_end=True)
    inputs = (
        "".join(words[start : len(words) - end]) for words, start, end in zip(requests, starts, ends, strict=True)
    )
    return [text[:_MOST_CHARACTERS] for text in dict.fromkeys(map(str.strip, inputs)) if text]


def _boilerplate(requests: Sequence[list[str]], from_end: bool) -> list[int]:
    """How many words at one end of each request are whole clauses that many requests share."""
    rows = [words[::-1] if from_end else words for words in requests]
    enough = max(_BOILERPLATE_SHARE * len(rows), _MIN_REPEATS)
    counts, groups = [0] * len(rows), dict.fromkeys(range(len(rows)), 0)
    for length in range(1, max(map(len, rows), default=0)):
        keys = {place: (group, rows[place][length - 1]) for place, group in groups.items() if len(rows[place]) > length}
        sizes = Counter(keys.values())
        groups = {place: hash(key) for place, key in keys.items() if sizes[key] >= enough}
        for place in groups:
            if _CLAUSE_END.search(rows[place][length if from_end else length - 1]):
                counts[place] = length
    return counts
