import pytest

from orchestrator.config import SourceConfig
from orchestrator.errors import UsageError
from orchestrator.tasks.check import check_family
from orchestrator.tasks.safes import Safes


@pytest.fixture(scope="module", params=[1, 3], ids=["one word", "three words"])
def safes_family(request):
    return Safes(SourceConfig(options={"words": request.param}), 0)


def test_all_tasks_pass_the_check(safes_family):
    assert all(result.is_valid for result in check_family(safes_family))


def test_each_colour_has_a_distinct_code(safes_family):
    assert len(set(safes_family.codes.values())) == 12


def test_no_goal_is_in_both_splits(safes_family):
    assert {task.goal for task in safes_family.train}.isdisjoint(task.goal for task in safes_family.heldout)


def test_revealed_code_fails_on_the_second_attempt(safes_family):
    safe = safes_family.start(safes_family.train[0])
    revealed_code = safe.dial("guess").replace(" opens with", "")
    safe.dial(revealed_code)
    assert safe.score(None) == 0


def test_error_names_an_unknown_option():
    with pytest.raises(UsageError, match=r"tasks\.options\.colors"):
        Safes(SourceConfig(options={"colors": 3}), 0)
