"""What a resumed run must share with the one that it goes on from, and whether that one has anything left to train."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from typing import cast

from moe_ft.errors import UserError
from moe_ft.files import json_or_none, real_path
from moe_ft.first_rank import on_first_rank
from moe_ft.overlay.config import OverlayConfig
from moe_ft.report.schema import Report
from moe_ft.settings import DataSettings, EvalSettings, RunSettings
from moe_ft.training.arguments import MoETrainingArguments
from moe_ft.training.folder.damage import overlay_damage
from moe_ft.training.folder.names import REPORT_DATA
from moe_ft.training.folder.run import RunFolder, SavedSettings

_UNSAVED = ("resume_from_checkpoint", "overwrite", "hub_token", "local_rank")
# These change what is written or shown, not what is learned. Data is compared by content instead of by path.
_FREE_PREFIXES = (
    "output_dir", "data", "report", "run_name", "disable_tqdm", "log", "save_", "hub_", "push_to_hub", "ddp_", "eval_",
    "do_", "token_budget", "activation_checkpointing", "gradient_checkpointing", *EvalSettings.__annotations__,
)  # fmt: skip
_NEVER_FREE = ("data_seed", "data_weights", "dataloader_drop_last")
# These act through the examples alone, so they are named only to explain a change in those.
_SHAPING_DATA = {*DataSettings.__annotations__, "objective"} - {"template_date"}
_LENGTHS = ("max_steps", "num_train_epochs")
_RESULT_KEYS = ("training", "history", "training_hit_rate")


class Description:
    """A run's settings, with the `identity` of what they do not show: its data and its number of processes."""

    def __init__(self, settings: RunSettings, args: MoETrainingArguments, identity: Mapping[str, object]) -> None:
        values = {key: value for key, value in (asdict(settings) | args.to_dict()).items() if key not in _UNSAVED}
        self.values: SavedSettings = json.loads(json.dumps(values, default=str))
        self.identity = identity
        # A relative path means something else from another directory.
        self.places = {key: _places(self.values[key]) for key in ("model", "earlier_runs")}

    def save(self, folder: RunFolder) -> None:
        folder.save_settings(self.values)
        folder.note(identity=self.identity, places=self.places, result=None)

    def mark_finished(self, folder: RunFolder, result: Report, stopped_early: bool) -> None:
        folder.note(result=result, stopped_early=stopped_early, length=_length(self.values))

    @on_first_rank
    def finished_result(self, folder: RunFolder) -> Report | None:
        """What training contributed to the report, if the overlay is saved and these settings ask for no more."""
        notes = folder.notes()
        if "result" in notes:
            result, length = notes["result"], notes.get("length")
        else:  # release 0.1 wrote report.json when training ended
            report = json_or_none(folder.path / REPORT_DATA) or {}
            result = cast(Report, {key: report[key] for key in _RESULT_KEYS if key in report})
            length = _length(self.values | folder.settings())
        if not result or overlay_damage(folder.path):
            return None
        return result if notes.get("stopped_early") or length == _length(self.values) else None

    @on_first_rank
    def require_same(self, folder: RunFolder) -> None:
        saved, earlier = folder.settings(), folder.notes().get("identity", {})
        changed = [key for key, value in self.identity.items() if earlier.get(key, value) != value]
        # A setting that only one of two releases has cannot be compared.
        differences = [
            f"--{key} was {saved[key]} and is now {value}"
            for key, value in self.values.items()
            if key in saved and saved[key] != value and self._matters(key, saved, folder, changed)
        ]
        differences += [f"the {key} changed" for key in changed]
        if differences:
            is_replacement = folder.path == RunFolder(folder.path.parent.parent).replacement
            advice = " Delete that folder to resume the run that it was to overwrite." if is_replacement else ""
            raise UserError(f"Cannot resume {folder.path}: {'; '.join(differences)}.{advice}")

    def _matters(self, key: str, saved: SavedSettings, folder: RunFolder, changed: list[str]) -> bool:
        if key in _LENGTHS:
            now, before = _length(self.values), _length(self.values | saved)
            return key in now and key in before and now[key] < before[key]
        if key in self.places:
            return self.places[key] not in _earlier_places(key, saved[key], folder)
        if key == "replay":
            return bool({saved[key], self.values[key]} & {"self", "none"})
        if key in _SHAPING_DATA:
            return "training data" in changed
        return key in _NEVER_FREE or not key.startswith(_FREE_PREFIXES)


def _length(values: SavedSettings) -> dict[str, float]:
    """The one setting that decides how long the run is."""
    key = "max_steps" if values["max_steps"] > 0 else "num_train_epochs"
    return {key: values[key]}


def _places(sources: str | list[str]) -> list[str]:
    """Real paths for folders, and Hub ids as they are."""
    listed = [sources] if isinstance(sources, str) else sources
    return [str(real_path(source)) if real_path(source).exists() else source for source in listed]


def _earlier_places(key: str, saved: str | list[str], folder: RunFolder) -> list[list[str]]:
    """What a saved path may stand for."""
    if noted := folder.notes().get("places"):
        return [noted[key]]
    # Release 0.1 saved paths as they were typed, but each overlay says where its base is.
    overlays = [folder.path, *folder.checkpoints().values()] if key == "model" else []
    bases = [OverlayConfig.read(path).base_location(path) for path in overlays if not overlay_damage(path)]
    return [_places(source) for source in (saved, *bases)]
