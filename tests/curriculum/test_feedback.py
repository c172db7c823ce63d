"""The failures that the curriculum extracts from training groups."""

from dataclasses import replace

from orchestrator.curriculum.feedback import collect_failures
from orchestrator.types import Arm, Task
from skills.lifecycle import SkillLifecycle
from skills.settings import SkillsConfig
from tests.support import make_group, make_node, make_tree


def test_failures_are_the_failed_nodes_of_failed_trees_in_the_shown_arm():
    group = make_group(
        make_tree(0, make_node(1, (0,)), make_node(0, (1,))),
        make_tree(0, arm=Arm.HIDDEN),
        make_tree(None, outage="task: x"),
        make_tree(1),
    )
    assert len(collect_failures([group], SkillLifecycle(SkillsConfig()))) == 2


def make_task_group(task_id, goal, *trees, family="family"):
    """Return a group with a one-node tree for each success and reply in `trees`."""
    nodes = [replace(make_node(success, reply=reply), goal=goal) for success, reply in trees]
    return replace(make_group(*map(make_tree, nodes)), task=Task(task_id, family, "all", goal))


def find_paired_success(*groups):
    return collect_failures(groups, SkillLifecycle(SkillsConfig()))[0].success


def test_failure_is_paired_with_the_shortest_success_on_its_task():
    success = find_paired_success(
        make_task_group("other", "pay bill", (1, "x")),
        make_task_group("own", "pay bill", (0, "wrong"), (1, "a long reply"), (1, "short")),
    )
    assert (success.task_id, success.steps[0][0]) == ("own", "short")


def test_failure_without_its_own_success_is_paired_with_the_most_similar_goal():
    success = find_paired_success(
        make_task_group("own", "pay my water bill", (0, "wrong")),
        make_task_group("far", "freeze my card", (1, "x")),
        make_task_group("near", "pay my gas bill", (1, "x")),
    )
    assert success.task_id == "near"


def test_failure_is_not_paired_with_an_unrelated_goal_or_another_family():
    success = find_paired_success(
        make_task_group("own", "pay bill", (0, "wrong")),
        make_task_group("unrelated", "freeze card", (1, "x")),
        make_task_group("foreign", "pay bill", (1, "x"), family="other"),
    )
    assert success is None
