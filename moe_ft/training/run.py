"""The whole of `moe-ft train`: check everything, prepare, train, save, evaluate, publish."""

import time
from pathlib import Path
from typing import Any

from transformers import set_seed

from moe_ft.adapter import PROFILE_TOKENS, MoEAdapter
from moe_ft.callbacks import ForgettingBudgetCallback, RoutingMonitorCallback
from moe_ft.data.examples import Examples
from moe_ft.errors import UserError
from moe_ft.evaluation.harness import hit_rates
from moe_ft.example import take_tokens
from moe_ft.files import write_json
from moe_ft.methods import presets
from moe_ft.methods.auto import choose_method
from moe_ft.methods.warm_up import parse_steps
from moe_ft.model import hardware, ranks
from moe_ft.model.checkpoint import Checkpoint
from moe_ft.model.loading import load_model, load_tokenizer
from moe_ft.model.overlay_config import OverlayConfig, is_overlay
from moe_ft.model.runner import Runner
from moe_ft.progress import say
from moe_ft.publish import hub
from moe_ft.publish.export import export
from moe_ft.report.page import write_report
from moe_ft.routing.editing import selection_biases
from moe_ft.routing.usage import measure_usage
from moe_ft.training.arguments import MoETrainingArguments, encoder_for
from moe_ft.training.configure import candidate_method, configure
from moe_ft.training.evaluating import evaluate_overlay, make_harness
from moe_ft.training.flags import check_flags
from moe_ft.training.memory_plan import memory_per_rank
from moe_ft.training.planning import Planner, compute_dtype
from moe_ft.training.run_folder import RunFolder
from moe_ft.training.settings import RunSettings
from moe_ft.training.trainer import MoETrainer

_HELD_OUT_SHARE, _MAX_HELD_OUT = 0.1, 200


class Run:
    """Making one reads and checks every input. Nothing is written, and no weights load, until `execute`."""

    def __init__(self, settings: RunSettings, args: MoETrainingArguments) -> None:
        self.settings, self.args, self.folder = settings, args, RunFolder(args.output_dir)
        self.resuming = str(args.resume_from_checkpoint).lower() not in ("none", "false")
        self.retains = args.replay != "none"
        check_flags(settings, args)
        self._check_folder()
        self.continues = is_overlay(settings.model)
        source = OverlayConfig.read(settings.model).base_location(settings.model) if self.continues else settings.model
        planner = Planner(settings, args, args.device, memory_per_rank(args.device, ranks.world_size()))
        if planner.published and settings.sharded:
            raise UserError("A checkpoint published in FP8 or MXFP4 cannot be sharded. Use DDP, or its bf16 version.")
        if args.balance == "bias":
            selection_biases(planner.model, None)
        self.encoder = encoder_for(load_tokenizer(source, settings.revision, settings.trust_remote_code), args)
        self.train_data, self.test_data = self._split(self.encoder.load(settings.data))
        self.replay_file = [] if args.replay in ("self", "none") else [self.encoder.load(args.replay)]
        self.earlier = self._earlier_domains()
        self.harness = make_harness(settings, self.encoder, self.test_data, self.earlier) if settings.report else None
        longest = int(self.train_data.lengths.max())
        plan = planner.plan(longest, longest * args.per_device_train_batch_size)
        if not plan.fits:
            raise UserError(plan.advice)
        if args.push_to_hub:
            hub.check_access(args.hub_model_id or self.folder.path.name, args.hub_token)

    def _check_folder(self) -> None:
        settings, args = self.settings, self.args
        if self.folder.path.resolve() == Path(settings.model).resolve():
            raise UserError("--output_dir must differ from --model.")
        if not (self.resuming and self.folder.saved_settings()):
            self.folder.require_free(args.overwrite)

    def _split(self, data: Examples) -> tuple[Examples, Examples | None]:
        if self.settings.eval_data:
            return data, self.encoder.load(self.settings.eval_data)
        if not self.settings.report:
            return data, None
        train, test = data.hold_out(
            min(max(round(_HELD_OUT_SHARE * len(data)), 1), _MAX_HELD_OUT, self.settings.eval_rows)
        )
        if not len(train):
            raise UserError("There are too few distinct rows to hold any out. Pass --eval_data, or --report false.")
        say(f"Training on {len(train)} examples, with {len(test)} held out for the report.")
        return train, test

    def _earlier_domains(self) -> dict[str, dict[str, Examples]]:
        domains = RunFolder(self.settings.model).domains() if self.continues else {}
        for run in self.settings.earlier_runs:
            if not (theirs := RunFolder(run).domains()):
                raise UserError(f"{run} is not a run folder with a sample of its domain.")
            domains |= theirs
        return domains

    def execute(self) -> dict[str, Any]:
        settings, args, started = self.settings, self.args, time.perf_counter()
        self._record()
        set_seed(args.seed)
        checkpoint = self._base()
        dtype = compute_dtype(settings, args.device)
        adapter = MoEAdapter(
            load_model(checkpoint, dtype, args.device, settings.quantize, settings.fsdp_size, settings.ep_size)
        )
        if self.continues:
            adapter.config.base_model = "./base"
        trainer = self._prepare(adapter)
        training_started = time.perf_counter()
        trainer.train(args.resume_from_checkpoint if self.resuming else None)
        adapter.save_pretrained(self.folder.path)
        timing = {"seconds": time.perf_counter() - training_started, "preparation_seconds": training_started - started}
        report: dict[str, Any] = {"training": self._summary(trainer) | timing}
        if ranks.rank() == 0:
            write_json(self.folder.path / "report.json", report)
        if self.harness:
            trainer.optimizer.state.clear()
            report |= {"model": settings.model, "history": trainer.state.log_history}
            report |= evaluate_overlay(self.harness, adapter.model, checkpoint)
            if monitor := _find(trainer, RoutingMonitorCallback):
                report["training_hit_rate"] = hit_rates(ranks.summed(monitor.total).cpu())
            if ranks.rank() == 0:
                write_report(report, self.folder.path)
        say(f"Saved the run in {self.folder.path}. `moe-ft export` makes a stock checkpoint of it.")
        if args.push_to_hub:
            say(f"Published {trainer.push_to_hub()}")
        return report

    def _record(self) -> None:
        identity = {
            "training data": self.train_data.fingerprint,
            "replay data": [examples.fingerprint for examples in self.replay_file],
            "number of processes": ranks.world_size(),
        }
        given = Path(str(self.args.resume_from_checkpoint))
        if self.resuming and str(given).lower() != "true":
            OverlayConfig.read(given)
            self.source_folder = RunFolder(given.absolute().parent)
            self.source_folder.require_same(self.settings, self.args, identity)
        else:
            self.source_folder = self.folder
        self.folder.start(self.settings, self.args, identity, self.resuming)
        self.args.overwrite = True  # the folder is now this run's own
        own = {"train": self.train_data} | ({"test": self.test_data} if self.test_data else {})
        name = self.settings.domain_name or self.folder.path.absolute().name
        self.folder.keep_domains(
            self.earlier | {f"{name} ({len(self.earlier) + 1})" if name in self.earlier else name: own}
        )

    def _base(self) -> Checkpoint:
        settings = self.settings
        if not self.continues:
            return Checkpoint(settings.model, settings.revision, settings.trust_remote_code)
        # The earlier result becomes a stock checkpoint inside this run, which then depends on no other folder.
        base = self.folder.path / "base"
        if ranks.rank() == 0 and not base.exists():
            export(settings.model, base, trust_remote_code=settings.trust_remote_code)
        ranks.barrier()
        return Checkpoint(base, trust_remote_code=settings.trust_remote_code)

    def _prepare(self, adapter: MoEAdapter) -> MoETrainer:
        settings, data, overlay = self.settings, self.train_data, adapter.model.overlay
        self.notes = {"method": candidate_method(settings, self.retains)} | self.source_folder.notes()
        sample = take_tokens(data.shuffled(), PROFILE_TOKENS)
        configure(
            overlay,
            settings,
            candidate_method(settings, self.retains),
            lambda: measure_usage(Runner.base_of(adapter), sample),
        )
        adapter.model.rebuild()
        trainer = MoETrainer(adapter.model, self.args, data, self.test_data, self.encoder.tokenizer)
        measured = list(self.harness.original.values()) if self.harness else []
        trainer.prepare_retention(
            [parts["train"] for parts in self.earlier.values()], [*measured, *filter(None, [self.test_data])]
        )
        if self.retains:
            adapter.memory()  # before any saved warm-up loads, so that a resumed run computes the same
        warm_up = None
        if settings.method == "auto" and "choice" not in self.notes:
            warm_up = adapter.start_warm_up(data, settings.warm_up_tokens) if adapter.config.new_experts else None
            self.notes["method"], self.notes["choice"] = choose_method(warm_up, self.retains)
            say(self.notes["choice"])
        if adapter.config.new_experts and "plugin" not in self.notes["method"]:
            presets.remove_experts(overlay)
            adapter.model.rebuild()
            adapter.memory().router_inputs.clear()
        if adapter.config.new_experts and "warm_up" in self.notes:
            adapter.model.load_adapter(self.source_folder.path / "warm_up")
        elif adapter.config.new_experts:
            warm_up = warm_up or adapter.start_warm_up(data, settings.warm_up_tokens, self.retains)
            self.notes["warm_up"] = warm_up.run(parse_steps(settings.warm_up))
        if adapter.config.new_experts and not is_overlay(self.folder.path / "warm_up"):
            adapter.save_pretrained(self.folder.path / "warm_up")
        self.folder.note(**self.notes)
        return trainer

    def _summary(self, trainer: MoETrainer) -> dict[str, Any]:
        state, budget = trainer.state, _find(trainer, ForgettingBudgetCallback)
        return {
            "method": self.notes["method"],
            "examples": len(self.train_data),
            "tokens": state.num_input_tokens_seen,
            "first_step": trainer._initial_global_step,
            "steps": state.global_step,
            "final_loss": next((entry["loss"] for entry in reversed(state.log_history) if "loss" in entry), None),
            "peak_memory_bytes": max(ranks.from_all(hardware.peak_memory(self.args.device))),
            "trainable_parameters": trainer.adapter.trainable_parameters,
            "learning_rate": self.args.learning_rate,
            "replay_samples": len(trainer.adapter.replay or ()),
            "data_notes": self.train_data.notes,
            "choice": self.notes.get("choice"),
            "warm_up": self.notes.get("warm_up"),
            "budget": budget.outcome if budget else None,
        }


def _find(trainer: MoETrainer, kind: type) -> Any:
    return next((callback for callback in trainer.callback_handler.callbacks if isinstance(callback, kind)), None)
