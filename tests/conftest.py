import os

os.environ.setdefault("OMP_NUM_THREADS", "1")  # tiny models gain nothing from threads, and workers would fight
os.environ["TOKENIZERS_PARALLELISM"] = "false"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import argparse
import gc
import json
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file

from moe_ft.cli.main import main
from moe_ft.cli.parsing import SWITCH
from tests.skilled import save_skilled
from tests.tiny import chat_rows, save_tiny, tiny_tokenizer, write_rows

_QUICK_ALWAYS = "--dtype float32 --disable_tqdm true"
_QUICK_REPLAY = "--replay_tokens 700"
_QUICK_WARM_UP = "--warm_up_tokens 300"
_QUICK_REPORT = "--eval_tokens 100 --sample_answers 1 --skill_requests 0"
QUICK = " ".join([_QUICK_ALWAYS, _QUICK_REPLAY, _QUICK_REPORT])  # for a default run
QUICK_DEMO = "--study_questions 8 --max_steps 2 --replay_tokens 500"


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    cases = Counter()
    for item in items:
        if thinned := item.get_closest_marker("thinned"):
            if cases[item.function] % thinned.args[0]:
                item.add_marker("exhaustive")
            cases[item.function] += 1


def pytest_runtest_setup(item):
    gc.collect()
    gc.freeze()  # or each collection of garbage, of which Trainer asks for several, would walk all of torch again
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs CUDA")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["MOE_FT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="session")
def skilled(tmp_path_factory):
    return save_skilled(tmp_path_factory.mktemp("skilled"))


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("data") / "rows.jsonl", chat_rows())


@pytest.fixture(scope="session")
def unseen(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("unseen") / "rows.jsonl", chat_rows(8, seed=1))


@pytest.fixture
def tokenizer():
    return tiny_tokenizer()


def words(*parts):
    """Strings are split into flags; paths stay whole."""
    return [word for part in parts for word in (part.split() if isinstance(part, str) else [str(part)])]


def cli(*parts):
    return main(words(*parts))


def overlay(folder):
    return load_file(folder / "adapter_model.safetensors")


def quick_flags(flags):
    """The parts of QUICK that act in a run with these flags. The others would be refused."""
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--method", default="auto")
    parser.add_argument("--replay", default="self")
    parser.add_argument("--report", default=True, **SWITCH)
    run = parser.parse_known_args(flags)[0]
    retains = run.replay != "none"
    applies = {
        _QUICK_ALWAYS: True,
        _QUICK_REPLAY: retains,
        _QUICK_WARM_UP: "plugin" in run.method,
        _QUICK_REPORT: run.report,
    }
    return [part for part in applies if applies[part]]


def train_flags(model, data, folder, *flags):
    quick = quick_flags(words(*flags))
    return words("train --model", model, "--data", data, "--output_dir", folder, *quick, "--max_steps 6", *flags)


@pytest.fixture(scope="session")
def train(base, data):
    """Run `moe-ft train` on the tiny model, and return its report."""

    def run(folder, *flags, model=base, data=data):
        assert main(train_flags(model, data, folder, *flags)) == 0
        return json.loads((folder / "report.json").read_text())

    return run


@pytest.fixture(scope="session")
def finished_run(train, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished") / "run"
    train(folder, "--method lora+plugin --max_steps 20 --learning_rate 1e-2 --logging_steps 2")
    return folder


@pytest.fixture
def refused(capsys):
    """Run a command that must fail as a user's mistake, and return its message."""

    def run(*parts):
        capsys.readouterr()
        assert main([str(part) for part in parts[0]] if isinstance(parts[0], list) else words(*parts)) == 2
        error = capsys.readouterr().err
        assert "Traceback" not in error
        return error.strip().splitlines()[-1]

    return run
