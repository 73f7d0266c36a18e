"""A special token that the checkpoint holds, and has never been trained to write."""

import shutil

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from moe_ft import MoEAdapter
from moe_ft.methods import token_rows
from tests.conftest import cli, overlay
from tests.tiny import logits, tiny_tokenizer, write_rows

CALL = "<|call|>"


@pytest.fixture(scope="module", params=[True, False], ids=["tied", "untied"])
def untrained(request, skilled, tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("untrained"), tiny_tokenizer(extra_tokens=[CALL, "<|spare|>"])
    model = AutoModelForCausalLM.from_pretrained(skilled)
    model.resize_token_embeddings(len(tokenizer) + 8)
    if request.param:
        model.config.tie_word_embeddings = True
        model.get_input_embeddings().weight = model.get_output_embeddings().weight
    weight = model.get_output_embeddings().weight.data
    weight[len(tokenizer) - 2 :] = weight.mean(0)
    model.save_pretrained(folder), tokenizer.save_pretrained(folder)
    return folder, tokenizer


@pytest.fixture(scope="module")
def calls(tmp_path_factory):
    rows = [{"prompt": f"run job {number}", "completion": f"{CALL}ok"} for number in range(40)]
    return write_rows(tmp_path_factory.mktemp("calls") / "rows.jsonl", rows)


def first_token(model, tokenizer, request):
    ids = tokenizer.apply_chat_template([{"role": "user", "content": request}], add_generation_prompt=True)
    return logits(model, torch.tensor([ids["input_ids"]]))[0, -1].softmax(-1)[tokenizer.convert_tokens_to_ids(CALL)]


def test_it_is_learned_and_both_exports_write_it(untrained, calls, train, tmp_path, monkeypatch):
    (base, tokenizer), flags = untrained, "--method lora --report false --max_steps 12"
    train(tmp_path / "run", flags, model=base, data=calls)
    assert cli("export", tmp_path / "run", "--to", tmp_path / "merged") == 0
    assert cli("export", tmp_path / "run", "--to", tmp_path / "peft", "--format peft") == 0
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    adapted = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), tmp_path / "peft")
    for model in (merged, adapted):
        assert first_token(model, tokenizer, "run job 77") > 0.6 > first_token(model, tokenizer, "the fox sees a hen.")
    monkeypatch.setattr(token_rows, "_TWIN_DISTANCE", 0)
    train(tmp_path / "plain", flags, model=base, data=calls)
    assert first_token(MoEAdapter.from_pretrained(tmp_path / "plain").model, tokenizer, "run job 77") < 0.5


def test_such_a_run_resumes(untrained, calls, train, tmp_path):
    flags = "--method lora --report false --max_steps 4 --save_steps 2"
    train(tmp_path, flags, model=untrained[0], data=calls)
    unbroken = overlay(tmp_path)
    shutil.rmtree(tmp_path / "checkpoint-4")
    train(
        tmp_path / "again", flags, "--resume_from_checkpoint", tmp_path / "checkpoint-2", model=untrained[0], data=calls
    )
    torch.testing.assert_close(overlay(tmp_path / "again"), unbroken)


def test_tokens_that_are_trained_or_not_taught_are_left_alone(untrained, train, tmp_path):
    train(tmp_path, "--method lora --report false --max_steps 1", model=untrained[0])
    assert not any(key.startswith("copy") for key in overlay(tmp_path))
