import json
import re
import shutil

import pytest

from orchestrator import api
from orchestrator.agent.cells import cell
from orchestrator.errors import Outage, UsageError
from tests.mock_endpoints import create_completion_body, serve_mock_endpoint
from tests.support import FIXTURES, QUICK_RUN_OVERRIDES, run_cli, write_jsonl_rows

FAILING_GOAL = "4 + 4"


@pytest.fixture
def task_overrides(tmp_path):
    """Return the overrides that evaluate 20 sums, in the levels "even" and "odd"."""
    rows = [{"question": f"{i} + {i}", "answer": 2 * i, "level": "odd" if i % 2 else "even"} for i in range(20)]
    task_path = write_jsonl_rows(tmp_path / "sums.jsonl", *rows)
    return ["tasks=math", f"tasks.path={task_path}", f"eval.out={tmp_path}/out"]


def get_endpoint_overrides(url):
    return [f"eval.api.url={url}", "eval.api.model=m"]


class AdderEndpoint:
    """A mock policy that delegates if its prompt allows, and solves only the sums of the level "even"."""

    def __init__(self):
        self.requested_goals = []
        self.failing_goals = []

    def __call__(self, path, body, headers):
        system_prompt, goal = (message["content"] for message in body["messages"][:2])
        self.requested_goals.append(goal)
        if goal in self.failing_goals:
            return 400
        if "launch_subagent" in system_prompt and goal[0].isdigit():
            return create_completion_body(cell(f"finish(await launch_subagent('do {goal}'))") + " and more words")
        return create_completion_body(cell(f"finish(({goal.removeprefix('do ')}) // 4 * 4)"))


@pytest.fixture
def adder_endpoint():
    return AdderEndpoint()


@pytest.fixture
def adder_overrides(task_overrides, adder_endpoint):
    with serve_mock_endpoint(adder_endpoint) as url:
        yield [*task_overrides, *get_endpoint_overrides(url)]


@pytest.fixture
def single_agent_overrides(adder_overrides):
    return [*adder_overrides, "eval.agents=single"]


def test_endpoint_is_scored_by_agent_and_level(adder_overrides):
    rows = json.loads(run_cli("eval", *adder_overrides, "eval.agents=both", "--json"))
    columns = "agent", "level", "tasks", "success", "depth", "steps"
    assert [tuple(row[column] for column in columns) for row in rows] == [
        ("recursive", "odd", 10, 0, 1, 2),
        ("recursive", "even", 10, 1, 1, 2),
        ("recursive", "all", 20, 0.5, 1, 2),
        ("single", "odd", 10, 0, 0, 1),
        ("single", "even", 10, 1, 0, 1),
        ("single", "all", 20, 0.5, 0, 1),
    ]
    for row in rows:
        assert row["tokens"] > 0
        assert row["seconds"] > 0
        assert row["low"] <= row["success"] <= row["high"]


def test_table_shows_the_success_with_its_interval(single_agent_overrides):
    output = run_cli("eval", *single_agent_overrides)
    assert re.search(r"single +without +math +all +no +20 +0.50 \(0.30 to 0.70\)", output)


def test_unknown_trees_raise_an_outage_with_the_known_scores(single_agent_overrides, adder_endpoint):
    adder_endpoint.failing_goals.append(FAILING_GOAL)
    with pytest.raises(Outage, match=r"1 of 20 trees are unknown \(1 from eval.api: status 400") as error:
        api.evaluate(single_agent_overrides)
    total_row = error.value.summary["scores"][-1]
    assert (total_row["tasks"], total_row["unknown"], total_row["steps"]) == (19, 1, 1)


def test_same_command_retries_only_unknown_and_partially_written_results(
    single_agent_overrides, adder_endpoint, tmp_path
):
    adder_endpoint.failing_goals.append(FAILING_GOAL)
    for _ in range(2):
        with pytest.raises(Outage, match="status 400"):
            api.evaluate(single_agent_overrides)
    results_path = tmp_path / "out/results.jsonl"
    results_path.write_bytes(results_path.read_bytes()[:-9])
    adder_endpoint.failing_goals.clear()
    adder_endpoint.requested_goals.clear()

    assert api.evaluate(single_agent_overrides)["scores"][-1]["success"] == 0.5
    assert sorted(adder_endpoint.requested_goals) == ["19 + 19", FAILING_GOAL]


def test_directory_with_the_results_of_another_model_is_rejected(single_agent_overrides):
    api.evaluate([*single_agent_overrides, "tasks.heldout=1"])
    with pytest.raises(UsageError, match="holds the results of another model"):
        api.evaluate([*single_agent_overrides, "tasks.heldout=1", "eval.api.model=other"])


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [([], "no tasks to score"), (["tasks=demo"], "no model to score"), (["run_dir=nowhere"], "not a run's directory")],
)
def test_incomplete_command_names_what_is_missing(overrides, cause):
    with pytest.raises(UsageError, match=cause):
        api.evaluate(overrides)


def test_run_is_not_scored_on_its_training_tasks(tmp_path):
    overrides = "tasks=math", f"tasks.path={FIXTURES}/math.jsonl", *QUICK_RUN_OVERRIDES, "wandb.mode=disabled"
    run_cli("train", *overrides, f"run_dir={tmp_path}")
    copied_path = shutil.copy(FIXTURES / "math.jsonl", tmp_path / "copy.jsonl")
    with pytest.raises(UsageError, match=r"was trained on \d of these tasks"):
        run_cli("eval", f"run_dir={tmp_path}", f"tasks.path={copied_path}")


def test_experiment_supplies_the_tasks_and_the_limits(task_overrides):
    requested_max_tokens = []

    def handle_request(path, body, headers):
        requested_max_tokens.append(body["max_tokens"])
        return create_completion_body("Answer: 0")

    with serve_mock_endpoint(handle_request) as url:
        api.evaluate(["experiment=smollm2_math", *task_overrides[1:], *get_endpoint_overrides(url)])
    assert requested_max_tokens == [128] * 16


def test_reasoning_endpoint_is_retried_with_the_reasoning_budget(task_overrides):
    def handle_request(path, body, headers):
        if body["max_tokens"] > 512:
            return create_completion_body("Answer: 0")
        return {"choices": [{"finish_reason": "length", "message": {"content": None, "reasoning_content": "Hm"}}]}

    with serve_mock_endpoint(handle_request) as url:
        rows = api.evaluate([*task_overrides, *get_endpoint_overrides(url), "limits.steps=1"])["scores"]
    assert rows[-1]["success"] == 1 / 20


def test_seed_file_cards_are_shown_only_in_the_condition_with_skills(task_overrides, tmp_path):
    card = {"name": "zero", "when": "adding 10 and 10", "do": "Reply with nothing added.", "pitfall": ""}
    seed_path = tmp_path / "cards.json"
    seed_path.write_text(json.dumps([card | {"family": "math"}]))

    def handle_request(path, body, headers):
        return create_completion_body("Answer: 20" if "Skill zero" in body["messages"][1]["content"] else "Answer: -1")

    with serve_mock_endpoint(handle_request) as url:
        rows = api.evaluate([*task_overrides, *get_endpoint_overrides(url), f"skills.seed_file={seed_path}"])["scores"]
    assert {row["skills"]: row["success"] for row in rows if row["level"] == "all"} == {"with": 0.05, "without": 0}
