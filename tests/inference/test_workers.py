"""Workers, judges and inherited histories."""

import asyncio
import time
from dataclasses import replace

import pytest

from orchestrator.agent.cells import cell
from orchestrator.algorithms.advantages import compute_rewards
from orchestrator.builders.workers import build_scorer, build_worker, build_worker_pool
from orchestrator.config import Config, ScoringConfig, SourceConfig, WorkerConfig
from orchestrator.errors import FatalError, UsageError
from orchestrator.inference.scripted_sampler import ScriptedSampler
from orchestrator.tasks.qa import Qa
from skills.cards import Card
from skills.retrieval import SkillSnapshot
from tests.mock_endpoints import create_completion_body, serve_mock_endpoint
from tests.support import (
    FIXTURES,
    get_root_outputs,
    get_test_renderer,
    get_test_tokenizer,
    make_agent,
    make_reference_model,
    make_rollout_request,
)


def make_agent_with_workers(sandbox, workers, **limits):
    return replace(make_agent(sandbox, **limits), worker_pool=build_worker_pool(Config(workers=workers)))


def make_agent_with_judge(sandbox, scoring, family=None):
    return replace(make_agent(sandbox, family), scorer=build_scorer(Config(scoring=scoring)))


def run_cells_with_workers(sandbox, url, *cells, **limits):
    workers = {"cheap": WorkerConfig("small", url, about="Quick."), "costly": WorkerConfig("big", url, cost=2.0)}
    return make_agent_with_workers(sandbox, workers, **limits).roll_out([make_rollout_request(*cells)])[0]


@pytest.fixture(scope="module")
def tree_with_worker_calls(sandbox):
    def echo_model_and_prompt(path, body, headers):
        return create_completion_body(f"{body['model']}: {body['messages'][0]['content']}", total_tokens=100)

    child_goal = "finish(ask('costly', 'x'))"
    cells = ["ask('cheap', 'hi')", "ask('nobody', '')", f"finish(await launch_subagent({child_goal!r}))"]
    with serve_mock_endpoint(echo_model_and_prompt) as url:
        return run_cells_with_workers(sandbox, url, *cells)


def test_ask_returns_the_reply_of_the_named_worker(tree_with_worker_calls):
    assert get_root_outputs(tree_with_worker_calls)[0] == "small: hi"
    assert tree_with_worker_calls.nodes[0].value == "big: x"


def test_ask_rejects_an_unknown_worker(tree_with_worker_calls):
    assert "no worker named" in get_root_outputs(tree_with_worker_calls)[1]


def test_worker_cost_reduces_the_reward_of_the_caller_and_its_ancestors(tree_with_worker_calls):
    assert [reward for _, reward in compute_rewards(tree_with_worker_calls, 0)] == pytest.approx([0.8, 0.8])


def test_system_prompt_describes_the_workers(tree_with_worker_calls):
    assert "'cheap': Quick." in get_test_renderer().decode(tree_with_worker_calls.nodes[0].tokens)


def test_worker_tokens_count_against_the_tree_limit(sandbox):
    paths = []
    with serve_mock_endpoint(lambda path, *_: paths.append(path) or create_completion_body("", 400)) as url:
        tree = run_cells_with_workers(sandbox, url, "while True: ask('cheap', '')", tree_tokens=1000)
    assert len(paths) == 3
    assert tree.success == 0


def test_unreachable_worker_is_an_outage(sandbox, monkeypatch):
    monkeypatch.setattr("openai._base_client.INITIAL_RETRY_DELAY", 0.001)
    with serve_mock_endpoint(lambda *_: None) as closed_url:
        pass
    tree = run_cells_with_workers(sandbox, closed_url, "ask('cheap', '')")
    assert tree.outage.startswith("workers.cheap: cannot connect")


def test_worker_without_key_variable_sends_no_authorization():
    with serve_mock_endpoint(lambda path, body, headers: create_completion_body(" ".join(headers))) as url:
        worker = build_worker(WorkerConfig("m", url), "workers.w", Config())
        header_names = asyncio.run(worker.answer_prompt("")).text.split()
    assert "Content-Type" in header_names
    assert "Authorization" not in header_names


def test_unset_key_variable_is_a_usage_error():
    with serve_mock_endpoint(lambda *_: None) as url, pytest.raises(UsageError, match="SOME_KEY is not set"):
        build_worker(WorkerConfig("m", url, key_variable="SOME_KEY"), "workers.w", Config())


def test_retried_request_carries_the_api_key(monkeypatch):
    monkeypatch.setenv("SOME_KEY", "k")
    error_statuses = iter([429])

    def echo_authorization(path, body, headers):
        return next(error_statuses, create_completion_body(headers["Authorization"]))

    with serve_mock_endpoint(echo_authorization) as url:
        worker = build_worker(WorkerConfig("m", url, key_variable="SOME_KEY"), "workers.w", Config())
        assert asyncio.run(worker.answer_prompt("")).text == "Bearer k"


def test_local_worker_replies_do_not_depend_on_batching(sandbox, tmp_path):
    make_reference_model().save_pretrained(tmp_path)
    get_test_tokenizer().save_pretrained(tmp_path)
    agent = make_agent_with_workers(sandbox, {"w": WorkerConfig(str(tmp_path), reply_tokens=5)})
    requests = [make_rollout_request(f"finish(ask('w', {prompt!r}))") for prompt in ("hello", "world", "value")]
    batched_replies = [tree.nodes[0].value for tree in agent.roll_out(requests)]
    assert batched_replies == [agent.roll_out([request])[0].nodes[0].value for request in requests]
    assert len(set(batched_replies)) > 1


@pytest.mark.parametrize(("source", "expected"), [("exact", [0, 1, 1]), ("root", [0, 0, 0]), ("judge", [0, 1, 0])])
def test_scoring_children_selects_the_source_of_child_success(sandbox, source, expected):
    def judge_child(path, body, headers):
        is_good = "good" in body["messages"][0]["content"]
        return create_completion_body("Verdict: no? Hm. **Verdict: Yes**" if is_good else "verdict: no")

    code = "await launch_subagent('finish(\"good\")')\nawait launch_subagent('finish(\"bad\")')\nfinish(False)"
    with serve_mock_endpoint(judge_child) as url:
        agent = make_agent_with_judge(sandbox, ScoringConfig(children=source, judge=WorkerConfig("m", url)))
        (tree,) = agent.roll_out([make_rollout_request(code)])
    assert [node.success for node in tree.nodes] == expected


@pytest.mark.parametrize(("judge_reply", "expected"), [("Verdict: yes", 1), ("Verdict: no", 0), ("Who knows", None)])
def test_judge_compares_an_inexact_root_answer_with_the_gold_answer(sandbox, judge_reply, expected):
    family = Qa(SourceConfig(path=str(FIXTURES / "qa.jsonl"), heldout=0), 0)
    family.script = lambda messages, rng: "<python>finish('in the city of Leeds')</python>"
    bodies = []
    with serve_mock_endpoint(lambda path, body, _: bodies.append(body) or create_completion_body(judge_reply)) as url:
        agent = make_agent_with_judge(sandbox, ScoringConfig(roots="judge", judge=WorkerConfig("m", url)), family)
        (tree,) = agent.roll_out([replace(make_rollout_request(), task=family.train[0])])
    assert tree.success == expected
    assert '"gold answer": "Leeds"' in bodies[0]["messages"][0]["content"]


def test_stalled_judge_raises_a_fatal_error_that_names_it(sandbox, monkeypatch):
    monkeypatch.setattr("openai._base_client.INITIAL_RETRY_DELAY", 0.001)
    with serve_mock_endpoint(lambda *_: time.sleep(0.3)) as url:
        agent = make_agent_with_judge(sandbox, ScoringConfig("judge", judge=WorkerConfig("m", url, seconds=0.05)))
        with pytest.raises(FatalError, match=r"scoring\.judge has stalled"):
            agent.roll_out([make_rollout_request("await launch_subagent('finish(1)')")])


@pytest.fixture(scope="module")
def parent_and_inheriting_child(sandbox):
    cells = (
        "secret = 1",
        "finish(await launch_subagent('child goal', inherit=True))",
        "finish(str('secret' in globals()))",
    )
    sampler = ScriptedSampler(lambda messages, rng: cell(cells[len(messages) // 2]), get_test_renderer())
    snapshot = SkillSnapshot([Card("tip", "secret", "Do.", "", "playground")])
    (tree,) = make_agent(sandbox, sampler=sampler).roll_out([make_rollout_request("secret", snapshot=snapshot)])
    return tree.nodes


def test_inheriting_child_continues_the_tokens_of_its_parent(parent_and_inheriting_child):
    parent, child = parent_and_inheriting_child
    assert child.tokens[: len(parent.tokens)] == parent.tokens
    assert len(child.steps) == 1
    assert "child goal" in get_test_renderer().decode(child.tokens[len(parent.tokens) : child.steps[0].start])


def test_inheriting_child_keeps_the_skills_of_its_parent(parent_and_inheriting_child):
    parent, child = parent_and_inheriting_child
    assert (child.skills, child.skill_span) == (("tip",), parent.skill_span)


def test_inheriting_child_gets_no_variables_of_its_parent(parent_and_inheriting_child):
    _, child = parent_and_inheriting_child
    assert child.value == "False"
