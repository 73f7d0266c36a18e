"""How far a tuned model has come to prefer the answers that the data prefers."""

import numpy as np

from moe_ft.data.examples import Examples
from moe_ft.evaluation.comparison import Comparison
from moe_ft.evaluation.forgetting import estimate
from moe_ft.report.schema import PreferenceFigures


def preference_figures(comparison: Comparison, examples: Examples) -> PreferenceFigures:
    """An answer's *reward* is the rise in its log-probability over the base's.

    `accuracy` is the share of pairs whose chosen answer has the higher reward, and so starts at chance. For single
    rated answers, it is the share on their own side of the middle between the two kinds' mean rewards. `likelier` is
    the share of pairs whose chosen answer has the lower loss a token.
    """
    before, after = comparison.per_example("nll_before"), comparison.per_example("nll_after")
    rewards, is_good = before - after, examples.desirable
    good, bad = rewards[is_good], rewards[~is_good]
    are_pairs = len(examples) == 2 * examples.row_count
    if are_pairs:
        margins = good - bad
    else:
        middle = (good.mean() + bad.mean()) / 2 if len(good) and len(bad) else 0.0
        margins = np.where(is_good, rewards - middle, middle - rewards)
    credit = np.heaviside(margins, 0.5)  # 1 if right, 0 if wrong, and half for a tie
    accuracy, margin = estimate(credit), estimate(margins)
    figures: PreferenceFigures = {
        "accuracy": accuracy.value,
        "accuracy_interval": accuracy.interval,
        "margin": margin.value,
        "margin_interval": margin.interval,
        "count": len(margins),
    }

    def chosen_is_likelier(losses: np.ndarray) -> np.ndarray:
        per_token = losses / comparison.counts
        return (per_token[is_good] < per_token[~is_good]).astype(float)

    if are_pairs:
        figures["likelier_before"], figures["likelier_before_interval"] = estimate(chosen_is_likelier(before))
        figures["likelier_after"], figures["likelier_after_interval"] = estimate(chosen_is_likelier(after))
    return figures
