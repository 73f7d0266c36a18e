"""What all of moe_ft's trainers share: preparation, a rate for each piece of the overlay, and the terminal."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from pathlib import Path
from typing import NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer
from transformers import PrinterCallback, ProgressCallback, Trainer, TrainerCallback

from moe_ft import compat, ranks
from moe_ft.anatomy.layers import stock_model
from moe_ft.engine.runner import Runner
from moe_ft.errors import UserError
from moe_ft.methods.router_rows import ROW_RATE
from moe_ft.overlay.model import OverlayModel
from moe_ft.overlay.vocabulary import remember_tokenizer
from moe_ft.progress import BACKWARD_WORK, phases, say
from moe_ft.retention.job import Job
from moe_ft.routing.editing import has_constant_weights, trainable_router_tensors
from moe_ft.training.arguments import MoETrainingArguments
from moe_ft.training.controls import routing_callbacks
from moe_ft.training.memory_plan import fit_to_memory
from moe_ft.training.prepare import Plan, Start, expected_work, prepare
from moe_ft.training.saving import SavingTrainer
from moe_ft.training.terminal import TerminalCallback

# A given --learning_rate is for the first of these pieces that trains, and the rest keep their ratio to it.
LEARNING_RATES = {"lora": 1e-3, "plugin": 3e-4, "rows": 3e-4 * ROW_RATE, "selected": 1e-4, "copy": 1e-4}
_WHOLE_MODEL_RATE = 2e-5
# Damping slows LoRA, which a short run must make up for. In a longer run a higher rate only forgets more.
_SHORT_RUN_STEPS, _MAX_SHORT_RUN_BOOST = 128, 3.0


class _Group(NamedTuple):
    """Tensors that the optimiser can treat alike."""

    piece: str
    decays: bool
    is_sharded: bool


def install(plan: Plan, trainer: Trainer) -> None:
    """Add the plan's callbacks, apart from kinds that the user has already given."""
    given = {type(callback) for callback in trainer.callback_handler.callbacks}
    for callback in plan.callbacks:
        if type(callback) not in given:
            trainer.add_callback(callback)


def training_work(job: Job, retains: bool, compares: bool = False) -> dict[str, float]:
    own = job.tokens * BACKWARD_WORK
    if compares:  # TRL runs two whole answers for each row, through the reference as well
        own = 2 * job.steps * job.rows_per_step * float(job.examples.lengths.mean()) * (BACKWARD_WORK + 1)
    return {"Training": own + job.anchor_tokens * retains * BACKWARD_WORK}


class OverlayTrainer(SavingTrainer):
    """It leaves `args` as they were given, so that they can serve another run."""

    rate_factor = 1.0  # on the default rates

    def __init__(
        self,
        model: OverlayModel,
        args: MoETrainingArguments,
        job: Job,
        callbacks: Sequence[TrainerCallback] = (),
        sources: tuple[object, ...] = (),
        **options: object,
    ) -> None:
        self.job = job
        self.plan: Plan | None = None
        self.learning_rate: float | None = None  # of the first piece, once there is an optimiser
        remember_tokenizer(model.overlay.config, job.encoder.tokenizer)
        use_cache = getattr(model.config, "use_cache", None)
        super().__init__(model, args, [*routing_callbacks(args, job, model), *callbacks], sources, **options)
        if use_cache is not None:
            model.config.use_cache = use_cache  # Trainer turns it off for good, which slows every later generation
        # SIGTERM already saves, and the handler of a JIT checkpoint would displace that.
        for stock in (compat.JITCheckpointCallback, ProgressCallback, PrinterCallback):
            self.remove_callback(stock)
        self.add_callback(TerminalCallback())
        self.runner = Runner(model)
        layers = model.overlay.layers
        if any(trainable_router_tensors(model, layer) for layer in layers) and has_constant_weights(model, layers[0]):
            say("Warning: this model picks one expert with a weight of 1, so the task loss cannot train its routers.")

    @property
    def smallest_pass(self) -> int:
        """The tokens that cannot be split over passes."""
        return int(self.job.examples.lengths.max())

    def prepare(self, start: Start) -> Plan:
        """`train` calls this unless the caller already has."""
        if not any(tensor.requires_grad for tensor in self.model.parameters()):
            raise UserError("Nothing would train. Call add_lora, add_experts, select_experts or train_layers first.")
        fit_to_memory(self.model, self.args, self.smallest_pass)
        self.plan = prepare(self.model, self.job, self.args.retention(), start)
        install(self.plan, self)
        return self.plan

    @contextmanager
    def training_from(self, checkpoint: Path | None) -> Iterator[None]:
        args, warms_up = self.args, self.model.overlay.config.new_experts > 0
        preparing = {} if self.plan else expected_work(self.job, args.retention(), warms_up)
        with phases(preparing | training_work(self.job, args.retains), plain=bool(args.disable_tqdm)):
            if self.plan is None:
                self.prepare(Start(checkpoint))
            checkpointing = fit_to_memory(self.model, args, self.smallest_pass)
            with compat.temporarily(args, activation_checkpointing=checkpointing):
                yield

    def before_optimizer(self) -> None:
        options = self.args.checkpointing_options
        if self.args.activation_checkpointing and not options.get("use_reentrant"):
            stock_model(
                self.model
            ).disable_input_require_grads()  # or the backward pass would run below the lowest trainable layer

    def _default_rates(self) -> dict[str, float]:
        config, rates = self.model.overlay.config, dict(LEARNING_RATES)
        if any("embed" in name and name not in config.frozen for name in config.copies):
            rates["selected"] = rates["copy"] = _WHOLE_MODEL_RATE
        if self.args.shield and self.args.retains and not config.new_experts:
            boost = max(_SHORT_RUN_STEPS / self.job.steps, 1) ** 0.5
            rates["lora"] *= min(boost, _MAX_SHORT_RUN_BOOST)
        return {piece: rate * self.rate_factor for piece, rate in rates.items()}

    def _trained_groups(self) -> dict[_Group, list[Tensor]]:
        overlay, groups = self.model.overlay, defaultdict[_Group, list[Tensor]](list)
        routers = {layer.router_weight_name for layer in overlay.layers}
        for piece, name, tensor in overlay.items():
            if tensor.requires_grad:
                kind = "rows" if piece == "plugin" and name in routers else piece.partition("_")[0]
                groups[_Group(kind, tensor.ndim > 1, ranks.is_sharded_tensor(tensor))].append(tensor)
        return dict(sorted(groups.items(), key=lambda item: list(LEARNING_RATES).index(item[0].piece)))

    def create_optimizer(self, model: nn.Module | None = None) -> Optimizer:
        if self.optimizer is None:
            rates, groups, args = self._default_rates(), self._trained_groups(), copy(self.args)
            first_rate = rates[next(iter(groups)).piece]
            self.learning_rate = args.learning_rate = args.learning_rate or first_rate
            kind, options = self.optimizer_cls_and_kwargs or self.get_optimizer_cls_and_kwargs(
                args, stock_model(self.model)
            )
            parameters = [
                {
                    "params": tensors,
                    "lr": rates[group.piece] * (args.learning_rate / first_rate),
                    "weight_decay": args.weight_decay if group.decays else 0.0,
                }
                for group, tensors in groups.items()
            ]
            self.optimizer: Optimizer | None = kind(parameters, **options)
        assert self.optimizer
        return self.optimizer

    @contextmanager
    def after_step(self, loss: Tensor, grad_norm: Tensor | float | None) -> Iterator[None]:
        control = self.control
        if control.should_training_stop and self.state.global_step > self.last_logged_step and not self.is_interrupted:
            control.should_log = True  # so that the last steps are in the record
        if control.should_log or control.should_save or loss.is_cpu:  # elsewhere, looking would stall the device
            watched = loss
            if grad_norm is not None and not self.args.fp16:  # under fp16, the scaler skips steps that overflow
                watched = loss + (ranks.whole(grad_norm) if isinstance(grad_norm, Tensor) else grad_norm)
            if not ranks.summed(watched).isfinite():
                raise UserError(
                    f"The loss or its gradient stopped being finite by step {self.state.global_step}. Lower "
                    "--learning_rate, or try --dtype float32. Earlier checkpoints are untouched."
                )
        with super().after_step(loss, grad_norm):
            yield
