"""`r2orch show`, and the diagnosis of an evaluation in which nothing succeeds."""

import pytest

from orchestrator import api
from orchestrator.errors import UsageError
from orchestrator.reporting.failures import explain_failures
from orchestrator.storage import trees
from tests.mock_endpoints import create_completion_body, serve_mock_endpoint
from tests.support import make_group, make_tree, run_cli, write_jsonl_rows


def evaluate_replies(directory, get_reply):
    """Evaluate an endpoint that answers each goal with `get_reply(goal)`, and return the output directory."""

    def handle_request(path, body, headers):
        return create_completion_body(get_reply(body["messages"][1]["content"]))

    rows = [{"question": f"Give {word}.", "answer": 1} for word in ("alpha", "beta", "gamma")]
    tasks_path = write_jsonl_rows(directory / "tasks.jsonl", *rows)
    output_directory = directory / "out"
    with serve_mock_endpoint(handle_request) as url:
        eval_overrides = [f"eval.api.url={url}", "eval.api.model=m", f"eval.out={output_directory}"]
        api.evaluate(["tasks=math", f"tasks.path={tasks_path}", "limits.steps=2", *eval_overrides])
    return output_directory


@pytest.fixture(scope="module")
def evaluation_directory(tmp_path_factory):
    replies_by_goal = {
        "Give alpha.": "```python\nfinish(await launch_subagent('part'))\n```",
        "part": "Answer: 1",
        "Give beta.": "\x1b]0;title\x07[bold]Answer[/bold]\nAnswer: 2",
        "Give gamma.": "It’s γ.\nAnswer: 3",
    }
    return evaluate_replies(tmp_path_factory.mktemp("show"), replies_by_goal.__getitem__)


def test_show_indents_child_nodes(evaluation_directory):
    output = run_cli("show", evaluation_directory, "--outcome", "success")
    assert "\nroot: Give alpha.\n" in output
    assert "\n    root.0 finished with 1; success 1\n" in output


@pytest.mark.parametrize("task", ["tasks.jsonl:3", "GAMMA"])
def test_show_selects_a_task_by_id_or_goal(evaluation_directory, task):
    output = run_cli("show", evaluation_directory, "--task", task, "--count", 5)
    assert output.count("Task ") == 1
    assert "finished with 3; success 0 (wrong answer)" in output


def test_show_combines_the_task_and_outcome_filters(evaluation_directory):
    output = run_cli("show", evaluation_directory, "--task", "give", "--outcome", "failure", "--count", 5)
    assert output.count("Task ") == 2
    assert "alpha" not in output


def test_show_does_not_interpret_escape_sequences_or_markup(evaluation_directory):
    output = run_cli("show", evaluation_directory, "--task", "beta")
    assert "\x1b" not in output
    assert "[bold]Answer[/bold]" in output


@pytest.mark.parametrize(
    ("options", "expected_message"), [(["--outcome", "unknown"], "no tree"), (["--cycle", 1], "applies to a run")]
)
def test_show_rejects_filters_that_match_nothing(evaluation_directory, options, expected_message):
    with pytest.raises(UsageError, match=expected_message):
        run_cli("show", evaluation_directory, *options)


def test_show_omits_an_outage_that_was_retried(tmp_path):
    (tmp_path / "trees").mkdir()
    outage_group = make_group(make_tree(None, outage="sandbox: it exited"))
    trees.save_groups(tmp_path / "trees/test-000000.parquet", 0, [outage_group], 0.0)
    trees.save_groups(tmp_path / "trees/test-000001.parquet", 0, [make_group(make_tree(1))], 0.0)
    with pytest.raises(UsageError, match="no tree"):
        run_cli("show", tmp_path, "--outcome", "unknown")


@pytest.mark.parametrize("options", [[], ["--task", "alpha"]])
def test_show_names_a_corrupt_tree_file(tmp_path, options):
    (tmp_path / "trees").mkdir()
    (tmp_path / "trees/test-000000.parquet").write_text("This is not Parquet.")
    with pytest.raises(UsageError, match=r"cannot read .*test-000000\.parquet"):
        run_cli("show", tmp_path, *options)


@pytest.mark.parametrize(
    ("reply", "expected_cause", "expected_advice"),
    [
        ("It is one.", "no cell (3)", "warm_start.teacher.url"),
        ("```python\nimport scipy\n```", "ModuleNotFoundError (3)", "sandbox.packages"),
        ("```python\nprint('a')\nanswer\n```", "NameError (3)", "rollout.instructions"),
        ("```python\nprint(1)\n```", "no finish (3)", "limits.steps"),
        ("Answer: 2", "wrong answer (3)", "tasks check"),
    ],
)
def test_diagnosis_names_the_main_cause_with_a_reply_and_advice(tmp_path, reply, expected_cause, expected_advice):
    explanation = explain_failures(evaluate_replies(tmp_path, lambda goal: reply))
    assert expected_cause in explanation
    assert expected_advice in explanation
    assert reply.splitlines()[-1] in explanation
