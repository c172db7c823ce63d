import asyncio
import contextlib
import os
import threading

import pytest

from orchestrator.agent.cells import cell
from orchestrator.errors import FatalError, Outage
from orchestrator.inference.scripted_sampler import ScriptedSampler
from orchestrator.rollout.dispatcher import GroupSpec, RolloutDispatcher
from tests.support import ScriptedFamily, get_test_renderer, make_agent, make_rollout_request


def make_group_spec(*cells, cycle=1):
    request = make_rollout_request(*cells)
    return GroupSpec(request.task, None, [request] * 2, cycle)


def open_dispatcher(sandbox, sampler, lockstep=False, **options):
    return contextlib.closing(RolloutDispatcher(make_agent(sandbox, sampler=sampler, **options), lockstep))


def count_open_descriptors():
    return len(os.listdir("/proc/self/fd"))


class BlockingSampler(ScriptedSampler):
    """Blocks requests for the goal "'slow'" until it has served `other_request_count` other requests."""

    def __init__(self, other_request_count):
        super().__init__(ScriptedFamily.script, get_test_renderer())
        self.remaining_count = other_request_count
        self.is_blocking = threading.Event()

    async def sample_completions(self, requests):
        while requests[0].messages[0] == "'slow'" and self.remaining_count > 0:
            self.is_blocking.set()
            await asyncio.sleep(0.01)
        self.remaining_count -= 1
        return await super().sample_completions(requests)


def test_groups_are_collected_in_launch_order_when_later_groups_finish_first(sandbox):
    later_cycles = (2, 3, 4)
    trees_per_group = 2
    steps_per_tree = 4
    sampler = BlockingSampler(len(later_cycles) * trees_per_group * steps_per_tree)
    with open_dispatcher(sandbox, sampler) as dispatcher:
        dispatcher.launch_groups([make_group_spec("'slow'")])
        dispatcher.launch_groups([make_group_spec("1", "2", "3", cycle=cycle) for cycle in later_cycles])
        groups = dispatcher.collect_groups(4)
    assert [group.launch_cycle for group in groups] == [1, 2, 3, 4]
    assert [[tree.success for tree in group.trees] for group in groups] == [[1, 1]] * 4


def test_close_cancels_every_node_in_flight(sandbox):
    initial_descriptor_count = count_open_descriptors()
    sampler = BlockingSampler(other_request_count=10**9)
    with open_dispatcher(sandbox, sampler) as dispatcher:
        dispatcher.launch_groups([make_group_spec("await launch_subagent(\"'slow'\")")])
        assert sampler.is_blocking.wait(30)
    assert count_open_descriptors() <= initial_descriptor_count


def test_depth_first_admission_bounds_the_number_of_live_nodes(sandbox):
    descriptor_counts = []

    def launch_two_children(messages, rng):
        descriptor_counts.append(count_open_descriptors())
        code = "await asyncio.gather(launch_subagent('a'), launch_subagent('b'), return_exceptions=True)"
        return cell(f"{code}\nfinish(1)")

    sampler = ScriptedSampler(launch_two_children, get_test_renderer())
    with open_dispatcher(sandbox, sampler, concurrency=2, max_depth=5) as dispatcher:
        trees = dispatcher.generate_trees([make_rollout_request("top")] * 3)
    assert [len(tree.nodes) for tree in trees] == [63] * 3
    assert max(descriptor_counts) - descriptor_counts[0] <= 2 * 6 + 2


@pytest.mark.parametrize("lockstep", [True, False])
def test_fatal_error_in_a_child_propagates(sandbox, lockstep):
    def fail_in_child(messages, rng):
        if messages[0] == "child":
            raise FatalError("gone")
        return cell("await launch_subagent('child')")

    sampler = ScriptedSampler(fail_in_child, get_test_renderer())
    with open_dispatcher(sandbox, sampler, lockstep) as dispatcher, pytest.raises(FatalError, match="gone"):
        dispatcher.generate_trees([make_rollout_request("top")])


@pytest.mark.parametrize(
    ("failing_components", "expected_outage"),
    [(["sandbox"], None), (["sandbox", "sandbox"], "sandbox: down"), (["sampler"], "sampler: down")],
)
def test_lockstep_rollout_is_retried_once_and_only_after_a_sandbox_outage(sandbox, failing_components, expected_outage):
    remaining_failures = iter(failing_components)

    def fail_then_answer(messages, rng):
        if component := next(remaining_failures, None):
            raise Outage(component, "down")
        return "Answer: 1"

    with open_dispatcher(sandbox, ScriptedSampler(fail_then_answer, get_test_renderer()), lockstep=True) as dispatcher:
        (tree,) = dispatcher.generate_trees([make_rollout_request("top")])
    assert tree.outage == expected_outage
