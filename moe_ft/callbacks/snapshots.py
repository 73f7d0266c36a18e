"""Overlays of earlier steps, which a callback may go back to when training ends."""

from collections.abc import Callable
from pathlib import Path

from moe_ft import compat, ranks
from moe_ft.callbacks.base import MoECallback
from moe_ft.errors import UserError
from moe_ft.first_rank import on_first_rank
from moe_ft.overlay.config import CONFIG_FILE, WEIGHTS_FILE
from moe_ft.overlay.model import overlay_model_of
from moe_ft.ownership import OwnFiles

BUDGET_FOLDER, BEST_STEP_FOLDER = "within_budget", "best_step"


class Snapshots:
    """For a callback that keeps `best`, a dictionary with the `step`."""

    def __init__(self, callback: MoECallback, name: str) -> None:
        wrapped = overlay_model_of(callback.model)
        if wrapped is None:
            kind = type(callback).__name__
            raise UserError(f"{kind} goes back to an earlier overlay, so it needs a model from MoEAdapter.")
        self.callback, self.name, self.model = callback, name, wrapped
        run = Path(str(callback.args.output_dir))
        self.folder, self.files = run / name, OwnFiles(run)

    def save(self) -> None:
        step = self.callback.state.global_step
        self._claim(step)
        self.model.overlay.save(self.folder / str(step))
        self._drop_outdated(step)

    @on_first_rank
    def has(self, step: int) -> bool:
        """A run that resumes another's checkpoint has none from before it."""
        return (self.folder / str(step) / CONFIG_FILE).exists()

    def go_back(self, step: int, loss: Callable[[], float], below: float) -> float | None:
        """To the overlay of `step`, if its `loss` is low enough. Returns that loss, or None if nothing changed."""
        current = [(tensor, ranks.own_part(tensor).cpu().clone()) for tensor in self.model.overlay.parameters()]
        ranks.barrier()
        self.model.load_adapter(self.folder / str(step))
        if (found := loss()) < below:
            return found
        for tensor, value in current:
            ranks.own_part(tensor).copy_(value)
        return None

    @on_first_rank
    def _claim(self, step: int) -> None:
        self.files.claim(f"{self.name}/{step}/{name}" for name in (CONFIG_FILE, WEIGHTS_FILE))

    @on_first_rank
    def _drop_outdated(self, latest: int) -> None:
        """Keep the latest, and the one that the last checkpoint will come back to."""
        checkpointed = compat.callback_states(self.callback.state).get(self.callback.state_key, {}).get("best") or {}
        for step in {int(Path(name).parent.name) for name in self.files.names(self.name)}:
            if step < latest and step != checkpointed.get("step"):
                self.files.remove(f"{self.name}/{step}")
