"""The figures of a report, with bootstrap intervals."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from transformers import PreTrainedTokenizerBase

from moe_ft.anatomy.layers import ModelLike
from moe_ft.data.encoder import Encoder
from moe_ft.data.examples import Examples
from moe_ft.data.sources import Source
from moe_ft.data.suite import built_in_suite
from moe_ft.engine.runner import Runner
from moe_ft.errors import UserError
from moe_ft.evaluation.comparison import Comparison, compare, rounding_floor
from moe_ft.example import Example, take_tokens
from moe_ft.overlay.model import overlay_model_of
from moe_ft.report.schema import Forgetting, Interval, Learning, Losses

DEFAULT_TOKENS = 8192
_RESAMPLES = 1000
_FLOOR_TOKENS = 96


class Estimate(NamedTuple):
    value: float
    interval: Interval


def estimate(totals: np.ndarray, weights: np.ndarray | None = None) -> Estimate:
    """The examples' totals over their weights (by default 1), with a 95% interval from resampling whole examples."""
    if not np.isfinite(totals).all():
        raise UserError("A model's predictions are not finite, so they cannot be measured. Try --dtype float32.")
    if weights is None:
        weights = np.ones(len(totals))
    draws = np.random.default_rng(0).integers(len(weights), size=(_RESAMPLES, len(weights)))
    resampled = totals[draws].sum(1) / weights[draws].sum(1)
    return Estimate(float(totals.sum() / weights.sum()), np.quantile(resampled, [0.025, 0.975]).tolist())


def _groups(comparison: Comparison) -> np.ndarray:
    """A number for each example, which its duplicates share. They are no further evidence."""
    numbers: dict[bytes, int] = {}
    return np.array([numbers.setdefault(example.ids.tobytes(), len(numbers)) for example in comparison.examples])


def _losses(comparison: Comparison) -> Losses:
    by_group = partial(np.bincount, _groups(comparison))
    counts = by_group(comparison.counts)
    old, new = by_group(comparison.per_example("nll_before")), by_group(comparison.per_example("nll_after"))
    before, after, change = estimate(old, counts), estimate(new, counts), estimate(new - old, counts)
    return {
        "nll_before": before.value,
        "nll_before_interval": before.interval,
        "nll_after": after.value,
        "nll_after_interval": after.interval,
        "nll_change": change.value,
        "nll_change_interval": change.interval,
        "tokens": int(counts.sum()),
        "examples": len(comparison.examples),
        "distinct_examples": len(counts),
    }


def learning_figures(comparison: Comparison) -> Learning:
    """An exact match is an answer whose every token is the model's first choice, as in greedy decoding."""
    has_answer = np.array([example.has_prompt for example in comparison.examples])
    if not has_answer.any():
        return {**_losses(comparison), "exact_match_before": None, "exact_match_after": None}

    def exact_match(figure: str) -> Estimate:
        is_exact = comparison.per_example(figure) == comparison.counts
        groups = np.unique(_groups(comparison)[has_answer], return_inverse=True)[1]
        return estimate(np.bincount(groups, is_exact[has_answer]), np.bincount(groups))

    before, after = exact_match("right_before"), exact_match("right_after")
    return {
        **_losses(comparison),
        "exact_match_before": before.value,
        "exact_match_before_interval": before.interval,
        "exact_match_after": after.value,
        "exact_match_after_interval": after.interval,
    }


def forgetting_figures(comparison: Comparison, base: Runner, encoder: Encoder) -> Forgetting:
    kl = estimate(comparison.per_example("kl"), comparison.counts)
    agreement = estimate(comparison.per_example("agrees"), comparison.counts)
    overlaps = comparison.per_example("overlap")  # NaN if the two models' experts do not correspond
    overlap = estimate(overlaps, comparison.counts) if np.isfinite(overlaps).all() else None
    first_kls, answers = comparison.at_answer_starts("kl", encoder.tokens.encode(encoder.answer_markup()))
    first = estimate(first_kls[answers > 0], answers[answers > 0]) if answers.any() else None
    # Whole openings: text cut off from its start is far more sensitive to rounding than what was measured.
    openings = (example.opening(_FLOOR_TOKENS) for example in comparison.examples)
    probe = take_tokens(openings, _FLOOR_TOKENS, labelled_only=True)
    return {
        **_losses(comparison),
        "kl": kl.value,
        "kl_interval": kl.interval,
        "first_token_kl": first.value if first else None,
        "first_token_kl_interval": first.interval if first else None,
        "top1_agreement": agreement.value,
        "top1_agreement_interval": agreement.interval,
        "routing_overlap": overlap.value if overlap else None,
        "routing_overlap_interval": overlap.interval if overlap else None,
        "kl_noise_floor": rounding_floor(base, probe),
    }


def original_domains(encoder: Encoder, sources: Mapping[str, Source] | None) -> dict[str, Examples]:
    if not sources:
        return built_in_suite(encoder)
    return {name: encoder.load(source, evaluation=True) for name, source in sources.items()}


def measured_part(examples: Examples, tokens: int) -> Sequence[Example]:
    return take_tokens(examples.shuffled(), tokens, labelled_only=True)


def measure_forgetting(
    model: ModelLike,
    tokenizer: PreTrainedTokenizerBase,
    domains: Mapping[str, Source] | None = None,
    base: ModelLike | None = None,
    tokens: int = DEFAULT_TOKENS,
) -> dict[str, Forgetting]:
    """How far `model` has moved from its base on each domain, as in the `original` part of report.json.

    `model` is an MoEAdapter or a PEFT model, or any causal LM if `base` is given. By default the domains are the
    built-in suite. Up to about `tokens` labelled tokens of each are measured.
    """
    if base is None and not hasattr(overlay_model_of(model) or model, "disable_adapter"):
        raise UserError("This model has no adapter to switch off, so pass the model it was tuned from as `base`.")
    before, after = Runner.base_of(model) if base is None else Runner(base), Runner(model)
    encoder = Encoder(tokenizer)
    return {
        name: forgetting_figures(
            compare(before, after, measured_part(examples, tokens), f"Measuring {name}"), before, encoder
        )
        for name, examples in original_domains(encoder, domains).items()
    }
