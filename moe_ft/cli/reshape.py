"""moe-ft reshape"""

from typing import Any

from moe_ft.cli.parsing import Parser

_KEPT = {"--experts": {"type": int, "required": True, "help": "How many experts each layer keeps."}}
_OPERATIONS: dict[str, tuple[str, dict[str, Any]]] = {
    "upcycle": (
        "Make a dense model an MoE with the same predictions.",
        {
            "--experts": {"type": int, "help": "Experts in each layer. Default: 8."},
            "--top_k": {"type": int, "help": "Experts that a token picks. Default: 2."},
            "--layers": {"help": "Only these layers, such as last:8."},
            "--grouped": {"action": "store_true", "help": "Route in two levels, with a group for each --data source."},
        },
    ),
    "split": (
        "Cut experts into finer ones, or divide the busiest.",
        {
            "--factor": {"type": int, "help": "Cut every expert into this many, and multiply top-k by it."},
            "--overloaded": {"type": int, "help": "Divide this many of each layer's busiest experts in two."},
        },
    ),
    "merge": ("Fuse experts whose outputs are alike.", _KEPT),
    "prune": (
        "Drop the experts that contribute least.",
        _KEPT | {"--random_seed": {"type": int, "help": "Drop at random instead, as a baseline."}},
    ),
    "share": (
        "Add or widen a shared expert that starts as a no-op.",
        {"--width": {"type": int, "help": "Neurons to add; by default as many as a routed expert has."}},
    ),
    "place": (
        "Renumber experts so that those that fire together share a device.",
        {"--devices": {"type": int, "required": True, "help": "The size of expert parallelism."}},
    ),
}


def main(argv: list[str]) -> None:
    chooser = Parser("reshape")
    chooser.add_argument(
        "operation", choices=_OPERATIONS, help=" ".join(f"{name}: {text}" for name, (text, _) in _OPERATIONS.items())
    )
    operation = chooser.parse_args(argv[:1]).operation
    parser = Parser(f"reshape {operation}")
    parser.description, flags = _OPERATIONS[operation]
    parser.add_argument("--model", required=True, help="Hub id or folder of a checkpoint.")
    parser.add_argument("--to", required=True, help="A new folder.")
    parser.add_argument(
        "--data", nargs="+", action="extend", metavar="FILE", help="Text to fit on; other rows of it measure the KL."
    )
    parser.add_argument("--tokens", type=int, help="Tokens to fit on, shared between the sources. Default: 4096.")
    for flag, options in flags.items():
        parser.add_argument(flag, **options)
    given = {key: value for key, value in vars(parser.parse_args(argv[1:])).items() if value is not None}

    from moe_ft import reshape
    from moe_ft.engine.hardware import reuse_freed_memory
    from moe_ft.report.tables import print_rows

    reuse_freed_memory()
    figures = getattr(reshape, operation)(**given | {"data": tuple(given.get("data", ()))})
    rows = [
        [key.replace("_", " "), f"{value:,}" if isinstance(value, int) else f"{value:.4g}"]
        for key, value in figures.items()
    ]
    print_rows([["Figure", "Value"], *rows])
    print(f"Wrote {given['to']}")
