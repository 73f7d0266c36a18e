"""Where `eval` and `inspect` write, and whether they may."""

from dataclasses import dataclass
from pathlib import Path

from moe_ft.errors import UserError
from moe_ft.first_rank import on_first_rank
from moe_ft.report.page import write_report
from moe_ft.report.schema import Report
from moe_ft.training.folder.inputs import require_inputs_survive
from moe_ft.training.folder.lock import locked, require_unlocked
from moe_ft.training.folder.names import REPORT_DATA, REPORT_PAGE
from moe_ft.training.folder.run import RunFolder


@on_first_rank
def save_report(report: Report, folder: RunFolder) -> None:
    folder.claim(REPORT_DATA, REPORT_PAGE)
    write_report(report, folder.path)


@dataclass
class ReportFolder:
    path: Path
    overwrite: bool
    inputs: list[Path]
    completes_run: bool = False  # the folder is the evaluated run, whose training figures the new report keeps

    def check(self) -> None:
        require_unlocked(self.path)
        self._require_room()

    def write(self, report: Report) -> None:
        with locked(self.path):
            self._require_room()  # again, since measuring takes a while
            save_report(report, RunFolder(self.path))

    @on_first_rank
    def _require_room(self) -> None:
        files = RunFolder(self.path).files
        files.require_room([REPORT_DATA, REPORT_PAGE])
        earlier = files.names() & {REPORT_DATA, REPORT_PAGE}
        loses_nothing = not earlier or (self.completes_run and REPORT_PAGE not in earlier)
        if not (loses_nothing or self.overwrite):
            raise UserError(f"{self.path} already holds a report. Choose another --output_dir, or pass --overwrite.")
        require_inputs_survive(self.inputs, self.path, earlier)
