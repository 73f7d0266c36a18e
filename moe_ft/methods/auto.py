"""Chooses a method from a quick measurement."""

from moe_ft.methods.warm_up import WarmUp

# A new expert is trained to replace an answer, so even rare picks on other text cost more than a shielded LoRA does.
MIN_WINS, MAX_MISFIRES = 0.99, 0.002


def choose_method(warm_up: WarmUp | None, retains: bool) -> tuple[str, str]:
    """The method, and a sentence on why. Without `warm_up`, new experts are ruled out."""
    if warm_up is None:
        return (
            "lora",
            f"Chose lora, because {'--keep_expert_count rules out new experts' if retains else '--replay is none'}.",
        )
    wins, misfires = warm_up.separability()
    finding = f"new router rows win {wins:.0%} of the new tokens and {misfires:.1%} of unseen replay"
    if wins >= MIN_WINS and misfires <= MAX_MISFIRES:
        return "lora+plugin", f"Chose lora+plugin: {finding}, so new experts can learn without disturbing other text."
    return "lora", f"Chose lora: {finding}. New experts need at least {MIN_WINS:.0%} and at most {MAX_MISFIRES:.1%}."
