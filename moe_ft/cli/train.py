"""moe-ft train"""

import argparse
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING

from moe_ft.cli.parsing import Parser, build, config_flags, require, values_for
from moe_ft.errors import UserError
from moe_ft.training.settings import RunSettings, TrainerOptions

if TYPE_CHECKING:
    from moe_ft.training.arguments import MoETrainingArguments


def make_parser(command: str) -> Parser:
    parser = Parser(
        command,
        RunSettings,
        TrainerOptions,
        usage=f"moe-ft {command} --model ID_OR_DIR --data FILE --output_dir RUN [flags]",
        epilog="Every flag of transformers' TrainingArguments works too, such as --learning_rate, --num_train_epochs, "
        "--per_device_train_batch_size, --resume_from_checkpoint true and --push_to_hub.",
    )
    parser.add_argument("--output_dir", help="The run folder.")
    parser.add_argument("--config", help="A YAML file of settings, such as an earlier run.yaml. Flags override it.")
    return parser


def parse(parser: Parser, argv: list[str]) -> tuple[argparse.Namespace, list[str]]:
    """moe_ft's own flags, and the rest."""
    parsed, rest = parser.parse_known_args(argv)
    return parser.parse_known_args(config_flags(parsed.config, argv) + argv) if parsed.config else (parsed, rest)


def training_arguments(parsed: argparse.Namespace, rest: list[str]) -> "MoETrainingArguments":
    from transformers import HfArgumentParser

    from moe_ft.training.arguments import MoETrainingArguments
    from moe_ft.training.run_folder import RunFolder

    parser = HfArgumentParser(MoETrainingArguments, prog="moe-ft train", allow_abbrev=False)
    parser.error = Parser("train").error
    theirs = parser.parse_args(rest)
    values = {item.name: getattr(theirs, item.name) for item in fields(MoETrainingArguments) if item.init}
    values |= values_for(TrainerOptions, parsed) | {"output_dir": parsed.output_dir}
    resumed = str(values["resume_from_checkpoint"])
    if resumed.lower() not in ("none", "false") and not values["template_date"]:
        folder = parsed.output_dir if resumed.lower() == "true" else Path(resumed).absolute().parent
        values["template_date"] = (RunFolder(folder).saved_settings() or {}).get("template_date")
    try:
        return MoETrainingArguments(**values)
    except ValueError as error:
        raise UserError(str(error)) from error


def main(argv: list[str]) -> None:
    parsed, rest = parse(make_parser("train"), argv)
    require(parsed, "model", "data", "output_dir")
    settings = build(RunSettings, parsed)

    from moe_ft.model.hardware import prepare_process
    from moe_ft.training.run import Run

    prepare_process()
    Run(settings, training_arguments(parsed, rest)).execute()
