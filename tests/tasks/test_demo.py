import contextlib

import pytest

from orchestrator.config import Limits, SandboxConfig, TasksConfig
from orchestrator.curriculum.feedback import collect_failures
from orchestrator.rollout.tree import RolloutRequest
from orchestrator.sandbox.factory import open_sandbox
from orchestrator.tasks.check import check_family
from orchestrator.tasks.demo import Demo
from orchestrator.types import Group
from skills.lifecycle import SkillLifecycle
from skills.retrieval import SkillSnapshot
from skills.settings import SkillsConfig
from tests.support import make_agent

FAMILY = Demo(TasksConfig(generated=200), 0)


def sample_rules(seed):
    return Demo(TasksConfig(generated=1, heldout=0), seed).rules


def test_rules_depend_only_on_the_seed():
    assert sample_rules(0) == FAMILY.rules != sample_rules(1)


def test_rules_cover_six_to_eight_materials():
    assert {len(sample_rules(seed)) for seed in range(20)} == {6, 7, 8}


def test_all_tasks_pass_the_check():
    assert all(result.is_valid for result in check_family(FAMILY))


def test_heldout_targets_occur_in_no_training_task():
    training_items = {item for task in FAMILY.train for item in task.data.parts}
    assert training_items.isdisjoint(task.goal for task in FAMILY.heldout)


@pytest.mark.parametrize("sandbox_kind", ["auto", "monty"])
def test_cards_written_from_failures_turn_them_into_successes(sandbox_kind):
    tasks = FAMILY.train[:30]
    with contextlib.closing(open_sandbox(SandboxConfig(sandbox_kind), Limits())) as sandbox:
        requests = [RolloutRequest(task, seed) for seed, task in enumerate(tasks)]
        trees_without_cards = make_agent(sandbox, FAMILY).roll_out(requests)
        groups = [Group(task, None, (tree,)) for task, tree in zip(tasks, trees_without_cards, strict=True)]
        snapshot = SkillSnapshot(FAMILY.writer(collect_failures(groups, SkillLifecycle(SkillsConfig()))))
        requests = [RolloutRequest(task, 0, snapshot=snapshot) for task in tasks]
        trees_with_cards = make_agent(sandbox, FAMILY).roll_out(requests)
    assert len(snapshot.cards) == len(FAMILY.rules)
    assert {tree.success for tree in trees_without_cards} == {0}
    assert {tree.success for tree in trees_with_cards} == {1}
    assert {tree.depth for tree in trees_with_cards} == {1, 2}
