import json
import shutil

import pytest
from transformers import AutoTokenizer, GenerationConfig

from moe_ft import MoEAdapter, MoETrainer, MoETrainingArguments, load_examples, load_model
from moe_ft.training import planning
from tests.conftest import cli, train_flags
from tests.data.templates import turn
from tests.tiny import TEMPLATE, chat_rows, save_tiny, tiny_tokenizer, write_rows

PLAIN = "--method lora --replay none"
# It ends an answer with another token than the base does, and shortens every answer but the last.
REWRITING = (
    "{% for m in messages %}<|{{ m.role }}|>{% if m.role == 'assistant' and not loop.last %}-{% else %}{{ m.content }}"
    "{% endif %}<|system|>{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


@pytest.fixture
def template(tmp_path):
    (tmp_path / "own.jinja").write_text(REWRITING)
    return tmp_path / "own.jinja"


def test_data_shows_what_is_trained_without_weights(base, tmp_path, capsys):
    model = shutil.copytree(base, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    rows = [{"prompt": "q\x1b[2J", "completion": "[b]a", "rating": 1}, {"prompt": "r", "completion": "b"}]
    first, second = write_rows(tmp_path / "a.jsonl", rows), write_rows(tmp_path / "b.jsonl", [{"text": "prose"}])
    assert cli("data --model", model, "--data", first, second, "--json --show 1") == 0
    printed = json.loads(capsys.readouterr().out)
    assert printed["examples"] == [
        {"text": "<|user|>q\x1b[2J<|end|><|assistant|>[b]a<|end|>", "trained": ["[b]a<|end|>"]}
    ]
    assert printed["notes"] == {"rows with the column `rating`, which is not used": 1}
    assert [source["rows"] for source in printed["sources"].values()] == [2, 1]
    assert cli("data --model", model, "--data", first, "--data", second, "--show 2") == 0
    text = capsys.readouterr().out
    assert "⟦[b]a<|end|>⟧" in text and "p⟦rose<|end|>⟧" in text and "`rating`" in text and "\x1b" not in text


def test_each_source_has_its_own_counts_and_scores(train, data, tmp_path):
    prose = write_rows(tmp_path / "prose.jsonl", [{"text": f"Sentence {number}."} for number in range(10)])
    report = train(tmp_path / "run", PLAIN, "--data", prose, "--data_weights 1 1")
    sources, scores = report["training"]["sources"], report["new_by_source"]
    assert [(figures["rows"], figures["evaluation_rows"]) for figures in sources.values()] == [(43, 5), (43, 1)]
    assert [scores[name]["examples"] for name in (str(data), str(prose))] == [5, 1]
    assert scores[str(prose)]["exact_match_after"] is None
    assert "repeats of rows" in (tmp_path / "run/report.html").read_text()
    assert cli("export", tmp_path / "run", "--to", tmp_path / "export") == 0
    assert "prose.jsonl" not in (tmp_path / "export/README.md").read_text()


def test_the_template_is_saved_exported_and_inherited(train, template, tmp_path):
    run = tmp_path / "run"
    train(run, PLAIN, "--report false --chat_template", template)
    template.unlink()
    assert (run / "chat_template.jinja").read_text() == REWRITING
    train(tmp_path / "next", PLAIN, "--report false", model=run)
    exports = [(run, "merged"), (run, "peft"), (run / "checkpoint-6", "merged"), (tmp_path / "next", "merged")]
    for number, (source, kind) in enumerate(exports):
        assert cli("export", source, "--to", tmp_path / str(number), "--format", kind) == 0
        tokenizer = AutoTokenizer.from_pretrained(tmp_path / str(number))
        assert tokenizer.chat_template == REWRITING
        stops = GenerationConfig.from_pretrained(tmp_path / str(number)).eos_token_id
        assert tokenizer.convert_tokens_to_ids("<|system|>") in stops


def test_in_python_the_template_reaches_the_export_and_not_the_callers_tokenizer(base, template, tokenizer, tmp_path):
    adapter = MoEAdapter(load_model(base)).add_lora()
    args = MoETrainingArguments(str(tmp_path / "run"), replay="none", chat_template=str(template))
    MoETrainer(adapter.model, args, chat_rows(), processing_class=tokenizer)
    adapter.save_pretrained(tmp_path / "saved")
    assert cli("export", tmp_path / "saved", "--to", tmp_path / "export") == 0
    assert AutoTokenizer.from_pretrained(tmp_path / "export").chat_template == REWRITING
    assert tokenizer.chat_template == TEMPLATE


def test_a_conversation_counts_once_in_a_batch(train, template, tmp_path):
    rows = [{"messages": [turn("user", f"{number}?"), turn("assistant", "a")] * 3} for number in range(8)]
    flags = PLAIN, "--report false --max_steps -1 --num_train_epochs 1 --per_device_train_batch_size 4 --chat_template"
    report = train(tmp_path / "run", *flags, template, data=write_rows(tmp_path / "rows.jsonl", rows))["training"]
    assert (report["examples"], report["steps"]) == (24, 2)


def test_only_the_model_and_the_memory_cut_a_conversation(train, tmp_path, monkeypatch):
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": "q", "completion": "a" * 2995}])
    flags = PLAIN, "--report false --max_steps 1"

    def outcome(name, positions):
        model = save_tiny(tmp_path / f"{name} model", max_position_embeddings=positions)
        report = train(tmp_path / name, *flags, model=model, data=data)["training"]
        return report["tokens"], report["data_notes"]

    assert outcome("whole", 4096) == (3000, {})
    assert outcome("short", 2500) == (2500, {"rows cut to the model's 2500 positions": 1})
    monkeypatch.setattr(planning.Footprint, "fits", lambda self, memory: self.work.longest < 2400)
    assert outcome("tight", 4096) == (2304, {"rows cut to the 2304 tokens that fit in memory": 1})


@pytest.mark.parametrize(
    "content, cause",
    [(None, "Cannot read"), ("{% for m in messages %}", "fails on a question"), ("Hello", "not a chat template")],
)
def test_a_bad_template_is_named(content, cause, base, data, tmp_path, refused):
    if content:
        (tmp_path / "own.jinja").write_text(content)
    assert cause in refused(train_flags(base, data, tmp_path / "run", "--chat_template", tmp_path / "own.jinja"))


def test_a_terminator_that_is_no_token_is_followed_by_the_end_token():
    tokenizer = tiny_tokenizer(TEMPLATE.replace("<|end|>", "<|im_end|>"))
    (example,) = load_examples([{"prompt": "q", "completion": "a"}], tokenizer)
    assert tokenizer.decode(example.ids[example.labelled]) == "a<|im_end|><|end|>"


@pytest.mark.parametrize(
    "flags, cause",
    [
        ("--text_column body", "--text_column body"),
        ("--eval_data a.jsonl --eval_data b.jsonl", "--eval_data takes one source"),
        ("--data_weights 1 2", "each of the 1 sources"),
        ("--report false --eval_strategy steps", "needs evaluation data"),
    ],
)
def test_mistakes_in_data_flags_are_named_before_anything_is_written(flags, cause, base, data, tmp_path, refused):
    assert cause in refused(train_flags(base, data, tmp_path / "run", flags))
    assert not (tmp_path / "run").exists()
