"""moe-ft export"""

from moe_ft.cli.parsing import SWITCH, Parser
from moe_ft.settings import EXPORT_FORMATS

_CHECK_TOKENS = 512


def add_run_arguments(parser: Parser) -> None:
    parser.add_argument("run", help="A run folder, or one of its checkpoints.")
    parser.add_argument("--base", help="Where the base model is, if it has moved.")
    parser.add_argument("--trust_remote_code", default=False, **SWITCH)


def main(argv: list[str]) -> None:
    parser = Parser("export")
    add_run_arguments(parser)
    parser.add_argument("--to", required=True, help="A new or empty folder.")
    parser.add_argument("--format", choices=EXPORT_FORMATS, default="merged")
    parser.add_argument("--dtype", choices=("bfloat16", "float32"), help="By default the base's own.")
    parsed = parser.parse_args(argv)

    import torch

    from moe_ft.evaluation.drift import export_drift
    from moe_ft.publish.export import export

    export(
        parsed.run,
        parsed.to,
        parsed.format,
        parsed.base,
        parsed.dtype and getattr(torch, parsed.dtype),
        parsed.trust_remote_code,
    )
    print(f"Wrote {parsed.to}")
    if (
        parsed.format == "merged"
        and (kl := export_drift(parsed.run, parsed.to, parsed.base, _CHECK_TOKENS, parsed.trust_remote_code))
        is not None
    ):
        print(f"The run trained on quantised experts. KL(trained || export) is {kl:.3g} nats a token.")
