"""Finds the first layers, which turn a text's first token into the place where most attention lands.

That token's state becomes hundreds of times larger than the others'. In a chat it is always the same token, which the
shield leaves alone. But plain text may begin with any token, and then one large step in those layers can undo the sink.
"""

from collections.abc import Sequence
from contextlib import ExitStack

from torch import Tensor, nn

from moe_ft.anatomy.layers import decoder_layers, has_experts
from moe_ft.engine.runner import Runner
from moe_ft.example import Example

_PROBED_TOKENS = 8
_LEAST_RATIO = 20  # of the first token's norm to the others'; in Granite it goes from 2 to 1,000 in one layer


def exposed_sink_layers(runner: Runner, new: Sequence[Example]) -> list[nn.Module]:
    """There are none if the `new` data's first token is fixed, or if no sink forms in the first third of the model."""
    start = getattr(runner.model.config.get_text_config(), "bos_token_id", None)
    text = next((example for example in new if not example.has_prompt and example.ids[0] != start), None)
    if text is None or not has_experts(runner.model):
        return []
    probe = Example.of(text.ids[:_PROBED_TOKENS])
    has_sink: dict[nn.Module, bool] = {}  # in the order in which the layers run

    def look(layer: nn.Module, _: object, output: Tensor | Sequence[Tensor]) -> None:
        states = output if isinstance(output, Tensor) else output[0]
        norms = states[0, : len(probe)].flatten(1).float().norm(dim=1)
        has_sink[layer] = bool(norms[0] > _LEAST_RATIO * norms[1:].median())

    with ExitStack() as stack, runner.inference():
        for _, layer in decoder_layers(runner.model):
            stack.enter_context(layer.register_forward_hook(look))
        runner.forward(runner.batch([probe]))
    layers = list(has_sink)
    depth = next((place + 1 for place, layer in enumerate(layers) if has_sink[layer]), 0)
    return layers[:depth] if 3 * depth <= len(layers) else []
