"""moe-ft inspect"""

from pathlib import Path

from moe_ft.cli.parsing import SWITCH, Parser, build, require
from moe_ft.errors import UserError
from moe_ft.settings import DataSettings, LoadSettings, require_positive


def main(argv: list[str]) -> None:
    parser = Parser("inspect", LoadSettings, DataSettings)
    parser.add_argument("--data", nargs="+", action="extend", metavar="[NAME=]FILE", help="Each file is one domain.")
    parser.add_argument("--tokens", type=int, default=8192, help="Most tokens of each domain. Default: 8192.")
    parser.add_argument("--output_dir", help="Where to write report.json and report.html.")
    parser.add_argument("--overwrite", help="Replace a report that is already there.", default=False, **SWITCH)
    parsed = parser.parse_args(argv)
    require(parsed, "model", "data", "output_dir")
    require_positive(parsed, "tokens")

    from moe_ft.engine.hardware import reuse_freed_memory
    from moe_ft.workflows.evaluate import inspect_saved
    from moe_ft.workflows.report_flags import check_inspect_flags

    reuse_freed_memory()
    load, data = build(LoadSettings, parsed), build(DataSettings, parsed)
    check_inspect_flags(load)
    inspect_saved(load, data, _named(parsed.data), parsed.tokens, Path(parsed.output_dir), parsed.overwrite)


def _named(entries: list[str]) -> dict[str, str]:
    """Files are named by their stem, or by their whole path where stems clash."""
    stems = [Path(entry).stem for entry in entries]
    sources = {}
    for entry, stem in zip(entries, stems, strict=True):
        name, separator, source = entry.partition("=")
        if Path(entry).exists() or not separator:
            name, source = stem if stems.count(stem) == 1 else entry, entry
        if name in sources:
            raise UserError(f"--data names {name} twice.")
        sources[name] = source
    return sources
