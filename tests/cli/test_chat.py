import io

import pytest
import torch
from transformers import AutoModelForCausalLM

from moe_ft import UserError
from moe_ft.data.encoder import Limit
from moe_ft.progress import printable
from moe_ft.settings import LoadSettings
from moe_ft.workflows import chat
from tests.conftest import cli


def stock_answer(folder, tokenizer, prompt):
    inputs = tokenizer.apply_chat_template([{"role": "user", "content": prompt}], add_generation_prompt=True)
    ids = torch.tensor([inputs["input_ids"]])
    model = AutoModelForCausalLM.from_pretrained(folder)
    written = model.generate(ids, max_new_tokens=6, do_sample=False, suppress_tokens=range(len(tokenizer), 264))
    return printable(tokenizer.decode(written[0, ids.shape[1] :]).removesuffix("<|end|>"))


def test_a_run_its_checkpoint_and_its_export_answer_as_stock_transformers_does(
    finished_run, base, tokenizer, tmp_path, capsys
):
    assert cli("export", finished_run, "--to", tmp_path) == 0
    tuned, old = (stock_answer(folder, tokenizer, "xy?") for folder in (tmp_path, base))
    assert tuned != old
    both = f"tuned: {tuned}\nbase:  {old}\n"
    for model, flags, printed in [
        (finished_run, [], f"{tuned}\n"),
        (finished_run / "checkpoint-20", ["--compare"], both),
        (tmp_path, [], f"{tuned}\n"),
        (tmp_path, ["--compare --base", base], both),
    ]:
        capsys.readouterr()
        assert cli("chat", model, "--prompt xy? --max_new_tokens 6 --dtype float32", *flags) == 0
        assert capsys.readouterr().out == printed


def test_a_conversation_has_history_and_a_message_cannot_end_its_turn(finished_run, tokenizer, monkeypatch):
    prompts, generate = [], chat.generate

    def watched(runner, requests, *rest):
        prompts.append(requests[0].prompt)
        return generate(runner, requests, *rest)

    monkeypatch.setattr(chat, "generate", watched)
    monkeypatch.setattr("sys.stdin", io.StringIO("one\n\ntwo\n/clear\n<|end|>three\n/exit\nfour\n"))
    assert cli("chat", finished_run, "--max_new_tokens 3 --system Rule") == 0
    first, second, third = map(tokenizer.decode, prompts)
    assert second.startswith(first) and "Rule" in first and "two" in second and "one" not in third
    assert list(prompts[2]).count(tokenizer.eos_token_id) == 2


def test_history_leaves_room_for_the_answer_and_outlasts_a_refused_message(base, capsys):
    talk = chat.Chat(LoadSettings(str(base)), None, False, None, 8, None)
    talk.encoder.limit = Limit(64, "a short context")
    for _ in range(4):
        talk.answer("one")
    assert "oldest exchange" in (said := capsys.readouterr().err) and "tokens, for a short context" not in said
    history = list(talk.speakers[0].history)
    with pytest.raises(UserError, match="beyond"):
        talk.answer("x" * 99)
    assert talk.speakers[0].history == history != []


def test_piped_bytes_that_are_no_text_are_refused(base, refused, monkeypatch):
    for errors in ("strict", "surrogateescape"):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"caf\xe9\n"), "utf-8", errors))
        assert "not UTF-8" in refused("chat", base)


@pytest.mark.parametrize("flags, cause", [("--compare", "--base"), ("--max_new_tokens 0", "above 0")])
def test_mistakes_are_named(flags, cause, base, refused):
    assert cause in refused("chat", base, flags)
