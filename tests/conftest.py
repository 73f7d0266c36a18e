import os

os.environ.setdefault("OMP_NUM_THREADS", "1")  # tiny models gain nothing from threads, and workers would fight
os.environ["TOKENIZERS_PARALLELISM"] = "false"

import json

import pytest
import torch
from safetensors.torch import load_file

from moe_ft.cli.main import main
from tests.tiny import chat_rows, save_tiny, tiny_tokenizer, write_rows

QUICK = (
    "--replay_tokens 700 --warm_up_tokens 300 --eval_tokens 100 --sample_answers 1 --dtype float32 --disable_tqdm true"
)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs CUDA")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["MOE_FT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("data") / "rows.jsonl", chat_rows())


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


def train_flags(model, data, folder, *flags):
    return words("train --model", model, "--data", data, "--output_dir", folder, QUICK, "--max_steps 6", *flags)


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
