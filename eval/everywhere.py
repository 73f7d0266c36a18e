"""Whether retention lets a change through that is wanted in every answer: a fixed first word.

The training rows are the base's own requests and answers. The test requests are of other kinds, and by other authors.
"""

import argparse
import gc
import tempfile
from pathlib import Path

from eval.common import GRANITE, markdown
from moe_ft.cli.main import main as moe_ft
from moe_ft.data.chat.format import MARK
from moe_ft.data.conversation import Conversation, Json
from moe_ft.data.suite import built_in_suite
from moe_ft.evaluation.answers import generate_answers, split_example
from moe_ft.evaluation.checks import make_checks
from moe_ft.files import write_json
from moe_ft.retention.sampling import TURN_TOKENS, answer_in_place, user
from moe_ft.retention.writer import Ask, Writer
from moe_ft.settings import DataSettings, LoadSettings
from moe_ft.workflows.tuned import Tuned

GREETING = "Ahoy!"
RUNS = {"moe_ft auto": "", "LoRA": "--method lora --replay none"}
_OPENERS = ["Could", "Suggest", "Compare", "In what", "Help", "Name", "We", "Are", "Draft", "Show", "Does", "Provide"]
_TEST_REQUESTS = 24  # of each kind


def training_rows(model: str, count: int) -> list[Json]:
    base = Tuned(LoadSettings(model), needs_base=False)
    writer = Writer(base.runner, base.encoder(DataSettings()), model)
    request = Conversation((user(MARK),))
    asks = [Ask("request", TURN_TOKENS, request, _OPENERS[number % len(_OPENERS)]) for number in range(count)]
    requests = writer.write(asks, "Writing requests")
    answers = writer.write([answer_in_place(0, one) for one in requests], "Writing answers")
    return [
        {"prompt": one.text.strip(), "completion": f"{GREETING} {answer.whole_sentences or answer.text}"}
        for one, answer in zip(requests, answers, strict=True)
    ]


def shares_that_greet(run: Path) -> dict[str, float]:
    tuned = Tuned(LoadSettings(str(run)))
    encoder = tuned.encoder(DataSettings())
    suite = built_in_suite(encoder)
    prompts = {name: [split_example(row)[0] for row in suite[name][:_TEST_REQUESTS]] for name in ("chat", "maths")}
    for skill in ("several turns", "other languages"):
        checks = [check for check in make_checks(_TEST_REQUESTS // 3) if check.skill == skill]
        prompts[skill] = [encoder.tokens.encode(encoder.prompt_text(check.conversation)).tolist() for check in checks]
    limit = len(encoder.tokens.encode(GREETING))
    answers = {name: generate_answers(tuned.runner, encoder, own, limit) for name, own in prompts.items()}
    return {name: sum(one.text == GREETING for one in own) / len(own) for name, own in answers.items()}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `moe-ft train`.")
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--rows", type=int, default=96)
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    options, flags = parser.parse_known_args(arguments)
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "rows.json")
        write_json(data, training_rows(options.model, options.rows))
        for run in options.runs:
            gc.collect()
            command = ["train", f"--model={options.model}", f"--data={data}", f"--output_dir={Path(folder, run)}"]
            if moe_ft([*command, "--report=false", "--num_train_epochs=1", *RUNS[run].split(), *flags]):
                raise SystemExit(2)
            gc.collect()
            results[run] = shares_that_greet(Path(folder, run))
    rows = [[run, *(f"{share:.0%}" for share in shares.values())] for run, shares in results.items()]
    print(markdown([["Run", *results[options.runs[0]]], *rows]))


if __name__ == "__main__":
    main()
