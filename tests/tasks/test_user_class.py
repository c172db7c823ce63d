import pytest

from orchestrator.agent.prompts import Prompts
from orchestrator.config import Config, SourceConfig, TasksConfig
from orchestrator.errors import UsageError
from orchestrator.inference.worker_pool import WorkerPool
from orchestrator.reporting.terminal import Terminal
from orchestrator.tasks.factory import load_family
from orchestrator.tasks.pool import load_task_pool
from orchestrator.tasks.user_class import UserClassFamily
from orchestrator.warm_start.inputs import WarmStartInputs
from orchestrator.warm_start.scripted import run_scripted_policy
from tests.support import ROOT, get_root_outputs, get_test_renderer
from tests.tasks.support import run_task_cells

STOCKROOM = f"{ROOT}/examples/stockroom.py:Stockroom"


@pytest.fixture(scope="module")
def stockroom_family():
    return load_family(SourceConfig(STOCKROOM), 0)


@pytest.fixture
def closed_instances():
    return []


@pytest.fixture
def async_family(closed_instances):
    class AsyncEnvironment:
        @staticmethod
        def tasks():
            yield {"number": 1}

        def __init__(self, number: int):
            self.goal = "Go."
            self.context = {"number": number}

        async def fetch_numbers(self) -> set[int]:
            return {1}

        def score(self, answer):
            if answer != [1, 1]:
                raise KeyError(answer)
            return True

        def close(self):
            closed_instances.append(self)

    return UserClassFamily("async_environment", AsyncEnvironment, SourceConfig())


def load_stockroom_csv(directory, text):
    path = directory / "rows.csv"
    path.write_text(text)
    return load_family(SourceConfig(STOCKROOM, str(path)), 0)


@pytest.mark.parametrize(
    ("code", "expected"),
    [("count([])", "bad argument"), ("count('cats')", "there are only bolts"), ("solution()", "NameError")],
    ids=["wrong argument type", "ValueError in the tool", "solution is not a tool"],
)
def test_failed_call_shows_its_cause_in_the_cell(sandbox, stockroom_family, code, expected):
    assert expected in get_root_outputs(run_task_cells(sandbox, stockroom_family, code))[0]


def test_answer_is_coerced_to_the_annotated_type(sandbox, stockroom_family):
    item = stockroom_family.train[0].data["item"]
    assert run_task_cells(sandbox, stockroom_family, f"finish(str(count(item={item!r})))").success == 1


def test_answer_of_the_wrong_type_scores_zero(sandbox, stockroom_family):
    assert run_task_cells(sandbox, stockroom_family, "finish('many')").success == 0


def test_tool_guide_holds_docstrings_and_signatures(stockroom_family):
    assert (
        stockroom_family.tool_guide == "Finish with a number.\ncount(item: str) -> int: How many there are of an item."
    )


def test_reference_records_the_tool_calls_of_solution(stockroom_family):
    task = stockroom_family.train[0]
    assert stockroom_family.reference(task).calls == [("count", [task.data["item"]])]


def test_warm_start_replays_the_right_solution_for_tasks_with_equal_goals(sandbox):
    pool = load_task_pool(TasksConfig(STOCKROOM), 0)
    inputs = WarmStartInputs(Config(), pool, Prompts(), sandbox, WorkerPool(), Terminal())
    nodes, _ = run_scripted_policy(inputs, get_test_renderer(), Config().limits, 30)
    assert len({node.goal for node in nodes}) <= 6
    assert [node.success for node in nodes] == [1] * 30


def test_columns_become_constructor_arguments(tmp_path):
    (task,) = load_stockroom_csv(tmp_path, 'Item,Stock,Level\nnuts,"{""nuts"": ""3""}",Easy\n').train
    assert (task.goal, task.level) == ("How many nuts are in stock?", "easy")


def test_error_names_a_missing_column(tmp_path):
    with pytest.raises(UsageError, match="row 2: it has no stock; it has item"):
        load_stockroom_csv(tmp_path, "item\nnuts\n")


def test_cell_reads_an_async_tool_and_the_context(sandbox, async_family):
    assert run_task_cells(sandbox, async_family, "finish(fetch_numbers() + [context['number']])").success == 1


def test_exception_in_score_scores_zero(sandbox, async_family):
    assert run_task_cells(sandbox, async_family, "finish(0)").success == 0


@pytest.mark.parametrize("code", ["finish([1, 1])", "finish(0)"], ids=["score returns", "score raises"])
def test_instance_is_closed_after_parsing_and_after_a_rollout(sandbox, async_family, closed_instances, code):
    assert len(closed_instances) == 1
    run_task_cells(sandbox, async_family, code)
    assert len(closed_instances) == 2


@pytest.mark.parametrize(
    ("name", "cause"),
    [("chess", "not one of choice"), ("no.py:X", "cannot import no.py:X"), ("random.Random", "needs a method score")],
)
def test_invalid_family_is_rejected_with_its_cause(name, cause):
    with pytest.raises(UsageError, match=cause):
        load_family(SourceConfig(name), 0)
