"""moe-ft push"""

from moe_ft.cli.export import add_run_arguments
from moe_ft.cli.parsing import Parser
from moe_ft.settings import EXPORT_FORMATS


def main(argv: list[str]) -> None:
    parser = Parser("push")
    add_run_arguments(parser)
    parser.add_argument("--to", required=True, metavar="OWNER/NAME")
    parser.add_argument("--format", choices=(*EXPORT_FORMATS, "overlay"), default="merged")
    parser.add_argument("--revision", metavar="BRANCH", help="The branch to push to, created if need be.")
    parser.add_argument("--public", action="store_true", help="Make a new repository public, or push to a public one.")
    parsed = parser.parse_args(argv)

    from moe_ft.publish.hub import Destination, push

    destination = Destination(parsed.to, parsed.revision, private=not parsed.public)
    print(f"Published {push(parsed.run, destination, parsed.format, parsed.base, parsed.trust_remote_code)}")
