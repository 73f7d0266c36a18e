"""Picks the command, and turns the failures that a user can fix into one message."""

import argparse
import errno
import io
import os
import sys
from importlib import import_module

from moe_ft.errors import UserError, first_line

COMMANDS = {
    "train": "Fine-tune a model, and report what it learned and forgot.",
    "eval": "Measure a run or any tuned checkpoint against its base.",
    "chat": "Talk to a run or a checkpoint, and to its base beside it.",
    "export": "Write a run as a stock checkpoint or a PEFT adapter.",
    "push": "Publish a run to the Hub.",
    "inspect": "Profile a model's routing on data files.",
    "data": "Show what the model would be trained on, without its weights.",
    "plan": "Estimate memory from the config alone.",
    "compare": "Plot several runs' gain against their forgetting.",
    "reshape": "Upcycle, split, merge, prune, share or place experts.",
    "demo": "Teach Granite a few made-up pages, and show its answers before and after.",
}
_ONE_PROCESS = (
    "data",
    "chat",
    "export",
    "push",
    "inspect",
    "compare",
    "reshape",
)  # under a launcher, the other ranks stand aside


def _explanation(error: Exception) -> str | None:
    text = str(error).lower()
    if isinstance(error, UserError):
        return str(error)
    causes = (error, error.__context__)
    if any(getattr(cause, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) for cause in causes) or any(
        sign in text for sign in ("no space left", "file too large", "file write failed")
    ):
        return (
            "The disk is full. Free some space or lower --save_total_limit, then resume; finished files are untouched."
        )
    if isinstance(error, MemoryError) or any(sign in text for sign in ("out of memory", "can't allocate memory")):
        return (
            "Out of memory. Lower --token_budget or --max_length, or try --quantize nf4 (see `moe-ft plan`), then "
            "resume; checkpoints are untouched."
        )
    if isinstance(error, PermissionError | NotADirectoryError | FileExistsError | IsADirectoryError):
        return first_line(error)
    return None


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser("moe-ft", description="Fine-tune Mixture-of-Experts models without forgetting.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    command = parser.parse_args(argv[:1]).command
    if command in _ONE_PROCESS and os.environ.get("RANK", "0") != "0":
        return 0
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a narrow encoding must not fail a finished run
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    try:
        import_module(f"moe_ft.cli.{command}").main(argv[1:])
    except KeyboardInterrupt as interruption:
        print(str(interruption) or "Interrupted.", file=sys.stderr)
        return 130
    except Exception as error:
        if (message := _explanation(error)) is None:
            raise
        print(f"moe-ft {command}: {message}", file=sys.stderr)
        return 2
    return 0
