"""How far a tuned model has come to prefer the answers that the data prefers."""

import numpy as np

from moe_ft.data.examples import Examples
from moe_ft.evaluation.comparison import Comparison
from moe_ft.evaluation.forgetting import Figures, ratios


def preference_figures(comparison: Comparison, examples: Examples) -> Figures:
    """An answer's *reward* is the rise in its log-probability over the base's.

    `accuracy` is the share of pairs whose chosen answer has the higher reward, and so starts at chance. For single
    rated answers, it is the share on their own side of the middle between the two kinds' mean rewards. `likelier` is
    the share of pairs whose chosen answer has the lower loss a token.
    """
    before, after = comparison.per_example("nll_before"), comparison.per_example("nll_after")
    rewards, is_good = before - after, examples.desirable
    if len(examples) == 2 * examples.row_count:
        margins = rewards[is_good] - rewards[~is_good]
        likelier = {
            f"likelier_{stage}": (losses[is_good] < losses[~is_good]).astype(float)
            for stage, losses in (("before", before / comparison.counts), ("after", after / comparison.counts))
        }
    else:
        kinds = [rewards[is_good], rewards[~is_good]]
        middle = np.mean([kind.mean() for kind in kinds]) if all(map(len, kinds)) else 0.0
        margins, likelier = np.where(is_good, rewards - middle, middle - rewards), {}
    right = (margins > 0) + 0.5 * (margins == 0)
    return ratios({"accuracy": right, "margin": margins, **likelier}, np.ones(len(margins))) | {"count": len(margins)}
