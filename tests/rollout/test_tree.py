import asyncio
import contextlib
import os

import pytest

from orchestrator.agent.cells import cell
from orchestrator.config import Limits, SandboxConfig
from orchestrator.errors import Outage
from orchestrator.inference.scripted_sampler import ScriptedSampler
from orchestrator.sandbox.factory import open_sandbox
from orchestrator.types import Arm, StopReason
from skills.cards import Card
from skills.retrieval import SkillSnapshot
from tests.support import (
    ScriptedFamily,
    get_root_outputs,
    get_test_renderer,
    make_agent,
    make_rollout_request,
    run_cells,
)


def make_sampler(script):
    return ScriptedSampler(script, get_test_renderer())


def delegate_recursively(messages, rng):
    return cell("finish(await launch_subagent('deeper'))" if len(messages) == 1 else "finish('leaf')")


def test_depth_ten_finishes_with_concurrency_one(sandbox):
    tree = run_cells(sandbox, "top", sampler=make_sampler(delegate_recursively), concurrency=1, max_depth=10)
    assert (tree.depth, tree.nodes[0].value) == (10, "leaf")
    assert "greatest depth" in tree.nodes[-1].steps[0].output


def test_max_depth_zero_gives_a_single_node(sandbox):
    assert len(run_cells(sandbox, "top", sampler=make_sampler(delegate_recursively), max_depth=0).nodes) == 1


def test_cell_cannot_raise_its_limits(sandbox):
    forged_message = (
        '{"kind": "wait", "launched": [{"id": 1, "goal": "1", "context": 0, "depth": -9}], "cancelled": []}'
    )
    tree = run_cells(
        sandbox,
        "max_depth = depth = limits = 99\nawait launch_subagent('1', max_depth=9)",
        f"import os\nos.write(3, b'{forged_message}\\n')\nos.read(3, 999)",
        "launch_subagent.__self__._exchange(kind='call', name='score', args=[1], kwargs={})",
        "1",
        max_depth=0,
        steps=4,
    )
    assert "greatest depth" in get_root_outputs(tree)[1]
    assert "no tool named" in get_root_outputs(tree)[2]
    assert (len(tree.nodes), tree.nodes[0].stop_reason) == (1, StopReason.STEP_LIMIT)


def test_large_gather_stops_at_the_node_limit(sandbox):
    code = "r = await asyncio.gather(*(launch_subagent('finish(1)') for _ in range(10000)), return_exceptions=True)"
    tree = run_cells(sandbox, f"{code}\nr.count(1), str(r[-1])", tree_nodes=20)
    assert get_root_outputs(tree)[0] == "(19, 'launch_subagent: the tree has used its 20 nodes')"
    assert len(tree.nodes) == 20


def test_cancelling_a_child_aborts_its_descendants(sandbox):
    grandchild_goal = "\n---\n".join(["1"] * 20)
    child_goal = f"await launch_subagent({grandchild_goal!r})"
    tree = run_cells(
        sandbox,
        f"slow = asyncio.ensure_future(launch_subagent({child_goal!r}))\nawait asyncio.sleep(0)\n"
        "await launch_subagent('1\\n---\\n2')\nslow.cancel()\nawait launch_subagent('finish(1)')",
    )
    outcomes = {node.path: (node.stop_reason, node.success) for node in tree.nodes}
    assert outcomes[0,] == outcomes[0, 0] == (StopReason.ABORTED, None)
    assert outcomes[()] == outcomes[1,] == outcomes[2,] == (StopReason.FINISHED, 1)


def test_children_do_not_outlive_their_cell(sandbox):
    long_goal = "\n---\n".join(["note(1)"] * 20)
    tree = run_cells(
        sandbox,
        f"asyncio.ensure_future(launch_subagent({long_goal!r}))\nawait launch_subagent('finish(1)')",
        "len(note(0))",
        "len(note(0))",
    )
    assert int(get_root_outputs(tree)[2]) == int(get_root_outputs(tree)[1]) + 1
    assert [node.stop_reason for node in tree.nodes if node.goal == long_goal] == [StopReason.ABORTED]


def test_cancelling_the_rollout_leaks_no_task_or_descriptor(sandbox):
    class CancellingSampler(ScriptedSampler):
        async def sample_completions(self, requests):
            if len(requests) == 4:
                asyncio.current_task().cancel()
                await asyncio.sleep(60)
            return await super().sample_completions(requests)

    def launch_two_children(messages, rng):
        return cell("await asyncio.gather(launch_subagent('a'), launch_subagent('b'))")

    async def count_tasks_after_cancellation():
        agent = make_agent(sandbox, sampler=CancellingSampler(launch_two_children, get_test_renderer()))
        with pytest.raises(asyncio.CancelledError):
            await asyncio.create_task(agent.roll_out_async([make_rollout_request("top")]))
        return len(asyncio.all_tasks())

    initial_descriptor_count = len(os.listdir("/proc/self/fd"))
    assert asyncio.run(count_tasks_after_cancellation()) == 1
    assert len(os.listdir("/proc/self/fd")) <= initial_descriptor_count


def test_tool_calls_run_in_path_order_regardless_of_cell_duration(sandbox):
    loop_sizes = [3 * 10**6, 10**5, 0]
    goals = [f"sum(range({size})); note({index}); note({index})" for index, size in enumerate(loop_sizes)]
    tree = run_cells(sandbox, f"await asyncio.gather(*map(launch_subagent, {goals}))\nnote('end')")
    assert get_root_outputs(tree)[0] == "[0, 1, 2, 0, 1, 2, 'end']"


def test_live_nodes_of_all_trees_are_sampled_in_one_batch(sandbox):
    batch_sizes = []

    class RecordingSampler(ScriptedSampler):
        async def sample_completions(self, requests):
            batch_sizes.append(len(requests))
            return await super().sample_completions(requests)

    code = "finish(await asyncio.gather(*(launch_subagent('finish(1)') for _ in range(3))))"
    agent = make_agent(sandbox, sampler=RecordingSampler(ScriptedFamily.script, get_test_renderer()))
    agent.roll_out([make_rollout_request(code)] * 4)
    assert batch_sizes == [4, 12]


def record_random_draws(sandbox):
    """Return one random number for each sampling request of two trees with three nodes and two steps each."""
    draws = []

    def draw_and_reply(messages, rng):
        draws.append(rng.random())
        return ScriptedFamily.script(messages, rng)

    code = "await asyncio.gather(launch_subagent('1'), launch_subagent('1'))"
    requests = [make_rollout_request(code, seed=seed) for seed in (0, 1)]
    make_agent(sandbox, sampler=make_sampler(draw_and_reply)).roll_out(requests)
    return draws


@pytest.fixture(scope="module")
def random_draws(sandbox):
    return record_random_draws(sandbox)


def test_sampling_seeds_differ_by_tree_node_and_step(random_draws):
    assert len(set(random_draws)) == len(random_draws) == 12


def test_sampling_seeds_are_reproducible(sandbox, random_draws):
    assert record_random_draws(sandbox) == random_draws


@pytest.mark.parametrize(
    ("limits", "stop_reason"),
    [
        ({"steps": 2}, StopReason.STEP_LIMIT),
        ({"context_tokens": 40}, StopReason.CONTEXT_LIMIT),
        ({"tree_tokens": 5}, StopReason.TOKEN_LIMIT),
    ],
)
def test_exhausted_limit_is_a_failure_with_its_stop_reason(sandbox, limits, stop_reason):
    tree = run_cells(sandbox, *["1"] * 6, **limits)
    assert (tree.success, tree.nodes[0].stop_reason, tree.outage) == (0, stop_reason, None)
    assert len(tree.nodes[0].tokens) <= limits.get("context_tokens", 1000)


def test_reply_truncated_before_its_cell_counts_as_raised(sandbox):
    step = run_cells(sandbox, "print(12345)", reply_tokens=3, steps=1).nodes[0].steps[0]
    assert step.raised
    assert step.truncated
    assert "No cell" in step.output


def test_tool_outage_leaves_only_its_tree_unscored(sandbox):
    failing_code = "await launch_subagent('finish(1)')\nawait launch_subagent('broken()')"
    requests = [make_rollout_request(failing_code), make_rollout_request("1")]
    failed_tree, other_tree = make_agent(sandbox).roll_out(requests)
    assert failed_tree.outage.startswith("task: ConnectionResetError")
    assert [node.success for node in failed_tree.nodes] == [None] * 3
    assert other_tree.success == 1


@pytest.mark.parametrize("score", [float("nan"), 2, None])
def test_score_outside_the_unit_interval_is_an_outage(sandbox, score, monkeypatch):
    monkeypatch.setattr(ScriptedFamily, "score", lambda self, value: score)
    assert "between 0 and 1" in run_cells(sandbox, "1").outage


def test_oversized_goal_is_rejected(sandbox):
    assert "too long" in get_root_outputs(run_cells(sandbox, "await launch_subagent('x' * 10**7)"))[0]


def test_sampler_outage_leaves_the_tree_unscored(sandbox):
    def raise_outage(messages, rng):
        raise Outage("sampler", "down")

    tree = run_cells(sandbox, "1", sampler=make_sampler(raise_outage))
    assert (tree.success, tree.outage) == (None, "sampler: down")


def test_sandbox_restarts_after_the_outage_of_its_zygote():
    with contextlib.closing(open_sandbox(SandboxConfig(), Limits())) as sandbox:

        def kill_zygote_at_second_step(messages, rng):
            if len(messages) == 3:
                sandbox.zygote_process.kill()
                sandbox.zygote_process.wait()
            return ScriptedFamily.script(messages, rng)

        interrupted_tree = run_cells(sandbox, "1", "2", sampler=make_sampler(kill_zygote_at_second_step))
        assert interrupted_tree.outage.startswith("sandbox:")
        assert run_cells(sandbox, "1", "2").success == 1


@pytest.fixture(scope="module")
def shown_and_hidden_trees(sandbox):
    """The root's goal matches card "a" best and "b" second. Its child's goal matches "c". The candidate is "a"."""
    cards = [
        Card("a", "red apple", "Peel.", "", "playground"),
        Card("b", "red brick wall", "Lay.", "", "playground"),
        Card("c", "pear", "Slice.", "", "playground"),
    ]
    snapshot = SkillSnapshot(cards, max_cards=1)

    def delegate_once(messages, rng):
        return cell("finish(await launch_subagent('pear'))" if messages[0].endswith("apple") else "finish(1)")

    requests = [
        make_rollout_request("red apple", snapshot=snapshot, hidden_skills=frozenset(names)) for names in ("", "a")
    ]
    return make_agent(sandbox, sampler=make_sampler(delegate_once)).roll_out(requests)


def test_hidden_arm_omits_the_candidate_without_replacement(shown_and_hidden_trees):
    shown, hidden = shown_and_hidden_trees
    assert [node.skills for node in shown.nodes] == [("a",), ("c",)]
    assert [node.skills for node in hidden.nodes] == [(), ("c",)]


def test_hidden_arm_records_the_candidate_as_retrieved(shown_and_hidden_trees):
    _, hidden = shown_and_hidden_trees
    assert (hidden.arm, hidden.hidden_skills, hidden.retrieved_skills) == (Arm.HIDDEN, {"a"}, {"a", "c"})


def test_removing_the_skill_span_gives_the_tokens_of_the_hidden_arm(shown_and_hidden_trees):
    shown_root, hidden_root = (tree.nodes[0] for tree in shown_and_hidden_trees)
    start, end = shown_root.skill_span
    assert shown_root.tokens[:start] + shown_root.tokens[end:] == hidden_root.tokens
