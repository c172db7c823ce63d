import random

import pytest

from orchestrator.config import TasksConfig
from orchestrator.storage import trees
from orchestrator.storage.heldout_split import restore_heldout_split
from orchestrator.storage.run_directory import RunDirectory
from orchestrator.tasks.pool import load_task_pool
from orchestrator.types import Arm, Group, Node, StopReason, Task, Tree
from proposer.bayes import BayesProposer
from proposer.protocol import Observation
from proposer.settings import ProposerConfig
from tests.support import FIXTURES, write_jsonl_rows

RELEASED_SPLITS = {
    "math": ([1, 2, 3, 5, 6], [4], 13933424015554499841, 533159126254713173),
    "choice": ([1, 2, 3, 4, 6], [5], 5084395718886531824, 2875592528620197399),
    "qa": ([1, 2, 3, 4, 6], [5], 14211132765749041440, 3803117364430021052),
    "longdoc": ([1, 2, 4, 5, 6], [3], 1281977381780390005, 769203974252847289),
    "textcraft": ([2, 3, 4, 5, 6], [1], 6013187673495788021, 2042358242416716053),
}
"""From version 0.1.0: the training and held-out row numbers, and the digest of the first task of each."""
ALPACA_ROWS = [{"instruction": f"Add {n % 5} to the number.", "input": 100 + n, "output": n} for n in range(30)]


def get_row_numbers(tasks):
    return [int(task.id.split(":")[1]) for task in tasks]


def store_run(directory, heldout_tasks, unstarted_count=0):
    """Write the files of a run at cycle 0. The first `unstarted_count` tasks have an outage and no node."""
    run_directory = RunDirectory(directory / "run")
    run_directory.get_checkpoint_path(0).mkdir(parents=True)
    groups = []
    for index, task in enumerate(heldout_tasks):
        root = Node((), task.goal, (), (), (), (0, 0), StopReason.FINISHED, 0.0)
        tree = Tree(Arm.SHOWN, (), outage="task: down") if index < unstarted_count else Tree(Arm.SHOWN, (root,))
        groups.append(Group(task, None, (tree,)))
    trees.save_groups(run_directory.get_trees_path("test", 0), 0, groups, 0.0)
    run_directory.append_metrics({"cycle": 0, "zero_skill/trees": len(groups)})
    return run_directory


def load_math_pool(path):
    return load_task_pool(TasksConfig("math", path=str(path)), 0)


@pytest.mark.parametrize("name", RELEASED_SPLITS)
def test_clean_file_keeps_its_released_digests_and_split(name):
    family = load_task_pool(TasksConfig(name, path=str(FIXTURES / f"{name}.jsonl")), 0).families[name]
    row_numbers = get_row_numbers(family.train), get_row_numbers(family.heldout)
    assert (*row_numbers, family.train[0].digest(), family.heldout[0].digest()) == RELEASED_SPLITS[name]


def test_run_keeps_its_heldout_rows_when_their_goals_change(tmp_path):
    """Version 0.1.0 dropped `input` from these rows' goals, and held out row 3."""
    pool = load_math_pool(write_jsonl_rows(tmp_path / "rows.jsonl", *ALPACA_ROWS))
    assert len(pool.heldout) == 6
    restore_heldout_split(pool, store_run(tmp_path, [Task("rows.jsonl:3", "math", "all", "Add 2 to the number.")]))
    assert get_row_numbers(pool.heldout) == [3]
    assert get_row_numbers(map(pool.get_task, range(pool.size))) == [1, 2, *range(4, 31)]


def test_run_that_held_out_nothing_still_holds_out_nothing(tmp_path):
    pool = load_math_pool(write_jsonl_rows(tmp_path / "rows.jsonl", *ALPACA_ROWS))
    restore_heldout_split(pool, store_run(tmp_path, []))
    assert (pool.size, pool.heldout) == (30, [])


def test_task_that_failed_to_start_stays_held_out(tmp_path):
    pool = load_math_pool(write_jsonl_rows(tmp_path / "rows.jsonl", *ALPACA_ROWS))
    expected = list(pool.heldout)
    restore_heldout_split(pool, store_run(tmp_path, expected, unstarted_count=1))
    assert pool.heldout == expected


def test_files_with_the_same_name_are_distinguished_by_the_goal(tmp_path):
    for topic in ("sums", "products"):
        (tmp_path / "data" / topic).mkdir(parents=True)
        write_jsonl_rows(
            tmp_path / "data" / topic / "rows.jsonl", *({"question": f"{topic} {n}", "answer": n} for n in range(9))
        )
    pool = load_math_pool(tmp_path / "data")
    restore_heldout_split(pool, store_run(tmp_path, [Task("rows.jsonl:2", "math", "all", "sums 1")]))
    assert [task.goal for task in pool.heldout] == ["sums 1"]


def test_restored_proposer_may_hold_an_index_past_the_last_task(tmp_path):
    pool = load_math_pool(write_jsonl_rows(tmp_path / "rows.jsonl", *ALPACA_ROWS * 3))
    proposer = BayesProposer(pool, ProposerConfig())
    proposer.add_observations([Observation(80, 1, (), 1.0, 0.5)])
    proposed = proposer.propose_tasks(8, 2, lambda task: (), random.Random(0))
    assert not {pool.get_task(index).id for index in [80, *proposed]} & {task.id for task in pool.heldout}
