"""`make test-extras`: real TextWorld and ALFWorld games, and reasoning-gym."""

import json
import sys
from pathlib import Path

import pytest

from orchestrator.config import SourceConfig
from orchestrator.tasks.factory import load_family
from tests.support import run_subprocess, score_value
from tests.tasks.support import assert_tasks_check_passes, train_one_cycle

pytestmark = pytest.mark.extras

KITCHEN_PDDL = """(define (problem kitchen) (:domain alfred)
(:objects agent1 - agent AppleType - otype CounterTopType FridgeType - rtype Apple_bar_1 - object
  CounterTop_bar_1 Fridge_bar_1 - receptacle loc_bar_0 loc_bar_1 loc_bar_2 - location)
(:init (atLocation agent1 loc_bar_0) (objectType Apple_bar_1 AppleType) (pickupable Apple_bar_1)
  (receptacleType CounterTop_bar_1 CounterTopType) (receptacleType Fridge_bar_1 FridgeType) (openable Fridge_bar_1)
  (canContain FridgeType AppleType) (canContain CounterTopType AppleType) (inReceptacle Apple_bar_1 CounterTop_bar_1)
  (receptacleAtLocation CounterTop_bar_1 loc_bar_1) (receptacleAtLocation Fridge_bar_1 loc_bar_2)
  (objectAtLocation Apple_bar_1 loc_bar_1))
(:goal (and (inReceptacle Apple_bar_1 Fridge_bar_1))))"""
KITCHEN_WALKTHROUGH = [
    "go to countertop 1",
    "take apple 1 from countertop 1",
    "go to fridge 1",
    "open fridge 1",
    "move apple 1 to fridge 1",
]
REASONING_GYM_OVERRIDES = (
    "tasks=reasoning_gym",
    "tasks.options.generators=[chain_sum,countdown,spell_backward]",
    "tasks.heldout=4",
)


def assert_training_cycle_completes(run_dir, *overrides):
    metrics = train_one_cycle(run_dir, *overrides, "limits.steps=6")
    assert metrics["train/known"] == metrics["train/trees"] == 4


def load_reasoning_gym(generator):
    return load_family(SourceConfig("reasoning_gym", heldout=0, options={"generators": [generator]}), 0)


@pytest.fixture(scope="module")
def textworld_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("games")
    command = [Path(sys.executable).with_name("tw-make"), "custom"]
    command += ["--world-size", 2, "--nb-objects", 4, "--quest-length", 2]
    for seed in (1, 2):
        run_subprocess(*command, "--seed", seed, "--output", directory / f"{seed}.z8")
    return directory


@pytest.fixture
def textworld_episode(textworld_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    family = load_family(SourceConfig("textworld", str(textworld_directory)), 0)
    return family.start(family.train[0])


@pytest.fixture
def alfworld_data(tmp_path, monkeypatch):
    """Write one training game and one held-out game, in the layout of ALFWorld's download."""
    monkeypatch.setenv("ALFWORLD_DATA", str(tmp_path))
    from alfworld.info import ALFRED_PDDL_PATH, ALFRED_TWL2_PATH

    for split, goal in (("train", "put an apple in fridge"), ("valid_unseen", "put some apple in fridge")):
        game = {
            "pddl_domain": Path(ALFRED_PDDL_PATH).read_text(),
            "grammar": Path(ALFRED_TWL2_PATH).read_text().replace("UNKNOWN GOAL", goal),
            "pddl_problem": KITCHEN_PDDL,
            "walkthrough": KITCHEN_WALKTHROUGH,
        }
        directory = tmp_path / "json_2.1.1" / split / "pick_and_place_simple-Apple-None-Fridge-1/trial"
        directory.mkdir(parents=True)
        (directory / "game.tw-pddl").write_text(json.dumps(game))


def test_textworld_passes_tasks_check(textworld_directory):
    assert_tasks_check_passes("tasks=textworld", f"tasks.path={textworld_directory}", task_count=2)


def test_textworld_completes_a_training_cycle(textworld_directory, tmp_path):
    assert_training_cycle_completes(tmp_path, "tasks=textworld", f"tasks.path={textworld_directory}")


def test_textworld_goal_omits_the_banner(textworld_episode):
    assert "$" not in textworld_episode.goal


def test_textworld_help_lists_admissible_commands(textworld_episode):
    assert "look" in textworld_episode.act("help")


@pytest.mark.parametrize("command", ["save", "script"])
def test_textworld_ignores_commands_that_write_files(textworld_episode, command):
    assert textworld_episode.act(command) == "Nothing happens."


@pytest.mark.usefixtures("alfworld_data")
def test_alfworld_walkthrough_with_demangled_names_passes_tasks_check():
    assert_tasks_check_passes("tasks=alfworld", task_count=2)


@pytest.mark.usefixtures("alfworld_data")
def test_alfworld_completes_a_training_cycle(tmp_path):
    assert_training_cycle_completes(tmp_path / "run", "tasks=alfworld")


def test_reasoning_gym_passes_tasks_check():
    assert_tasks_check_passes(*REASONING_GYM_OVERRIDES, "tasks.generated=40", task_count=44)


def test_reasoning_gym_completes_a_training_cycle(tmp_path):
    assert_training_cycle_completes(tmp_path, *REASONING_GYM_OVERRIDES)


def test_reasoning_gym_tasks_follow_curriculum_levels():
    family = load_reasoning_gym("chain_sum")
    assert family.train[3].level == "level 3"
    assert len(family.train[3].goal) > len(family.train[0].goal)


def test_reasoning_gym_gives_no_partial_credit():
    family = load_reasoning_gym("chain_sum")
    task = family.train[0]
    assert score_value(family, task, f"It is {family.reference(task).value}") == 0


def test_answer_that_reasoning_gym_evaluates_cannot_access_files(tmp_path):
    family = load_reasoning_gym("countdown")
    task = family.train[0]
    gold = family.reference(task).value
    gold_path = tmp_path / "gold"
    gold_path.write_text(gold)
    output_path = tmp_path / "output"
    for expression in (f"open('{output_path}', 'w').write('1')", f"eval(open('{gold_path}').read())"):
        assert score_value(family, task, f"__import__('builtins').{expression}") == 0
    assert not output_path.exists()
    assert score_value(family, task, gold) == 1
