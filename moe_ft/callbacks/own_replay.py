"""Replay for retention callbacks that were made without any, as `AnchorCallback()` is."""

from weakref import WeakKeyDictionary

from torch.optim import Optimizer

from moe_ft.anatomy.layers import unwrapped
from moe_ft.callbacks.base import MoECallback
from moe_ft.engine.runner import Runner
from moe_ft.errors import UserError
from moe_ft.overlay.model import overlay_model_of
from moe_ft.retention.job import Job
from moe_ft.retention.lora_pairs import lora_pairs
from moe_ft.retention.readings import ReplayReadings, read_replay
from moe_ft.retention.replay import gather_replay

_by_run = WeakKeyDictionary[Optimizer, tuple[Job, ReplayReadings]]()  # the callbacks of one trainer share theirs


def base_runner(callback: MoECallback) -> Runner:
    if callback.state.global_step and not hasattr(unwrapped(callback.model), "disable_adapter"):
        raise UserError(
            f"{type(callback).__name__} cannot recover the base model from a resumed full fine-tune. "
            "Train MoEAdapter(model).train_everything(), which keeps the base."
        )
    return Runner.base_of(callback.model)


def own_replay(callback: MoECallback) -> tuple[Job, ReplayReadings]:
    """Gathered and read as `prepare` does it by default, with the base as the teacher."""
    if callback.optimizer not in _by_run:
        model, loader, wrapped = callback.model, callback.loader, overlay_model_of(callback.model)
        job = Job.of_trainer(
            loader.dataset, callback.tokenizer, loader.collate_fn, callback.args, callback.state.max_steps
        )
        teacher = base_runner(callback)
        grown = wrapped if wrapped and wrapped.overlay.config.warmed_up else None
        replay = gather_replay(model, job, job.replay_tokens)
        readings = read_replay(teacher, replay, lora_pairs(model), grown, new=job.some_examples, encoder=job.encoder)
        _by_run[callback.optimizer] = job, readings
    return _by_run[callback.optimizer]
