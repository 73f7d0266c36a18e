"""Measures forgetting while a model trains."""

from collections.abc import Mapping

from transformers import TrainerControl, TrainerState, TrainingArguments

from moe_ft.callbacks.anchor import teacher_for
from moe_ft.callbacks.base import MoECallback
from moe_ft.data.sources import Source
from moe_ft.engine.runner import Runner
from moe_ft.example import take_tokens
from moe_ft.progress import say
from moe_ft.retention.teacher import Teacher


class ForgettingCallback(MoECallback):
    """Logs KL(base || model) on each domain every `steps` steps, and stops once their mean passes `stop_above`."""

    def __init__(
        self,
        domains: Mapping[str, Teacher | Source] | None = None,
        steps: int = 50,
        stop_above: float | None = None,
        tokens: int = 1000,
    ) -> None:
        self.domains, self.steps, self.stop_above, self.tokens = domains, steps, stop_above, tokens

    def start(self) -> None:
        domains: Mapping[str, Teacher | Source] = self.domains or self.built_in_suite()
        self.teachers, self.latest = {}, dict[str, float]()
        for name, source in domains.items():
            if not isinstance(source, Teacher):
                source = take_tokens(self.load(source).shuffled(), self.tokens, labelled_only=True)
            self.teachers[name] = teacher_for(self, source, f"Reading {name}")

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if state.global_step % self.steps and state.global_step < state.max_steps:
            return
        student = Runner(self.model)
        self.latest = {
            f"forgetting/{name}": teacher.mean_divergence(student) for name, teacher in self.teachers.items()
        }
        mean = self.latest["forgetting/mean"] = sum(self.latest.values()) / len(self.latest)
        control.should_log = True
        if self.stop_above is not None and mean > self.stop_above:
            say(f"Stopping at step {state.global_step}: forgetting is {mean:.3g}, above {self.stop_above}.")
            control.should_training_stop = True

    def figures(self) -> dict[str, float]:
        latest, self.latest = self.latest, {}
        return latest
