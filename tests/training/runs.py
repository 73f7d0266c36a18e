"""What the tests of run folders share."""

import shutil
from pathlib import Path

from torch.testing import assert_close
from transformers import set_seed

from moe_ft import MoEAdapter, MoETrainer, MoETrainingArguments, load_model
from tests.conftest import overlay
from tests.tiny import chat_rows, tiny_tokenizer

PLAIN = "--method lora --replay none --report false --save_steps 2 --learning_rate 1e-2"
RESUME, OVERWRITE = "--resume_from_checkpoint true", "--overwrite true"
SAVED = Path(__file__).with_name("saved_run")


def assert_identical(first, second):
    assert_close(overlay(first), overlay(second), atol=0, rtol=0)


def contents(folder):
    """Every file but moe_ft's bookkeeping."""
    files = {file.relative_to(folder).as_posix(): file for file in folder.rglob("*") if file.is_file()}
    return {name: file.read_bytes() for name, file in files.items() if not name.startswith(".moe_ft/")}


def checkpoints(folder):
    return {path.name.removeprefix("checkpoint-") for path in folder.glob("checkpoint-*")}


def add_files(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(b"mine")
    return dict.fromkeys(names, b"mine")


def drop_record(folder):
    """Release 0.1 kept none."""
    shutil.rmtree(folder / ".moe_ft")


def python_trainer(base, folder, callbacks=None, rank=8, **settings):
    set_seed(0)
    defaults = {"max_steps": 6, "save_steps": 2, "replay": "none", "disable_tqdm": True}
    args = MoETrainingArguments(str(folder), **defaults | settings)
    model = MoEAdapter(load_model(base)).add_lora(rank).model
    return MoETrainer(model, args, chat_rows(), chat_rows(4, seed=1), tiny_tokenizer(), callbacks)
