"""Runs each page's commands and snippets in order, in a folder of its own, on a tiny model."""

import argparse
import os
import re
import shlex
import shutil
import threading
from functools import partial
from importlib import import_module
from pathlib import Path

import pytest
from huggingface_hub import constants

from moe_ft.cli.main import main
from tests.conftest import QUICK_DEMO, quick_flags, words
from tests.publish.local_hub import TOKEN, LocalHub
from tests.tiny import chat_rows, tiny_config, write_rows
from tests.training.processes import run

ROOT = Path(__file__).parent.parent
PAGES = {page.name: page.read_text(encoding="utf-8") for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}
BLOCK = re.compile(r"```(\w+)\n(.*?)```", re.DOTALL)
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
OTHER_PROGRAMS = ("vllm ", "python -m sglang", "python llama.cpp/", "./run test")
RUNS_OF_OTHER_PAGES = {"evaluation.md": ["my-run", "other"], "publishing.md": ["my-run"], "routing.md": ["my-run"]}


class Parsed(Exception):
    """A benchmark's flags are right. Benchmarks run in test_benchmarks.py."""


@pytest.fixture
def folder(base, tmp_path, monkeypatch):
    """With the files that the pages speak of, under the models' own names, and with a Hub to push to."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("moe_ft.retention.job.MIN_REPLAY_TOKENS", 500)
    shutil.copytree(base, GRANITE)
    shutil.copy(ROOT / "run", "run")  # readers work in the checkout
    tiny_config("qwen3_moe").save_pretrained("Qwen/Qwen3-30B-A3B")
    for seed, name in enumerate(["rows", "test", "wiki", "legal", "medical", "code"]):
        write_rows(Path(f"{name}.jsonl"), chat_rows(16, seed))
    write_rows(Path("pairs.jsonl"), [{"prompt": r["prompt"], "chosen": "a", "rejected": "b"} for r in chat_rows(16)])
    Path("handbook").mkdir()
    Path("handbook/leave.md").write_text("Staff get 27 days.")
    for name in ("wikitext2", "gsm8k"):
        Path("DATA", name).mkdir(parents=True)
        write_rows(Path("DATA", name, "train.jsonl"), chat_rows())
    with LocalHub() as hub:
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        yield tmp_path
        hub.shutdown()


def shortened(command):
    if command[0] == "chat":
        return [*command, "--max_new_tokens", "4", "--prompt", "Hello"]
    if command[0] == "train":
        return [*command, *words(*quick_flags(command), "--max_steps 2")]
    quick = {"eval": "--eval_tokens 50 --skill_requests 1", "demo": QUICK_DEMO}
    return [*command, *quick.get(command[0], "").split()]


def run_line(line, monkeypatch):
    program, *rest = shlex.split(line, comments=True)
    if program in ("moe-ft", "./run"):
        assert main(shortened(rest)) == 0, line
    elif program == "torchrun":
        command = ["2" if word == "8" else word for word in rest[rest.index("moe_ft") + 1 :]]
        run(shortened(command), Path("log").absolute(), ranks=2, prepare=partial(os.chdir, Path.cwd()))
    else:
        assert [program, rest[0]] == ["python", "-m"], f"no test runs: {line}"
        check_flags_of(rest[1], rest[2:], monkeypatch)


def check_flags_of(module, flags, monkeypatch):
    parse = argparse.ArgumentParser.parse_known_args

    def stop_after_parsing(parser, *arguments):
        unknown = parse(parser, *arguments)[1]
        assert not unknown or "go to `moe-ft train`" in parser.epilog
        raise Parsed

    with monkeypatch.context() as patch, pytest.raises(Parsed):
        patch.setattr(argparse.ArgumentParser, "parse_known_args", stop_after_parsing)
        import_module(f"{module}.__main__" if module in ("eval.studies", "eval.gpu") else module).main(flags)


@pytest.mark.parametrize("page", [name for name, text in PAGES.items() if BLOCK.search(text)])
def test_a_page_works_as_written(page, folder, monkeypatch):
    for name in RUNS_OF_OTHER_PAGES.get(page, ()):
        run_line(f"moe-ft train --model {GRANITE} --data rows.jsonl --output_dir {name} --method lora", monkeypatch)
    variables = {}
    for language, text in BLOCK.findall(PAGES[page]):
        if language == "python":
            exec(text, variables)
        elif language == "yaml":
            Path("config.yaml").write_text(text)
            run_line(f"moe-ft plan --model {GRANITE} --config config.yaml", monkeypatch)
        else:
            assert language == "sh"
            for line in text.replace("\\\n", "").splitlines():
                if line and not line.startswith(OTHER_PROGRAMS):
                    run_line(line, monkeypatch)


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    here = ROOT if page == "README.md" else ROOT / "docs"
    for file, _, anchor in (link.partition("#") for link in re.findall(r"\]\((?!http)([^)]+)\)", PAGES[page])):
        assert (here / file).exists(), file
        headings = re.findall(r"(?m)^#+ (.*)", PAGES[Path(file).name or page]) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
