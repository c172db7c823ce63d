import gzip
import json
import re
import tracemalloc

import datasets
import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.config import Columns, SourceConfig
from orchestrator.errors import UsageError
from orchestrator.tasks.files import load_split
from orchestrator.tasks.math import parse_math_row
from orchestrator.tasks.rows import read_rows
from orchestrator.tasks.textcraft import parse_textcraft_row
from tests.support import FIXTURES, write_jsonl_rows
from tests.tasks.support import (
    ROWS,
    SHEET_CELLS,
    encode_csv,
    encode_json_array,
    encode_jsonl,
    encode_parquet,
    encode_workbook,
)

QUESTIONS = [row["question"] for row in ROWS]
JSONL_BYTES = encode_jsonl(ROWS)
GERMAN_CSV = encode_csv([{"Die Frage": row["question"], "answer": "?", "Lösung": row["answer"]} for row in ROWS])
EQUIVALENT_FILES = {
    "utf16.jsonl": JSONL_BYTES.decode().encode("utf-16"),
    "utf16.json": json.dumps(ROWS, ensure_ascii=False).encode("utf-16"),
    "cp1252.csv": encode_csv(ROWS).decode().encode("cp1252"),
    "utf16.tsv": encode_csv(ROWS, delimiter="\t").decode().encode("utf-16"),
    "metadata.csv": b"Author,Ann\r\nDate,3 May\r\n" + encode_csv(ROWS),
    "default.xlsx": encode_workbook(tasks=SHEET_CELLS),
    "covered.xlsx": encode_workbook(
        cover=[["Author", "Ann"], ["Date", "3 May"]], tasks=[["Squares"], [], *SHEET_CELLS]
    ),
    "tasks.jsonl.gz": gzip.compress(JSONL_BYTES),
    "bom.jsonl": b"\xef\xbb\xbf" + JSONL_BYTES,
    "crlf.jsonl": JSONL_BYTES.replace(b"\n", b"\r\n"),
    "blank.jsonl": b"\n" + JSONL_BYTES.replace(b"\n", b"\n  \n").rstrip(),
    "case.jsonl": JSONL_BYTES.replace(b'"question"', b'" Problem"'),
    "numbers.jsonl": re.sub(rb'"(\d+)"}', rb"\1.0}", JSONL_BYTES),
    "my tasks [v2]::*.jsonl": JSONL_BYTES,
    "lines.json": JSONL_BYTES,
    "array.JSON": b"\xef\xbb\xbf\n" + json.dumps(ROWS, indent=2, ensure_ascii=False).encode(),
    "default.csv": encode_csv(ROWS),
    "excel.csv": b"\xef\xbb\xbf" + encode_csv(ROWS, delimiter=";").replace(b"answer", b"ANSWER ") + b";\r\n\r\n",
    "blank first.csv": b",\n\n" + encode_csv(ROWS).replace(b"\r\n", b",\n"),
    "titled.csv": b"Squares,\r\nExported on 3 May,\r\n,\r\n" + encode_csv(ROWS),
    "sep.csv": b"sep=;\r\n" + encode_csv(ROWS, delimiter=";"),
    "tabs.tsv.gz": gzip.compress(encode_csv(ROWS, delimiter="\t")),
    "typed.parquet": encode_parquet([row | {"answer": int(row["answer"]), "level": None} for row in ROWS]),
}
"""By file name, `ROWS` as editors, spreadsheets and data tools save them."""


def load_path(path, parse_row=parse_math_row, heldout=0, **settings):
    return load_split(SourceConfig(path=str(path), heldout=heldout, **settings), parse_row)


def parse_file(directory, data, name="tasks.jsonl", **settings):
    """Write `data` to a file, and return the goal, level and data of each of its tasks."""
    (directory / name).write_bytes(data)
    train, _ = load_path(directory / name, **settings)
    return [(task.goal, task.level, task.data) for task in train]


@pytest.fixture(scope="module")
def expected_tasks(tmp_path_factory):
    return parse_file(tmp_path_factory.mktemp("expected"), JSONL_BYTES)


@pytest.mark.parametrize("name", EQUIVALENT_FILES)
def test_each_format_and_encoding_yields_the_same_tasks(tmp_path, expected_tasks, name):
    assert parse_file(tmp_path, EQUIVALENT_FILES[name], name) == expected_tasks


def test_row_of_totals_is_skipped(tmp_path, expected_tasks):
    assert parse_file(tmp_path, encode_csv(ROWS) + b"Total,285", "tasks.csv") == expected_tasks


@pytest.mark.parametrize(
    ("question", "encoding"),
    [
        ("Wie groß ist die Fläche – in m²?", "cp1252"),
        ("Сколько будет два плюс два?", "cp1251"),
        ("~{ab~} +AGE-", "utf-8"),
    ],
)
def test_encoding_is_detected_after_a_long_ascii_prefix(tmp_path, question, encoding):
    ascii_rows = [{"question": f"{'padding ' * 100}{index}", "answer": index} for index in range(400)]
    data = encode_csv([*ascii_rows, {"question": question, "answer": 4}]).decode().encode(encoding)
    last_goal, _, _ = parse_file(tmp_path, data, "tasks.csv")[-1]
    assert last_goal == question


def test_tsv_cell_may_begin_with_a_literal_quote(tmp_path):
    tasks = parse_file(tmp_path, b'question\tanswer\n"Ten" minus one?\t9\n"Two\tlines?"\t2\n', "tasks.tsv")
    assert [goal for goal, _, _ in tasks] == ['"Ten" minus one?', "Two\tlines?"]


def test_header_with_an_unnamed_index_column_is_not_a_title(tmp_path):
    (tmp_path / "frame.csv").write_text(",item\n0,nuts\n1,pins\n")
    assert [row["item"] for _, row in read_rows(tmp_path / "frame.csv")] == ["nuts", "pins"]


def test_header_of_a_single_column_is_not_a_title(tmp_path):
    texts = ["Owls hunt at night; most birds do not.", "Frogs, toads and newts", "salt; pepper", "Bats", "this; that"]
    rows = [{"text": text} for text in texts]
    (tmp_path / "one.csv").write_bytes(encode_csv(rows))
    assert list(read_rows(tmp_path / "one.csv")) == list(enumerate(rows, 2))


@given(
    texts=st.lists(st.text(st.characters(codec="utf-8"), min_size=1).filter(str.strip), min_size=1),
    delimiter=st.sampled_from(",;\t"),
)
def test_any_text_round_trips_through_csv(tmp_path_factory, texts, delimiter):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    path.write_bytes(encode_csv([{"a": text, "b": "x"} for text in texts], delimiter=delimiter))
    assert [row["a"] for _, row in read_rows(path)] == texts


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.jsonl", b"", "a.jsonl holds no tasks"),
        ("a.jsonl", b'{"question": "cut', "a.jsonl, row 1: expected one JSON object a line"),
        ("a.json", b"[1, 2]", "row 1: expected an object"),
        ("a.json", encode_json_array(ROWS)[:-20], "row 10: lexical error"),
        ("a.jsonl", b'\n{"frage": "x", "answer": 1}', r"row 2: it has no question \(tasks.columns.question .* frage"),
        ("a.jsonl", b'{"question": "x", "answer": null}', "row 1: it has no answer"),
        ("a.jsonl", b'{"question": "x", "answer": NaN}', "row 1: answer"),
        ("a.json", b"[" * 100_000, "row 1: it is nested more than 200 levels deep"),
        ("a.jsonl", b'{"question": ' + b"[" * 100_000, "row 1: .* nested too deeply|row 1: expected one JSON"),
        ("a.jsonl.gz", gzip.compress(JSONL_BYTES)[:-20], "cannot read"),
        ("a.csv", encode_csv(ROWS) + b"caf\xe9,1", "not text in one encoding"),
        ("a.csv", b'question,answer\nx,"7,25"\n', "7,25 could hold a decimal comma"),
        ("a.csv", b"question;answer\nx;3.400\n", "3.400 could hold a thousands separator"),
        ("a.csv", b"What is 5 + 1?,6\nWhat is 5 + 2?,7\n", "no header"),
        ("a.csv", b"question,\x1b[2Jgold\nx,1\n", r"it has question, \\x1b\[2jgold"),
        ("a.xlsx", JSONL_BYTES, "as an Excel workbook"),
        ("a.xlsx", encode_workbook(train=SHEET_CELLS, test=SHEET_CELLS), r"several sheets \(train, test\)"),
        ("a.csv", b"question,answer\nOne, or two?,1\n", "row 2: it has 3 cells, and the header 2"),
        ("a.csv", b'question,answer\n"open,1\nx,2\n', "row 3: unexpected end of data"),
        ("a.csv", b"question,answer,Answer\nx,1,2\n", "two columns are named 'answer'"),
        ("a.csv", b"question;answer\nx;1,200\n", "row 2: answer: 1,200 could hold a decimal comma"),
        ("a.csv", b"question;answer\nx;1.200,5\n", "could hold a decimal comma"),
        ("a.parquet", JSONL_BYTES, "cannot read"),
        ("a.docx", JSONL_BYTES, "must end in .jsonl"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_file_is_rejected_with_its_row_and_cause(tmp_path, name, data, cause):
    with pytest.raises(UsageError, match=cause):
        parse_file(tmp_path, data, name)


def test_columns_setting_maps_custom_column_names(tmp_path, expected_tasks):
    assert parse_file(tmp_path, GERMAN_CSV, "de.csv", columns=Columns("die frage", "LÖSUNG")) == expected_tasks


def test_columns_setting_with_an_unknown_column_is_rejected(tmp_path):
    with pytest.raises(UsageError, match=r"no column 'q' \(tasks.columns.question\); it has die_frage"):
        parse_file(tmp_path, GERMAN_CSV, "de.csv", columns=Columns("q"))


@pytest.fixture(scope="module")
def split_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("rows")
    write_jsonl_rows(directory / "train.jsonl", *ROWS[:7])
    write_jsonl_rows(directory / "test.jsonl", *ROWS[7:])
    return directory


def assert_test_file_is_held_out(split):
    train, heldout = split
    assert [task.goal for task in train] == QUESTIONS[:7]
    assert [task.goal for task in heldout] == QUESTIONS[7:]


def test_test_file_of_a_directory_is_held_out(split_directory):
    assert_test_file_is_held_out(load_path(split_directory, heldout=9))


def test_test_split_of_a_saved_dataset_is_held_out(split_directory, tmp_path):
    dataset = datasets.load_dataset(str(split_directory), cache_dir=str(tmp_path / "cache"))
    dataset.save_to_disk(tmp_path / "saved")
    assert_test_file_is_held_out(load_path(tmp_path / "saved", heldout=9))


def test_heldout_split_of_a_hub_dataset_is_held_out(split_directory):
    config = SourceConfig(dataset=str(split_directory), heldout_split="test")
    assert_test_file_is_held_out(load_split(config, parse_math_row))


def test_unknown_split_of_a_hub_dataset_is_rejected(split_directory):
    with pytest.raises(UsageError, match=r"cannot load the dataset .*tasks.path"):
        load_split(SourceConfig(dataset=str(split_directory), split="nope"), parse_math_row)


@pytest.fixture
def duplicated_rows_path(tmp_path):
    uppercase_rows = [row | {"question": row["question"].upper()} for row in ROWS]
    return write_jsonl_rows(tmp_path / "twice.jsonl", *ROWS, *uppercase_rows)


@pytest.mark.parametrize("split_seed", [0, 1])
def test_no_heldout_goal_is_trained_on_in_any_letter_case(duplicated_rows_path, split_seed):
    train, heldout = load_path(duplicated_rows_path, heldout=9, split_seed=split_seed)
    assert (len(train), len(heldout)) == (8, 2)
    assert {task.goal.upper() for task in heldout}.isdisjoint(task.goal.upper() for task in train)


def test_heldout_tasks_depend_only_on_the_split_seed(duplicated_rows_path):
    def load_heldout(split_seed):
        return list(load_path(duplicated_rows_path, heldout=9, split_seed=split_seed)[1])

    assert load_heldout(0) == load_heldout(0) != load_heldout(1)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["sums", "speed-test", "dev-tools"], []),
        (["sums", "test"], ["test"]),
        (["sums", "sums_test"], ["sums_test"]),
        (["sums_train_v1", "sums_dev_hard_v1"], ["sums_dev_hard_v1"]),
        (["sums", "validation-00000-of-00001"], ["validation-00000-of-00001"]),
    ],
)
def test_file_is_held_out_only_if_it_is_named_as_a_split(tmp_path, names, expected):
    for name, row in zip(names, ROWS, strict=False):
        write_jsonl_rows(tmp_path / f"{name}.jsonl", row)
    _, heldout = load_path(tmp_path, heldout=9)
    assert [task.id for task in heldout] == [f"{name}.jsonl:1" for name in expected]


def test_workbook_without_tasks_is_ignored_in_a_directory(tmp_path):
    write_jsonl_rows(tmp_path / "first.jsonl", *ROWS[:4])
    (tmp_path / "second.xlsx").write_bytes(encode_workbook(tasks=[SHEET_CELLS[0], *SHEET_CELLS[5:]]))
    (tmp_path / "notes.xlsx").write_bytes(encode_workbook(notes=[["run", "score"], ["a", 1]]))
    train, _ = load_path(tmp_path)
    assert [task.goal for task in train] == QUESTIONS


@pytest.mark.parametrize(
    ("name", "encode_rows"),
    [
        ("big.jsonl", encode_jsonl),
        ("big.json", encode_json_array),
        ("big.csv", encode_csv),
        ("big.parquet", encode_parquet),
    ],
)
def test_peak_memory_is_a_fraction_of_the_text_size(tmp_path, name, encode_rows):
    rows = [{"question": f"{index} " + "word" * 2500, "answer": index} for index in range(4000)]
    text_size = sum(len(row["question"]) for row in rows)
    (tmp_path / name).write_bytes(encode_rows(rows))
    tracemalloc.start()
    try:
        train, _ = load_path(tmp_path / name)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < text_size / 5
    assert train[3999].goal == rows[3999]["question"]


def test_oversized_line_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr("orchestrator.tasks.rows.MAX_ROW_CHARS", 1 << 20)
    with pytest.raises(UsageError, match="a line of over 1 MiB"):
        parse_file(tmp_path, b"x" * (2 << 20))


def test_oversized_json_array_row_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr("orchestrator.tasks.rows.MAX_ROW_CHARS", 1 << 20)
    with pytest.raises(UsageError, match="row 2: it is over 1 MiB"):
        parse_file(tmp_path, encode_json_array([ROWS[0], {"question": "x" * (2 << 20)}]), "tasks.json")


def test_control_characters_in_ids_and_levels_are_escaped(tmp_path):
    (task,), _ = load_path(write_jsonl_rows(tmp_path / "a\x1b.jsonl", ROWS[0] | {"level": "\x1b[2j"}))
    assert (task.id, task.level) == (r"a\x1b.jsonl:1", r"\x1b[2j")


def test_textcraft_levels_and_float_amounts_are_normalized(tmp_path):
    original_text = (FIXTURES / "textcraft.jsonl").read_text()
    modified_text = re.sub(r"(: \d+)", r"\1.0", original_text).replace('"easy"', '" Easy"')
    expected = parse_file(tmp_path, original_text.encode(), parse_row=parse_textcraft_row)
    assert parse_file(tmp_path, modified_text.encode(), parse_row=parse_textcraft_row) == expected


def test_error_names_a_level_that_the_file_lacks():
    with pytest.raises(UsageError, match="no tasks of level 'hard'; it has easy"):
        load_path(FIXTURES / "textcraft.jsonl", parse_textcraft_row, levels=["hard"])
