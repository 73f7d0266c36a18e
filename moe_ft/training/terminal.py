"""Shows training as short aligned lines, in place of Trainer's bar and dictionaries."""

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from moe_ft.progress import begin_phase, count_steps, say, time_left

_WIDTH = 9  # so that the widest line fits 80 columns
# Key in the logs: title and format. Everything else is in metrics.jsonl.
_COLUMNS = {
    "loss": ("loss", ".4f"),
    "rewards/accuracies": ("accuracy", ".0%"),
    "rewards/margins": ("margin", ".3f"),
    "anchor/kl": ("replay KL", ".4f"),
    "grad_norm": ("gradient", ".3g"),
    "learning_rate": ("rate", ".1e"),
}
_OCCASIONAL = {
    "eval_loss": "evaluation loss",
    "held_out_loss": "held-out loss",
    "forgetting/mean": "forgetting",
    "forgetting/held_out_replay": "KL on held-out replay",
}


class TerminalCallback(TrainerCallback):
    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        self.columns: list[str] = []
        self.first_step = state.global_step
        begin_phase("Training")
        count_steps(state.global_step, state.max_steps, self.first_step)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        count_steps(state.global_step, state.max_steps, self.first_step)

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, logs: dict[str, float], **_: object
    ) -> None:
        step = f"{state.global_step}/{state.max_steps}"
        if "loss" in logs:
            columns = [key for key in _COLUMNS if key in logs or key in self.columns]
            if columns != self.columns:
                self.columns = columns
                say(_line("step", *(_COLUMNS[key][0] for key in columns), "left"))
            cells = [format(logs[key], _COLUMNS[key][1]) if key in logs else "" for key in columns]
            say(_line(step, *cells, time_left()))
        for key in [key for key in _OCCASIONAL if key in logs]:
            say(f"{_line(step)}  {_OCCASIONAL[key]} {logs[key]:.4f}")


def _line(*cells: str) -> str:
    return " ".join(cell.rjust(_WIDTH) for cell in cells).rstrip()
