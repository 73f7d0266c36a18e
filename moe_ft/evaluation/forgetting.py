"""The figures of a report, with bootstrap intervals."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from moe_ft.data.encoder import Encoder
from moe_ft.data.examples import Examples
from moe_ft.data.suite import built_in_suite
from moe_ft.engine.runner import Runner
from moe_ft.errors import UserError
from moe_ft.evaluation.comparison import Comparison, compare, rounding_floor
from moe_ft.example import Example, take_tokens
from moe_ft.overlay.model import overlay_model_of

DEFAULT_TOKENS = 8192
_RESAMPLES = 1000
_FLOOR_TOKENS = 96
Figures = dict[str, float | list[float] | None]  # NAME_interval is a pair


def ratios(totals: Mapping[str, np.ndarray], weights: np.ndarray) -> dict[str, Any]:
    """Each total over the weights, with a 95% interval from resampling whole examples."""
    draws = np.random.default_rng(0).integers(len(weights), size=(_RESAMPLES, len(weights)))
    figures: dict[str, Any] = {}
    for name, values in totals.items():
        known = bool(np.isfinite(values).all())
        figures[name] = float(values.sum() / weights.sum()) if known else None
        resampled = values[draws].sum(1) / weights[draws].sum(1)
        figures[f"{name}_interval"] = np.quantile(resampled, [0.025, 0.975]).tolist() if known else None
    return figures


def _losses(comparison: Comparison) -> dict[str, Any]:
    before, after = comparison.per_example("nll_before"), comparison.per_example("nll_after")
    figures = ratios({"nll_before": before, "nll_after": after, "nll_change": after - before}, comparison.counts)
    return figures | {"tokens": int(comparison.counts.sum()), "examples": len(comparison.counts)}


def learning_figures(comparison: Comparison) -> dict[str, Any]:
    """An exact match is an answer whose every token is the model's first choice, as in greedy decoding."""
    answers = np.array([example.has_prompt for example in comparison.examples])
    if not answers.any():
        return _losses(comparison) | {"exact_match_before": None, "exact_match_after": None}
    exact = {
        f"exact_match_{stage}": (comparison.per_example(f"right_{stage}") == comparison.counts)[answers].astype(float)
        for stage in ("before", "after")
    }
    return _losses(comparison) | ratios(exact, np.ones(answers.sum()))


def forgetting_figures(comparison: Comparison, base: Runner) -> dict[str, Any]:
    names = {"kl": "kl", "top1_agreement": "agrees", "routing_overlap": "overlap"}
    figures = ratios({name: comparison.per_example(source) for name, source in names.items()}, comparison.counts)
    # Whole openings: text cut off from its start is far more sensitive to rounding than what was measured.
    openings = (example.opening(_FLOOR_TOKENS) for example in comparison.examples)
    probe = take_tokens(openings, _FLOOR_TOKENS, labelled_only=True)
    return _losses(comparison) | figures | {"kl_noise_floor": rounding_floor(base, probe)}


def original_domains(encoder: Encoder, sources: Mapping[str, Any] | None) -> dict[str, Examples]:
    if not sources:
        return built_in_suite(encoder)
    return {name: encoder.load(source, evaluation=True) for name, source in sources.items()}


def measured_part(examples: Examples, tokens: int) -> Sequence[Example]:
    return take_tokens(examples.shuffled(), tokens, labelled_only=True)


def measure_forgetting(
    model: Any, tokenizer: Any, domains: Mapping[str, Any] | None = None, base: Any = None, tokens: int = DEFAULT_TOKENS
) -> dict[str, dict[str, Any]]:
    """How far `model` has moved from its base on each domain, as in the `original` part of report.json.

    `model` is an MoEAdapter or a PEFT model, or any causal LM if `base` is given. By default the domains are the
    built-in suite. Up to about `tokens` labelled tokens of each are measured.
    """
    if base is None and not hasattr(overlay_model_of(model) or model, "disable_adapter"):
        raise UserError("This model has no adapter to switch off, so pass the model it was tuned from as `base`.")
    before, after = Runner.base_of(model) if base is None else Runner(base), Runner(model)
    return {
        name: forgetting_figures(compare(before, after, measured_part(examples, tokens), f"Measuring {name}"), before)
        for name, examples in original_domains(Encoder(tokenizer), domains).items()
    }
