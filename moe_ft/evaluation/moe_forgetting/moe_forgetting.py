"""The forgetting score as an `evaluate` metric."""

from typing import Any

import datasets
import evaluate

from moe_ft.evaluation.forgetting import measure_forgetting


class MoeForgetting(evaluate.Metric):
    """KL(base || tuned) in nats a token, with loss, top-1 agreement and routing overlap."""

    def _info(self) -> Any:
        return evaluate.MetricInfo(
            description=self.__doc__,
            citation="",
            inputs_description="predictions: texts. model: an MoEAdapter, or a tuned model with `base`. tokenizer.",
            features=datasets.Features({"predictions": datasets.Value("string")}),
        )

    def _compute(self, predictions: list[str], model: Any, tokenizer: Any, base: Any = None) -> dict[str, Any]:
        return measure_forgetting(model, tokenizer, {"texts": predictions}, base, tokens=2**62)["texts"]
