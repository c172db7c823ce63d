"""The Parquet format of stored trees, against literal values and the files of release 0.1.0."""

import tarfile

import pyarrow.parquet as pq
import pytest

from orchestrator.storage import trees
from orchestrator.types import Arm, Group, Node, Step, StopReason, Task, Tree
from tests.support import FIXTURES

TASK = Task("task-1", "safes", "easy", "Open the safe.")


@pytest.fixture(scope="module")
def saved_file(tmp_path_factory):
    """Return a tree file whose first row is a successful root, and whose last row is an outage."""
    step = Step(
        start=3,
        cell_start=4,
        logprobs=(-0.5, -0.25),
        weight_version=7,
        reply="a reply",
        output="an output",
        raised=True,
        truncated=False,
    )
    root = Node(
        path=(),
        goal="a goal",
        tokens=(1, 2, 3, 4, 5),
        steps=(step,),
        skills=("tip",),
        skill_span=(1, 2),
        stop_reason=StopReason.FINISHED,
        success=1.0,
        value=[1],
        cost=0.25,
        prompt_turns=("a turn",),
    )
    failed_root = Node((), "a goal", (), (), (), (0, 0), StopReason.STEP_LIMIT, 0.0)
    unknown_root = Node((), "a goal", (), (), (), (0, 0), StopReason.ABORTED, None)
    group_trees = (
        Tree(Arm.SHOWN, (root,)),
        Tree(Arm.SHOWN, (failed_root,)),
        Tree(Arm.HIDDEN, (unknown_root,), frozenset(), "sandbox: it exited"),
    )
    path = tmp_path_factory.mktemp("trees") / "train-000009.parquet"
    trees.save_groups(path, 9, [Group(TASK, "tip", group_trees)], 0.0)
    return path


@pytest.fixture(scope="module")
def released_run_dir(tmp_path_factory):
    directory = tmp_path_factory.mktemp("released")
    with tarfile.open(FIXTURES / "stored-0.1.0.tar.gz") as archive:
        archive.extractall(directory, [member for member in archive if member.name.startswith("run/trees/")])
    return directory / "run"


def test_node_is_stored_under_the_released_column_names(saved_file):
    assert pq.read_table(saved_file).to_pylist()[0] == {
        "cycle": 9,
        "group": 0,
        "task_id": "task-1",
        "family": "safes",
        "level": "easy",
        "candidate": "tip",
        "tree": 0,
        "arm": "shown",
        "outage": None,
        "path": [],
        "goal": "a goal",
        "skills": ["tip"],
        "skill_span": [1, 2],
        "ending": "finished",
        "success": 1.0,
        "cost": 0.25,
        "reward": 0.75,
        "advantage": 0.75,
        "value": "[1]",
        "tokens": [1, 2, 3, 4, 5],
        "steps": [
            {
                "start": 3,
                "cell_start": 4,
                "logprobs": [-0.5, -0.25],
                "weight_version": 7,
                "reply": "a reply",
                "output": "an output",
                "raised": True,
                "truncated": False,
            }
        ],
        "prompt_turns": ["a turn"],
        "task_digest": TASK.digest(),
        "condition": None,
        "hidden_skills": [],
    }


def test_outage_is_stored_without_a_reward(saved_file):
    row = pq.read_table(saved_file).to_pylist()[2]
    assert (row["outage"], row["success"], row["reward"]) == ("sandbox: it exited", None, None)


def test_hidden_tree_without_stored_names_lacked_the_candidate():
    assert trees.get_hidden_skills({"hidden_skills": None, "arm": "hidden", "candidate": "tip"}) == ["tip"]


def test_every_released_column_keeps_its_name_and_type(saved_file, released_run_dir):
    released_schema = pq.read_schema(released_run_dir / "trees/train-000001.parquet")
    current_schema = pq.read_schema(saved_file)
    assert list(released_schema) == list(current_schema)[: len(released_schema)]


def test_released_files_are_read_with_every_node(released_run_dir):
    files = trees.find_tree_files(released_run_dir)
    nodes = [node for _, tree_nodes in trees.iterate_trees(files) for node in tree_nodes]
    assert len(nodes) == sum(pq.read_metadata(file).num_rows for file in files)
    assert all(None not in step.values() for node in nodes for step in node["steps"])
