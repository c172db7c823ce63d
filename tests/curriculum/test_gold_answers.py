"""The gold answers that are secret, and the labels that are not."""

import pytest

from orchestrator.curriculum.gold_answers import GoldAnswers, select_labels
from orchestrator.tasks.protocol import Answer, TaskSource
from orchestrator.types import Task


class AnswerList(TaskSource):
    def __init__(self, answers):
        self.train = [Task(str(index), "list", "all", "goal", answer) for index, answer in enumerate(answers)]
        self.reference_count = 0

    def reference(self, task):
        self.reference_count += 1
        return Answer(task.data)


def collect_secret_answers(family, task_count):
    return GoldAnswers({"list": family}).collect_secret_answers(family.train[:task_count])


def test_only_the_answer_of_few_tasks_is_secret():
    family = AnswerList(["Paris", "pay_bill", "B", None, "Pay_Bill", "pay_bill", "Paris"])
    assert collect_secret_answers(family, task_count=4) == {"0": "Paris"}


def test_rare_label_of_a_large_closed_set_is_not_secret():
    family = AnswerList(["rare"] * 3 + [f"label {index % 77}" for index in range(3000)])
    assert collect_secret_answers(family, task_count=10) == {}


def test_family_without_labels_is_not_read_in_full():
    family = AnswerList(range(10, 5000))
    assert collect_secret_answers(family, task_count=1) == {"0": "10"}
    assert family.reference_count < 300


@pytest.mark.parametrize(("task_count", "expected_labels"), [(3, set()), (20, {"12"})])
def test_label_in_an_open_set_needs_one_percent_of_the_tasks(task_count, expected_labels):
    assert select_labels(["12"] * task_count + [str(number) for number in range(100, 1000)]) == expected_labels
