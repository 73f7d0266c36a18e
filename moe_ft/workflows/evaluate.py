"""Sets up evaluation from flags, for the end of `train` and for `eval`."""

from pathlib import Path

import numpy as np

from moe_ft.anatomy.layers import device_of, dtype_of
from moe_ft.data.encoder import Encoder
from moe_ft.data.examples import Examples
from moe_ft.data.objective import detect_objective
from moe_ft.engine.runner import Runner
from moe_ft.engine.state import set_token_budget, token_budget_of
from moe_ft.errors import UserError
from moe_ft.evaluation.forgetting import measured_part, original_domains
from moe_ft.evaluation.harness import NEW_DOMAIN, Harness
from moe_ft.evaluation.inspection import inspect_routing
from moe_ft.evaluation.metric import load_answer_metric
from moe_ft.evaluation.quantization import quantization_effect
from moe_ft.evaluation.skills import USUAL_REQUESTS
from moe_ft.evaluation.tasks import Tasks
from moe_ft.example import take_tokens
from moe_ft.files import read_json, real_path
from moe_ft.loading import load_model
from moe_ft.overlay.model import OverlayModel
from moe_ft.report.schema import Report
from moe_ft.settings import DataSettings, EvalSettings, LoadSettings, require_positive
from moe_ft.storage.checkpoint import Checkpoint
from moe_ft.training.folder.inputs import input_paths
from moe_ft.training.folder.names import REPORT_DATA
from moe_ft.training.folder.report import ReportFolder
from moe_ft.training.folder.run import RunFolder
from moe_ft.workflows.tuned import Tuned

_QUANTIZATION_TOKENS = 2048


def make_harness(
    settings: EvalSettings, encoder: Encoder, new: Examples | None, earlier: dict[str, dict[str, Examples]]
) -> Harness:
    """Reads every file and loads every metric, so that mistakes show before the weights load."""
    original = original_domains(encoder, settings.original_sources())
    original |= {f"earlier: {name}": parts["test"] for name, parts in earlier.items() if "test" in parts}
    if NEW_DOMAIN in original:
        raise UserError(f"Give that original domain a name other than {NEW_DOMAIN!r}.")
    if new is not None and new.row_count > settings.eval_rows:
        new = new.shuffled().select_rows(np.arange(settings.eval_rows))
    requests = USUAL_REQUESTS if settings.skill_requests is None else settings.skill_requests
    return Harness(
        encoder,
        new,
        original,
        settings.eval_tokens,
        settings.sample_answers,
        {name: load_answer_metric(name) for name in settings.metrics},
        Tasks(settings.tasks, settings.task_limit, settings.run_task_code) if settings.tasks else None,
        requests if encoder.tokenizer.chat_template else 0,
    )


def evaluate_overlay(harness: Harness, model: OverlayModel, checkpoint: Checkpoint) -> Report:
    base = Runner.base_of(model)
    report = harness.run(base, Runner(model))
    if model.overlay.config.quantize:
        original = load_model(checkpoint, dtype_of(model), device_of(model), experts_on_disk=True)
        set_token_budget(original, token_budget_of(model))
        tokens = min(_QUANTIZATION_TOKENS, harness.tokens) // len(harness.original) + 1
        sample = [example for examples in harness.original.values() for example in measured_part(examples, tokens)]
        report["quantization"] = quantization_effect(Runner(original), base, sample)
    return report


def evaluate_saved(
    load: LoadSettings, settings: EvalSettings, data: DataSettings, base: str | None, output: Path, overwrite: bool
) -> None:
    """Report on a run, a stock PEFT adapter, or a checkpoint with its `base`."""
    require_positive(settings, "eval_tokens", "eval_rows")
    completes_run = real_path(output) == real_path(load.model)
    folder = ReportFolder(output, overwrite, input_paths(settings, data), completes_run)
    folder.check()
    tuned, run = Tuned(load, base), RunFolder(load.model)
    data.template_date = data.template_date or run.settings().get("template_date")
    encoder = tuned.encoder(data)
    domains = run.domains()
    own = domains.popitem()[1] if domains else {}
    new = own.get("judged") or own.get("test")
    if settings.eval_data:
        new = encoder.load(settings.eval_data, True, detect_objective([settings.eval_data], encoder.columns))
    if settings.metrics and not new:
        raise UserError(f"--metrics needs --eval_data, since {load.model} held no rows out.")
    harness = make_harness(settings, encoder, new, domains)
    harness.quiz = run.quiz()[: settings.eval_rows]
    harness.earlier_quiz = run.earlier_quiz()[: settings.eval_rows]
    encoder.require_named_columns()
    if tuned.is_run:
        report = evaluate_overlay(harness, tuned.overlay, tuned.checkpoint)
    else:
        report = harness.run(tuned.base_runner, tuned.runner)
    if (run.path / REPORT_DATA).exists():
        saved: Report = read_json(run.path / REPORT_DATA)
        if "training" in saved:
            report["training"] = saved["training"]
        if "history" in saved:
            report["history"] = saved["history"]
    folder.write({"model": load.model, **report})


def inspect_saved(
    load: LoadSettings, data: DataSettings, sources: dict[str, str], tokens: int, output: Path, overwrite: bool
) -> None:
    """Report on the routing of a checkpoint or a run."""
    folder = ReportFolder(output, overwrite, input_paths(data, also=sources.values()))
    folder.check()
    tuned = Tuned(load, needs_base=False)
    encoder = tuned.encoder(data)
    domains = {name: take_tokens(encoder.load(source).shuffled(), tokens) for name, source in sources.items()}
    encoder.require_named_columns()
    folder.write({"model": load.model, "inspection": inspect_routing(tuned.runner, domains)})
