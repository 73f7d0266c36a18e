"""moe-ft plan"""

import re

from moe_ft.cli.parsing import build, require
from moe_ft.cli.train import make_parser, parse, training_arguments
from moe_ft.settings import RunSettings


def size(text: str) -> float:
    match = re.fullmatch(r"([\d.]+)\s*(?:(GiB)|GB?)?", text, re.IGNORECASE)
    if not match:
        raise ValueError(text)
    return float(match[1]) * (2**30 if match[2] else 1e9)


def main(argv: list[str]) -> None:
    parser = make_parser("plan")
    parser.usage = "moe-ft plan --model ID_OR_DIR [--token_budget N] [--memory 24GB] [train's flags]"
    parser.add_argument("--memory", type=size, help="Memory of one device, such as 24GB; by default this machine's.")
    parser.add_argument("--device", choices=("cpu", "cuda"), help="By default this machine's, or cuda with --memory.")
    parsed, rest = parse(parser, argv)
    require(parsed, "model")

    import torch

    from moe_ft.data.encoder import TEXT_LENGTH
    from moe_ft.engine.hardware import total_memory
    from moe_ft.report.tables import print_rows
    from moe_ft.training.flags.checks import check_combinations
    from moe_ft.training.memory_plan import GB
    from moe_ft.training.planning import Planner

    settings, args = build(RunSettings, parsed), training_arguments(parsed, rest)
    check_combinations(settings, args)
    device = torch.device(parsed.device or ("cuda" if parsed.memory else args.device))
    if device.type != args.device.type and settings.dtype == "auto" and device.type == "cuda":
        settings.dtype = "bfloat16"
    planner = Planner(settings, args, device, parsed.memory or total_memory(args.device))
    longest = args.max_length or TEXT_LENGTH
    plan = planner.plan(min(longest, args.token_budget or longest))
    shapes, work = plan.shapes, plan.work
    counts = {
        "total": shapes.dense + shapes.experts,
        "active for each token": shapes.active,
        "trainable": shapes.trainable,
    }
    print_rows([["Parameters", "Count"], *([name, f"{count:,}"] for name, count in counts.items())])
    for title, parts in (("Training", shapes.training(work)), ("Serving in bfloat16", shapes.serving(2, work.tokens))):
        rows = [[name, f"{value / GB:.2f}"] for name, value in (parts | {"total": sum(parts.values())}).items()]
        print_rows([[title, "GB"], *rows])
    checkpointing = "with" if work.checkpointing else "without"
    print(f"That is for {work.tokens} tokens a pass on {work.device}, {checkpointing} activation checkpointing.")
    print(plan.advice)
