"""Chooses a method from a quick measurement."""

from moe_ft.methods.warm_up import WarmUp

SEPARABLE = 0.6


def choose_method(warm_up: WarmUp | None, retains: bool) -> tuple[str, str]:
    """The method, and a sentence on why. Without `warm_up`, new experts are ruled out."""
    if warm_up is None:
        return (
            "lora",
            f"Chose lora, because {'--keep_expert_count rules out new experts' if retains else '--replay is none'}.",
        )
    share = warm_up.separability()
    finding = f"router rows that stay silent on replay win {share:.0%} of the new tokens"
    if share >= SEPARABLE:
        return "lora+plugin", f"Chose lora+plugin: {finding}, so new experts can learn without disturbing other text."
    return "lora", f"Chose lora: {finding}, under the {SEPARABLE:.0%} at which new experts are worth adding."
