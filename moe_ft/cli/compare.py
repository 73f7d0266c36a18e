"""moe-ft compare"""

from moe_ft.cli.parsing import Parser


def main(argv: list[str]) -> None:
    parser = Parser("compare")
    parser.add_argument("runs", nargs="+", metavar="RUN", help="Folders that hold a report.json.")
    parser.add_argument("--to", default="compare.html", help="The page to write. Default: compare.html.")
    parsed = parser.parse_args(argv)

    from moe_ft.report.page import write_comparison

    write_comparison(parsed.runs, parsed.to)
