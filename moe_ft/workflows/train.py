"""The whole of `moe-ft train`: check everything, prepare, train, save, evaluate, publish."""

import hashlib
import time
from collections import Counter
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from random import Random

from transformers import PreTrainedModel, TrainerCallback, set_seed
from transformers.training_args import OptimizerNames
from transformers.utils import CHAT_TEMPLATE_FILE

from moe_ft import ranks
from moe_ft.callbacks import BestStepCallback, ForgettingBudgetCallback, RoutingMonitorCallback
from moe_ft.callbacks.base import METRICS_FILE
from moe_ft.data.documents.material import Item
from moe_ft.data.examples import Examples
from moe_ft.data.mix import load_data
from moe_ft.data.objective import objective_of
from moe_ft.engine import hardware
from moe_ft.engine.runner import Runner
from moe_ft.engine.state import set_token_budget
from moe_ft.errors import UserError
from moe_ft.evaluation.harness import hit_rates
from moe_ft.evaluation.skills import requests_within
from moe_ft.files import PathLike, json_or_none, real_path, remove, staging_path, write_json
from moe_ft.first_rank import on_first_rank
from moe_ft.loading import load_model, load_served_tokenizer, load_trained
from moe_ft.overlay.config import is_overlay
from moe_ft.overlay.model import OverlayModel
from moe_ft.progress import begin_phase, expect, phases, say
from moe_ft.publish import hub
from moe_ft.publish.export import export
from moe_ft.report.schema import Report, Training
from moe_ft.routing.editing import selection_biases
from moe_ft.routing.usage import PROFILE_TOKENS, measure_usage
from moe_ft.settings import RunSettings
from moe_ft.storage.checkpoint import Checkpoint
from moe_ft.study.course import Course
from moe_ft.training.arguments import MoETrainingArguments
from moe_ft.training.batches import job_for
from moe_ft.training.configure import configure, method_of
from moe_ft.training.encoding import encoder_for
from moe_ft.training.flags.checks import check_data, check_flags, check_objective, check_study
from moe_ft.training.folder.damage import overlay_damage
from moe_ft.training.folder.inputs import input_paths
from moe_ft.training.folder.names import (
    BASE_FOLDER,
    DOMAINS_FILE,
    NOTES_FILE,
    REPORT_DATA,
    REPORT_PAGE,
    SETTINGS_FILE,
    STUDY_FILE,
    WARM_UP_FOLDER,
    overlay_files,
)
from moe_ft.training.folder.output import OutputFolder
from moe_ft.training.folder.report import save_report
from moe_ft.training.folder.resuming import Description
from moe_ft.training.folder.run import Decisions, RunFolder
from moe_ft.training.overlay_trainer import OverlayTrainer, training_work
from moe_ft.training.planning import Planner, compute_dtype
from moe_ft.training.prepare import Start, expected_work
from moe_ft.training.saving import hub_destination
from moe_ft.training.trainer import MoETrainer
from moe_ft.workflows.evaluate import evaluate_overlay, make_harness


class Run:
    """Making one reads and checks every input. Nothing is written, and no weights load, until `execute`."""

    def __init__(self, settings: RunSettings, args: MoETrainingArguments, config_file: PathLike | None = None) -> None:
        self.settings, self.args = settings, args
        self.retains = args.replay != "none"
        check_flags(settings, args)
        if real_path(args.output_dir) == real_path(settings.model):
            raise UserError("--output_dir must differ from --model.")
        self.continues = is_overlay(settings.model)
        inputs = input_paths(settings, args, also=[config_file])
        planner = Planner(settings, args, args.device, hardware.total_memory(args.device))
        if args.balance == "bias":
            selection_biases(planner.model, None)
        tokenizer = load_served_tokenizer(settings.model, settings.revision, settings.trust_remote_code)
        self.encoder = encoder_for(tokenizer, args, planner.length_limit())
        self.objective = objective_of(settings, self.encoder.columns)
        check_objective(self.objective, settings, args)
        self.course = Course(settings.data, self.encoder, args)
        check_study(self.course.has_documents, args)
        self.output = OutputFolder(args, args.resume_from_checkpoint, inputs, self._outputs(), keeps_settings=True)
        self.output.check()
        self.replay_file = [] if args.replay in ("self", "none") else [self.encoder.load(args.replay)]
        self.earlier = self._earlier_domains()
        self._read_data(is_final=not self.course.has_documents)
        self._require_memory(planner)
        if idle := hardware.idle_gpus(args.device):
            say(f"Using one of {idle + 1} GPUs. For all, run: torchrun --nproc_per_node {idle + 1} -m moe_ft train ...")
        self.destination = hub.check_access(hub_destination(args)) if args.push_to_hub else None

    def _read_data(self, is_final: bool = True) -> None:
        """With documents this comes twice: on stand-ins, so that mistakes show early, and on the material."""
        settings, args, items = self.settings, self.args, self.course.items
        sources, held_out = self.course.sources(settings.report), settings.eval_rows if settings.report else 0
        self.data = load_data(
            self.encoder, sources, settings.data_weights, settings.eval_data, held_out, self.objective, is_final
        )
        train, test = self.data.train, self.data.test
        check_data(args, train.row_count, has_eval_data=test is not None)
        self.harness = make_harness(settings, self.encoder, test, self.earlier) if settings.report else None
        earlier_tests = [parts["test"] for parts in self.earlier.values() if "test" in parts]
        domains = self.harness.original.values() if self.harness else ()
        measured = [domain for domain in domains if not any(domain is earlier for earlier in earlier_tests)]
        replayed = [parts["train"] for parts in self.earlier.values() if "train" in parts]
        questions = [item.question for item in items]
        job = job_for(train, self.encoder, args, replayed, measured, test, questions)
        self.job = replace(job, earlier_tests=earlier_tests)
        if not self.harness:
            return
        self.harness.quiz = [item for item in items if item.is_held_out][: settings.eval_rows]
        self.harness.earlier_quiz = self._earlier_quiz[: settings.eval_rows]
        if self.data.test_is_by_source and len(self.data.parts) > 1:
            self.harness.source_names = [part.name for part in self.data.parts]
        if self.harness.skill_requests and settings.skill_requests is None:
            self.harness.skill_requests = requests_within(sum(self._work_before_report().values()))

    def _require_memory(self, planner: Planner) -> None:
        longest, batch_size = int(self.data.train.lengths.max()), self.args.per_device_train_batch_size
        if self.objective == "sft":
            plan, advice = planner.plan(longest, longest * batch_size), ""
        else:
            plan = planner.plan(2 * batch_size * longest)
            advice = " Or lower --per_device_train_batch_size, and raise --gradient_accumulation_steps."
        if not plan.fits:
            raise UserError(plan.advice + advice)
        if plan.economies:
            say(plan.advice)
            self.settings, self.args.optim = plan.settings, OptimizerNames(plan.footprint.work.optimizer)

    def _work_before_report(self) -> dict[str, float]:
        warms_up = "plugin" in method_of(self.settings)
        training = training_work(self.job, self.retains, self.objective != "sft")
        return {"Loading": 0.0} | self.course.work | expected_work(self.job, self.args.retention(), warms_up) | training

    def _expected_work(self) -> dict[str, float]:
        return self._work_before_report() | ({"Report": self.harness.expected_work} if self.harness else {})

    def _outputs(self) -> list[str]:
        """What this run writes besides checkpoints, so that a user's file of such a name is noticed at the start."""
        names = [SETTINGS_FILE, METRICS_FILE, REPORT_DATA, NOTES_FILE, DOMAINS_FILE, *overlay_files()]
        if self.settings.report:
            names.append(REPORT_PAGE)
        if "plugin" in method_of(self.settings):
            names += overlay_files(WARM_UP_FOLDER)
        if self.continues:
            names.append(BASE_FOLDER)
        if self.course.has_documents:
            names.append(STUDY_FILE)
        if self.args.chat_template:
            names.append(CHAT_TEMPLATE_FILE)
        return names

    @property
    def folder(self) -> RunFolder:
        return self.output.work

    def _earlier_domains(self) -> dict[str, dict[str, Examples]]:
        domains = RunFolder(self.settings.model).domains() if self.continues else {}
        for run in self.settings.earlier_runs:
            if not (theirs := RunFolder(run).domains()):
                raise UserError(f"{run} is not a run folder with a sample of its domain.")
            domains |= theirs
        return domains

    @cached_property
    def _earlier_quiz(self) -> list[Item]:
        """Shuffled, so that its first questions are of every earlier run."""
        runs = map(RunFolder, [self.settings.model] * self.continues + list(self.settings.earlier_runs))
        items = list(dict.fromkeys(item for run in runs for item in (*run.earlier_quiz(), *run.quiz())))
        return Random(0).sample(items, len(items))

    def execute(self) -> Report:
        with self.output.claimed(), phases(self._expected_work(), plain=bool(self.args.disable_tqdm)):
            if self.course.has_documents:
                self._study()
            evaluating = f", and evaluating on {self.data.test.row_count} others" if self.data.test else ""
            say(f"Training with {self.objective} on {self.data.train.row_count} rows{evaluating}.")
            description = self._description()
            if self.output.source:
                description.require_same(self.output.source)
            result = description.finished_result(self.folder) if self.output.resumes_latest else None
            model, result = self._reopen(result) if result else self._train(description)
            self.output.replace_earlier_run()
            report = self._report(model, result)
            say(f"Saved the run in {self.folder.path}. `moe-ft export` makes a stock checkpoint of it.")
            self._publish()
        return report

    def _study(self) -> None:
        """A resumed run goes on with the material that it began with."""
        if self.output.source:
            Description(self.settings, self.args, self._documents_identity()).require_same(self.output.source)
        if self.output.source and (saved := self.output.source.material()):
            self.course.rows, self.course.notes = saved, Counter(self.output.source.notes().get("study_notes"))
        else:
            self.course.write(self.base_model)
        self._read_data()
        expect(self._expected_work())

    def _documents_identity(self) -> dict[str, object]:
        return {"documents": hashlib.sha256("".join(self.course.text).encode()).hexdigest()}

    def _description(self) -> Description:
        identity = self._documents_identity() | {
            "training data": self.data.train.fingerprint,
            "replay data": [examples.fingerprint for examples in self.replay_file],
            "number of processes": ranks.world_size(),
        }
        return Description(self.settings, self.args, identity)

    def _reopen(self, result: Report) -> tuple[OverlayModel | None, Report]:
        """A run whose training is over may still lack its report or its upload."""
        steps = result["training"]["steps"]
        say(f"This run ended at step {steps}, so it trains no further.")
        model = load_trained(self.folder.path, self.base_model) if self.harness else None
        result["training"]["first_step"] = steps
        self._save_summary(result["training"], overlay_changed=False)
        return model, result

    def _train(self, description: Description) -> tuple[OverlayModel, Report]:
        """Returns the parts of the report that only training can give."""
        started = time.perf_counter()
        checkpoint = self.output.checkpoint_to_resume(self.settings.sharded)
        description.save(self.folder)
        self._keep_domains()
        self._keep_material()
        if self.args.chat_template:
            self.folder.save_chat_template(self.encoder.tokenizer.chat_template)
        model = OverlayModel(self.base_model)
        if self.continues:
            model.overlay.config.base_model = f"./{BASE_FOLDER}"
        trainer = self._prepare(model, checkpoint)
        training_started = time.perf_counter()
        trainer.train_in(self.output, checkpoint)
        trainer.create_optimizer().state.clear()
        self.folder.save_overlay(model)
        seconds = time.perf_counter() - training_started
        training = self._summary(trainer)
        training["seconds"] = seconds
        training["preparation_seconds"] = training_started - started
        result: Report = {"training": training, "history": trainer.state.log_history}
        if monitor := _find(trainer, RoutingMonitorCallback):
            result["training_hit_rate"] = hit_rates(ranks.summed(monitor.total).cpu())
        self._save_summary(result["training"], overlay_changed=True)
        description.mark_finished(self.folder, result, trainer.stopped_early)
        return model, result

    @on_first_rank
    def _save_summary(self, training: Training, overlay_changed: bool) -> None:
        if overlay_changed:  # the report describes the overlay from before this resume
            self.folder.files.remove(REPORT_PAGE)
            self.folder.files.remove(REPORT_DATA)
        self.folder.claim(REPORT_DATA)
        file = self.folder.path / REPORT_DATA
        write_json(file, (json_or_none(file) or {}) | {"training": training})

    def _report(self, model: OverlayModel | None, result: Report) -> Report:
        if not (self.harness and model):
            return {"training": result["training"]}
        begin_phase("Report")
        evaluation = evaluate_overlay(self.harness, model, self._base())
        report: Report = {**result, "model": self.settings.model, **evaluation}
        save_report(report, self.folder)
        return report

    def _publish(self) -> None:
        if self.destination and ranks.rank() == 0:
            remote_code = self.settings.trust_remote_code
            url = hub.push(self.folder.path, self.destination, self.args.hub_format, trust_remote_code=remote_code)
            say(f"Published {url}")

    def _keep_material(self) -> None:
        if self.harness and self.harness.quiz:
            self.folder.note(quiz=[asdict(item) for item in self.harness.quiz])
        if self._earlier_quiz:
            self.folder.note(earlier_quiz=[asdict(item) for item in self._earlier_quiz])
        if self.course.has_documents:
            self.folder.save_material(self.course.rows)
            self.folder.note(study_notes=dict(self.course.notes))
            say(
                f"The study material is in {self.output.home.path / STUDY_FILE}. It can be edited, and given as --data."
            )

    def _keep_domains(self) -> None:
        preferred = {"train": self.data.train.preferred(), "test": self.data.test and self.data.test.preferred()}
        own = {part: examples for part, examples in preferred.items() if examples}
        if self.data.test and self.objective != "sft":
            own["judged"] = self.data.test
        name = self.settings.domain_name or self.output.home.path.absolute().name
        if name in self.earlier:
            name = f"{name} ({len(self.earlier) + 1})"
        self.folder.keep_domains(self.earlier | {name: own})

    @cached_property
    def base_model(self) -> PreTrainedModel:
        settings, device = self.settings, self.args.device
        begin_phase("Loading")
        set_seed(self.args.seed)
        dtype = compute_dtype(settings, device)
        sharding, attention = (settings.fsdp_size, settings.ep_size), settings.attn_implementation
        base = load_model(self._base(), dtype, device, settings.quantize, *sharding, attn_implementation=attention)
        set_token_budget(base, self.args.token_budget)
        return base

    @cached_property
    def _given_base(self) -> Checkpoint:
        return Checkpoint(self.settings.model, self.settings.revision, self.settings.trust_remote_code)

    def _base(self) -> Checkpoint:
        """A base inside the run moves when the run takes the place of an earlier one, so it is looked up anew."""
        if not self.continues:
            return self._given_base
        self._export_earlier_run()
        return Checkpoint(self.folder.path / BASE_FOLDER, trust_remote_code=self.settings.trust_remote_code)

    @on_first_rank
    def _export_earlier_run(self) -> None:
        """The earlier result becomes a stock checkpoint inside this run, which then depends on no other folder."""
        base = self.folder.path / BASE_FOLDER
        if not (base / "config.json").exists():
            remove(staging_path(base))
            export(self.settings.model, staging_path(base), trust_remote_code=self.settings.trust_remote_code)
            self.folder.files.publish(staging_path(base), BASE_FOLDER)

    def _prepare(self, model: OverlayModel, checkpoint: Path | None) -> OverlayTrainer:
        settings, sample = self.settings, self.job.sample(PROFILE_TOKENS)
        method = method_of(settings)
        configure(model.overlay, settings, method, lambda: measure_usage(Runner.base_of(model), sample))
        model.rebuild()
        trainer = self._trainer(model)
        plan = trainer.prepare(self._start(checkpoint))
        self.decisions: Decisions = {"method": method}
        if plan.warm_up is not None:
            self.folder.save_overlay(model, WARM_UP_FOLDER)
            self.decisions["warm_up"] = plan.warm_up
        self.folder.note(**self.decisions)
        return trainer

    def _trainer(self, model: OverlayModel) -> OverlayTrainer:
        train, test = self.data.train, self.data.test
        if self.objective == "sft":
            return MoETrainer(model, self.args, train, test, self.encoder.tokenizer, job=self.job)
        from moe_ft.training.preference import preference_trainer  # TRL is an extra

        return preference_trainer(self.objective, model, self.args, self.job, train, test)

    @on_first_rank
    def _start(self, checkpoint: Path | None) -> Start:
        """What the run that is resumed had already warmed up."""
        source = self.output.source or self.folder
        notes, warmed = source.notes(), source.path / WARM_UP_FOLDER
        if "warm_up" not in notes:
            return Start(checkpoint)
        if damage := overlay_damage(warmed):
            say(f"Warming up again, since in {warmed} {damage}.")
        return Start(checkpoint, notes["warm_up"], None if damage else warmed)

    def _summary(self, trainer: OverlayTrainer) -> Training:
        state, budget = trainer.state, _find(trainer, ForgettingBudgetCallback)
        outcome, watcher = budget.outcome if budget else None, _find(trainer, BestStepCallback)
        losses = [entry["loss"] for entry in state.log_history if "loss" in entry]
        return {
            "method": self.decisions["method"],
            "objective": self.objective,
            "examples": len(self.data.train),
            "tokens": state.num_input_tokens_seen,
            "first_step": trainer.first_step,
            "steps": state.global_step,
            "best_step": outcome["step"] if outcome else watcher.ending_step if watcher else None,
            "final_loss": losses[-1] if losses else None,
            "peak_memory_bytes": max(ranks.from_all(hardware.peak_memory(self.args.device))),
            "trainable_parameters": trainer.get_num_trainable_parameters(),
            "learning_rate": trainer.learning_rate,
            "replay_samples": trainer.plan.replay_samples if trainer.plan else 0,
            "data_notes": self.data.train.notes,
            "sources": self.data.figures(),
            "warm_up": self.decisions.get("warm_up"),
            "budget": outcome,
        }


def _find[Callback: TrainerCallback](trainer: OverlayTrainer, kind: type[Callback]) -> Callback | None:
    return next((callback for callback in trainer.callback_handler.callbacks if isinstance(callback, kind)), None)
