import random
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.config import Columns, Config, SourceConfig
from orchestrator.errors import UsageError
from orchestrator.storage.prompts import resolve_prompts
from orchestrator.tasks.classify import Classify, score_label
from tests.support import ROOT, get_shared_data_path, write_jsonl_rows
from tests.tasks.support import assert_tasks_check_passes


def load_rows(tmp_path, *rows, **settings):
    return Classify(SourceConfig(path=write_jsonl_rows(tmp_path / "rows.jsonl", *rows), heldout=0, **settings), 0)


def load_labels(tmp_path, *labels):
    return load_rows(tmp_path, *({"text": f"message {index}", "label": label} for index, label in enumerate(labels)))


def test_public_dataset_passes_tasks_check():
    path = get_shared_data_path("real/clinc-banking-test.csv")
    assert_tasks_check_passes("tasks=classify", f"tasks.path={path}", task_count=450)


def test_columns_can_be_named():
    config = SourceConfig(path=str(ROOT / "examples/tickets.csv"), columns=Columns(question="Ticket", answer="Team"))
    assert Classify(config, 0).tool_guide.startswith("Labels: billing, login, shipping\n")


def test_label_name_is_preferred_to_its_index(tmp_path):
    family = load_rows(tmp_path, *({"text": name * 2, "label": len(name), "label_text": name} for name in ("a", "bb")))
    assert sorted(task.data for task in family.train) == ["a", "bb"]


def test_spellings_of_one_label_are_merged_into_the_most_common(tmp_path):
    family = load_labels(
        tmp_path, "Pay Bill", "pay_bill", " PAY_BILL ", "pay_bill.", "ｐａｙ_bill", "pay_bill", "fraud"
    )
    assert family.tool_guide.startswith("Labels: fraud, pay_bill\n")


def test_single_label_is_rejected(tmp_path):
    with pytest.raises(UsageError, match="every row has the label 'a'"):
        load_labels(tmp_path, "a", "A")


def test_free_text_column_is_rejected_as_labels(tmp_path):
    with pytest.raises(UsageError, match="more than 1000 labels"):
        load_labels(tmp_path, *range(1001))


@pytest.mark.parametrize("value", ["pay_bill", "Pay bill", "**pay_bill**", "`pay_bill`", r"\boxed{pay_bill}"])
def test_formatted_label_scores_one(value):
    assert score_label("pay_bill", value) == 1


@pytest.mark.parametrize("value", ["pay", "pay_bill or fraud", ["pay_bill"], "", None, "not pay_bill"])
def test_other_answer_scores_zero(value):
    assert score_label("pay_bill", value) == 0


@given(st.integers(-99, 99), st.integers(-99, 99))
def test_numeric_label_matches_only_its_own_number(label, value):
    assert score_label(str(label), value) == (label == value)


def test_demonstrated_label_is_independent_of_the_gold_label(tmp_path):
    family = load_labels(tmp_path, *"aaaaaaaaab")
    gold_labels = {task.goal: task.data for task in family.train}
    lessons = [family.lesson(random.Random(seed))[0] for seed in range(2000)]
    replies = Counter(family.teacher(task)([], None) for task in lessons if gold_labels[task.goal] == "a")
    assert replies["Answer: b"] / replies.total() == pytest.approx(0.5, abs=0.05)


def test_new_labels_replace_the_stored_guide(tmp_path):
    stored = resolve_prompts(None, Config(), [load_labels(tmp_path, "a", "b")])
    resolved = resolve_prompts(stored, Config(), [load_labels(tmp_path, "c", "d")])
    assert "Labels: c, d" in resolved.tool_guides[""]


def test_agent_without_a_task_file_keeps_the_stored_guide(tmp_path):
    stored = resolve_prompts(None, Config(), [load_labels(tmp_path, "a", "b")])
    assert resolve_prompts(stored, Config(), [Classify(SourceConfig(), 0)]) == stored
