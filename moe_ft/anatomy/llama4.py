"""Gives Llama 4's MoE block the interface that other families share.

The stock block runs every expert on every token, and multiplies an expert's input by the gate, not its output. These
classes compute the same function from the picked experts alone.
"""

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.models.llama4 import modeling_llama4 as stock

from moe_ft import compat


class Llama4Router(stock.Llama4Router):
    def forward(self, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        logits = nn.Linear.forward(self, hidden)
        top = logits.topk(self.top_k)
        return logits, top.values.float().sigmoid().to(logits.dtype), top.indices


class Llama4TextExperts(stock.Llama4TextExperts):
    config: PreTrainedConfig
    scales_inputs = True

    def forward(self, hidden: Tensor, index: Tensor, weights: Tensor) -> Tensor:
        if compat.experts_implementation(self.config) == compat.OWN_EXPERTS:
            return compat.ALL_EXPERTS_FUNCTIONS[compat.OWN_EXPERTS](self, hidden, index, weights)
        gates = weights.new_zeros(len(hidden), self.num_experts).scatter(1, index, weights)
        return super().forward(gates.T.contiguous()[..., None] * hidden).unflatten(0, (self.num_experts, -1)).sum(0)

    def _apply_gate(self, gate_and_up: Tensor) -> Tensor:
        gate, up = gate_and_up.chunk(2, -1)
        return up * self.act_fn(gate)


class Llama4TextMoe(stock.Llama4TextMoe):
    def forward(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        hidden = hidden.reshape(-1, self.hidden_dim)
        logits, weights, index = self.router(hidden)
        return torch.add(self.shared_expert(hidden), self.experts(hidden, index, weights)), logits


def give_shared_interface(block: nn.Module, config: PreTrainedConfig) -> None:
    """A block that PEFT has wrapped is left as it is."""
    if type(block.experts) is not stock.Llama4TextExperts or type(block.router) is not stock.Llama4Router:
        return
    block.__class__, block.router.__class__, block.experts.__class__ = Llama4TextMoe, Llama4Router, Llama4TextExperts
    layout = {"has_gate": True, "is_concatenated": True, "is_transposed": True}
    vars(block.experts).update(layout, config=config, has_bias=False, has_post_expert_norm=False)
