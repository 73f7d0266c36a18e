"""Trains LoRA in the input directions that ordinary text uses least."""

from collections.abc import Mapping, Sequence

import torch

from moe_ft import compat, ranks
from moe_ft.callbacks.base import MoECallback
from moe_ft.callbacks.own_replay import own_replay
from moe_ft.engine.runner import Runner
from moe_ft.errors import UserError
from moe_ft.example import Example, take_tokens
from moe_ft.overlay.model import overlay_model_of
from moe_ft.retention.lora_pairs import LoraPair, lora_pairs
from moe_ft.retention.shield import Damper, capture_lora_inputs, held_still
from moe_ft.retention.sink import exposed_sink_layers

AIMING_TOKENS = 1536
_INPUT_RATE = 0.5  # A starts well aimed, and the optimiser's noise would blur it
_SINK_RATE = 0.25  # at 0 they would learn nothing of a new language's words


class ShieldCallback(MoECallback):
    """Aims each A matrix at a `sample` of the new data, then damps its gradient and its update.

    That amounts to running the optimiser in damped coordinates. By default, `dampers` come from self-written replay.
    """

    retains = True

    def __init__(self, dampers: Mapping[str, Damper] | None = None, sample: Sequence[Example] = ()) -> None:
        self.dampers, self.sample = dampers, sample

    @torch.no_grad()
    def start(self) -> None:
        pairs, dampers, sample = lora_pairs(self.model), self.dampers, self.sample
        if not pairs:
            raise UserError("The shield acts on LoRA, and this model has none that trains.")
        if dampers is None:
            job, readings = own_replay(self)
            dampers, sample = readings.dampers, job.some_examples
        held = {pair.name: pair for pair in held_still(pairs, [pair.name for pair in pairs if pair.name in dampers])}
        learning = {pair.name: pair for pair in pairs if pair.name in dampers and pair.name not in held}
        self.damped = [(pair.a, dampers[name]) for name, pair in learning.items()]
        sink_layers = exposed_sink_layers(Runner.base_of(self.model), sample)
        early = {module for layer in sink_layers for module in layer.modules()}
        self.slowed = [tensor for pair in learning.values() if pair.reader in early for tensor in (pair.a, pair.b)]
        self._hold(held)
        if not any(pair.b.any() for pair in pairs):  # then A can be redrawn without any effect
            self._aim(learning, dampers, take_tokens(sample, AIMING_TOKENS))

    def _hold(self, pairs: Mapping[str, LoraPair]) -> None:
        self.held = [tensor for pair in pairs.values() for tensor in (pair.a, pair.b)]
        for tensor in self.held:  # so that their gradients have no part in the norm that is clipped
            self.hooks.enter_context(tensor.register_hook(torch.zeros_like))
        wrapped = overlay_model_of(self.model)
        if wrapped and ranks.world_size() == 1:  # DDP waits for a gradient on every tensor
            idle = frozenset(name for name, pair in pairs.items() if not pair.b.any())
            self.hooks.enter_context(compat.temporarily(wrapped.hooks, idle_low_rank=idle))

    def _aim(self, pairs: Mapping[str, LoraPair], dampers: Mapping[str, Damper], sample: Sequence[Example]) -> None:
        with capture_lora_inputs(list(pairs.values()), sample) as inputs:
            Runner.base_of(self.model).run(sample, "Aiming LoRA")
        for names, new in inputs.items():
            if not new.at_labels.any():  # the examples are all alike, or this reads a token without an embedding
                continue
            readers = [pairs[name] for name in names]
            rows = torch.cat([pair.a.flatten(0, -2) for pair in readers]).float()
            aimed = dampers[names[0]].aimed(rows, new, max(pair.rank for pair in readers))
            sizes = [pair.a.shape[:-1].numel() for pair in readers]
            for pair, own in zip(readers, aimed.split(sizes), strict=True):
                pair.a.copy_(own.view_as(pair.a))

    @torch.no_grad()
    def on_pre_optimizer_step(self, *_: object, **__: object) -> None:
        self.before = {tensor: tensor.clone() for tensor in {*(a for a, _ in self.damped), *self.slowed}}
        for tensor in self.held:
            tensor.grad = None
        for a, damper in self.damped:
            if a.grad is not None:
                a.grad = damper(a.grad)

    @torch.no_grad()
    def on_optimizer_step(self, *_: object, **__: object) -> None:
        for a, damper in self.damped:
            a.copy_(self.before[a] + _INPUT_RATE * damper(a - self.before[a]))
        for tensor in self.slowed:
            tensor.lerp_(self.before[tensor], 1 - _SINK_RATE)
        self.before = {}
