"""A run whose policy is an endpoint: it writes and tests skills, and has no weights."""

import json
import re
import sys
from types import SimpleNamespace

import pytest

from orchestrator.api import evaluate, export, solve
from orchestrator.errors import Outage, UsageError
from orchestrator.launcher.job import run_job
from orchestrator.overrides.applicable import require_applicable
from orchestrator.overrides.composition import compose_config
from orchestrator.storage.run_identity import get_default_run_path
from tests.mock_endpoints import create_completion_body, serve_mock_endpoint
from tests.support import read_metric_rows, run_cli, run_subprocess

API_KEY = "sk-secret-of-the-policy"
RULE_PATTERN = re.compile(r"(\w+) opens with (\w+)")
CYCLE_COUNT = 4


def create_reply(body):
    """As the writer, copy the rule from the failure. As the policy, follow the card, or else dial a wrong code."""
    prompt = body["messages"][-1]["content"]
    rule = RULE_PATTERN.search(prompt)
    if "response_format" in body:
        return json.dumps({"name": f"{rule[1]} code", "when": rule[1], "fact": rule[0], "do": "Dial it."})
    code = f"{rule[1]} {rule[2]}" if rule else "é?"
    return f"```python\nfinish(print(dial({code!r})))\n```"


def build_overrides(url, run_dir, *extra_overrides):
    return [
        *(f"model.api.url={url}", "model.api.model=m", "model.api.key_variable=POLICY_KEY", f"run_dir={run_dir}"),
        *("tasks=safes", "tasks.options.colours=2", "tasks.options.words=1", "tasks.heldout=4", "skills.alpha=0.5"),
        *("rollout.groups=3", "rollout.trees=2", f"cycles={CYCLE_COUNT}", "eval_every=2", "wandb.mode=disabled"),
        *extra_overrides,
    ]


def run_training(*arguments):
    return run_job(compose_config(build_overrides(*arguments)))


def read_untimed_metrics(run_dir):
    rows = read_metric_rows(run_dir)
    return [{key: value for key, value in row.items() if not key.startswith("seconds/")} for row in rows]


@pytest.fixture(scope="module")
def endpoint():
    requests = []

    def handle_request(path, body, headers):
        requests.append(SimpleNamespace(body=body, headers=headers))
        return create_completion_body(create_reply(body)) if body["model"] == "m" else 404

    with pytest.MonkeyPatch.context() as monkeypatch, serve_mock_endpoint(handle_request) as url:
        monkeypatch.setenv("POLICY_KEY", API_KEY)
        yield SimpleNamespace(url=url, requests=requests)


@pytest.fixture(scope="module")
def run(endpoint, tmp_path_factory):
    """Train with the settings that would refill groups and stop a run with weights as idle."""
    run_dir = tmp_path_factory.mktemp("endpoint_run")
    endpoint.requests.clear()
    score = run_training(endpoint.url, run_dir, "rollout.refills=2", "rollout.max_idle=1")
    summary = json.loads((run_dir / "summary.json").read_text())
    return SimpleNamespace(path=run_dir, score=score, summary=summary, requests=list(endpoint.requests))


@pytest.fixture(scope="module")
def agent_path(run, tmp_path_factory):
    return export(run.path, tmp_path_factory.mktemp("agent"), best=True)


def test_cards_of_the_endpoint_are_admitted_and_raise_heldout_success(run):
    assert run.summary["skills"]["admitted"] >= 1
    assert run.summary["zero_skill_success"]["last"] == 0
    assert run.summary["with_skills"]["success"] == run.score == 1


def test_writer_reads_the_tool_guide(run):
    writer_request = next(request for request in run.requests if "response_format" in request.body)
    assert 'Call dial("colour code").' in writer_request.body["messages"][0]["content"]


def test_run_is_neither_refilled_nor_idle(run):
    assert (run.summary["cycles"], run.summary["rollouts"]) == (CYCLE_COUNT, CYCLE_COUNT * 3 * 2)


def test_zero_skill_condition_is_evaluated_once(run):
    policy_requests = [request for request in run.requests if "response_format" not in request.body]
    assert sum(request.body["temperature"] == 0 for request in policy_requests) == 4 + 2 * 4


def test_key_is_sent_with_every_request_and_never_stored(run, agent_path):
    assert {request.headers["Authorization"] for request in run.requests} == {f"Bearer {API_KEY}"}
    files = [path for directory in (run.path, agent_path) for path in directory.rglob("*") if path.is_file()]
    assert not [path for path in files if API_KEY.encode() in path.read_bytes()]


def test_resumed_run_equals_an_uninterrupted_one_at_another_url(endpoint, run, tmp_path):
    run_training(endpoint.url, tmp_path, "cycles=2")
    run_training(f"{endpoint.url}/v2", tmp_path)
    assert read_untimed_metrics(tmp_path) == read_untimed_metrics(run.path)


def test_training_does_not_import_torch(endpoint, tmp_path):
    code = (
        "import sys; from orchestrator.launcher.hydra_app import launch_training; launch_training(sys.argv[1:]); "
        "assert 'torch' not in sys.modules"
    )
    process = run_subprocess(sys.executable, "-c", code, *build_overrides(endpoint.url, tmp_path, "stop_at=0.5"))
    assert "Done: 2 cycles" in process.stdout


def test_unknown_model_fails_before_the_first_checkpoint(endpoint, tmp_path):
    with pytest.raises(Outage, match=r"model\.api: status 404"):
        run_training(endpoint.url, tmp_path, "model.api.model=typo")
    assert not (tmp_path / "checkpoints").exists()


def test_eval_scores_the_endpoint_with_and_without_the_library(run):
    rows = evaluate([f"run_dir={run.path}"])["scores"]
    assert {row["skills"]: row["success"] for row in rows} == {"without": 0, "with": 1}


def test_solve_uses_the_exported_cards(agent_path):
    assert solve("red safe 7", agent_path).tree.nodes[0].steps[0].output == "open"


def test_export_cannot_be_used_as_weights(agent_path):
    with pytest.raises(UsageError, match="has no weights"):
        evaluate([f"model.name={agent_path}", "tasks=safes"])


def test_report_shows_the_cards(run, tmp_path):
    run_cli("report", run.path, "--out", tmp_path / "report.html")
    assert "red-code" in (tmp_path / "report.html").read_text()


def test_only_the_endpoints_model_identifies_the_run():
    def get_path(url, model):
        return get_default_run_path(compose_config([f"model.api.url={url}", f"model.api.model={model}"]))

    assert get_path("http://a/v1", "m") == get_path("http://b/v1", "m") != get_path("http://a/v1", "other")


@pytest.mark.parametrize(
    "override", ["update.lr=1e-4", "warm_start.trees=8", "rollout.refills=1", "model.lora_rank=8", "model.api.cost=1"]
)
def test_setting_that_needs_weights_is_refused(override):
    with pytest.raises(UsageError, match="does not use the setting"):
        require_applicable("train", ["model.api.url=http://127.0.0.1/v1", override])


@pytest.mark.parametrize(("override", "message"), [("recipe=rao", "only skills"), ("model=smollm2", "conflicts")])
def test_preset_that_needs_weights_is_refused(endpoint, tmp_path, override, message):
    with pytest.raises(UsageError, match=message):
        run_training(endpoint.url, tmp_path, override)
