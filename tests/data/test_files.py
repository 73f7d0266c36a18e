import csv
import json
import tracemalloc

import datasets
import pytest

from moe_ft import UserError, load_examples
from moe_ft.data.examples import Encoder
from moe_ft.data.suite import built_in_suite
from tests.tiny import tiny_tokenizer, write_rows

ROWS = [
    {"prompt": "Añ; b, c", "completion": "null"},
    {"prompt": 'two\nlines "q"', "completion": "007"},
    {"prompt": "x", "completion": "NA"},
]
TEXT = [f"<|user|>{row['prompt']}<|end|><|assistant|>{row['completion']}<|end|>" for row in ROWS]


def read(source, **options):
    tokenizer = tiny_tokenizer()
    examples = load_examples(source, tokenizer, **options)
    return [tokenizer.decode(e.ids) for e in examples], [tokenizer.decode(e.ids[e.labelled]) for e in examples]


def write_table(path, header=("prompt", "completion"), encoding="utf-8", blanks=False, **dialect):
    with path.open("w", newline="", encoding=encoding) as file:
        csv.writer(file, **dialect).writerows([header, *([["", ""], []] * blanks), *(row.values() for row in ROWS)])
    return path


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"encoding": "utf-8-sig"},
        {"delimiter": ";"},
        {"header": (" Prompt ", "COMPLETION")},
        {"blanks": True},
        {"lineterminator": "\n"},
        {"quoting": csv.QUOTE_ALL},
    ],
)
@pytest.mark.parametrize("name", ["a.csv", "a.tsv"])
def test_tables_as_people_save_them(options, name, tmp_path):
    assert read(write_table(tmp_path / name, **options)) == (TEXT, ["null<|end|>", "007<|end|>", "NA<|end|>"])


def test_every_container_gives_the_same_examples(tmp_path):
    folder = tmp_path / "folder"
    folder.mkdir()
    write_rows(folder / "1.jsonl", ROWS[:1]), write_rows(folder / "2.json", ROWS[1:])
    (folder / "README.md").write_text("About this data")
    (tmp_path / "a.json").write_text("\ufeff" + json.dumps(ROWS, indent=2))
    (tmp_path / "crlf.jsonl").write_bytes(b"\xef\xbb\xbf" + b"\r\n\r\n".join(json.dumps(row).encode() for row in ROWS))
    dataset = datasets.Dataset.from_list(ROWS)
    dataset.to_parquet(tmp_path / "a.parquet"), dataset.save_to_disk(tmp_path / "saved")
    write_table(tmp_path / "a.tsv", delimiter="\t")
    files = [tmp_path / name for name in ("a.json", "crlf.jsonl", "a.parquet", "a.tsv", "saved", "folder")]
    for source in (*files, dataset, datasets.DatasetDict(train=dataset), ROWS):
        assert read(source)[0] == TEXT, source


def test_a_hub_id_names_its_config_and_split(monkeypatch):
    asked = []
    monkeypatch.setattr(datasets, "load_dataset", lambda *args, split: asked.append((*args, split)) or ROWS)
    assert read("owner/name")[0] == read("owner/name:main:test")[0] == TEXT
    assert asked == [("owner/name", "train"), ("owner/name", "main", "test")]


@pytest.mark.parametrize(
    "row, options, text",
    [
        ({"instruction": "Do", "input": "this", "output": "ok"}, {}, "<|user|>Do\n\nthis<|end|><|assistant|>ok<|end|>"),
        ({"text": "Hi", "category": "greeting"}, {}, "<|user|>Hi<|end|><|assistant|>greeting<|end|>"),
        ({"Q": "a", "A": 7}, {"prompt": "q", "completion": "a"}, "<|user|>a<|end|><|assistant|>7<|end|>"),
        ({"body": "plain", "label": 1}, {"text": "body"}, "plain<|end|>"),
        (
            {"conversations": [{"from": f, "value": f[0]} for f in ("system", "human", "gpt")]},
            {},
            "<|system|>s<|end|><|user|>h<|end|><|assistant|>g<|end|>",
        ),
    ],
)
def test_layouts(row, options, text):
    assert read([row], **options)[0] == [text]


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("a.jsonl", b'{"text": "ok"}\n{"text": \n', r"a.jsonl, line 2: invalid JSON"),
        (
            "a.jsonl",
            b'{"text": "ok"}\n{"messages": [{"role": "robot", "content": "x"}]}',
            r"line 2: unknown role 'robot'",
        ),
        ("a.csv", b"prompt,completion\na,b\nc,d,e\n", r"a.csv, line 3: 3 cells"),
        ("a.csv", b'prompt,completion\na,"b\nc,d\n', r"line 2: broken quoting"),
        ("a.csv", b"foo,bar\n1,2\n", r"line 2: the columns foo, bar match no known layout.*--text_column"),
        ("a.csv", "prompt,completion\na,b\né,c\n".encode("latin-1"), r"line 3: this is not UTF-8"),
        ("a.parquet", b"nonsense", "not a readable Parquet"),
        ("a.jsonl", b"\n", "no usable rows"),
        ("a.xlsx", b"", "unknown file type"),
    ],
)
def test_a_broken_file_names_its_place_and_cause(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        read(tmp_path / name)


def test_long_text_is_split_and_every_token_is_predicted_once():
    text = "".join(chr(97 + number % 26) for number in range(100))
    texts, labels = read([text], max_length=16)
    assert "".join(labels) == text[1:] + "<|end|>" and len(texts) == 7


def test_dropped_and_cut_rows_are_counted(tokenizer):
    rows = [
        {"prompt": "x" * 50, "completion": "a"},
        {"prompt": "x", "completion": "a" * 50},
        {"prompt": "x", "completion": ""},
    ]
    examples = load_examples(rows, tokenizer, max_length=20)
    assert len(examples) == 1 and list(examples.notes.values()) == [1, 1, 1]
    with pytest.raises(UserError, match="no usable rows.*beyond --max_length 20"):
        load_examples(rows[:1], tokenizer, max_length=20)


def test_held_out_rows_have_no_duplicate_in_training(tokenizer):
    train, test = load_examples([f"row {number % 10}" for number in range(40)], tokenizer).hold_out(3)
    assert (len(train), len(test)) == (28, 3)
    assert not {e.ids.tobytes() for e in train} & {e.ids.tobytes() for e in test}


def test_memory_does_not_grow_with_the_data(tokenizer):
    def peak(rows):
        tracemalloc.start()
        load_examples((f"row number {number}" for number in range(rows)), tokenizer)
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(8000) < 1.5 * peak(2000)


def test_the_suite_has_four_large_domains(tokenizer):
    suite = built_in_suite(Encoder(tokenizer))
    assert list(suite) == ["prose", "code", "maths", "chat"]
    assert all(sum(e.label_count for e in examples) > 10_000 for examples in suite.values())  # bytes
