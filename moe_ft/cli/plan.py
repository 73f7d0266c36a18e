"""moe-ft plan"""

import re

from moe_ft.cli.parsing import build, require
from moe_ft.cli.train import make_parser, parse, training_arguments
from moe_ft.errors import UserError
from moe_ft.settings import RunSettings, require_positive, require_range

_A100_RATE = 280e12  # for a GPU that is not here to be measured


def size(text: str) -> float:
    match = re.fullmatch(r"([\d.]+)\s*(?:(GiB)|GB?)?", text, re.IGNORECASE)
    if not match:
        raise ValueError(text)
    return float(match[1]) * (2**30 if match[2] else 1e9)


def main(argv: list[str]) -> None:
    parser = make_parser("plan")
    parser.usage = "moe-ft plan --model ID_OR_DIR [--token_budget N] [--memory 24GiB] [train's flags]"
    parser.add_argument("--memory", type=size, help="Memory of one device, such as 24GiB; by default this machine's.")
    parser.add_argument("--device", choices=("cpu", "cuda"), help="By default this machine's, or cuda with --memory.")
    parser.add_argument(
        "--tflops", type=float, help="Of one device, for the time; by default this machine's is measured."
    )
    parsed, rest = parse(parser, argv)
    require(parsed, "model")
    require_positive(parsed, "memory", "tflops")
    require_range(parsed, ["max_length"], lambda length: length >= 2, "at least 2")

    import torch

    from moe_ft.data.encoder import TEXT_LENGTH
    from moe_ft.engine.hardware import product_rate, total_memory
    from moe_ft.report.tables import print_rows
    from moe_ft.training.flags.checks import check_combinations
    from moe_ft.training.planning import Planner, compute_dtype

    settings, args = build(RunSettings, parsed), training_arguments(parsed, rest)
    check_combinations(settings, args)
    device = torch.device(parsed.device or ("cuda" if parsed.memory else args.device))
    if device.type == "cuda" and args.device.type != "cuda" and not parsed.memory:
        raise UserError("This machine has no such device, so give its size, as in --memory 24GiB.")
    if device.type != args.device.type and settings.dtype == "auto" and device.type == "cuda":
        settings.dtype = "bfloat16"
    planner = Planner(settings, args, device, parsed.memory or total_memory(args.device))
    plan = planner.plan(args.max_length or min(TEXT_LENGTH, args.token_budget or TEXT_LENGTH))
    shapes, work = plan.footprint.shapes, plan.footprint.work
    counts = {
        "total": shapes.dense + shapes.experts,
        "active for each token": shapes.active,
        "trainable": shapes.trainable,
    }
    print_rows([["Parameters", "Count"], *([name, f"{count:,}"] for name, count in counts.items())])
    for title, parts in (("Training", plan.footprint.training()), ("Serving in bfloat16", plan.footprint.serving())):
        print_rows([[title, "GB"], *_in_gb(parts | {"total": sum(parts.values())})])
    print_rows([["Phase", "Peak, GB"], *_in_gb(plan.footprint.peaks(plan.memory))])
    checkpointing = "with" if work.checkpointing else "without"
    print(f"That is for {work.tokens} tokens a pass on {device.type}, {checkpointing} activation checkpointing.")
    if parsed.tflops or device.type == args.device.type:
        rate = 1e12 * parsed.tflops if parsed.tflops else product_rate(compute_dtype(settings, device), args.device)
    else:
        rate = _A100_RATE
    speed = plan.footprint.tokens_a_second(rate)
    minutes, shown = 1e6 / speed / 60, f"{speed:,.0f}" if speed >= 10 else f"{speed:.2g}"
    print(f"At {rate / 1e12:.3g} TFLOP/s, it trains about {shown} tokens a second: {minutes:,.0f} min a million.")
    print(plan.advice)


def _in_gb(parts: dict[str, float]) -> list[list[str]]:
    return [[name, f"{value / 1e9:.2f}"] for name, value in parts.items()]
