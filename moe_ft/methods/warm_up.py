"""Brings plug-in experts into a model without disturbing it, before they train with their router rows."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from moe_ft import ranks
from moe_ft.anatomy.growth import DORMANT_BIAS, is_bias
from moe_ft.anatomy.layers import MoELayer, device_of
from moe_ft.engine.runner import Runner
from moe_ft.example import Example, take_tokens
from moe_ft.methods.router_rows import firing_rate, fit_rows
from moe_ft.overlay.model import OverlayModel
from moe_ft.progress import say, track
from moe_ft.report.schema import WarmUpFigures
from moe_ft.routing.capture import CAPTURE_BYTES, RouterInputs, capture_router_inputs, real_tokens
from moe_ft.routing.usage import per_expert
from moe_ft.settings import WARM_UP_STEPS

DORMANT_BELOW = 0.05  # share of held-out new tokens that a layer's rows must win
_FIRST_LAYERS_DIVISOR = 6
_STRICTNESS = (1.0, 0.3, 0.05)  # tried in turn, until some layer is not dormant
_IMITATION_STEPS, _IMITATION_ROWS, _IMITATION_RATE = 16, 256, 0.01
_TASK_STEPS, _TASK_RATE = 4, 3e-4


class WinRates(NamedTuple):
    """The shares of held-out tokens that pick one of the new rows."""

    new: float
    replay: float


_DORMANT = WinRates(0.0, 0.0)


def _mean(rates: Sequence[WinRates]) -> WinRates:
    return WinRates(*torch.tensor(rates).mean(0).tolist())


@torch.no_grad()
def connect(model: OverlayModel, layers: Sequence[MoELayer], live: bool = True) -> None:
    """Give new experts an ordinary bias, or one that keeps them out, in families that have one."""
    overlay = model.overlay
    for name in (name for layer in layers for name in overlay.grown_names(layer) if is_bias(name)):
        slices = overlay.tensor("plugin", name)
        slices.copy_(overlay.mean_slices(name) if live else torch.full_like(slices, DORMANT_BIAS))


class WarmUp:
    """Each step returns its own figures. `replay` holds the routers' inputs on replay, where there is retention."""

    def __init__(
        self, model: OverlayModel, examples: Sequence[Example], replay: dict[int, RouterInputs], tokens: int
    ) -> None:
        self.model, self.overlay, self.replay = model, model.overlay, replay
        self.examples, self.device = examples, device_of(model)
        self.runner = Runner(model)
        layer = self.overlay.layers[0]
        width = layer.tensor(layer.router_weight_name).shape[1]
        tokens = min(tokens, CAPTURE_BYTES // (4 * width * len(self.overlay.layers)))
        self.sample = take_tokens((Example.of(example.ids[:tokens]) for example in examples), tokens)
        self.active = [layer for layer in self.overlay.layers if layer.index in self.overlay.config.plugin_layers]
        self._outputs: dict[int, list[Tensor]] = {layer.index: [] for layer in self.overlay.layers}
        self._usage = {layer.index: torch.zeros(layer.width, device=self.device) for layer in self.overlay.layers}
        self._inputs = self._observe()

    @contextmanager
    def _on_experts(self, layers: Sequence[MoELayer], hook: Callable[..., Tensor | None]) -> Iterator[None]:
        with ExitStack() as stack:
            for layer in layers:
                stack.enter_context(layer.experts.register_forward_hook(partial(hook, layer)))
            yield

    def _observe(self) -> dict[int, RouterInputs]:
        def record(layer: MoELayer, _: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> None:
            self._outputs[layer.index].append(output.to("cpu", copy=True))
            _hidden, picks, weights = args
            self._usage[layer.index] += per_expert(picks, weights * real_tokens()[:, None], layer.width)

        connect(self.model, self.overlay.layers)
        with capture_router_inputs(self.model, 1) as inputs, self._on_experts(self.overlay.layers, record):
            self.runner.run(self.sample, "Warm-up: reading the new data")
        return inputs

    def _share(self, layer: MoELayer, place: int, names: list[str]) -> None:
        """Send a layer's fitted tensors from the rank that fitted them."""
        if ranks.world_size() == 1:
            return
        for name in names:
            torch.distributed.broadcast(self.overlay.tensor("plugin", name).data, place % ranks.world_size())

    def clone_rows(self) -> None:
        """The textbook start, without warm-up: each new expert's row is that of the expert it copies."""
        with torch.no_grad():
            for layer, sources in self.clone_experts().items():
                rows = self.overlay.base_tensor(layer.router_weight_name)[sources]
                self.overlay.tensor("plugin", layer.router_weight_name).copy_(rows)
        connect(self.model, [layer for layer in self.overlay.layers if layer not in self.active], live=False)

    @torch.no_grad()
    def clone_experts(self) -> dict[MoELayer, list[int]]:
        """Start from the experts that the new data relies on most."""
        sources = {}
        for layer in self.active:
            busiest = ranks.summed(self._usage[layer.index])[: layer.num_experts].argsort(descending=True, stable=True)
            sources[layer] = [int(busiest[new % layer.num_experts]) for new in range(self.overlay.config.new_experts)]
            for name in layer.expert_names:
                self.overlay.tensor("plugin", name).copy_(self.overlay.base_tensor(name)[sources[layer]])
        return sources

    def rows(self) -> dict[str, float]:
        """Fit the rows on most tokens, and judge them on the rest."""
        layers = self.overlay.layers
        if self.replay and self.active == layers:
            # The first layers route by the token itself, so rows there fire on words that replay lacks. On a text's
            # first token that breaks its attention sink, and with it the whole text.
            self.active = layers[len(layers) // _FIRST_LAYERS_DIVISOR :]
        for strictness in _STRICTNESS:
            mine = track(ranks.my_share(layers), "Warm-up: router rows", "layers")
            rates = ranks.join_shares([self._fit_layer(layer, strictness) for layer in mine])
            if any(rates):
                break
            say("No router row can win the new data and stay silent on replay, so silence counts for less.")
        for place, layer in enumerate(layers):
            self._share(layer, place, [layer.router_weight_name])
        self.active = [layer for layer, rate in zip(layers, rates, strict=True) if rate]
        connect(self.model, [layer for layer in layers if layer not in self.active], live=False)
        self.clone_experts()
        wins, misfires = _mean([rate for rate in rates if rate] or [_DORMANT])
        figures = {"new_tokens_won": wins, "dormant_layers": len(layers) - len(self.active)}
        return figures | ({"replay_tokens_won": misfires} if self.replay else {})

    def _fit_layer(self, layer: MoELayer, strictness: float = 1.0) -> WinRates | None:
        """None for a layer that stays dormant."""

        def split(tokens: RouterInputs) -> tuple[RouterInputs, RouterInputs]:
            # Runs of tokens, so that held-out ones mostly come from other sentences.
            held = torch.arange(len(tokens.best)) // 16 % 10 == 9
            return (tokens[~held], tokens[held]) if held.any() else (tokens, tokens)

        new, new_held = split(self._inputs[layer.index])
        replay, replay_held = split(self.replay[layer.index]) if self.replay else (None, None)
        rates = None
        if layer in self.active:
            rows = fit_rows(new, replay, self.device, strictness=strictness)
            misfires = firing_rate(rows, replay_held) if replay_held else 0.0
            rates = WinRates(firing_rate(rows, new_held), misfires)
        if rates is None or rates.new < DORMANT_BELOW:
            rows, rates = fit_rows(new, replay, self.device, dormant=True), None
        self.overlay.tensor("plugin", layer.router_weight_name).data.copy_(rows)
        return rates

    def imitate(self) -> dict[str, float]:
        """Train each layer's new experts to supply what the displaced old ones did."""
        lessons: dict[int, list[tuple[Tensor, ...]]] = {layer.index: [] for layer in self.overlay.layers}

        def record(layer: MoELayer, _: nn.Module, args: tuple[Tensor, ...], old_part: Tensor) -> Tensor:
            hidden, picks, weights = args
            before = self._outputs[layer.index].pop(0).to(old_part.device)
            is_new = (picks >= layer.num_experts) & real_tokens()[:, None]
            lesson = hidden, (picks - layer.num_experts).clamp(min=0), weights * is_new, before - old_part
            lessons[layer.index].append(tuple(part[is_new.any(1)].cpu() for part in lesson))
            return before  # so that later layers still see the base model's states

        with self.model.hooks.switched("grown"), self._on_experts(self.overlay.layers, record):
            self.runner.run(self.sample, "Warm-up: reading the displaced experts")
        mine = {}
        for place, layer in enumerate(self.active):
            parts = ranks.join_shares(lessons.pop(layer.index))
            if place % ranks.world_size() == ranks.rank():
                mine[layer] = [torch.cat(column).to(self.device) for column in zip(*parts, strict=True)]
        errors = ranks.join_shares(
            [self._imitate_layer(layer, *mine[layer]) for layer in track(list(mine), "Warm-up: imitation", "layers")]
        )
        for place, layer in enumerate(self.active):
            self._share(layer, place, layer.expert_names)
        before, after = torch.tensor(errors or [(0.0, 0.0)]).mean(0).tolist()
        return {"error_before": before, "error_after": after}

    def _imitate_layer(
        self, layer: MoELayer, hidden: Tensor, picks: Tensor, weights: Tensor, missing: Tensor
    ) -> tuple[float, float]:
        """The error relative to the missing output, before and after."""
        if not len(hidden):
            return 0.0, 0.0
        tensors = [self.overlay.tensor("plugin", name) for name in layer.expert_names]
        groups = [{"params": [t], "lr": _IMITATION_RATE * float(t.detach().std())} for t in tensors]
        optimizer = torch.optim.Adam(groups, fused=True)
        energy = missing.float().square().mean().clamp(min=1e-20)

        def output(rows: Tensor) -> Tensor:
            with self.model.hooks.shadowing(layer):
                return self.model.hooks.run_bank("plugin", layer, hidden[rows], picks[rows], weights[rows]).float()

        def error(rows: Tensor) -> Tensor:
            return (output(rows) - missing[rows]).square().mean() / energy

        order = torch.randperm(len(hidden), generator=torch.Generator().manual_seed(layer.index))
        held, rest = order[: len(order) // 10 + 1], order[len(order) // 10 :]
        with torch.no_grad():
            before = float(error(held))
            # A clone with a top logit overshoots. The best common scale removes most of that at once.
            rows = rest[:_IMITATION_ROWS]
            start = output(rows)
            best_scale = (start * missing[rows]).sum() / start.square().sum().clamp(min=1e-20)
            down_projection = tensors[1]
            down_projection *= best_scale.clamp(0.05, 1)
        for step in range(_IMITATION_STEPS):
            error(rest.roll(-step * _IMITATION_ROWS)[:_IMITATION_ROWS]).backward(inputs=tensors)
            optimizer.step()
            optimizer.zero_grad()
        return before, float(error(held).detach())

    def task(self) -> dict[str, float]:
        """Train the new experts on the task loss with their rows held. Without replay, every token is sent to them."""
        tensors = [self.overlay.tensor("plugin", name) for layer in self.active for name in layer.expert_names]
        if not tensors:
            return {}
        optimizer = torch.optim.Adam(tensors, _TASK_RATE, fused=True)
        losses = []
        with ExitStack() as stack:
            stack.enter_context(self.runner.evaluating())
            stack.enter_context(self.runner.packing())
            if not self.replay:
                for layer in self.active:
                    stack.enter_context(layer.experts.register_forward_pre_hook(partial(_force_new_experts, layer)))
            for step in track(range(min(_TASK_STEPS, len(self.sample))), "Warm-up: task loss", "steps"):
                examples = [self.examples[place] for place in range(step, len(self.sample), _TASK_STEPS)]
                labels = sum(example.label_count for example in examples)
                total = torch.zeros((), device=self.device)
                for batch in self.runner.batches(ranks.my_share(examples), at_least=1):
                    hidden, head = self.runner.forward(batch, labelled_only=True)
                    weight = 1 if batch.members else 0  # a filler only keeps the ranks in step
                    loss = head.cross_entropy(hidden, batch.targets) * weight / labels
                    loss.backward()
                    total += loss.detach()
                for tensor in tensors:
                    assert tensor.grad is not None
                    tensor.grad = ranks.summed(tensor.grad)
                optimizer.step()
                self.model.zero_grad()
                losses.append(float(ranks.summed(total)))
        return {"loss_first": losses[0], "loss_last": losses[-1]}

    def run(self, steps: Sequence[str]) -> WarmUpFigures:
        figures = {}
        if "rows" not in steps:
            self.clone_rows()
        for step in WARM_UP_STEPS:
            if step in steps:
                figures[step] = getattr(self, step)()
            if figures.get(step):
                shown = [f"{name.replace('_', ' ')} {value:.3g}" for name, value in figures[step].items()]
                say(f"Warm-up, {step}: {', '.join(shown)}")
        if not self.active:
            say(
                "No layer can tell the new data from ordinary text, so the new experts stay dormant. Try --method lora."
            )
        self.overlay.config.warmed_up = True
        return figures


def _force_new_experts(layer: MoELayer, _: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """A token that picked no new expert gives its weakest slot to one."""
    hidden, picks, weights = args
    missed = (picks < layer.num_experts).all(1, keepdim=True)
    weakest = torch.zeros_like(picks, dtype=torch.bool).scatter_(1, weights.argmin(1, keepdim=True), True)
    some_new_expert = layer.num_experts + picks % (layer.width - layer.num_experts)
    return hidden, torch.where(missed & weakest, some_new_expert, picks), weights
