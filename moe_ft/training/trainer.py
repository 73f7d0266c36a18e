"""MoETrainer: supervised training on packed batches."""

from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import cast

import numpy as np
import torch
from accelerate.utils.memory import clear_device_cache
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase, TrainerCallback
from transformers.trainer_utils import PredictionOutput

from moe_ft import compat, ranks
from moe_ft.anatomy.layers import ModelLike
from moe_ft.callbacks.anchor import AnchorCallback
from moe_ft.callbacks.best_step import CHECKS, BestStepCallback
from moe_ft.callbacks.routed import RoutedCallback
from moe_ft.data.conversation import Json
from moe_ft.data.examples import Examples
from moe_ft.data.mix import load_data
from moe_ft.data.sources import Source, several_sources
from moe_ft.errors import UserError
from moe_ft.example import IGNORE, Example
from moe_ft.overlay.model import overlay_model_of
from moe_ft.retention.job import Job
from moe_ft.study.course import Course
from moe_ft.training.arguments import MoETrainingArguments
from moe_ft.training.batches import ExampleLoader, job_for
from moe_ft.training.encoding import encoder_for, length_limit
from moe_ft.training.flags.checks import check_arguments, check_data, check_study
from moe_ft.training.folder.run import RunFolder
from moe_ft.training.memory_plan import LoadedPlan
from moe_ft.training.overlay_trainer import OverlayTrainer

Inputs = dict[str, list[Example]]


def _watchers(job: Job, args: MoETrainingArguments) -> list[BestStepCallback]:
    # A budget makes its own choice of step, by the same loss, and so does Trainer when it is asked to.
    goes_back = args.keep_best_step and not (args.max_forgetting or args.load_best_model_at_end)
    if not job.held_out:
        if args.early_stopping_patience:
            raise UserError("early_stopping_patience needs held-out rows. Give evaluation data.")
        return []
    patience = args.early_stopping_patience
    watched = job.final_probe if patience else job.probe(CHECKS)  # a stop cannot be taken back
    return [BestStepCallback(watched, patience, goes_back, job.final_probe)] if goes_back or patience else []


class MoETrainer(OverlayTrainer):
    """Takes raw or tokenised data, packs each step, and installs retention and routing controls."""

    _anchor: AnchorCallback | None = None  # whose replay joins the training passes

    def __init__(
        self,
        model: ModelLike,
        args: MoETrainingArguments | None = None,
        train_dataset: Source | None = None,
        eval_dataset: Source | None = None,
        processing_class: PreTrainedTokenizerBase | None = None,
        callbacks: Sequence[TrainerCallback] | None = None,
        job: Job | None = None,
        **options: object,
    ) -> None:
        """`job` is for a caller that has already read `train_dataset`."""
        args, wrapped = args or MoETrainingArguments("run"), overlay_model_of(model)
        if wrapped is None:
            raise UserError("Wrap the model first: `adapter = MoEAdapter(model)`, then pass `adapter.model`.")
        if not isinstance(args, MoETrainingArguments) or processing_class is None or train_dataset is None:
            raise UserError(
                "MoETrainer needs MoETrainingArguments, a train_dataset, and a tokenizer as processing_class."
            )
        for name in ("data_collator", "compute_loss_func", "compute_metrics"):
            if options.get(name):
                raise UserError(f"MoETrainer packs batches and never builds whole logits, so it takes no {name}.")
        check_arguments(args)
        sources = several_sources(train_dataset)
        self.material: list[Json] = []  # of the documents that this trainer studied
        self._reads_its_data, self._domain_name = job is None, Path(args.output_dir).absolute().name
        if job is None:
            encoder = encoder_for(processing_class, args, length_limit(wrapped.config, LoadedPlan(wrapped, args).fits))
            course = Course(sources, encoder, args)
            check_study(course.has_documents, args)
            if course.has_documents:
                course.write(wrapped)
                self.material = course.rows
            data = load_data(encoder, course.sources(holds_out=False), evaluation=eval_dataset)
            check_data(args, data.train.row_count, has_eval_data=data.test is not None)
            questions = [item.question for item in course.items]
            job, test = job_for(data.train, encoder, args, held_out=data.test, questions=questions), data.test
        else:
            test = None if eval_dataset is None else job.encoder.load(eval_dataset)
        super().__init__(
            wrapped,
            args,
            job,
            [*_watchers(job, args), *(callbacks or ())],
            train_dataset=job.examples,
            eval_dataset=test,
            processing_class=job.encoder.tokenizer if args.chat_template else processing_class,
            sources=(*sources, eval_dataset),
            **options,
        )

    @contextmanager
    def training_from(self, checkpoint: Path | None) -> Iterator[None]:
        # A shared prefix is one computation, so it cannot take a different random draw for each example.
        rates = {key: value for key, value in vars(self.model.config.get_text_config()).items() if type(value) is float}
        is_random = any(rate for key, rate in rates.items() if "dropout" in key or "jitter" in key)
        is_steered = any(getattr(callback, "per_token", False) for callback in self.callback_handler.callbacks)
        self.runner.share_prefixes = not (is_random or is_steered or self.args.neftune_noise_alpha)
        if self._reads_its_data:
            self._keep_data(RunFolder(self.args.output_dir))
        with super().training_from(checkpoint), self._anchor_joined():
            yield

    def _keep_data(self, folder: RunFolder) -> None:
        """So that a run on top of this one can replay it."""
        if self.material:
            folder.save_material(self.material)
        if not folder.domains():
            parts = {"train": self.job.examples, "test": self.job.held_out}
            folder.keep_domains({self._domain_name: {part: rows for part, rows in parts.items() if rows}})

    @contextmanager
    def _anchor_joined(self) -> Iterator[None]:
        """Replay must see the model as it will be used, so it joins only a pass that nothing steers or disturbs."""
        callbacks = self.callback_handler.callbacks
        is_plain = all(callback.only_watches for callback in callbacks if isinstance(callback, RoutedCallback))
        anchors = (callback for callback in callbacks if isinstance(callback, AnchorCallback))
        self._anchor = next(anchors, None) if is_plain and self.runner.share_prefixes else None
        with compat.temporarily(self._anchor, joins_training_pass=True) if self._anchor else nullcontext():
            yield

    def get_train_dataloader(self) -> ExampleLoader:
        return ExampleLoader(cast(Examples, self.train_dataset), self.args)

    def count_items(self, batches: list[Inputs], device: torch.device) -> int:
        """Labelled tokens in the whole step, over all ranks."""
        examples = [example for batch in batches for example in batch["examples"]]
        counts = [sum(example.label_count for example in examples), sum(map(len, examples))]
        if ranks.world_size() > 1:
            counts = ranks.summed(torch.tensor(counts, device=device)).tolist()
        labelled, self._tokens_in_step = counts
        self.state.num_input_tokens_seen += self._tokens_in_step
        return labelled

    def count_tokens(self, inputs: Inputs) -> None:
        """Counted with the labels."""

    def floating_point_ops(self, inputs: Inputs) -> int:
        return 0

    @property
    def _replicated(self) -> list[Tensor]:
        return [tensor for tensor in self.model.overlay.parameters() if not ranks.is_sharded_tensor(tensor)]

    def share_replicated_tensors(self, model: nn.Module) -> None:
        """`training_step` averages their gradients together, once a step."""
        for tensor in self._replicated if ranks.world_size() > 1 else ():
            torch.distributed.broadcast(tensor.data, 0)

    def training_step(self, model: nn.Module, inputs: Inputs, num_items_in_batch: int = 1) -> Tensor:
        model.train()
        own, draw = inputs["examples"], self._anchor.take_draw() if self._anchor else None
        examples = [*own, *draw.examples] if draw else own
        batches = self.runner.batches(examples, at_least=1)
        total = torch.zeros((), device=self.args.device)
        for batch in batches:
            task, task_labels = batch.part(range(len(own)))
            # Ranks' gradients are averaged.
            batch.uses, batch.share = task.uses, task.token_count * ranks.world_size() / self._tokens_in_step
            # Ranks split their examples differently, so only the last piece joins DDP's all-reduce.
            no_sync = nullcontext if batch is batches[-1] else getattr(model, "no_sync", nullcontext)
            with no_sync(), self.runner.packing():
                with self.compute_loss_context_manager():
                    hidden, head = self.runner.forward(batch, through=model, labelled_only=True)
                loss = head.cross_entropy(hidden[task_labels], task.targets) * (ranks.world_size() / num_items_in_batch)
                total += loss.detach()
                if draw:
                    replay, replay_labels = batch.part(range(len(own), len(examples)))
                    loss = loss + draw.loss(replay, hidden[replay_labels], head)
                self.accelerator.backward(loss)
        if ranks.is_sharded(self.runner.model) and self.accelerator.sync_gradients:
            ranks.average([tensor.grad for tensor in self._replicated if tensor.grad is not None])
        if (period := self.args.torch_empty_cache_steps) and self.state.global_step % period == 0:
            clear_device_cache()
        return total

    def evaluate(
        self, eval_dataset: Source | None = None, ignore_keys: object = None, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        """The loss per labelled token."""
        examples = cast(Examples | None, self.eval_dataset)
        if eval_dataset is not None:
            examples = self.job.encoder.load(eval_dataset, evaluation=True)
        if examples is None:
            raise UserError("There is no evaluation data.")
        metrics = {f"{metric_key_prefix}_loss": self.runner.mean_loss(examples, self.args.per_device_eval_batch_size)}
        self.log(metrics)
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    @torch.no_grad()
    def predict(
        self, test_dataset: Source, ignore_keys: object = None, metric_key_prefix: str = "test"
    ) -> PredictionOutput:
        """The model's first choice for each labelled token, in the place of that token's label, and the loss.

        Both arrays are (examples, longest), with -100 elsewhere. Whole logits would not fit in memory.
        """
        examples = self.job.encoder.load(test_dataset, evaluation=True)
        mine, loss = dict[int, np.ndarray](), 0.0
        for batch, hidden, head in self.runner.sweep(examples, max_examples=self.args.per_device_eval_batch_size):
            if batch.members:
                best = torch.cat([head.logits(hidden[rows]).argmax(-1) for rows in head.chunks(len(hidden))])
                mine.update(zip(batch.members, map(Tensor.numpy, best.cpu().split(batch.label_counts)), strict=True))
                loss += float(head.cross_entropy(hidden, batch.targets))
        choices = ChainMap(*ranks.from_all(mine))
        predictions, labels = np.full((2, len(examples), examples.lengths.max()), IGNORE)
        for row, example in enumerate(examples):
            places = np.flatnonzero(example.labelled)
            predictions[row, places], labels[row, places] = choices[row], example.ids[places]
        metrics = {f"{metric_key_prefix}_loss": sum(ranks.from_all(loss)) / int((labels != IGNORE).sum())}
        self.control = self.callback_handler.on_predict(self.args, self.state, self.control, metrics)
        return PredictionOutput(predictions, labels, metrics)
