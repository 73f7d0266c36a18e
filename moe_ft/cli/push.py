"""moe-ft push"""

from moe_ft.cli.export import add_run_arguments
from moe_ft.cli.parsing import Parser


def main(argv: list[str]) -> None:
    parser = Parser("push")
    add_run_arguments(parser)
    parser.add_argument("--to", required=True, metavar="OWNER/NAME")
    parser.add_argument("--format", choices=("merged", "peft", "overlay"), default="merged")
    parser.add_argument("--public", action="store_true", help="Make a new repository public.")
    parsed = parser.parse_args(argv)

    from moe_ft.publish.hub import push

    url = push(parsed.run, parsed.to, parsed.format, not parsed.public, None, parsed.base, parsed.trust_remote_code)
    print(f"Published {url}")
