"""Decides whether a run may use its --output_dir, where in it the run works, and what it goes on from."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from moe_ft.errors import UserError
from moe_ft.files import PathLike, real_path, require_unused
from moe_ft.first_rank import on_first_rank
from moe_ft.progress import say
from moe_ft.training.arguments import MoETrainingArguments
from moe_ft.training.folder.damage import checkpoint_damage
from moe_ft.training.folder.inputs import require_inputs_survive
from moe_ft.training.folder.lock import locked, require_unlocked
from moe_ft.training.folder.names import BASE_FOLDER, SETTINGS_FILE, checkpoint_step
from moe_ft.training.folder.replacing import finish_replacing, is_half_replaced, replace_run
from moe_ft.training.folder.run import RunFolder

_ADVICE = "Choose another --output_dir, or pass --resume_from_checkpoint true or --overwrite true."


class OutputFolder:
    """A run works in `home`, unless it overwrites another: then `work` is a hidden folder until the run is saved.

    `outputs` are the files that the run will write. With `keeps_settings`, as on the command line, a new run wants an
    empty folder, and only a run with a run.yaml is resumed.
    """

    def __init__(
        self,
        args: MoETrainingArguments,
        resume: PathLike | bool | None,
        inputs: list[Path],
        outputs: list[str],
        keeps_settings: bool = False,
    ) -> None:
        self.args, self.inputs, self.outputs, self.keeps_settings = args, inputs, outputs, keeps_settings
        self.home = self.work = RunFolder(args.output_dir)
        self.source: RunFolder | None = None  # the run that is resumed
        self._wants_latest = str(resume).lower() == "true"
        names_checkpoint = str(resume).lower() not in ("true", "false", "none")
        self._given_checkpoint = Path(str(resume)).expanduser().absolute() if names_checkpoint else None

    @property
    def is_replacing(self) -> bool:
        return self.work.path != self.home.path

    @property
    def resumes_latest(self) -> bool:
        return self._wants_latest and self.source is not None

    @on_first_rank
    def check(self) -> None:
        """Refuse now what `claimed` would refuse. Nothing is written."""
        require_unlocked(self.home.path)
        if not is_half_replaced(self.home):
            self._choose()

    @contextmanager
    def claimed(self) -> Iterator[None]:
        with locked(self.home.path):
            finish_replacing(self.home)
            self.work, self.source = self._choose()
            if self.is_replacing:
                self._open_replacement()
            yield

    @on_first_rank
    def _choose(self) -> tuple[RunFolder, RunFolder | None]:
        """Where to work, and the run that is resumed."""
        home, replacement = self.home, RunFolder(self.home.replacement)
        source = self._resumed_run()
        if source and real_path(source.path) == real_path(home.path):
            # The base is written once, and release 0.1 did not record it.
            home.files.require_room(name for name in self.outputs if name != BASE_FOLDER)
            return home, source
        resumes_replacement = source is not None and real_path(source.path) == real_path(replacement.path)
        is_taken = home.holds_a_run() or replacement.holds_a_run()
        if not (self.args.overwrite or resumes_replacement):
            if is_taken:
                raise UserError(f"{home.path} already exists and holds an earlier run. {_ADVICE}")
            if self.keeps_settings:
                require_unused(home.path, "Choose another --output_dir, or pass --overwrite true to write beside it.")
        doomed = home.files.names()
        if not resumes_replacement:
            doomed |= {str(replacement.path.relative_to(home.path) / name) for name in replacement.files.names()}
        require_inputs_survive(self.inputs, home.path, doomed)
        home.files.require_room(self.outputs)
        return replacement if is_taken or resumes_replacement else home, source

    def _resumed_run(self) -> RunFolder | None:
        if self._given_checkpoint:
            if not self._given_checkpoint.is_dir():
                raise UserError(
                    f"--resume_from_checkpoint takes true or a checkpoint; {self._given_checkpoint} is none."
                )
            return RunFolder(self._given_checkpoint.parent)
        if not self._wants_latest:
            return None
        replacement = RunFolder(self.home.replacement)
        # One that stopped before it saved anything is taken up only on request, since it will remove the old run.
        if replacement.holds_a_run() or (replacement.path.exists() and self.args.overwrite):
            return replacement
        if not self.home.holds_a_run():
            return None
        if self.keeps_settings and SETTINGS_FILE not in self.home.files.names():
            raise UserError(f"Cannot resume {self.home.path}: it has no {SETTINGS_FILE} from `moe-ft train`.")
        return self.home

    @on_first_rank
    def _open_replacement(self) -> None:
        if self.source is None or real_path(self.source.path) != real_path(self.work.path):
            self.work.files.remove()  # of an earlier attempt
        say(f"The earlier run in {self.home.path} stays until this one is saved. Until then, see {self.work.path}.")

    def replace_earlier_run(self) -> None:
        """Call this once the result is saved in `work`."""
        if self.is_replacing:
            replace_run(self.home)
            self.work = self.home

    def obstacle(self, names: list[str]) -> Path | None:
        """Something of the user's where these files will be, now or once the run has replaced the earlier one."""
        return self.work.files.obstacle(names) or self.home.files.obstacle(names)

    @on_first_rank
    def checkpoint_to_resume(self, sharded: bool) -> Path | None:
        """The latest that is whole. With none yet, the run starts over."""
        candidates = self._candidates()
        if self.source and not candidates:
            say(f"{self.source.path} has no checkpoint, so training starts at the first step.")
        problems = []
        for checkpoint in candidates:
            if damage := checkpoint_damage(
                checkpoint, sharded, has_scaler=self.args.fp16 and self.args.device.type != "cpu"
            ):
                problems.append(f"in {checkpoint}, {damage}")
                continue
            if problems:
                say(f"Going back to {checkpoint.name}: {'; '.join(problems)}.")
            return checkpoint
        if problems:
            raise UserError(
                f"No checkpoint can be resumed: {'; '.join(problems)}. (--save_only_model and another number of "
                "processes have that effect too.) To start again, pass --overwrite true and do not resume."
            )
        return None

    def _candidates(self) -> list[Path]:
        saved = self.source.checkpoints() if self.source else {}
        if self._given_checkpoint is None:
            return list(reversed(saved.values()))
        given_step = checkpoint_step(self._given_checkpoint.name) or 0
        return [self._given_checkpoint, *(saved[step] for step in reversed(saved) if step < given_step)]
