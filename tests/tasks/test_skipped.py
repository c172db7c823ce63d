import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.config import TasksConfig
from orchestrator.errors import UsageError
from orchestrator.tasks.pool import load_task_pool
from orchestrator.tasks.skipped import SkipReason, report_skipped_rows
from tests.support import write_jsonl_rows

ROWS = [{"question": f"What is {number} doubled?", "answer": 2 * number} for number in range(10)]


def load_pool_from_rows(directory, rows, family="math", **settings):
    return load_task_pool(TasksConfig(family, path=write_jsonl_rows(directory / "rows.jsonl", *rows), **settings), 0)


def get_skip_reasons(pool):
    return {row.row_number: row.reason for row in pool.skipped_rows}


@pytest.fixture(scope="module")
def pool_with_skipped_rows(tmp_path_factory):
    """Row 11 is unusable, rows 12 and 13 repeat row 1, and row 5 is also held out."""
    directory = tmp_path_factory.mktemp("skipped")
    rows = [*ROWS, {"question": "Empty?", "answer": r"\boxed{}"}, ROWS[0] | {"answer": "0.0"}, ROWS[0]]
    return load_pool_from_rows(directory, rows, heldout_path=write_jsonl_rows(directory / "heldout.jsonl", ROWS[4]))


def test_summary_counts_skipped_rows_by_reason(pool_with_skipped_rows, tmp_path):
    summary = report_skipped_rows(pool_with_skipped_rows, tmp_path)
    assert summary == f"Skipped 4 rows (2 repeated, 1 unusable, 1 also held out); see {tmp_path}/skipped_rows.jsonl"


def test_report_lists_each_skipped_row(pool_with_skipped_rows, tmp_path):
    report_skipped_rows(pool_with_skipped_rows, tmp_path / "out")
    lines = (tmp_path / "out" / "skipped_rows.jsonl").read_text().splitlines()
    assert [json.loads(line)["row_number"] for line in lines] == [11, 12, 13, 5]


def test_skipped_rows_yield_no_task(pool_with_skipped_rows):
    assert (pool_with_skipped_rows.size, len(pool_with_skipped_rows.heldout)) == (9, 1)


def test_clean_file_has_no_report(tmp_path):
    assert report_skipped_rows(load_pool_from_rows(tmp_path, ROWS), tmp_path / "out") is None
    assert not (tmp_path / "out").exists()


def test_malformed_line_is_skipped(tmp_path):
    path = tmp_path / "rows.jsonl"
    path.write_text(f'{json.dumps(ROWS[0])}\n{{"question": "cut\n{json.dumps(ROWS[1])}')
    assert get_skip_reasons(load_task_pool(TasksConfig("math", path=str(path)), 0)) == {2: SkipReason.UNUSABLE}


def test_every_copy_of_a_question_with_conflicting_answers_is_skipped(tmp_path):
    pool = load_pool_from_rows(tmp_path, [*ROWS, ROWS[2] | {"answer": 5}])
    assert get_skip_reasons(pool) == {3: SkipReason.CONFLICTING, 11: SkipReason.CONFLICTING}


def test_mostly_unusable_file_is_rejected(tmp_path):
    with pytest.raises(UsageError, match=r"row 2: it has no answer .*\(2 of 3 rows read are unusable\)"):
        load_pool_from_rows(tmp_path, [ROWS[0], {"question": "a"}, {"question": "b"}])


def test_mostly_conflicting_file_is_rejected(tmp_path):
    with pytest.raises(UsageError, match="occurs again with another answer"):
        load_pool_from_rows(tmp_path, [row | {"question": "Double it."} for row in ROWS])


def test_unanswerable_questions_do_not_count_towards_rejecting_the_file(tmp_path):
    rows = [
        {"question": f"Q{index}?", "context": "x", "answers": {"text": [] if index else ["x"]}} for index in range(3)
    ]
    assert get_skip_reasons(load_pool_from_rows(tmp_path, rows, "qa")) == {
        2: SkipReason.UNANSWERABLE,
        3: SkipReason.UNANSWERABLE,
    }


@pytest.mark.parametrize("change", [{"answer": "#REF!"}, {"question": "#N/A"}, {"context": ""}])
def test_unusable_qa_row_is_skipped(tmp_path, change):
    rows = [row | {"context": "Some text."} for row in ROWS]
    pool = load_pool_from_rows(tmp_path, [rows[0] | change, *rows[1:]], "qa")
    pool.require_runnable()
    assert get_skip_reasons(pool) == {1: SkipReason.UNUSABLE}


def test_same_question_with_different_passages_yields_distinct_tasks(tmp_path):
    rows = [
        {"question": "Who paid?", "context": f"Buyer {index} paid.", "answer": f"Buyer {index}"} for index in range(20)
    ]
    pool = load_pool_from_rows(tmp_path, [*rows, rows[0]], "qa")
    assert (pool.size, len(pool.heldout)) == (16, 4)
    assert get_skip_reasons(pool) == {21: SkipReason.REPEATED}


@settings(max_examples=30)
@given(st.lists(st.sampled_from(ROWS), min_size=1, max_size=30))
def test_each_row_yields_a_distinct_task_or_is_listed_as_skipped(tmp_path_factory, rows):
    pool = load_pool_from_rows(tmp_path_factory.getbasetemp(), rows)
    tasks = [*map(pool.get_task, range(pool.size)), *pool.heldout]
    assert sorted(task.goal for task in tasks) == sorted({row["question"] for row in rows})
    row_numbers = [int(task.id.split(":")[1]) for task in tasks] + list(get_skip_reasons(pool))
    assert sorted(row_numbers) == list(range(1, len(rows) + 1))
