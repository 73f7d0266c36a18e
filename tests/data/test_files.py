import csv
import json
import random
import tracemalloc

import datasets
import numpy as np
import openpyxl
import pandas
import pyarrow
import pytest

from moe_ft import UserError, load_examples
from moe_ft.data import tokens
from moe_ft.data.encoder import Encoder
from moe_ft.data.suite import built_in_suite
from tests.data.templates import tokenizer_for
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
    assert asked == [("owner/name", None), ("owner/name", "main", "test")]


@pytest.mark.parametrize("orient", ["records", "split", "index", "columns", "table"])
def test_every_json_layout_of_pandas(orient, tmp_path):
    pandas.DataFrame(ROWS).to_json(tmp_path / "a.json", orient=orient)
    assert read(tmp_path / "a.json")[0] == TEXT


def test_lists_of_columns_are_a_table_but_lists_of_turns_are_a_row(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps(pandas.DataFrame(ROWS).to_dict("list")))
    assert read(tmp_path / "a.json")[0] == TEXT
    row = {"prompt": [{"role": "user", "content": "q"}], "completion": [{"role": "assistant", "content": "a"}]}
    (tmp_path / "b.json").write_text(json.dumps(row))
    assert read(tmp_path / "b.json")[1] == ["a<|end|>"]


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.json.bz2", "a.csv.xz", "a.xlsx"])
def test_compressed_files_and_workbooks(name, tmp_path):
    frame, path = pandas.DataFrame(ROWS), tmp_path / name
    if "json" in name:
        frame.to_json(path, orient="records", lines="jsonl" in name)
    else:
        (frame.to_csv if "csv" in name else frame.to_excel)(path)  # with pandas' unnamed index column
    assert read(path)[0] == read(tmp_path)[0] == TEXT
    assert not load_examples(path, tiny_tokenizer()).notes


def test_zstandard(tmp_path):
    with pyarrow.output_stream(tmp_path / "a.csv.zst") as file:
        file.write(write_table(tmp_path / "a.csv").read_bytes())
    assert read(tmp_path / "a.csv.zst")[0] == TEXT


def test_a_workbooks_cells_are_read_as_shown(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["prompt", "completion"])
    for row, (value, style) in enumerate([(501, "00000"), (0.15, "0%"), (1.5, "0.00"), ("#N/A", "General")], 2):
        workbook.active.append(["q", value])
        workbook.active.cell(row, 2).number_format = style
    workbook.save(tmp_path / "a.xlsx")
    assert read(tmp_path / "a.xlsx")[1] == ["00501<|end|>", "15%<|end|>", "1.50<|end|>"]


def test_class_numbers_become_names_and_unlabelled_rows_are_counted(tmp_path):
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["bad", "good"]))
    dataset = datasets.Dataset.from_dict({"text": ["a", "b", "c"], "label": [1, 0, -1]}, features)
    dataset.to_parquet(tmp_path / "a.parquet")
    for source in (dataset, tmp_path / "a.parquet"):
        assert read(source)[1] == ["good<|end|>", "bad<|end|>"]
        assert list(load_examples(source, tiny_tokenizer()).notes.values()) == [1]


def test_quotes_in_a_tsv_that_does_not_quote_are_text(tmp_path):
    (tmp_path / "a.tsv").write_text('prompt\tcompletion\n"Open\ta\nq\t"b"\nSize 5"\tc\n')
    texts, answers = read(tmp_path / "a.tsv")
    assert answers == ["a<|end|>", '"b"<|end|>', "c<|end|>"] and texts[0].startswith('<|user|>"Open<')


def test_indentation_stays_and_padding_goes(tmp_path):
    (tmp_path / "a.csv").write_text('prompt,completion\nf,"    x = 1\n    return x\n"\ng,    return 2\nh, label \n')
    assert read(tmp_path / "a.csv")[1] == ["    x = 1\n    return x\n<|end|>", "    return 2<|end|>", "label<|end|>"]


def test_a_folder_lists_what_it_uses_and_what_it_skips(tmp_path, tokenizer):
    write_rows(tmp_path / "rows.jsonl", ROWS)
    for name in ("LICENSE.txt", "README.md", "requirements.txt", "notes.txt", "photo.png"):
        (tmp_path / name).write_text("words")
    assert load_examples(tmp_path, tokenizer).notes == {
        "files skipped: LICENSE.txt, README.md, photo.png, requirements.txt": 4,
        "files or splits for training: notes.txt, rows.jsonl": 2,
    }


def test_among_documents_a_readme_is_one_and_no_name_is_a_split(tmp_path):
    for name in ("README.md", "test.md", "train timetable.md"):
        (tmp_path / name).write_text(name)
    assert len(read(tmp_path)[0]) == 3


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
        ("a.xlsx", b"", "not a readable Excel"),
        ("a.jsonl.gz", b"plain", "Cannot read"),
        ("a.pptx", b"", "unknown file type"),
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


def test_a_conversation_is_not_cut_by_default(tokenizer):
    examples = load_examples([{"prompt": "x" * 3000, "completion": "a" * 3000}], tokenizer)
    assert len(examples[0]) == 6004 and not examples.notes


def test_a_long_document_is_tokenised_in_blocks_with_the_same_result(monkeypatch):
    tokenizer, rng = tokenizer_for("qwen3"), random.Random(0)
    text = "".join(rng.choices(["Not", "Note:", "at", "é", " ", " ", "\n", "\n\n"], k=5000))
    longest, original = [], tokens.Tokens._encode_all
    monkeypatch.setattr(tokens, "BLOCK_CHARACTERS", 300)
    monkeypatch.setattr(
        tokens.Tokens, "_encode_all", lambda self, texts: longest.extend(map(len, texts)) or original(self, texts)
    )
    pieces = load_examples([text], tokenizer, max_length=500)
    ids = np.concatenate([pieces[0].ids[:1], *(piece.ids[1:] for piece in pieces)])
    assert tokenizer.decode(ids) == text + "</s>" and max(longest) < 400
    assert len(ids) < 1.01 * len(tokenizer(text).input_ids)  # this tokenizer merges across words, unlike real ones


def test_the_suite_has_four_large_domains(tokenizer):
    suite = built_in_suite(Encoder(tokenizer))
    assert list(suite) == ["prose", "code", "maths", "chat"]
    assert all(sum(e.label_count for e in examples) > 10_000 for examples in suite.values())  # bytes
