"""SFT of a tiny real model on traces from a teacher, an evaluation or a file, and commands on the resulting run."""

import json
import shutil
from collections import Counter
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file, save_file

from orchestrator import api
from orchestrator.agent.prompts import Prompts
from orchestrator.config import Limits
from orchestrator.errors import Outage, UsageError
from orchestrator.overrides.composition import compose_config
from orchestrator.tasks.pool import load_task_pool
from orchestrator.warm_start.traces import IGNORED_LABEL, read_traces, tokenize_traces
from tests.mock_endpoints import create_completion_body, serve_mock_endpoint
from tests.support import get_test_renderer, get_test_tokenizer, make_reference_model, run_cli, write_jsonl_rows

pytestmark = pytest.mark.xdist_group("warm_start")
TASK_ROWS = [{"question": f"What is {number} minus {number - 7}?", "answer": 7} for number in range(10, 30)]
SMALL_RUN_OVERRIDES = [
    *("recipe=rao", "cycles=1", "rollout.groups=2", "rollout.trees=2", "rollout.refills=0", "wandb.mode=disabled"),
    *("limits.steps=1", "limits.reply_tokens=40", "rollout.instructions=Go.", "model.lora_rank=0"),
    *("warm_start.steps=60", "warm_start.batch=2", "warm_start.lr=2e-2"),
]


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("warm_start")
    make_reference_model().save_pretrained(directory / "base")
    get_test_tokenizer().save_pretrained(directory / "base")
    write_jsonl_rows(directory / "tasks.jsonl", *TASK_ROWS)
    return directory


def get_task_overrides(input_directory):
    return ["tasks=math", f"tasks.path={input_directory}/tasks.jsonl"]


def run_training(input_directory, run_directory, *overrides):
    model = f"model={input_directory}/base"
    return run_cli(
        "train",
        model,
        *get_task_overrides(input_directory),
        *SMALL_RUN_OVERRIDES,
        f"run_dir={run_directory}",
        *overrides,
    )


def serve_teacher(goals, max_requests=None):
    def handle_request(path, body, headers):
        if max_requests is not None and len(goals) >= max_requests:
            return 401
        goals.append(body["messages"][1]["content"])
        return create_completion_body("<think>Hm.</think>```python\nfinish(7)\n```\nThat is all.")

    return serve_mock_endpoint(handle_request)


def get_teacher_overrides(url):
    return [f"warm_start.teacher.url={url}", "warm_start.teacher.model=teacher", "warm_start.trees=12"]


@pytest.fixture(scope="module")
def teacher_run(input_directory):
    goals = []
    with serve_teacher(goals) as url:
        stdout = run_training(input_directory, input_directory / "run", *get_teacher_overrides(url))
    return SimpleNamespace(directory=input_directory / "run", goals=goals, stdout=stdout)


def load_math_pool(input_directory):
    return load_task_pool(compose_config(get_task_overrides(input_directory)).tasks, 0)


def test_summary_has_base_warm_start_and_final_scores(teacher_run):
    scores = json.loads((teacher_run.directory / "summary.json").read_text())["scores"]
    assert [scores[name]["success"] for name in ("base", "warm_start", "final")] == [0, 1, 1]
    assert "base model  0.00 (0.00 to 0.49) on 4 tasks" in teacher_run.stdout


def test_teacher_receives_only_distinct_training_tasks(input_directory, teacher_run):
    goals = teacher_run.goals
    assert len(set(goals)) == len(goals) == 12
    assert not set(goals) & {task.goal for task in load_math_pool(input_directory).heldout}


def test_finished_warm_start_resumes_without_its_teacher(input_directory, teacher_run, tmp_path):
    run_directory = shutil.copytree(teacher_run.directory, tmp_path / "run")
    with serve_teacher([], max_requests=0) as url:
        assert "Resuming" in run_training(input_directory, run_directory, *get_teacher_overrides(url))


def test_interrupted_collection_does_not_repeat_teacher_requests(input_directory, tmp_path, monkeypatch):
    monkeypatch.setattr("orchestrator.serving.evaluation_rollouts._MAX_CHUNK_TREES", 4)
    goals = []
    with serve_teacher(goals, max_requests=4) as url, pytest.raises(Outage, match=r"warm_start\.teacher: status 401"):
        run_training(input_directory, tmp_path, *get_teacher_overrides(url))
    with serve_teacher(goals) as url:
        run_training(input_directory, tmp_path, *get_teacher_overrides(url), "warm_start.steps=1", "cycles=0")
    assert len(set(goals)) == len(goals) == 12


def test_evaluation_rejects_sft_tasks_for_checkpoint_export_and_weights(teacher_run, tmp_path):
    run_directory = teacher_run.directory
    trained_tasks = write_jsonl_rows(tmp_path / "trained.jsonl", {"question": teacher_run.goals[0], "answer": 7})
    targets = [
        f"run_dir={run_directory}/checkpoints/cycle-000000",
        f"run_dir={api.export(run_directory, tmp_path / 'agent')}",
        f"model={run_directory}/warm_start",
    ]
    for target in targets:
        with pytest.raises(UsageError, match="was trained on 1 of these tasks"):
            api.evaluate([target, "tasks=math", f"tasks.path={trained_tasks}"])


@pytest.fixture(scope="module")
def evaluation_traces(input_directory):
    """Return the traces of an evaluation in which the root delegates, and the child's first cell raises."""
    output_directory = input_directory / "evaluation"

    def handle_request(path, body, headers):
        goal = body["messages"][1]["content"]
        if goal == "child":
            return create_completion_body("Answer: 7" if len(body["messages"]) > 2 else "```python\n1 / 0\n```")
        return create_completion_body(
            "Answer: 8" if "15" in goal else "```python\nfinish(await launch_subagent('child'))\n```"
        )

    with serve_mock_endpoint(handle_request) as url:
        api.evaluate(
            [
                *get_task_overrides(input_directory),
                f"eval.api.url={url}",
                "eval.api.model=m",
                f"eval.out={output_directory}",
            ]
        )
    skipped = Counter()
    traces = list(read_traces(output_directory, load_math_pool(input_directory), Prompts(), skipped))
    return traces, skipped


def test_evaluation_traces_are_the_successful_nodes_of_training_tasks(input_directory, evaluation_traces):
    traces, skipped = evaluation_traces
    training_tasks = load_math_pool(input_directory).families["math"].train
    solved_goals = {task.goal for task in training_tasks if "15" not in task.goal}

    assert {trace.turns[0] for trace in traces} == {"child", *solved_goals}
    assert skipped["of held-out tasks"]


def test_step_that_raised_stays_in_context_without_labels(evaluation_traces):
    traces, _ = evaluation_traces
    child = next(trace for trace in traces if trace.turns[0] == "child")

    ((_, sample),) = tokenize_traces([child], get_test_renderer(), lambda family: "", Limits(), Counter())

    trained_tokens = [label for label in sample.labels if label != IGNORED_LABEL]
    assert trained_tokens == [*get_test_renderer().encode("Answer: 7"), get_test_renderer().end_of_turn_token]
    assert "Output:\nZeroDivisionError" in get_test_renderer().decode(sample.input_ids)


def test_chat_file_trains_the_model_without_heldout_chats(input_directory, tmp_path):
    reply = {"role": "assistant", "content": "Answer: 7"}
    chats = [{"messages": [{"role": "user", "content": row["question"]}, reply]} for row in TASK_ROWS]
    stdout = run_training(
        input_directory, tmp_path / "run", f"warm_start.path={write_jsonl_rows(tmp_path / 'chats.jsonl', *chats)}"
    )
    assert "trains on 16 traces (skipped: 4 of held-out tasks)" in stdout
    assert "warm start  1.00" in stdout


@pytest.mark.parametrize(
    ("row", "message"),
    [({"text": "x"}, "row 1: messages"), ({"messages": [{"role": "user", "content": "x"}]}, "an assistant message")],
)
def test_invalid_chat_row_is_rejected_with_its_row_number(input_directory, tmp_path, row, message):
    with pytest.raises(UsageError, match=message):
        run_training(
            input_directory, tmp_path / "run", f"warm_start.path={write_jsonl_rows(tmp_path / 'chats.jsonl', row)}"
        )


def test_new_default_prompt_changes_neither_run_nor_export(teacher_run, tmp_path, monkeypatch):
    run_directory = teacher_run.directory
    expected_tokens = api.solve("What is 9 minus 2?", run_directory).tree.nodes[0].tokens
    agent_directory = api.export(run_directory, tmp_path / "agent")
    monkeypatch.setattr("orchestrator.tasks.math.Math.tool_guide", "Another guide.")
    for directory in (run_directory, agent_directory):
        assert api.solve("What is 9 minus 2?", directory).tree.nodes[0].tokens == expected_tokens


def test_show_filters_trees_by_cycle(teacher_run):
    stdout = run_cli("show", teacher_run.directory, "--cycle", 0, "--count", 99)
    assert stdout.count("(cycle 0, held-out") == stdout.count("Task ") == 4
    assert "finish(7)" in stdout


def test_run_without_successes_prints_failure_causes(input_directory, tmp_path):
    stdout = run_training(input_directory, tmp_path)
    assert "Nothing succeeded. Causes of the 12 failed nodes: truncated" in stdout
    assert "Raise limits.reply_tokens" in stdout


def test_export_uses_the_last_checkpoint_by_default(teacher_run, tmp_path):
    assert "checkpoint of cycle 1," in run_cli("export", teacher_run.directory, tmp_path / "last")


def test_export_uses_the_best_checkpoint_on_request(teacher_run, tmp_path):
    assert "checkpoint of cycle 0," in run_cli("export", teacher_run.directory, tmp_path / "best", "--best")


def test_exported_weights_have_the_file_mode_of_other_files(teacher_run, tmp_path):
    directory = api.export(run_dir=teacher_run.directory, out=tmp_path / "agent")
    assert (directory / "model.safetensors").stat().st_mode == (directory / "agent.json").stat().st_mode


def test_report_overwrites_an_earlier_report(teacher_run, tmp_path):
    for _ in range(2):
        run_cli("report", teacher_run.directory, "--out", tmp_path / "report.html")


def test_report_does_not_overwrite_another_file(teacher_run, tmp_path):
    (tmp_path / "thesis.html").write_text("user content")
    with pytest.raises(UsageError, match="not an earlier report"):
        run_cli("report", teacher_run.directory, "--out", tmp_path / "thesis.html")
    assert (tmp_path / "thesis.html").read_text() == "user content"


def test_run_from_a_lora_checkpoint_exports_the_merged_adapter(input_directory, tmp_path):
    lora = "model.lora_rank=2", "cycles=0"
    run_training(input_directory, tmp_path / "first", *lora)
    checkpoint = tmp_path / "first/checkpoints/cycle-000000"
    adapter_file = checkpoint / "adapter_model.safetensors"
    save_file({name: weight + 0.1 for name, weight in load_file(adapter_file).items()}, adapter_file)
    run_training(input_directory, tmp_path / "second", *lora, f"model.name={checkpoint}")

    first, second = (api.export(tmp_path / name, tmp_path / f"{name}_agent") for name in ("first", "second"))
    weights = [
        (directory / "model.safetensors").read_bytes() for directory in (first, second, input_directory / "base")
    ]
    assert weights[0] == weights[1] != weights[2]
