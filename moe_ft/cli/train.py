"""moe-ft train"""

import argparse
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from moe_ft.cli.config_file import ConfigFile
from moe_ft.cli.parsing import BOOLEANS, Parser, build, require
from moe_ft.settings import RunSettings, TrainerOptions
from moe_ft.training.flags.idle import changed_values

if TYPE_CHECKING:
    from moe_ft.training.arguments import MoETrainingArguments

_ECONOMIES = frozenset({"optim", "lora_rank"})


def make_parser(command: str) -> Parser:
    parser = Parser(
        command,
        RunSettings,
        TrainerOptions,
        usage=f"moe-ft {command} --model ID_OR_DIR --data SOURCE [SOURCE ...] --output_dir RUN [flags]",
        epilog="Flags of transformers' TrainingArguments work too, such as --learning_rate, --num_train_epochs, "
        "--per_device_train_batch_size, --resume_from_checkpoint true and --push_to_hub. A flag that would have no "
        "effect is refused.",
    )
    parser.add_argument("--output_dir", help="The run folder.")
    parser.add_argument("--config", help="A YAML file of settings, such as an earlier run.yaml. Flags override it.")
    return parser


def parse(parser: Parser, argv: list[str]) -> tuple[argparse.Namespace, list[str]]:
    """moe_ft's own flags, and the rest."""
    argv = [_with_underscores(word) for word in argv]
    parsed, rest = parser.parse_known_args(argv)
    recorded_flags = frozenset[str]()
    if parsed.config:
        config = ConfigFile(parsed.config, overridden=argv)
        argv = config.words() + argv
        parsed, rest = parser.parse_known_args(argv)
        recorded_flags = config.recorded_flags
    parsed.recorded_flags = recorded_flags
    parsed.open_flags = _ECONOMIES - {word.removeprefix("--").partition("=")[0] for word in argv}
    return parsed, rest


def _with_underscores(word: str) -> str:
    """transformers takes --max-steps for --max_steps, so every flag does."""
    if not word.startswith("--"):
        return word
    name, equals, value = word.removeprefix("--").partition("=")
    return f"--{name.replace('-', '_')}{equals}{value}"


def _stock_values(rest: list[str]) -> dict[str, Any]:
    """The fields of MoETrainingArguments, read from the flags that moe_ft's own parser left."""
    from transformers.hf_argparser import DataClassType, HfArgumentParser

    from moe_ft.training.arguments import MoETrainingArguments

    parser = HfArgumentParser(
        DataClassType(MoETrainingArguments), prog="moe-ft train", allow_abbrev=False, conflict_handler="resolve"
    )
    parser.error = Parser("train").error  # type: ignore[method-assign]
    # transformers reads each of these as one plain string.
    parser.add_argument("--report_to", nargs="+", default="none")
    parser.add_argument("--include_num_input_tokens_seen", type=_boolean_or_text, nargs="?", const=True, default="no")
    parser.add_argument("--resume_from_checkpoint", type=_boolean_or_text, nargs="?", const=True)
    parsed = parser.parse_args(rest)
    return {item.name: getattr(parsed, item.name) for item in fields(MoETrainingArguments) if item.init}


def _boolean_or_text(text: str) -> bool | str:
    return BOOLEANS.get(text.lower(), text)


def training_arguments(parsed: argparse.Namespace, rest: list[str]) -> MoETrainingArguments:
    from moe_ft.training.arguments import MoETrainingArguments
    from moe_ft.training.folder.run import RunFolder

    own = build(TrainerOptions, parsed)
    values: dict[str, Any] = _stock_values(rest) | changed_values(own) | {"output_dir": parsed.output_dir}
    resumed = str(values["resume_from_checkpoint"])
    if resumed.lower() not in ("none", "false") and not values["template_date"]:
        folder = parsed.output_dir if resumed.lower() == "true" else Path(resumed).absolute().parent
        values["template_date"] = (RunFolder(folder).saved_settings() or {}).get("template_date")
    args = MoETrainingArguments(**values)
    args.recorded_flags, args.open_flags = parsed.recorded_flags, parsed.open_flags
    return args


def main(argv: list[str], preset: frozenset[str] = frozenset()) -> None:
    """The `preset` flags were not the user's choice, so one that has no effect is no mistake."""
    parsed, rest = parse(make_parser("train"), argv)
    parsed.recorded_flags |= preset
    require(parsed, "model", "data", "output_dir")
    settings = build(RunSettings, parsed)

    from moe_ft.engine.hardware import prepare_process, reuse_freed_memory
    from moe_ft.workflows.train import Run

    reuse_freed_memory()
    args = training_arguments(parsed, rest)  # next, so that the ranks join by --ddp_backend and --ddp_timeout
    prepare_process()
    Run(settings, args, parsed.config).execute()
