"""What quantising the experts costs, apart from anything that training did."""

from collections.abc import Sequence

import torch

from moe_ft.anatomy.layers import find_layers
from moe_ft.engine.runner import Runner
from moe_ft.evaluation.comparison import compare
from moe_ft.example import Example
from moe_ft.report.schema import Quantization
from moe_ft.routing.usage import shares

_LISTED = 10


def quantization_effect(original: Runner, quantized: Runner, examples: Sequence[Example]) -> Quantization:
    """An expert is hurt by its weights' relative error, in proportion to how often it is picked."""
    comparison = compare(original, quantized, examples, "Measuring quantisation")
    layers = find_layers(quantized.model)
    errors = torch.tensor(
        [[getattr(layer.experts, name).errors for name in layer.expert_tensors[:2]] for layer in layers]
    ).mean(1)
    used = shares(comparison.routing["usage_before"])
    worst = (errors * used).flatten().topk(min(_LISTED, errors.numel())).indices.tolist()
    return {
        "scheme": vars(quantized.model)["expert_quantization"],
        "kl": comparison.mean("kl"),
        "top1_agreement": comparison.mean("agrees"),
        "routing_overlap": comparison.mean("overlap"),
        "worst_experts": [
            {
                "layer": layers[place].index,
                "expert": expert,
                "error": float(errors[place, expert]),
                "share": float(used[place, expert]),
            }
            for place, expert in (divmod(flat, errors.shape[1]) for flat in worst)
        ],
    }
