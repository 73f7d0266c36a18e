import json
import re
from argparse import Namespace
from types import SimpleNamespace

import pytest
import torch

from eval import distillation, documents, everywhere, frontier, sequence, speed, waits
from eval.corpora.generated import generated
from eval.measures import final_number
from eval.studies.__main__ import STUDIES
from eval.studies.__main__ import main as study
from eval.studies.cost import early_logits
from tests.conftest import QUICK, overlay
from tests.tiny import chat_rows, save_tiny, tiny_model, write_rows


def test_the_speed_benchmark_compares_like_with_like(tmp_path, monkeypatch):
    monkeypatch.setattr(speed.hardware, "default_dtype", lambda _: torch.float32)  # bfloat16 would round the loss

    def result(contender, rate):
        options = Namespace(layers=None, steps=4, chat_batch=8, learning_rate=rate)
        return speed.work(options, "tiny:chat", contender, str(tmp_path))

    ours, theirs, untrained = result("lora", 0.01), result("trl-default", 0.01), result("lora", 1e-12)
    assert ours["trainable"] == theirs["trainable"]
    assert abs(ours["loss"] - theirs["loss"]) < 0.01 * abs(ours["loss"] - untrained["loss"])


@pytest.mark.exhaustive
def test_the_speed_benchmark_prints_a_row_for_each_contender(capsys):
    speed.main(["--cases", "tiny:chat", "--contenders", "lora", "--steps", "2"])
    assert re.search(r"\| tiny:chat \| lora \| \d+ \|", capsys.readouterr().out)


def test_the_frontier_runs_and_goes_on_from_its_cache(base, tmp_path, monkeypatch):
    for seed, name in enumerate(("banking77", *frontier.ORIGINAL)):
        (tmp_path / name).mkdir()
        for split in ("train", "test"):
            write_rows(tmp_path / name / f"{split}.jsonl", chat_rows(seed=seed))
    flags = f"--data {tmp_path} --output_dir {tmp_path} --model {base} --steps 2 --eval_tokens 50".split()
    flags += ["--skill_requests=1", "--problems=4", "--answer_tokens=4", "--peer_engine=trl", "--runs"]
    flags += ["banking77:LoRA 0.001 + own samples", "banking77-whole:without near:1"]
    monkeypatch.setattr("moe_ft.retention.job.MIN_REPLAY_TOKENS", 700)
    monkeypatch.setattr(frontier, "MIN_REPLAY_TOKENS", 700)
    frontier.main(flags)
    table = (tmp_path / "frontier.md").read_text()
    monkeypatch.delattr(frontier.Benchmark, "_train")
    frontier.main(flags)
    assert len(table.splitlines()) == 4 and table == (tmp_path / "frontier.md").read_text()
    with pytest.raises(AttributeError):  # other flags are measured anew
        frontier.main([*flags, "--peer_engine=moe_ft"])
    monkeypatch.setattr("eval.records.code_digest", lambda: "other code")
    with pytest.raises(AttributeError):
        frontier.main(flags)
    for more, rows in (("--any_code", 2), ("--finished", 0), ("--any_code --finished --problems=5", 2)):
        frontier.main([*flags, *more.split()])
        lines = (tmp_path / "frontier.md").read_text().splitlines()
        assert len(lines) == 2 + rows and (lines == table.splitlines()) == (more == "--any_code")


def test_gsm8k_goes_by_the_last_number():
    assert final_number("9 * 2 = $<<9*2=18>>18.\n#### 1,800") == final_number("So 3 boxes cost $1800.00.") == 1800


@pytest.mark.exhaustive
def test_the_sequence_reports_each_task(base, tmp_path, capsys):
    for seed, task in enumerate(frontier.TASKS):
        (tmp_path / task).mkdir()
        write_rows(tmp_path / task / "train.jsonl", chat_rows(seed=seed))
    sequence.main(f"--data {tmp_path} --output_dir {tmp_path / 'out'} --model {base} --max_steps 2 {QUICK}".split())
    first, last = (
        json.loads((tmp_path / "out" / task / "report.json").read_text()) for task in ("banking77", "esperanto")
    )
    before, after, end = (
        first["new"]["nll_before"],
        first["new"]["nll_after"],
        last["original"]["earlier: banking77"]["nll_after"],
    )
    assert end != pytest.approx(after, abs=1e-3)
    row = f"| banking77 | {before:.3f} | {after:.3f} | {end:.3f} | {(before - end) / (before - after):.1%} |"
    assert row in capsys.readouterr().out


def test_the_timed_evaluation_gives_the_plain_loops_figure(base, capsys):
    waits.main(f"--model {base} --rows 10 --tokens 100".split())
    ours, theirs = re.findall(r"KL ([\d.]+)", capsys.readouterr().out)
    assert ours == theirs


@pytest.mark.parametrize("name", STUDIES)
@pytest.mark.exhaustive
def test_a_study_writes_its_table_and_plot(name, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", chat_rows(400))
    study(f"{name} --data {data} --steps 1 --seeds 1 --output_dir {tmp_path}".split())
    assert "±" in (tmp_path / f"{name}.md").read_text() and "nan" not in (tmp_path / f"{name}.md").read_text()
    assert (tmp_path / f"{name}.png").read_bytes().startswith(b"\x89PNG")


def test_early_stopping_scores_what_it_scores_exactly():
    features, rows = torch.randn(50, 8, generator=torch.Generator().manual_seed(0)), torch.eye(8).repeat(2, 1)
    torch.testing.assert_close(early_logits(features, rows, lead=9), features @ rows.T)
    assert early_logits(features, rows, lead=0)[:, 8:].isinf().all()


def test_the_serving_check_fails_on_a_mismatch(base, monkeypatch):
    from eval import serving

    monkeypatch.setattr(serving.subprocess, "run", lambda *_, **__: SimpleNamespace(stdout="another answer"))
    with pytest.raises(SystemExit, match="1"):
        serving.main([str(base), "convert_hf_to_gguf.py"])


def test_a_generated_page_answers_its_questions_and_reciting_it_is_wrong():
    corpus = generated(3)
    for question in [question for question in corpus.questions if question.key]:
        page = corpus.pages[question.page]
        sentence = next(text for text in re.split(r"(?<=\.) ", page.split("\n\n")[1]) if re.search(question.key, text))
        assert documents.is_right(question, sentence, corpus) and not documents.is_right(question, page, corpus)


@pytest.mark.exhaustive
def test_the_documents_benchmark_follows_the_first_set_through_three(base, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(documents, "_ANSWER_TOKENS", 4)
    flags = f"--output_dir {tmp_path} --model {base} --pages 3 --corpora generated --runs sequence"
    documents.main(
        f"{flags} --max_steps 1 --study_questions 4 --method lora --replay_tokens 500 --eval_tokens 50 "
        "--skill_requests 0 --sample_answers 0".split()
    )
    assert "| generated | first set, after set 3 | 0/6 | 1/1 |" in capsys.readouterr().out


@pytest.mark.exhaustive
def test_distillation_has_a_teacher_for_the_written_questions(base, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(documents, "_ANSWER_TOKENS", 2)
    distillation.main(f"--output_dir {tmp_path} --model {base} --pages 1 --questions 3".split())
    written, distilled = (overlay(tmp_path / name) for name in ("written answers", "distillation"))
    assert "| distillation | 0/6 |" in capsys.readouterr().out
    assert max((written[name] - distilled[name]).abs().max() for name in written) > 1e-4


@pytest.mark.exhaustive
def test_a_change_that_is_wanted_everywhere_is_counted_in_other_requests(tmp_path, capsys):
    model = tiny_model()
    for layer in model.model.layers:  # without attention, luck does not decide whether the greeting generalises
        layer.self_attn.v_proj.weight.data.zero_()
        layer.self_attn.o_proj.weight.data.zero_()
    model.save_pretrained(save_tiny(tmp_path))
    flags = f"--model {tmp_path} --rows 96 --runs LoRA --method full --learning_rate 1e-2 --max_steps"
    for steps, least, most in ((1, 0, 0), (120, 100, 100)):
        everywhere.main(f"{flags} {steps}".split())
        shares = [int(share) for share in re.findall(r"(\d+)% \|", capsys.readouterr().out)]
        assert len(shares) == 4 and least <= min(shares) <= max(shares) <= most
