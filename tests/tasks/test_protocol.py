"""The roles of `Family`, the attribution of errors in family code, and the documented example."""

import random

import pytest
from pydantic import TypeAdapter, validate_call

from orchestrator.errors import Outage, ToolError
from orchestrator.tasks.check import check_family
from orchestrator.tasks.family_calls import attribute_errors_to_policy, attribute_errors_to_task
from orchestrator.tasks.protocol import Answer, Environment, Family, Question
from orchestrator.types import Task
from tests.support import ROOT
from tests.tasks.support import assert_tasks_check_passes

TASK = Task("task", "echo", "all", "Say 7.", 7)


class EchoEnvironment(Environment):
    name = "echo"
    train = (TASK,)

    def start(self, task):
        return Question(task.goal, lambda value: float(value == task.data), tools={"look": str})

    def reference(self, task):
        return Answer(task.data, calls=[("look", ["up"])])


class EchoFamily(EchoEnvironment, Family):
    pass


def test_check_needs_only_the_environment_role():
    assert [result.is_valid for result in check_family(EchoEnvironment())] == [True]


def test_family_requires_only_start_and_reference():
    assert Family.__abstractmethods__ == {"start", "reference"}


def test_default_lesson_is_a_training_task_without_cards():
    assert EchoFamily().lesson(random.Random(0)) == (TASK, ())


def test_default_teacher_replays_one_reference_call_per_step():
    script = EchoFamily().teacher(TASK)
    assert "look('up')" in script(["prompt"], None)
    assert "finish(7)" in script(["prompt", "reply", "output"], None)


def test_default_answer_format_reads_its_solution():
    family = EchoFamily()
    assert family.answer_in(family.solution(TASK)) == "7"


def test_family_has_no_skill_writer_by_default():
    assert EchoFamily().writer is None


@validate_call
def take_integer(value: int):
    return value


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda: take_integer(None), "bad argument 0: Input should be a valid integer"),
        (lambda: TypeAdapter(int).validate_python(None), "bad argument : Input should be a valid integer"),
        (lambda: {}["key"], "KeyError: 'key'"),
    ],
    ids=["invalid argument", "no location", "other exception"],
)
def test_error_on_policy_input_keeps_the_text_that_policies_are_trained_on(call, expected):
    with pytest.raises(ToolError) as raised, attribute_errors_to_policy():
        call()
    assert str(raised.value) == expected


def test_error_without_policy_input_is_an_outage():
    with pytest.raises(Outage, match="KeyError"), attribute_errors_to_task():
        raise KeyError("key")


def test_example_family_passes_tasks_check():
    assert_tasks_check_passes(f"tasks.family={ROOT}/examples/locks.py:Locks", task_count=30)
