"""The forgetting score as an `evaluate` metric."""

import datasets
import evaluate
from transformers import PreTrainedTokenizerBase

from moe_ft.anatomy.layers import ModelLike
from moe_ft.evaluation.forgetting import measure_forgetting
from moe_ft.report.schema import Forgetting


class MoeForgetting(evaluate.Metric):
    """KL(base || tuned) in nats a token, with loss, top-1 agreement and routing overlap."""

    def _info(self) -> evaluate.MetricInfo:
        return evaluate.MetricInfo(
            description=self.__doc__,
            citation="",
            inputs_description="predictions: texts. model: an MoEAdapter, or a tuned model with `base`. tokenizer.",
            features=datasets.Features({"predictions": datasets.Value("string")}),
        )

    def _compute(
        self,
        predictions: list[str],
        model: ModelLike,
        tokenizer: PreTrainedTokenizerBase,
        base: ModelLike | None = None,
    ) -> Forgetting:
        return measure_forgetting(model, tokenizer, {"texts": predictions}, base, tokens=2**62)["texts"]
