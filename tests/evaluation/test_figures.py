import json
from functools import partial

import pytest
import torch

from moe_ft import MoEAdapter, forgetting_metric, load_examples, measure_forgetting
from moe_ft.data.encoder import Encoder
from moe_ft.data.tool_calls import tool_call_is_valid
from moe_ft.engine.runner import Runner
from moe_ft.evaluation.answers import generate_answers, split_example
from moe_ft.evaluation.comparison import compare
from moe_ft.evaluation.forgetting import learning_figures
from tests.conftest import cli, train_flags
from tests.tiny import chat_rows, perturb, plain_loss, tiny_model, write_rows

TEXTS = ["the first text", "another, longer text", "and a third"]
METRIC = """
import datasets
import evaluate
class Lengths(evaluate.Metric):
    def _info(self):
        features = dict.fromkeys(["predictions", "references"], datasets.Value("string"))
        return evaluate.MetricInfo("", "", datasets.Features(features))
    def _compute(self, predictions, references):
        return {"references": sum(map(len, references))}
"""


@torch.no_grad()
def test_the_figures_match_a_plain_loop(tokenizer):
    adapter = perturb(MoEAdapter(tiny_model()).add_lora().unfreeze_routers(), 0.1)
    models, examples, rows = (tiny_model(), adapter.merge()), load_examples(TEXTS, tokenizer), []
    for example in examples:
        old, new = (model(torch.tensor(example.ids)[None, :-1], output_router_logits=True) for model in models)
        p, q = old.logits[0].log_softmax(-1), new.logits[0].log_softmax(-1)
        picks = [torch.stack(output.router_logits).topk(2).indices for output in (old, new)]
        overlap = (picks[0][..., None] == picks[1][..., None, :]).sum((2, 3)).float().mean(0) / 2
        rows.append(torch.stack([(p.exp() * (p - q)).sum(-1), p.argmax(-1) == q.argmax(-1), overlap], 1))
    expected = dict(zip(("kl", "top1_agreement", "routing_overlap"), torch.cat(rows).mean(0).tolist(), strict=True))
    expected |= {
        f"nll_{stage}": float(plain_loss(m, examples)) / sum(map(len, rows))
        for stage, m in zip(("before", "after"), models, strict=True)
    }
    figures = measure_forgetting(adapter, tokenizer, {"texts": TEXTS})["texts"]
    assert {key: figures[key] for key in expected} == pytest.approx(expected, rel=1e-3)
    assert figures["kl_interval"][0] < figures["kl"] < figures["kl_interval"][1] and figures["kl_noise_floor"] < 1e-6
    assert forgetting_metric().compute(predictions=TEXTS, model=adapter, tokenizer=tokenizer)["kl"] == figures["kl"]


def test_the_floor_is_what_the_float_type_rounds_away(tokenizer):
    wide, narrow = (
        measure_forgetting(MoEAdapter(tiny_model().to(dtype)).add_lora(), tokenizer, {"texts": TEXTS})["texts"]
        for dtype in (torch.float32, torch.bfloat16)
    )
    assert wide["kl"] == narrow["kl"] == 0 and narrow["kl_noise_floor"] > 10 * wide["kl_noise_floor"]


def test_exact_match_is_what_greedy_decoding_gives(train, tokenizer, tmp_path):
    train(tmp_path, "--method full --replay none --report false --max_steps 25 --learning_rate 1e-2")
    runner, rows = Runner(MoEAdapter.from_pretrained(tmp_path)), chat_rows(30, seed=9)
    examples = load_examples(rows, tokenizer)
    answers = generate_answers(runner, Encoder(tokenizer), [split_example(example)[0] for example in examples], 6)
    generated = sum(answer.text == row["completion"] for answer, row in zip(answers, rows, strict=True)) / 30
    assert (
        learning_figures(compare(runner, runner, examples))["exact_match_after"] == pytest.approx(generated)
        and generated > 0
    )


@pytest.mark.parametrize(
    "text, valid",
    [("no call", None), ('<tool_call>{"name": "f"}</tool_call>', True), ('[TOOL_CALLS][{"name": ', False)],
)
def test_tool_calls(text, valid):
    assert tool_call_is_valid(text) is valid


def write_task(folder, test, **settings):
    task = {"task": "local", "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(test)}}}
    task |= {"test_split": "test", "output_type": "loglikelihood", "metric_list": [{"metric": "perplexity"}]}
    (folder / "task.yaml").write_text(
        json.dumps(task | {"doc_to_text": "prompt", "doc_to_target": "completion"} | settings)
    )
    return folder / "task.yaml"


def test_a_task_or_metric_that_cannot_run_is_refused_before_training(base, data, unseen, tmp_path, refused):
    flags = partial(train_flags, base, data, tmp_path / "run")
    assert "--run_task_code true" in refused(flags("--tasks", write_task(tmp_path, unseen, unsafe_code=True)))
    assert "absent" in refused(flags("--tasks", write_task(tmp_path, unseen, doc_to_text="{{absent}}")))
    (tmp_path / "broken.py").write_text(METRIC.replace("return {", "return 1 / 0 and {"))
    assert "cannot score" in refused(flags("--metrics", tmp_path / "broken.py"))
    assert not (tmp_path / "run").exists()


def test_a_metric_that_fails_late_costs_only_its_own_score(train, unseen, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HF_ALLOW_CODE_EVAL", "0")
    (tmp_path / "late.py").write_text(METRIC.replace("return {", "return 1 / (len(references) == 1) and {"))
    task = write_task(tmp_path, unseen, unsafe_code=True)
    report = train(
        tmp_path / "run", "--replay none --run_task_code true --tasks", task, "--metrics", tmp_path / "late.py"
    )
    assert list(report["scores"]) == ["local: perplexity"] and list(report["failed_scores"].values()) == [
        "division by zero"
    ]
    assert "could not be scored" in capsys.readouterr().out


def test_metrics_and_lm_eval_tasks_reach_the_report(finished_run, tmp_path):
    rows = chat_rows(12, seed=7)
    test = write_rows(tmp_path / "test.jsonl", rows)
    (tmp_path / "lengths.py").write_text(METRIC)
    write_task(tmp_path, test)
    flags = "--metrics", tmp_path / "lengths.py", "--tasks", tmp_path / "task.yaml", "--eval_tokens 20"
    assert cli("eval --model", finished_run, "--eval_data", test, *flags, "--output_dir", tmp_path / "out") == 0
    scores = json.loads((tmp_path / "out/report.json").read_text())["scores"]
    assert scores["lengths: references"]["after"] == sum(len(row["completion"]) for row in rows)
    assert scores["local: perplexity"]["after"] != scores["local: perplexity"]["before"]
    assert "local: perplexity" in (tmp_path / "out/report.html").read_text()


@torch.no_grad()
def test_inspect_matches_the_routers_own_picks(base, tokenizer, tmp_path):
    files = [
        write_rows(tmp_path / f"{name}.jsonl", [{"text": text}]) for name, text in (("a", "a" * 30), ("b", TEXTS[1]))
    ]
    assert cli("inspect --dtype float32 --model", base, "--data", *files, "--output_dir", tmp_path / "out") == 0
    found = json.loads((tmp_path / "out/report.json").read_text())["inspection"]
    ids = torch.tensor(load_examples(TEXTS[1:2], tokenizer)[0].ids)[None]
    picks = [logits.topk(2).indices.flatten() for logits in tiny_model()(ids, output_router_logits=True).router_logits]
    expected = torch.stack([own.bincount(minlength=8) / len(own) for own in picks])
    torch.testing.assert_close(torch.tensor(found["domains"]["b"]["hit_rate"]), expected, atol=1e-4, rtol=0)
    assert found["overlap"]["a"]["a"] == pytest.approx(1) and found["overlap"]["a"]["b"] < 0.7
    assert found["domains"]["a"]["capacity_drops"]["1.0"] > found["domains"]["a"]["capacity_drops"]["2.0"] > 0
    losses = [bucket["nll_before"] for bucket in found["difficulty"]["buckets"]]
    assert losses == sorted(losses) and "The router" in found["difficulty"]["verdict"]


def test_an_opening_keeps_the_prompt(tokenizer):
    example = load_examples([{"prompt": "a long question", "completion": "an answer"}], tokenizer)[0]
    opening = example.opening(3)
    assert opening.label_count == 3 and len(opening) == example.last_answer.start + 3
    assert len(example.opening(1000)) == example.last_answer.stop
