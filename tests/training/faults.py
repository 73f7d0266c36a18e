"""Things that a test has a training process do to itself."""

import os
import resource
import signal

import torch

from moe_ft.model import ranks
from moe_ft.training import checkpoints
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
    original = checkpoints._write

    def write(trainer, folder):
        original(trainer, folder)
        if trainer.state.global_step == step:
            ranks.barrier()
            os.kill(os.getpid(), signal.SIGKILL)

    checkpoints._write = write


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
        for stack in (*(layer.experts.down_proj for layer in trainer.adapter.layers), *trained):
            assert 2 * stack.to_local().numel() == stack.numel()

    _before_step(0, check)
