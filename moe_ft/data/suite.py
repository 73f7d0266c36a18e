"""The built-in original domains. Their texts were model-written for this project, and are never trained on."""

from importlib.resources import files

from moe_ft.data.encoder import Encoder
from moe_ft.data.examples import Examples

DOMAINS = ("prose", "code", "maths", "chat")


def built_in_suite(encoder: Encoder) -> dict[str, Examples]:
    """In the files, `===` separates rows and `---` a request from its answer."""
    own = Encoder(encoder.tokenizer, date=encoder.date)  # unaffected by a run's --max_length and column names
    suite = {}
    for name in DOMAINS:
        rows = (
            (files("moe_ft.data") / "suite_texts" / f"{name}.txt").read_text(encoding="utf-8").strip().split("\n===\n")
        )
        pairs = [row.split("\n---\n") for row in rows]
        suite[name] = own.load([{"prompt": p[0], "completion": p[1]} if len(p) == 2 else p[0] for p in pairs])
    return suite
