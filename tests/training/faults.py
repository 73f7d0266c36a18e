"""Things that a test has a training process do to itself."""

import os
import resource
import signal
import time
from pathlib import Path

import torch

from moe_ft import ranks
from moe_ft.training import save_triggers
from moe_ft.training.folder import replacing
from moe_ft.training.overlay_trainer import OverlayTrainer
from moe_ft.training.trainer import MoETrainer


def _before_step(step, act):
    original = MoETrainer.training_step

    def training_step(trainer, *arguments):
        if trainer.state.global_step == step:
            act(trainer)
        return original(trainer, *arguments)

    MoETrainer.training_step = training_step


def signal_at(number, step):
    _before_step(step, lambda _: os.kill(os.getpid(), number))


def kill_while_saving(step):
    original = OverlayTrainer.save_stock_checkpoint

    def write(trainer):
        original(trainer)
        if trainer.state.global_step == step:
            ranks.barrier()
            os.kill(os.getpid(), signal.SIGKILL)

    OverlayTrainer.save_stock_checkpoint = write


def kill_after_removing(count):
    """While the earlier run's files are removed."""
    original, removed = Path.unlink, []

    def unlink(path, missing_ok=False):
        original(path, missing_ok)
        if not missing_ok and ".moe_ft" not in path.parts:
            removed.append(path)
            if len(removed) == count:
                os.kill(os.getpid(), signal.SIGKILL)

    Path.unlink = unlink


def kill_while_moving_in():
    def move(source, target):
        (source / "run.yaml").rename(target / "run.yaml")
        os.kill(os.getpid(), signal.SIGKILL)

    replacing.move = move


def hang_at(step, sign):
    def hang(_):
        sign.touch()
        time.sleep(120)

    _before_step(step, hang)


def run_the_last_ranks_clock(minutes_a_step):
    now = [0.0]
    save_triggers.monotonic = lambda: now[0]
    original = MoETrainer.training_step

    def training_step(*arguments):
        now[0] += 60 * minutes_a_step * (ranks.rank() == ranks.world_size() - 1)
        return original(*arguments)

    MoETrainer.training_step = training_step


def fill_the_disk():
    _before_step(3, lambda _: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000)))


def run_out_of_memory():
    _before_step(3, lambda _: torch.empty(2**60, dtype=torch.uint8))


def diverge():
    _before_step(3, lambda trainer: next(trainer.model.overlay.parameters()).data.fill_(torch.nan))


def require_half_of_each_expert_stack():
    def check(trainer):
        trained = [
            tensor for piece, _, tensor in trainer.model.overlay.items() if piece == "selected" and len(tensor) == 8
        ]
        for stack in (*(layer.experts.down_proj for layer in trainer.model.overlay.layers), *trained):
            assert 2 * stack.to_local().numel() == stack.numel()

    _before_step(0, check)
