"""What study writes, and the runs that train on it."""

import json
import re
import shutil

import numpy as np
import pytest
import torch

from moe_ft import MoEAdapter, MoETrainer, MoETrainingArguments, UserError, load_model
from moe_ft.data.documents.judging import REFUSAL
from moe_ft.data.documents.material import items_of
from moe_ft.data.documents.passages import passages_of
from moe_ft.data.encoder import Encoder
from moe_ft.data.sources import rows_of
from moe_ft.files import write_text
from moe_ft.report.judgement import judge
from moe_ft.retention import writer
from moe_ft.retention.writer import Written
from moe_ft.settings import StudySettings
from moe_ft.study.author import Author
from moe_ft.study.course import Course
from moe_ft.training.folder.run import RunFolder
from tests.conftest import cli, overlay, train_flags
from tests.tiny import chat_rows, tiny_tokenizer, write_rows

PAGES = {
    "README.md": "# Mill\n\nThe wheel weighs 9 tonnes. The miller is Ada Voss.",
    "inn.txt": "Inn\n\nThe price is 40 marks.",
    "more/spa.md": "# Spa\n\nThe price is 15 marks.",
}
STATEMENTS = [s for name, text in PAGES.items() for one in passages_of(name, text) for s in one.statements]
FLAGS = "--method lora --study_questions 12"


class Scripted:
    """Stands in for a model that writes well, apart from the faults that a small one has."""

    def write(self, asks, title, cache):
        return [Written(ask, np.zeros(1), [1], self.text(ask), True) for ask in asks]

    def text(self, ask):
        request = ask.conversation.turns[-1].content
        if ask.kind == "wonder":
            return ["How old is the Mill?", "How heavy is the wheel of the Mill?"][ask.attempt % 2]
        if ask.kind == "question" and "wheel" in request:
            return [
                *("What does the wheel of the Mill weigh?", "How heavy is the wheel of the Mill?"),
                *(
                    "Which weight has the Mill wheel?",
                    "What is the subject of the sentence?",
                    "When was the wheel made?",
                ),
            ][ask.attempt % 5]
        if ask.kind == "question":
            return "What is the price?" if "price" in request else "Nonsense"
        question = request.rpartition("sentence: ")[2]
        if ask.kind == "answer" and re.search("weigh|heavy", question):
            return "According to the text, the wheel weighs 9 tonnes."
        return re.search(r"The price is \d+ marks.", request)[0] if "the price?" in question else "It dates from 1902."


def test_the_material_covers_every_statement_and_invents_nothing():
    author = Author([one for name, text in PAGES.items() for one in passages_of(name, text)], 1000)
    items = author.write(Scripted())
    questions = {item.question: item.text for item in items if item.kind == "question"}
    assert set(questions.values()) == set(STATEMENTS)
    assert questions["Inn: What is the price?"] == "The price is 40 marks." and "What is the price?" not in questions
    assert not any("sentence" in question or "made" in question for question in questions)
    assert [(item.question, item.text) for item in items if item.kind == "unanswerable"] == [
        ("How old is the Mill?", REFUSAL)
    ]
    held = [item for item in items if item.is_held_out]
    trained = [item for item in items if not item.is_held_out]
    assert held and all(item.text in [other.text for other in trained if other.question] for item in held)
    assert not {item.question for item in held} & {item.question for item in trained}


@pytest.mark.parametrize(
    "text",
    [
        "# Kit\n\nEvery new member of staff receives:\n\n- a laptop from Dell\n- a badge for Gate 4\n- a bag",
        "# Mill\n\nThe wheel weighs 9 tonnes. " + "It turns. " * 80 + "The old wheel weighs 9 tonnes.",
    ],
    ids=["list", "repeated"],
)
def test_a_question_has_one_answer_and_one_that_is_held_out_never_trains(text):
    items = [item for item in Author(passages_of("a.md", text), 10_000).write(Scripted()) if item.question]
    held, trained = ({item.question for item in items if item.is_held_out == side} for side in (True, False))
    assert not held & trained and (held or "wheel" in text)
    assert len({(item.question, item.text) for item in items}) == len(held | trained)


def test_an_faq_trains_its_own_question():
    items = Author(passages_of("FAQ.md", "**Can I bring my dog?**\n\nNo."), 100).write(Scripted())
    assert [(item.question, item.text) for item in items if item.kind == "question"] == [
        ("FAQ: Can I bring my dog?", "No.")
    ]


def test_namesakes_are_told_apart_by_their_folders_and_copies_are_not(tokenizer, tmp_path):
    fees = {"berlin/hr/fee.md": 5, "paris/hr/fee.md": 5, "rome/hr/fee.md": 6, "toll.md": 7, "toll (1).md": 7}
    for name, fee in fees.items():
        write_text(tmp_path / name, f"It is {fee}.")
    assert Course([tmp_path], Encoder(tokenizer), StudySettings()).text == [
        *("berlin: fee\n\nIt is 5.", "paris: fee\n\nIt is 5.", "rome: fee\n\nIt is 6.", "toll\n\nIt is 7.")
    ]


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pages")
    for name, text in PAGES.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    return folder


@pytest.fixture(scope="module")
def studied(train, pages, tmp_path_factory):
    folder = tmp_path_factory.mktemp("studied") / "run"
    train(folder, FLAGS, "--save_steps 3", data=pages)
    return folder


def material(run):
    return [json.loads(line) for line in (run / "private/study.jsonl").read_text().splitlines()]


def report_of(run):
    return json.loads((run / "report.json").read_text())


def test_every_page_trains_and_a_model_that_answers_nothing_has_not_learned(studied):
    rows, report = material(studied), report_of(studied)
    texts = " ".join(row["text"] for row in rows if "text" in row and row["split"] == "train")
    assert all(statement in texts for statement in STATEMENTS)
    assert (studied / "private/study.jsonl").stat().st_mode & 0o077 == 0
    quiz = report["study"]
    assert quiz["accuracy"]["count"] == len(STATEMENTS) and quiz["accuracy"]["after"] == 0
    assert report["new"]["nll_after"] < report["new"]["nll_before"] and report["verdict"]["learned"] is False
    assert quiz["answers"][0]["question"] in (studied / "report.html").read_text()


def test_the_material_gives_the_same_run_again_and_eval_asks_its_questions(studied, train, tmp_path):
    report = train(tmp_path / "run", "--method lora", data=studied / "private/study.jsonl")
    assert report["study"] == report_of(studied)["study"]
    assert all(tensor.equal(overlay(studied)[name]) for name, tensor in overlay(tmp_path / "run").items())
    for run in (studied, tmp_path / "run"):
        flags = "--eval_tokens 50 --skill_requests 0 --dtype float32 --overwrite"
        assert cli("eval --model", run, "--output_dir", tmp_path / "eval", flags) == 0
        assert report_of(tmp_path / "eval")["study"] == report["study"]


def test_later_runs_ask_the_questions_of_earlier_ones(studied, train, tmp_path):
    train(tmp_path / "second", "--replay none --report false --max_steps 1", model=studied)
    report = train(tmp_path / "third", "--replay none --max_steps 1 --skill_requests 1", model=tmp_path / "second")
    assert report["skills"]["questions on earlier documents"]["count"] == len(STATEMENTS)


def test_a_question_that_was_added_by_hand_is_asked():
    turns = [{"role": "user", "content": "Who?"}, {"role": "assistant", "content": "Ada."}]
    (item,) = items_of([{"messages": turns, "split": "test"}, {"messages": turns}])
    assert (item.question, item.text, item.is_held_out) == ("Who?", "Ada.", True)


def test_a_resume_keeps_its_material_and_notices_other_documents(
    studied, pages, base, train, tmp_path, refused, monkeypatch
):
    run, moved = shutil.copytree(studied, tmp_path / "run"), shutil.copytree(pages, tmp_path / "pages")
    assert train(run, FLAGS, "--resume_from_checkpoint true --max_steps 8", data=moved)["training"]["first_step"] == 6
    assert material(run) == material(studied)
    (moved / "inn.txt").write_text("Inn\n\nThe price is 41 marks.")
    (run / "private/study.jsonl").unlink()
    monkeypatch.delattr(Course, "write")  # it is refused before any studying
    assert "the documents changed" in refused(train_flags(base, moved, run, FLAGS, "--resume_from_checkpoint true"))


def test_python_trains_the_same_and_writes_nothing_twice(studied, pages, base, train, tmp_path, monkeypatch):
    monkeypatch.delattr(writer, "generate")
    train(tmp_path / "command", FLAGS, "--report false", data=pages)
    adapter = MoEAdapter(load_model(base, torch.float32)).add_lora()
    args = MoETrainingArguments(str(tmp_path / "python"), max_steps=6, study_questions=12, replay_tokens=700)
    trainer = MoETrainer(adapter.model, args, pages, processing_class=tiny_tokenizer())
    trainer.train()
    adapter.save_pretrained(tmp_path / "python")
    assert RunFolder(tmp_path / "python").domains()["python"]["train"].row_count == len(material(studied))
    assert len(trainer.train_dataset) == len(material(tmp_path / "python")) == len(material(studied))
    assert all(t.equal(overlay(tmp_path / "command")[name]) for name, t in overlay(tmp_path / "python").items())


@pytest.mark.parametrize(
    "source, flag, is_studied", [("pages", "false", False), ("rows", "auto", False), ("rows", "true", True)]
)
def test_the_flag_decides_what_is_studied(source, flag, is_studied, pages, train, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [*({"text": text} for text in STATEMENTS), *chat_rows(3)])
    flags = f"--replay none --report false --max_steps 1 --study {flag}", "--study_questions 4" * is_studied
    report = train(tmp_path / "run", *flags, data=pages if source == "pages" else rows)
    assert (tmp_path / "run/private/study.jsonl").exists() is is_studied
    usual = len(PAGES) if source == "pages" else len(STATEMENTS) + 3
    assert report["training"]["examples"] == (len(material(tmp_path / "run")) + 3 if is_studied else usual)


def test_what_cannot_be_studied_is_refused(base, data, pages, tmp_path, refused, capsys):
    assert "has none" in refused(train_flags(base, data, tmp_path / "run", "--study true"))
    assert "no effect" in refused(train_flags(base, data, tmp_path / "run", "--study_questions 5"))
    plain = shutil.copytree(base, tmp_path / "plain", ignore=shutil.ignore_patterns("*.jinja"))
    assert "can chat" in refused(train_flags(plain, pages, tmp_path / "run", "--study true"))
    assert cli("data --json --model", base, "--data", pages) == 0
    assert any("will study" in note for note in json.loads(capsys.readouterr().out)["notes"])


@pytest.mark.parametrize("right, learned", [(19, True), (10, None), (4, False)])
def test_learning_is_judged_against_the_open_book(right, learned, studied):
    report = report_of(studied)
    report["study"] |= {"open_book": 0.95}
    report["study"]["accuracy"] |= {"count": 20, "after": right / 20, "gained": right}
    assert judge(report)["learned"] is learned


def test_edited_material_keeps_its_questions_held_out_wherever_it_lies(studied, tokenizer, tmp_path):
    rows = material(studied)
    held = [row for row in rows if row["split"] == "test"]
    held[0]["messages"].insert(0, {"role": "system", "content": "Be brief."})
    file = write_rows(tmp_path / "study.jsonl", [chat_rows(1)[0], *rows])
    for folder in ("paris", "rome"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "hours.md").write_text(f"It opens at {len(folder)}.")
    for source in (file, tmp_path):
        course = Course([source], Encoder(tokenizer), StudySettings())
        assert {row["messages"][-2]["content"] for row in held} <= {i.question for i in course.items if i.is_held_out}
        (splits,) = course.sources(holds_out=True)
        assert not [row for _, row in rows_of(splits.train) if row.get("split") == "test"]
    assert course.text == ["paris: hours\n\nIt opens at 5.", "rome: hours\n\nIt opens at 4."]
    with pytest.raises(UserError, match="twice"):
        Course([tmp_path, tmp_path / "rome/hours.md"], Encoder(tokenizer), StudySettings())


def test_no_document_is_studied_twice(studied, pages, base, tokenizer, tmp_path):
    for name in ("old/hours.md", "new/hours.md", "new/other.md"):
        write_text(tmp_path / name, "It opens at 5.")
    course = Course([tmp_path], Encoder(tokenizer), StudySettings(study_questions=2))
    assert course.text == ["hours\n\nIt opens at 5.", "other\n\nIt opens at 5."]
    course.write(MoEAdapter(load_model(base, torch.float32)))
    assert course.notes["copies of another document, which are left out: hours.md"] == 1
    with pytest.raises(UserError, match="material that was written from it"):
        Course([pages, studied / "private/study.jsonl"], Encoder(tokenizer), StudySettings())
