import re

import pytest
import torch

from eval import frontier, sequence, speed, waits
from eval.studies.__main__ import STUDIES
from eval.studies.__main__ import main as study
from eval.studies.cost import early_logits
from tests.conftest import QUICK
from tests.tiny import chat_rows, write_rows


def test_the_speed_benchmark_compares_like_with_like(capsys):
    speed.main(["--cases", "tiny:chat", "--contenders", "lora", "trl-default", "--steps", "2"])
    ours, theirs = (line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()[2:])
    assert ours[-1] == theirs[-1]
    assert float(ours[-2]) == pytest.approx(float(theirs[-2]), abs=2e-3)


def test_the_frontier_runs_and_goes_on_from_its_cache(base, tmp_path, monkeypatch):
    for seed, name in enumerate(("banking77", *frontier.ORIGINAL)):
        (tmp_path / name).mkdir()
        for split in ("train", "test"):
            write_rows(tmp_path / name / f"{split}.jsonl", chat_rows(seed=seed))
    flags = f"--data {tmp_path} --output_dir {tmp_path} --model {base} --steps 2 --eval_tokens 50 --runs".split()
    flags += ["banking77:LoRA + real replay", "banking77:ESFT"]
    frontier.main(flags)
    table = (tmp_path / "frontier.md").read_text()
    monkeypatch.delattr(frontier.Benchmark, "_measure")
    frontier.main(flags)
    assert len(table.splitlines()) == 4 and table == (tmp_path / "frontier.md").read_text()


def test_the_sequence_reports_each_task(base, tmp_path, capsys):
    for seed, task in enumerate(frontier.TASKS):
        (tmp_path / task).mkdir()
        write_rows(tmp_path / task / "train.jsonl", chat_rows(seed=seed))
    sequence.main(f"--data {tmp_path} --output_dir {tmp_path / 'out'} --model {base} --max_steps 2 {QUICK}".split())
    assert re.search(r"\| banking77 .*\n\| intent_zh .*\n\| esperanto .* 100.0% \|", capsys.readouterr().out)


def test_the_timed_evaluation_gives_the_plain_loops_figure(base, capsys):
    waits.main(f"--model {base} --rows 10 --tokens 100".split())
    ours, theirs = re.findall(r"KL ([\d.]+)", capsys.readouterr().out)
    assert ours == theirs


@pytest.mark.parametrize("name", STUDIES)
def test_a_study_writes_its_table_and_plot(name, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", chat_rows(400))
    study(f"{name} --data {data} --steps 1 --seeds 1 --output_dir {tmp_path}".split())
    assert "±" in (tmp_path / f"{name}.md").read_text() and "nan" not in (tmp_path / f"{name}.md").read_text()
    assert (tmp_path / f"{name}.png").read_bytes().startswith(b"\x89PNG")


def test_early_stopping_scores_what_it_scores_exactly():
    features, rows = torch.randn(50, 8, generator=torch.Generator().manual_seed(0)), torch.eye(8).repeat(2, 1)
    torch.testing.assert_close(early_logits(features, rows, lead=9), features @ rows.T)
    assert early_logits(features, rows, lead=0)[:, 8:].isinf().all()
