"""Does the router treat hard tokens differently from easy ones?"""

from collections.abc import Sequence

import numpy as np

from moe_ft.evaluation.comparison import Comparison
from moe_ft.report.schema import Difficulty, DifficultyBucket

BUCKETS = ("easiest", "easy", "middle", "hard", "hardest")
_NOTABLE = 0.2  # rank correlation


def difficulty_buckets(comparisons: Sequence[Comparison]) -> Difficulty | None:
    """Fifths of the tokens by the base's loss, with the tuned model's routing in each."""
    columns = {
        name: np.concatenate([c.per_token(name) for c in comparisons])
        for name in ("nll_before", "nll_after", "entropy", "effective")
    }
    if len(columns["entropy"]) < len(BUCKETS) or not np.isfinite(columns["entropy"]).all():
        return None
    by_loss = columns["nll_before"].argsort()
    buckets: list[DifficultyBucket] = [
        {
            "name": name,
            "tokens": len(rows),
            "nll_before": float(columns["nll_before"][rows].mean()),
            "nll_after": float(columns["nll_after"][rows].mean()),
            "entropy": float(columns["entropy"][rows].mean()),
            "effective": float(columns["effective"][rows].mean()),
        }
        for name, rows in zip(BUCKETS, np.array_split(by_loss, len(BUCKETS)), strict=True)
    ]
    ranked = [columns[name].argsort().argsort() for name in ("nll_before", "entropy")]
    correlation = float(np.min(np.corrcoef(np.stack(ranked)))) if np.ptp(columns["entropy"]) > 1e-6 else 0.0
    if abs(correlation) < _NOTABLE:
        verdict = "The router does not tell easy tokens from hard ones: it is about equally sure of both"
    else:
        degree = "less" if correlation > 0 else "more"
        verdict = f"The router tells easy tokens from hard ones: it is {degree} sure on hard ones"
    return {
        "buckets": buckets,
        "correlation": correlation,
        "verdict": f"{verdict} (rank correlation {correlation:+.2f}).",
    }
