"""Chooses a method from a quick measurement."""

from typing import NamedTuple

from moe_ft.methods.warm_up import WarmUp

# A new expert is trained to replace an answer, so even rare picks on other text cost more than a shielded LoRA does.
MIN_WINS, MAX_MISFIRES = 0.99, 0.002


class Choice(NamedTuple):
    method: str
    reason: str  # a sentence for the user


def choose_method(warm_up: WarmUp | None, retains: bool) -> Choice:
    """Without `warm_up`, new experts are ruled out."""
    if warm_up is None:
        cause = "--keep_expert_count rules out new experts" if retains else "--replay is none"
        return Choice("lora", f"Chose lora, because {cause}.")
    wins, misfires = warm_up.separability()
    finding = f"new router rows win {wins:.0%} of the new tokens and {misfires:.1%} of unseen replay"
    if wins >= MIN_WINS and misfires <= MAX_MISFIRES:
        consequence = "so new experts can learn without disturbing other text"
        return Choice("lora+plugin", f"Chose lora+plugin: {finding}, {consequence}.")
    bar = f"New experts need at least {MIN_WINS:.0%} and at most {MAX_MISFIRES:.1%}"
    return Choice("lora", f"Chose lora: {finding}. {bar}.")
