"""Spreads tokens over experts, layer by layer."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx
from torch.utils.data import DataLoader
from transformers import TrainerControl, TrainerState, TrainingArguments
from transformers.utils import ModelOutput

from moe_ft import ranks
from moe_ft.anatomy.layers import LayerSpec, MoELayer
from moe_ft.callbacks.accumulation import StepSizes
from moe_ft.callbacks.routed import RoutedCallback
from moe_ft.errors import UserError
from moe_ft.routing.editing import live_tensor, make_editable, require_trainable_routers
from moe_ft.routing.tap import tap_router
from moe_ft.routing.usage import count_picks, imbalance, shares

DEFAULT_WEIGHTS = {"switch": 0.01, "kl": 0.01, "dynamic": 0.01, "bias": 0.001, "none": 0.0}
_MAX_DYNAMIC_FACTOR = 10.0
_SMOOTHING = 0.1  # keeps the logarithm of an unused expert's load finite


class _WithLoss(torch.autograd.Function):
    """Passes a tensor on, and backpropagates a side loss whenever that tensor gets a gradient.

    This reaches the router under any trainer's own loss and either kind of checkpointing, and leaves the logged
    loss as it was.
    """

    @staticmethod
    def forward(ctx: FunctionCtx, tensor: Tensor, loss: Tensor) -> Tensor:
        return tensor.clone()

    @staticmethod
    def backward(ctx: FunctionCtx, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, torch.ones((), device=grad.device)


class BalanceCallback(RoutedCallback):
    """`switch`, `kl` and `dynamic` are auxiliary losses; `bias` moves the selection bias by `weight` each step."""

    tallies = ("step_picks", "totals")

    def __init__(
        self, strategy: str = "switch", weight: float | None = None, z_loss: float = 0.0, layers: LayerSpec = None
    ) -> None:
        if strategy not in DEFAULT_WEIGHTS:
            raise UserError(f"The balance strategy is one of {', '.join(DEFAULT_WEIGHTS)}, not {strategy}.")
        self.strategy, self.z_loss, self.layer_spec = strategy, z_loss, layers
        self.weight = DEFAULT_WEIGHTS[strategy] if weight is None else weight
        self.has_loss = strategy not in ("bias", "none") or z_loss > 0

    def on_init_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, model: nn.Module, **_: object
    ) -> None:
        """Before a checkpoint loads, so that a resumed overlay has a place for its biases."""
        if self.strategy == "bias":
            make_editable(model, self.layer_spec)

    def start(self) -> None:
        super().start()
        self.step_picks, self.totals = self.zeros(), torch.zeros(3, device=self.device)
        self._logits: dict[int, Tensor] = {}
        self._step_sizes = StepSizes(self.args, self.state.global_step)
        self._micro_batches: int = self.args.gradient_accumulation_steps
        if self.strategy == "bias":
            make_editable(self.model, self.layer_spec)
        if self.has_loss:
            require_trainable_routers(self.model, self.layers, "A balance loss")
            for layer in self.layers:
                tap_router(self.hooks, layer, partial(self._keep_logits, layer))
        # SFTTrainer adds the family's own loss, which would count balance twice.
        if self.has_loss and getattr(self.args, "router_aux_loss_coef", None) != 0:
            self._silence_own_loss()

    def _silence_own_loss(self) -> None:
        def without_own_loss(_: nn.Module, __: object, output: ModelOutput) -> None:
            if router_logits := getattr(output, "router_logits", None):
                output.router_logits = tuple(logits.detach() for logits in router_logits)

        self.hooks.enter_context(self._base.base_model.register_forward_hook(without_own_loss))

    def on_step_begin(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        train_dataloader: DataLoader,
        **_: object,
    ) -> None:
        self._micro_batches = self._step_sizes.advance(train_dataloader)

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        self._step_sizes.end_epoch()

    def _keep_logits(self, layer: MoELayer, _: Tensor, logits: Tensor) -> Tensor:
        if self.active:
            self._logits[layer.index] = logits
        return logits

    def routed(self, place: int, layer: MoELayer, picks: Tensor, weights: Tensor) -> Tensor | None:
        uses = self.uses(picks)
        counts = count_picks(picks, weights, uses, layer.width)
        if self.counting:
            self.step_picks[place] += counts.to(self.device)
        if not self.has_loss:
            return None
        logits = layer.expert_logits(self._logits.pop(layer.index)).float()
        token_share = shares(uses)
        balance = self._balance(shares(counts), token_share @ logits.softmax(-1))
        z = token_share @ logits.logsumexp(-1).square()
        share_of_step = self.batch.share if self.batch else 1 / self._micro_batches
        if self.counting:
            figures = torch.stack([balance.detach(), z.detach(), torch.ones_like(z)])
            self.totals += (figures * share_of_step).to(self.device)
        weight: float | Tensor = self.weight if self.strategy != "bias" else 0.0
        if self.strategy == "dynamic":
            weight = weight * (imbalance(counts) - 1).clamp(0, _MAX_DYNAMIC_FACTOR)
        share = share_of_step / len(self.layers)
        return _WithLoss.apply(weights, self.scaled((weight * balance + self.z_loss * z) * share))

    def _balance(self, load: Tensor, probability: Tensor) -> Tensor:
        if self.strategy != "kl":
            return len(load) * (load * probability).sum()
        # With the load as a constant target, this would draw the probabilities towards a collapse and deepen it. So
        # the two trade places in the backward pass: the load takes the probabilities' gradient, and is drawn to even.
        load = (load + _SMOOTHING / len(load)) / (1 + _SMOOTHING)
        push = _symmetric_kl(load + probability - probability.detach(), torch.full_like(load, 1 / len(load)))
        return _symmetric_kl(load, probability.detach().clamp(min=1e-9)) + push - push.detach()

    @torch.no_grad()
    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if self.strategy == "bias":
            for layer, counts in zip(self.layers, ranks.summed(self.step_picks), strict=True):
                old = counts[: layer.num_experts]
                bias = live_tensor(self.model, str(layer.selection_bias_name))
                bias[..., : layer.num_experts] += self.weight * torch.sign(old.mean() - old).to(bias.device)
        self.step_picks.zero_()

    def figures(self) -> dict[str, float]:
        balance, z, count = ranks.summed(self.totals).tolist()
        self.totals.zero_()
        return {"balance/loss": balance / count, "balance/z_loss": z / count} if count else {}


def _symmetric_kl(first: Tensor, second: Tensor) -> Tensor:
    return ((first - second) * (first.log() - second.log())).sum() / 2
