"""Keeps a run's held-out tasks fixed when its files are parsed differently than at its first start.

The split follows the tasks' digests, so a reader that includes more of a row's text would otherwise move rows that
the run has trained on into its held-out set.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, replace

import numpy as np

from orchestrator.storage.run_directory import RunDirectory
from orchestrator.tasks.pool import TaskPool
from orchestrator.tasks.table import TaskTable


@dataclass(frozen=True)
class _StoredTask:
    index: int
    """The index in `TaskPool.heldout` at cycle 0."""
    id: str
    family: str
    goal: str


def restore_heldout_split(pool: TaskPool, run_directory: RunDirectory) -> None:
    """Hold out exactly the rows that the run in `run_directory` evaluated at cycle 0, and train on the others.

    `pool` must be loaded from the run's own task settings. Before the run's first checkpoint this does nothing.
    """
    metric_rows = run_directory.read_metrics()
    if run_directory.last_checkpoint_cycle < 0 or not metric_rows:
        return
    stored_tasks = _read_heldout_tasks(run_directory)
    # A task that failed to start has no stored node, so the count comes from the metrics.
    stored_count = metric_rows[0].get("zero_skill/trees", 0)
    if stored_count == len(pool.heldout) and all(_is_still_held_out(stored, pool) for stored in stored_tasks):
        return
    for name, family in pool.families.items():
        if isinstance(family.train, TaskTable) and len(family.train.usable_records):
            all_tasks = replace(family.train, records=family.train.usable_records)
            pool.replace_split(name, *_split_tasks(all_tasks, stored_tasks))


def _is_still_held_out(stored: _StoredTask, pool: TaskPool) -> bool:
    task = pool.heldout[stored.index]
    return stored.id == task.id and task.goal in stored.goal


def _split_tasks(tasks: TaskTable, stored_tasks: list[_StoredTask]) -> tuple[TaskTable, TaskTable]:
    """Return the training tasks and the held-out tasks of one family, the latter being those in `stored_tasks`."""
    family_name = tasks[0].family
    indices = _find_indices(tasks, [stored for stored in stored_tasks if stored.family == family_name])
    heldout_tasks = tasks.select_subset(np.array(indices, np.intp))
    is_heldout = np.isin(tasks.records["key"], heldout_tasks.records["key"])
    is_from_training_source = tasks.records["from_heldout_source"] == 0
    return tasks.select_subset(~is_heldout & is_from_training_source), heldout_tasks


def _read_heldout_tasks(run_directory: RunDirectory) -> list[_StoredTask]:
    """Return the tasks of the test trees at cycle 0. A run without held-out tasks has no such file."""
    from orchestrator.storage import trees

    path = run_directory.get_trees_path("test", 0)
    if not path.exists():
        return []
    nodes = trees.read_columns(path, ["group", "task_id", "family", "goal", "path"]).to_pylist()
    roots = [node for node in nodes if not node["path"]]
    return [_StoredTask(root["group"], root["task_id"], root["family"], root["goal"]) for root in roots]


def _find_indices(tasks: TaskTable, stored_tasks: list[_StoredTask]) -> list[int]:
    """Return the index in `tasks` of each stored task whose row is still usable.

    An id holds only a file's name, so files in different directories share ids. The goal then decides.
    """
    stored_ids = {stored.id for stored in stored_tasks}
    candidates = defaultdict[str, list[int]](list)
    parts_by_file_name = defaultdict[str, set[int]](set)
    for index, task in enumerate(tasks):
        parts_by_file_name[task.id.rpartition(":")[0]].add(int(tasks.records["part"][index]))
        if task.id in stored_ids:
            candidates[task.id].append(index)

    indices = []
    for stored in stored_tasks:
        matches = candidates[stored.id]
        if ":" in stored.id and len(parts_by_file_name[stored.id.rpartition(":")[0]]) > 1:
            matches = [index for index in matches if stored.goal.strip().partition("\n")[0] in tasks[index].goal]
        if matches:
            ranks = [
                (tasks.records["from_heldout_source"][index], -_count_different_words(stored.goal, tasks[index].goal))
                for index in matches
            ]
            indices.append(matches[ranks.index(max(ranks))])
    return list(dict.fromkeys(indices))


def _count_different_words(first: str, second: str) -> int:
    difference = Counter(first.split())
    difference.subtract(second.split())
    return sum(map(abs, difference.values()))
