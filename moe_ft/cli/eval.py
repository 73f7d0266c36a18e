"""moe-ft eval"""

from pathlib import Path

from moe_ft.cli.parsing import SWITCH, Parser, build, require
from moe_ft.settings import DataSettings, EvalSettings, LoadSettings


def main(argv: list[str]) -> None:
    parser = Parser("eval", LoadSettings, EvalSettings, DataSettings)
    parser.add_argument("--base", help="The model that --model was tuned from. A run knows its own.")
    parser.add_argument("--output_dir", help="Where to write report.json and report.html.")
    parser.add_argument("--overwrite", help="Replace a report that is already there.", default=False, **SWITCH)
    parsed = parser.parse_args(argv)
    require(parsed, "model", "output_dir")

    from moe_ft.engine.hardware import prepare_process
    from moe_ft.workflows.evaluate import evaluate_saved
    from moe_ft.workflows.report_flags import check_eval_flags

    prepare_process()
    load, settings = build(LoadSettings, parsed), build(EvalSettings, parsed)
    check_eval_flags(load, settings, parsed.base)
    evaluate_saved(load, settings, build(DataSettings, parsed), parsed.base, Path(parsed.output_dir), parsed.overwrite)
