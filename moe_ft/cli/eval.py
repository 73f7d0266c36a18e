"""moe-ft eval"""

from pathlib import Path

from moe_ft.cli.parsing import Parser, build, require
from moe_ft.training.settings import DataSettings, EvalSettings, LoadSettings


def main(argv: list[str]) -> None:
    parser = Parser("eval", LoadSettings, EvalSettings, DataSettings)
    parser.add_argument("--base", help="The model that --model was tuned from. A run knows its own.")
    parser.add_argument("--output_dir", help="Where to write report.json and report.html.")
    parser.add_argument("--overwrite", action="store_true", help="Replace a report that is already there.")
    parsed = parser.parse_args(argv)
    require(parsed, "model", "output_dir")

    from moe_ft.model.hardware import prepare_process
    from moe_ft.training.evaluating import evaluate_saved

    prepare_process()
    settings = build(LoadSettings, parsed), build(EvalSettings, parsed), build(DataSettings, parsed)
    evaluate_saved(*settings, parsed.base, Path(parsed.output_dir), parsed.overwrite)
