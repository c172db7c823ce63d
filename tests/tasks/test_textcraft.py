import random
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.config import TasksConfig
from orchestrator.rollout.tree import RolloutRequest
from orchestrator.tasks.check import check_family
from orchestrator.tasks.crafting import Recipe, format_crafting_goal, get_item_tier
from orchestrator.tasks.crafting_generator import DEPTH_RANGES, generate_row
from orchestrator.tasks.textcraft import CraftingData, TextCraft, parse_textcraft_row
from orchestrator.types import Task
from tests.support import get_root_outputs, get_shared_data_path, make_agent
from tests.tasks.support import run_task_cells

DATA = CraftingData(
    targets={"b_i2": 1},
    inventory={"ore": 3},
    recipes={"a_i1": Recipe({"ore": 1}, 2), "b_i2": Recipe({"a_i1": 2}, 1)},
    gold_steps=[],
)
TASK = Task("task", "textcraft", "easy", format_crafting_goal(DATA.targets), DATA)
FAMILY = TextCraft(TasksConfig(levels=["easy", "medium"], generated=10, heldout=2), 0)
LEVELS = st.sampled_from(list(DEPTH_RANGES))
SEEDS = st.integers(0, 1000)


def run_scripted_policy(sandbox, family):
    """Solve every training task, assert that each node is scored correctly, and count the trees by depth."""
    trees = make_agent(sandbox, family, tree_nodes=2048).roll_out([RolloutRequest(task, 0) for task in family.train])
    for tree in trees:
        for node in tree.nodes:
            target_count, target_item = node.goal.rpartition(": ")[2].split("x ")
            crafted_count, crafted_item = node.steps[-2].output.removeprefix("Crafted ").split("x ")
            assert crafted_item == target_item
            assert int(crafted_count) >= int(target_count)
            assert node.success == 1
    return Counter(tree.depth for tree in trees)


@pytest.mark.parametrize(
    ("ingredients", "target"),
    [({"ore": 1}, ("a_i1", 1)), ({"ore": 2}, ("a_i1", 2)), ({"ore": 4}, ("a_i1", 8)), ({"ore": 1}, ("ore", 2))],
    ids=["partial run", "excess ingredients", "insufficient inventory", "no recipe"],
)
def test_invalid_craft_returns_an_error_and_keeps_the_inventory(ingredients, target):
    episode = FAMILY.start(TASK)
    assert episode.craft(ingredients, target).startswith("Error")
    assert episode.view_inventory() == {"ore": 3}


def test_craft_with_exact_amounts_updates_the_inventory():
    episode = FAMILY.start(TASK)
    assert episode.craft({"ore": 3}, ("a_i1", 6)) == "Crafted 6x a_i1"
    assert episode.view_inventory() == {"a_i1": 6}


@pytest.mark.parametrize(
    ("item", "expected_tier"), [("m3_i5_13", 5), ("t2_i10", 10), ("x7_a", 7), ("raw_t1", 0), ("m0_ore", 0)]
)
def test_tier_is_parsed_from_the_item_name(item, expected_tier):
    assert get_item_tier(item) == expected_tier


def test_mutating_tool_results_does_not_change_the_environment(sandbox):
    tree = run_task_cells(
        sandbox,
        FAMILY,
        "view_inventory()['b_i2'] = 9; get_info(['b_i2'])[0]['recipes'][0]['ingredients'].clear()",
        "view_inventory(), get_info(['b_i2'])[0]['recipes']",
        "finish('done')",
        task=TASK,
    )
    assert get_root_outputs(tree)[1] == "({'ore': 3}, [{'ingredients': {'a_i1': 2}, 'result_count': 1}])"
    assert tree.success == 0


def test_invalid_tool_arguments_raise_in_the_cell_and_have_no_effect(sandbox):
    invalid_calls = [
        "craft({'a_i1': -2}, ('b_i2', -1))",
        "craft({}, ('b_i2', 1))",
        "craft(self=1)",
        "await launch_subagent({'a_i1': 0})",
        "await launch_subagent({})",
    ]
    tree = run_task_cells(sandbox, FAMILY, *invalid_calls, "view_inventory()", "finish('done')", task=TASK)
    *error_outputs, inventory_output, _ = get_root_outputs(tree)
    assert [output.partition(":")[0] for output in error_outputs] == ["ToolError"] * len(invalid_calls)
    assert inventory_output == "{'ore': 3}"
    assert (tree.success, len(tree.nodes)) == (0, 1)


def test_sandbox_holds_no_task_objects(sandbox):
    code = "import gc; [o for o in gc.get_objects() if type(o).__module__.startswith('orchestrator.tasks')]"
    assert get_root_outputs(run_task_cells(sandbox, FAMILY, code, task=TASK)) == ["[]"]


def test_child_gets_no_credit_for_an_item_that_a_sibling_crafted():
    root = FAMILY.start(TASK)
    producer = root.delegate({"a_i1": 2}, None)
    idle_sibling = root.delegate({"a_i1": 2}, None)
    producer.craft({"ore": 1}, ("a_i1", 2))
    assert idle_sibling.score(None) == 0


def test_child_keeps_credit_for_an_item_that_a_sibling_consumed():
    root = FAMILY.start(TASK)
    producer = root.delegate({"a_i1": 2}, None)
    consumer = root.delegate({"b_i2": 1}, None)
    producer.craft({"ore": 1}, ("a_i1", 2))
    consumer.craft({"a_i1": 2}, ("b_i2", 1))
    assert "a_i1" not in root.view_inventory()
    assert [episode.score(None) for episode in (root, producer, consumer)] == [1, 1, 1]


@pytest.mark.parametrize("level", DEPTH_RANGES)
def test_generated_row_depends_only_on_the_seed(level):
    assert generate_row(level, random.Random(1)) == generate_row(level, random.Random(1))


@given(LEVELS, SEEDS)
def test_generated_task_is_solved_by_its_gold_steps(level, seed):
    task = parse_textcraft_row("generated", generate_row(level, random.Random(seed)))
    episode = FAMILY.start(task)
    assert all(episode.craft(*arguments).startswith("Crafted") for arguments in task.data.gold_steps)
    assert episode.score(None) == 1


@given(LEVELS, SEEDS)
def test_generated_target_is_in_the_depth_range_of_its_level(level, seed):
    (target,) = generate_row(level, random.Random(seed))["misc"]["target_items"]
    min_depth, max_depth = DEPTH_RANGES[level]
    assert min_depth <= get_item_tier(target) <= max_depth


def test_scripted_policy_solves_generated_tasks(sandbox):
    assert max(run_scripted_policy(sandbox, FAMILY)) >= 3


@pytest.mark.slow
def test_scripted_policy_solves_every_medium_validation_task(sandbox):
    config = TasksConfig(path=get_shared_data_path("textcraft/val.jsonl.gz"), levels=["medium"], heldout=0)
    assert run_scripted_policy(sandbox, TextCraft(config, 0)).total() == 213


def test_every_validation_task_passes_the_check():
    family = TextCraft(TasksConfig(path=get_shared_data_path("textcraft/val.jsonl.gz"), heldout=0), 0)
    assert sum(result.is_valid for result in check_family(family)) == 496
