"""moe-ft chat"""

import re
import sys

from moe_ft.cli.parsing import SWITCH, Parser
from moe_ft.errors import UserError
from moe_ft.settings import ATTENTIONS, LoadSettings, require_not_negative, require_positive

_NOT_TEXT = "This message is not UTF-8 text."


def main(argv: list[str]) -> None:
    parser = Parser("chat", epilog="In a conversation, /clear forgets the history, and /exit or Ctrl-D ends it.")
    parser.add_argument("model", metavar="RUN_OR_CHECKPOINT", help="A run, one of its checkpoints, or a model.")
    parser.add_argument("--prompt", help="Answer this, and end.")
    parser.add_argument("--compare", default=False, help="Show the base's answer too.", **SWITCH)
    parser.add_argument("--system", help="A system prompt.")
    parser.add_argument("--max_new_tokens", type=int, default=512, help="Of each answer. Default: 512.")
    parser.add_argument("--seed", type=int, help="Sample with this seed, instead of taking the likeliest tokens.")
    parser.add_argument("--base", help="The model that it was tuned from. A run knows its own.")
    parser.add_argument("--revision", help="Hub branch, tag or commit.")
    parser.add_argument("--trust_remote_code", default=False, **SWITCH)
    parser.add_argument("--dtype", choices=("auto", "bfloat16", "float32"), default="auto")
    parser.add_argument("--quantize", choices=("int8", "nf4"), help="By default as the run was trained.")
    parser.add_argument("--attn_implementation", choices=ATTENTIONS, help="In place of moe_ft's own attention.")
    parsed = parser.parse_args(argv)
    require_positive(parsed, "max_new_tokens")
    require_not_negative(parsed, "seed")
    if parsed.prompt is not None and not parsed.prompt.strip():
        raise UserError("--prompt is empty.")

    from moe_ft.engine.hardware import reuse_freed_memory
    from moe_ft.workflows.chat import Chat

    reuse_freed_memory()
    names = "model", "revision", "trust_remote_code", "dtype", "quantize", "attn_implementation"
    load = LoadSettings(**{name: getattr(parsed, name) for name in names})
    chat = Chat(load, parsed.base, parsed.compare, parsed.system, parsed.max_new_tokens, parsed.seed)
    if parsed.prompt:
        chat.answer(_as_text(parsed.prompt))
        return
    while (line := _read_line()) != "/exit":
        if line == "/clear":
            chat.clear()
        elif line:
            try:
                chat.answer(_as_text(line))
            except UserError as error:
                if not sys.stdin.isatty():  # nobody is there to try again
                    raise
                print(error, file=sys.stderr)


def _read_line() -> str:
    try:
        return input("> " if sys.stdin.isatty() else "").strip()
    except EOFError:
        return "/exit"
    except UnicodeDecodeError as error:
        raise UserError(_NOT_TEXT) from error


def _as_text(message: str) -> str:
    """Python hands over bytes that it cannot decode as lone surrogates."""
    if re.search("[\ud800-\udfff]", message):
        raise UserError(_NOT_TEXT)
    return message
