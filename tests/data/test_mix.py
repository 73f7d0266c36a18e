import json

import datasets
import numpy as np
import pandas
import pytest

from moe_ft import UserError, load_examples
from moe_ft.data.encoder import Encoder
from moe_ft.data.mix import load_data
from tests.data.templates import tokenizer_for, turn
from tests.tiny import write_rows


def rows(name, count):
    return [{"prompt": f"{name} {number}", "completion": name} for number in range(count)]


def names(tokenizer, examples):
    return [tokenizer.decode(example.ids[example.labelled][:-1]) for example in examples]


def sources_with_splits(folder):
    splits = {"train": rows("a", 3), "validation": rows("b", 2), "test": rows("c", 1)}
    for layout in (
        "flat/{}.jsonl",
        "shards/data/{}-00000-of-00001.jsonl",
        "nested/{}/x.jsonl",
        "named/my_{}_v2.jsonl",
        "outer/training_data/{}.jsonl",
        "joined/{}set.jsonl",
    ):
        for split, own in splits.items():
            (folder / layout.format(split)).parent.mkdir(parents=True, exist_ok=True)
            write_rows(folder / layout.format(split), own)
        yield folder / layout.partition("/")[0]
    dictionary = datasets.DatasetDict({split: datasets.Dataset.from_list(own) for split, own in splits.items()})
    dictionary.save_to_disk(folder / "saved")
    (folder / "all.json").write_text(json.dumps(splits))
    with pandas.ExcelWriter(folder / "all.xlsx") as workbook:
        for split, own in splits.items():
            pandas.DataFrame(own).to_excel(workbook, sheet_name=split.title())
    marked = [row | {"split": split} for split, own in splits.items() for row in own]
    yield write_rows(folder / "marked.jsonl", marked)
    yield from (dictionary, folder / "saved", folder / "all.json", folder / "all.xlsx")


def test_splits_are_trained_and_evaluated_apart(tokenizer, tmp_path):
    for source in sources_with_splits(tmp_path):
        data = load_data(Encoder(tokenizer), [source], most_held_out=100)
        assert (names(tokenizer, data.train), names(tokenizer, data.test)) == (["a"] * 3, ["b"] * 2), source
        assert any(note.startswith("files or splits not used") for note in data.train.notes)
        assert names(tokenizer, Encoder(tokenizer).load(source, evaluation=True)) == ["b"] * 2


def test_documents_are_splits_only_by_matching_names(tokenizer, tmp_path):
    for name in ("wiki.train.txt", "wiki.test.txt", "unit test tips.txt"):
        (tmp_path / name).write_text(name)
    data = load_data(Encoder(tokenizer), [tmp_path])
    assert (len(data.train), names(tokenizer, data.test)) == (2, ["iki.test.txt"])


def test_a_folder_follows_links_and_passes_over_runs(tokenizer, tmp_path):
    for folder in ("data/run/.moe_ft", "elsewhere"):
        (tmp_path / folder).mkdir(parents=True)
    write_rows(tmp_path / "data/run/metrics.jsonl", [{"loss": 1}])
    write_rows(tmp_path / "elsewhere/b.jsonl", rows("b", 1))
    (tmp_path / "data/more").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "data/loop").symlink_to(tmp_path / "data")
    assert names(tokenizer, load_examples(tmp_path / "data", tokenizer)) == ["b"]
    (tmp_path / "data/train.7z").write_bytes(b"")
    with pytest.raises(UserError, match="train.7z: unknown file type"):
        load_examples(tmp_path / "data", tokenizer)


def test_rows_that_are_trained_on_leave_the_evaluation(tokenizer):
    data = load_data(Encoder(tokenizer), [rows("a", 3)], evaluation=rows("a", 2) + rows("b", 1))
    assert (len(data.train), names(tokenizer, data.test)) == (3, ["b"])
    assert data.train.notes == {"rows left out of the evaluation, since they are also trained on": 2}
    with pytest.raises(UserError, match="Every row of the evaluation data is also trained on"):
        load_data(Encoder(tokenizer), [rows("a", 3)], evaluation=rows("a", 2))


def test_each_source_has_its_weights_share_and_its_own_held_out_rows(tokenizer):
    data = load_data(Encoder(tokenizer), [rows("a", 100), rows("b", 10)], [3, 1], most_held_out=100)
    assert np.bincount(data.train.sources).tolist() == [90, 30]
    assert len({example.ids.tobytes() for example in data.train}) == 99
    assert names(tokenizer, data.test) == ["a"] * 10 + ["b"] and data.test.sources.tolist() == [0] * 10 + [1]
    assert len(data.test.without(data.train)) == 11
    for weights in ([1], [1, 0], [1, float("nan")]):
        with pytest.raises(UserError, match="a number above 0 for each of the 2 sources"):
            load_data(Encoder(tokenizer), [rows("a", 2), rows("b", 2)], weights)


def test_a_list_of_paths_is_several_sources(tokenizer, tmp_path):
    paths = [str(write_rows(tmp_path / f"{name}.jsonl", rows(name, 1))) for name in "ab"]
    assert names(tokenizer, load_examples(paths, tokenizer)) == ["a", "b"]


def test_a_conversations_examples_stay_together():
    tokenizer = tokenizer_for("qwen3")
    conversations = [[turn("user", f"{n}?"), turn("assistant", "a")] * (1 + n % 3) for n in range(10)]
    examples = load_examples([{"messages": messages} for messages in conversations], tokenizer)

    def numbers(some):
        return [int(tokenizer.decode(example.ids).partition("?")[0][-1]) for example in some]

    train, test = examples.hold_out(4)
    assert (train.row_count, test.row_count) == (6, 4) and not set(numbers(train)) & set(numbers(test))
    order = numbers(examples.shuffled())
    assert order != numbers(examples) and order == [n for n in dict.fromkeys(order) for _ in range(1 + n % 3)]
