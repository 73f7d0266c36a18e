"""transformers' Trainer for a model with an overlay."""

from contextlib import nullcontext
from typing import Any

import torch
from accelerate.utils.memory import clear_device_cache
from torch import Tensor
from transformers.trainer_jit_checkpoint import JITCheckpointCallback

from moe_ft import ranks
from moe_ft.adapter import MoEAdapter
from moe_ft.data.examples import Examples
from moe_ft.data.mix import load_data
from moe_ft.data.sources import several_sources
from moe_ft.engine.runner import Runner
from moe_ft.errors import UserError
from moe_ft.example import Example, shared_length
from moe_ft.progress import say
from moe_ft.retention.replay import replay_budget
from moe_ft.routing.editing import has_constant_weights, trainable_router_tensors
from moe_ft.training.arguments import MoETrainingArguments
from moe_ft.training.batches import ExampleLoader, count_steps, examples_per_step
from moe_ft.training.controls import retention_callbacks, routing_callbacks
from moe_ft.training.encoding import encoder_for, length_limit
from moe_ft.training.flags.checks import check_arguments, check_data
from moe_ft.training.memory_plan import LoadedPlan, fit_to_memory
from moe_ft.training.saving import SavingTrainer

# A given --learning_rate is for the first of these pieces that trains, and the rest keep their ratio to it.
LEARNING_RATES = {"lora": 1e-3, "plugin": 3e-4, "rows": 3e-5, "selected": 1e-4, "copy": 1e-4}
_WHOLE_MODEL_RATE = 2e-5
# Damping slows LoRA, which a short run must make up for. In a longer run a higher rate only forgets more.
_SHORT_RUN_STEPS, _MAX_SHORT_RUN_BOOST = 64, 2.5


class MoETrainer(SavingTrainer):
    """Takes raw or tokenised data, packs each step, and installs retention and routing controls."""

    control: Any

    def __init__(
        self,
        model: Any,
        args: MoETrainingArguments | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        callbacks: list[Any] | None = None,
        **options: Any,
    ) -> None:
        args = args or MoETrainingArguments("run")
        if not isinstance(args, MoETrainingArguments) or processing_class is None or train_dataset is None:
            raise UserError(
                "MoETrainer needs MoETrainingArguments, a train_dataset, and a tokenizer as processing_class."
            )
        if unsupported := [
            name for name in ("data_collator", "compute_loss_func", "compute_metrics") if options.get(name)
        ]:
            raise UserError(f"MoETrainer packs batches and never builds whole logits, so it takes no {unsupported[0]}.")
        check_arguments(args)
        self.adapter = MoEAdapter.of(model)
        model = self.adapter.model
        self.encoder = encoder_for(processing_class, args, length_limit(model.config, LoadedPlan(model, args).fits))
        sources = several_sources(train_dataset)
        loaded = load_data(self.encoder, sources, evaluation=eval_dataset)
        data = loaded.train
        check_data(args, data.row_count, has_eval_data=loaded.test is not None)
        if isinstance(self.encoder.tokenizer.chat_template, str):
            self.adapter.config.chat_template = self.encoder.tokenizer.chat_template
        self._prepared = False
        self._has_replay = False
        use_cache = getattr(model.config, "use_cache", None)
        super().__init__(
            model=model,
            args=args,
            train_dataset=data,
            eval_dataset=loaded.test,
            processing_class=self.encoder.tokenizer if args.chat_template else processing_class,
            sources=(*sources, eval_dataset),
            callbacks=[*routing_callbacks(args, data, model), *(callbacks or [])],
            **options,
        )
        if use_cache is not None:
            model.config.use_cache = use_cache  # Trainer turns it off for good, which slows every later generation
        self.remove_callback(JITCheckpointCallback)  # SIGTERM already saves, and a second handler would displace that
        self.runner = Runner(model, args.token_budget)
        self._check_routers()

    def _check_routers(self) -> None:
        layer = self.adapter.layers[0]
        routes_learn = any(trainable_router_tensors(self.model, other) for other in self.adapter.layers)
        if routes_learn and has_constant_weights(self.model, layer):
            say("Warning: this model picks one expert with a weight of 1, so the task loss cannot train its routers.")

    def planned_work(self) -> tuple[int, int]:
        """The run's steps, and about how many tokens it will compute once shared prefixes are left out."""
        args, data = self.args, self.train_dataset
        steps, per_step = count_steps(data.row_count, args), examples_per_step(args)
        sample = data.shuffled()[:64]
        shared = min(shared_length(example.ids, sample[0].ids) for example in sample) if len(sample) > 1 else 0
        return steps, int(steps * min(per_step, data.row_count) * max(data.row_lengths.mean() - shared, 1))

    def prepare_retention(self, also: list[Examples] | None = None, measured: list[Examples] | None = None) -> None:
        """Sample and read the replay, unless the adapter already has. `also` is replayed too; `measured` never is."""
        args = self.args
        sources = [] if args.replay in ("self", "none") else [self.encoder.load(args.replay)]
        if args.replay != "none" and not self._has_replay and (self.adapter.replay is None or sources or also):
            tokens = args.replay_tokens or replay_budget(self.planned_work()[1])
            self.adapter.gather_replay(
                self.train_dataset, self.encoder, tokens, [*sources, *(also or [])], measured or []
            )
        self._has_replay = True

    def _prepare(self, checkpoint: str | None) -> None:
        if not self.adapter.trainable_parameters:
            raise UserError("Nothing would train. Call add_lora, add_experts, select_experts or train_layers first.")
        if self._prepared:
            return
        args, config = self.args, self.adapter.config
        retains = args.replay != "none"
        self.prepare_retention()
        if config.new_experts and not config.warmed_up and checkpoint is None:
            self.adapter.warm_up(self.train_dataset, self.encoder, replay="self" if retains else None)
        if retains:
            steps, tokens = self.planned_work()
            for callback in retention_callbacks(
                args, self.train_dataset, self.model, self.adapter.memory(), tokens, steps
            ):
                if not any(type(other) is type(callback) for other in self.callback_handler.callbacks):
                    self.add_callback(callback)
        fit_to_memory(self.model, args, int(self.train_dataset.lengths.max()))
        self.runner.token_budget = args.token_budget
        # A shared prefix is one computation, so it cannot take a different random draw for each example.
        settings = vars(self.model.config.get_text_config()).items()
        random = any(
            isinstance(value, float) and value and ("dropout" in key or "jitter" in key) for key, value in settings
        )
        steered = any(getattr(callback, "per_token", False) for callback in self.callback_handler.callbacks)
        self.runner.share_prefixes = not (random or steered or args.neftune_noise_alpha)
        self._prepared = True

    def get_train_dataloader(self) -> ExampleLoader:
        return ExampleLoader(self.train_dataset, self.args)

    def create_optimizer(self, model: Any = None) -> Any:
        if self.optimizer is None:
            overlay = self.model.overlay
            rates = dict(LEARNING_RATES)
            if any("embed" in name for name in overlay.config.copies):
                rates["selected"] = rates["copy"] = _WHOLE_MODEL_RATE
            if self.args.shield and self.args.replay != "none" and not overlay.config.new_experts:
                rates["lora"] *= min(max(_SHORT_RUN_STEPS / self.planned_work()[0], 1) ** 0.5, _MAX_SHORT_RUN_BOOST)
            groups: dict[tuple[str, bool, bool], list[Tensor]] = {}
            routers = {layer.router_weight_name for layer in overlay.layers}
            for piece, name, tensor in overlay.items():
                if tensor.requires_grad:
                    piece = "rows" if piece == "plugin" and name in routers else piece
                    groups.setdefault(
                        (piece.split("_")[0], tensor.ndim > 1, hasattr(tensor, "full_tensor")), []
                    ).append(tensor)
            keys = sorted(groups, key=lambda key: list(rates).index(key[0]))
            self.args.learning_rate = self.args.learning_rate or rates[keys[0][0]]
            factor = self.args.learning_rate / rates[keys[0][0]]
            kind, options = self.optimizer_cls_and_kwargs or self.get_optimizer_cls_and_kwargs(self.args, self.model)
            self.optimizer: Any = kind(
                [
                    {
                        "params": groups[key],
                        "lr": rates[key[0]] * factor,
                        "weight_decay": self.args.weight_decay * key[1],
                    }
                    for key in keys
                ],
                **options,
            )
        return self.optimizer

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> int:
        """Labelled tokens in the whole step, over all ranks."""
        examples = [example for batch in batch_samples for example in batch["examples"]]
        counts = [sum(example.label_count for example in examples), sum(map(len, examples))]
        if ranks.world_size() > 1:
            counts = ranks.summed(torch.tensor(counts, device=device)).tolist()
        labelled, self._tokens_in_step = counts
        self.state.num_input_tokens_seen += self._tokens_in_step
        return labelled

    def _track_num_input_tokens(self, inputs: Any) -> None:
        """Counted with the labels."""

    def floating_point_ops(self, inputs: Any) -> int:
        return 0

    def training_step(self, model: Any, inputs: dict[str, list[Example]], num_items_in_batch: int = 1) -> Tensor:
        model.train()
        batches = self.runner.batches(inputs["examples"], at_least=1)
        total = torch.zeros((), device=self.args.device)
        for batch in batches:
            batch.share = batch.token_count * ranks.world_size() / self._tokens_in_step  # ranks' gradients are averaged
            # Ranks split their examples differently, so only the last piece joins DDP's all-reduce.
            with nullcontext() if batch is batches[-1] or not hasattr(model, "no_sync") else model.no_sync():
                with self.compute_loss_context_manager():
                    hidden, head = self.runner.forward(batch, through=model, labelled_only=True)
                loss = head.cross_entropy(hidden, batch.targets) * (
                    bool(batch.members) * ranks.world_size() / num_items_in_batch
                )
                self.accelerator.backward(loss)
            total += loss.detach()
        if (period := self.args.torch_empty_cache_steps) and self.state.global_step % period == 0:
            clear_device_cache()
        return total

    def _prepare_for_training(self, *args: Any, **options: Any) -> Any:
        if self.args.activation_checkpointing and not (self.args.activation_checkpointing_kwargs or {}).get(
            "use_reentrant"
        ):
            self.model.disable_input_require_grads()  # or the backward pass would run below the lowest trainable layer
        return super()._prepare_for_training(*args, **options)

    def _maybe_log_save_evaluate(self, tr_loss: Tensor, grad_norm: Any, *args: Any, **options: Any) -> None:
        control = self.control
        if (
            control.should_training_stop
            and self.state.global_step > self._globalstep_last_logged
            and not self._stop.stopped
        ):
            control.should_log = True  # so that the last steps are in the record
        if control.should_log or control.should_save or tr_loss.is_cpu:  # elsewhere, looking would stall the device
            watched = tr_loss + (0 if grad_norm is None or self.args.fp16 else ranks.whole(grad_norm))
            if not ranks.summed(watched).isfinite():
                raise UserError(
                    f"The loss or its gradient stopped being finite by step {self.state.global_step}. Lower "
                    "--learning_rate, or try --dtype float32. Earlier checkpoints are untouched."
                )
        super()._maybe_log_save_evaluate(tr_loss, grad_norm, *args, **options)

    def evaluate(
        self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        """The loss per labelled token."""
        examples = self.eval_dataset if eval_dataset is None else self.encoder.load(eval_dataset, evaluation=True)
        if examples is None:
            raise UserError("There is no evaluation data.")
        metrics = {f"{metric_key_prefix}_loss": self.runner.mean_loss(examples, self.args.per_device_eval_batch_size)}
        self.log(metrics)
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics
