"""The one preparation for training: replay, warm-up, and the callbacks that retain.

The command line, `MoETrainer`, `protect` and `MoEAdapter.warm_up` all come here, so they cannot differ.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from weakref import WeakKeyDictionary

from torch import nn

from moe_ft import compat
from moe_ft.callbacks import AnchorCallback, ForgettingBudgetCallback, ShieldCallback, SilenceCallback
from moe_ft.callbacks.base import MoECallback, PreparedCallback
from moe_ft.callbacks.best_step import CHECKS
from moe_ft.data.examples import Examples
from moe_ft.engine.runner import Runner
from moe_ft.example import Example
from moe_ft.methods import token_rows
from moe_ft.methods.warm_up import WarmUp, connect
from moe_ft.overlay.config import OverlayConfig
from moe_ft.overlay.model import OverlayModel, identity_of, overlay_model_of
from moe_ft.overlay.vocabulary import remember_tokenizer
from moe_ft.progress import DECODING_WORK, begin_phase, say
from moe_ft.report.schema import WarmUpFigures
from moe_ft.retention.job import Job
from moe_ft.retention.lora_pairs import lora_pairs
from moe_ft.retention.readings import ReplayReadings, read_replay
from moe_ft.retention.replay import gather_replay
from moe_ft.settings import ANCHOR_WEIGHT, SHIELDED_ANCHOR_WEIGHT, RetentionSettings

_EXAMPLES_SEARCHED = 2048
_WARM_UP_WORK = 6  # passes over its sample, with the fitting


@dataclass(frozen=True)
class Start:
    """How far an earlier attempt at this run got."""

    checkpoint: Path | None = None
    warm_up: WarmUpFigures | None = None
    warm_up_folder: Path | None = None  # the overlay after that warm-up, if it is whole


@dataclass(frozen=True)
class Plan:
    callbacks: tuple[MoECallback, ...]
    replay_samples: int = 0
    warm_up: WarmUpFigures | None = None


@dataclass(frozen=True)
class _EarlyWarmUp:
    """One that `MoEAdapter.warm_up` made, before the size of the run was known."""

    job: Job
    settings: RetentionSettings
    sources: Sequence[Examples]
    replay: Sequence[Example]
    readings: ReplayReadings | None
    figures: WarmUpFigures
    result: list[float]  # to tell whether the experts have changed since


_early_warm_ups = WeakKeyDictionary[OverlayModel, _EarlyWarmUp]()


def expected_work(job: Job, settings: RetentionSettings, warms_up: bool) -> dict[str, float]:
    """Of the phases of preparation, for `progress.phases`."""
    replay = {"Replay": (settings.replay_tokens or job.replay_tokens) * (DECODING_WORK + 1)} if settings.retains else {}
    return replay | ({"Warm-up": settings.warm_up_tokens * _WARM_UP_WORK} if warms_up else {})


def prepare(model: nn.Module, job: Job, settings: RetentionSettings, start: Start | None = None) -> Plan:
    """Get `model` ready to learn `job`, and change none of the `settings`."""
    wrapped = overlay_model_of(model)
    if wrapped:
        return _prepare_overlay(wrapped, job, settings, start or Start())
    replay = _replay(model, job, settings, _given_sources(job, settings))
    shielded, readings = lora_pairs(model) if settings.shield else [], None
    if settings.retains:
        readings = read_replay(Runner(model), replay, shielded, new=job.some_examples, encoder=job.encoder)
    return Plan(_callbacks(model, job, settings, readings), len(replay))


def warm_up_early(
    model: OverlayModel, job: Job, settings: RetentionSettings, sources: Sequence[Examples]
) -> WarmUpFigures:
    """Warm up before there is a trainer. If its run needs other replay, `prepare` warms up again on that."""
    _early_warm_ups.pop(model, None)
    model.unmerge_adapter()
    _restart_experts(model)
    model.reference.forget()
    replay = _replay(model, job, settings, sources)
    readings = _read(model, job, replay, settings)
    figures = _warm_up(_observe(model, job, settings, readings), job, settings)
    _early_warm_ups[model] = _EarlyWarmUp(job, settings, sources, replay, readings, figures, _expert_sums(model))
    return figures


def _prepare_overlay(model: OverlayModel, job: Job, settings: RetentionSettings, start: Start) -> Plan:
    config, reference = model.overlay.config, model.reference
    early = _early_warm_ups.pop(model, None)
    early = early if early and early.result == _expert_sums(model) else None
    has_preference_trainer = compat.REFERENCE_ADAPTER in model.peft_config
    model.unmerge_adapter()
    remember_tokenizer(config, job.encoder.tokenizer)
    model.overlay.draw_low_rank(job.seed)
    new_tokens = _make_room_for_tokens(model, job, start)
    if start.checkpoint:
        reference.load(start.checkpoint)
    else:
        reference.take(only_warmed_up=early is not None)

    if early:
        settings = replace(settings, replay_tokens=settings.replay_tokens or early.settings.replay_tokens)
    replay = _replay(model, job, settings, [*_given_sources(job, settings), *(early.sources if early else ())])
    if early and early.readings and settings.retains and not _are_equal(replay, early.replay):
        say("Warming up again, on this run's own replay.")
        _restart_experts(model)
    readings = _still_valid(early, model, settings) or _read(model, job, replay, settings)
    if new_tokens:
        say(f"Fitting the output rows of untrained tokens: {job.encoder.tokens.decode(new_tokens)}")
        token_rows.fit_rows(model, new_tokens, _taught(job), readings.anchor.states if readings else [])

    warm_up_job, warm_up_settings = (early.job, early.settings) if early else (job, settings)
    figures = early.figures if early else start.warm_up
    if config.new_experts and start.warm_up_folder:
        model.overlay.load(start.warm_up_folder)
        config.warmed_up = True
    elif config.new_experts and not config.warmed_up and not (start.checkpoint and figures is None):
        observed = _observe(model, warm_up_job, warm_up_settings, readings)
        figures = _warm_up(observed, warm_up_job, warm_up_settings)
    if has_preference_trainer and not start.checkpoint:  # it compares with the model that takes the first step
        reference.is_pending = True
        reference.take(only_warmed_up=reference.anchors_to_base)
    return Plan(_callbacks(model, job, settings, readings), len(replay), figures)


def _taught(job: Job) -> list[Example]:
    return list(job.examples.preferred().shuffled()[:_EXAMPLES_SEARCHED])


def _make_room_for_tokens(model: OverlayModel, job: Job, start: Start) -> list[int]:
    """Returns the tokens whose rows are still to be fitted."""
    if start.checkpoint:
        if model.overlay.head_name in OverlayConfig.read(start.checkpoint).copies:
            token_rows.copy_head(model)
        return []
    added = list(job.encoder.tokenizer.get_added_vocab().values())
    tokens = token_rows.untrained_tokens(model, _taught(job), added) if job.has_answers else []
    if tokens:
        token_rows.copy_head(model)
    return tokens


def _given_sources(job: Job, settings: RetentionSettings) -> list[Examples]:
    return [] if settings.replay in ("self", "none") else [job.encoder.load(settings.replay)]


def _replay(model: nn.Module, job: Job, settings: RetentionSettings, sources: Sequence[Examples]) -> list[Example]:
    if not settings.retains:
        return []
    begin_phase("Replay")
    return gather_replay(model, job, settings.replay_tokens or job.replay_tokens, sources)


def _read(
    model: OverlayModel, job: Job, replay: Sequence[Example], settings: RetentionSettings
) -> ReplayReadings | None:
    if not settings.retains:
        return None
    if not model.overlay.config.warmed_up:
        connect(model, model.overlay.layers)  # the logit that a new row needs depends on its bias
    teacher, shielded = Runner(model, model.reference.as_teacher), lora_pairs(model) if settings.shield else []
    grown = model if model.overlay.growth else None
    identity = identity_of(model) if model.reference.anchors_to_base else None
    has_budget = bool(settings.max_forgetting)
    return read_replay(teacher, replay, shielded, grown, has_budget, job.some_examples, identity, job.encoder)


def _still_valid(early: _EarlyWarmUp | None, model: OverlayModel, settings: RetentionSettings) -> ReplayReadings | None:
    """An early warm-up's readings, if reading the replay again would give the same."""
    if not (early and early.readings and settings.retains and model.overlay.config.warmed_up):
        return None
    shielded = {pair.name for pair in lora_pairs(model) if pair.reader and settings.shield}
    if settings.max_forgetting:  # which may hold more of the replay out
        return None
    return early.readings if model.reference.anchors_to_base and shielded == set(early.readings.dampers) else None


def _observe(model: OverlayModel, job: Job, settings: RetentionSettings, readings: ReplayReadings | None) -> WarmUp:
    begin_phase("Warm-up")
    return WarmUp(model, job.examples.shuffled(), readings.router_inputs if readings else {}, settings.warm_up_tokens)


def _warm_up(observed: WarmUp, job: Job, settings: RetentionSettings) -> WarmUpFigures:
    return observed.run([step for step in settings.warm_up_steps if job.has_answers or step != "task"])


def _restart_experts(model: OverlayModel) -> None:
    model.overlay.restart("plugin")
    model.overlay.config.warmed_up = False


def _expert_sums(model: OverlayModel) -> list[float]:
    return [float(tensor.detach().abs().sum()) for tensor in model.overlay.of_piece("plugin").values()]


def _are_equal(first: Sequence[Example], second: Sequence[Example]) -> bool:
    return [example.ids.tobytes() for example in first] == [example.ids.tobytes() for example in second]


def _anchor_weight(model: nn.Module, settings: RetentionSettings, readings: ReplayReadings) -> float:
    """Behind the shield little drifts, and a strong anchor's noise would only slow the learning."""
    if settings.anchor_weight is not None:
        return settings.anchor_weight
    low_rank = {id(tensor) for pair in lora_pairs(model) for tensor in (pair.a, pair.b)}
    is_all_low_rank = all(id(tensor) in low_rank for tensor in model.parameters() if tensor.requires_grad)
    return SHIELDED_ANCHOR_WEIGHT if readings.dampers and is_all_low_rank else ANCHOR_WEIGHT


def _callbacks(
    model: nn.Module, job: Job, settings: RetentionSettings, readings: ReplayReadings | None
) -> tuple[MoECallback, ...]:
    chosen: list[MoECallback] = [PreparedCallback()]
    if readings and (weight := _anchor_weight(model, settings, readings)):
        anchor = AnchorCallback.for_job(job, readings.anchor, weight)
        chosen.append(anchor)
        if settings.max_forgetting:
            probes = job.probe(CHECKS), job.final_probe
            chosen.append(ForgettingBudgetCallback(settings.max_forgetting, anchor, readings.held_out, *probes))
    if readings and readings.router_inputs:
        chosen.append(SilenceCallback(readings.router_inputs))
    if readings and readings.dampers:
        chosen.append(ShieldCallback(readings.dampers, job.some_examples))
    return tuple(chosen)
