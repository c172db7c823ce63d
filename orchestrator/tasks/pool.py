"""Holds the tasks of a run, from one family or several.

The Proposer identifies a training task by its pool index, which interleaves the families:
`index_in_family * family_count + family_index`.
"""

import functools
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from orchestrator.config import TasksConfig
from orchestrator.errors import UsageError
from orchestrator.tasks.factory import load_family
from orchestrator.tasks.generated import GeneratedTasks
from orchestrator.tasks.protocol import Family
from orchestrator.tasks.skipped import SkippedRow, SkippedRows
from orchestrator.tasks.table import TaskTable
from orchestrator.types import Task
from proposer.protocol import Scope


class TaskPool:
    """The families of a run, with their sampling `weights`. It implements the Proposer's `TaskCatalog`."""

    def __init__(self, families: Sequence[Family], weights: Sequence[float] | None = None) -> None:
        self.families = {family.name: family for family in families}
        self._train_splits = [family.train for family in families]
        self._weights = weights
        if len(self.families) < len(families):
            ((name, _),) = Counter(family.name for family in families).most_common(1)
            raise UsageError(f"tasks.mix: a family may be named only once, but {name} is repeated")

    @property
    def size(self) -> int:
        """The number of training tasks."""
        return sum(map(len, self._train_splits))

    @functools.cached_property
    def heldout(self) -> list[Task]:
        return [task for family in self.families.values() for task in family.heldout]

    @functools.cached_property
    def skipped_rows(self) -> Sequence[SkippedRow]:
        """The rows of every family's files that yield no task."""
        skipped_rows = SkippedRows()
        for family in self.families.values():
            # Both splits of a family share one list of skipped rows.
            if tables := [tasks for tasks in (family.train, family.heldout) if isinstance(tasks, TaskTable)]:
                for skipped_row in tables[0].skipped_rows:
                    skipped_rows.append(skipped_row)
        return skipped_rows

    def replace_split(self, family_name: str, train: Sequence[Task], heldout: Sequence[Task]) -> None:
        self.families[family_name].train = train
        self.families[family_name].heldout = heldout
        self._train_splits = [family.train for family in self.families.values()]
        vars(self).pop("heldout", None)  # invalidates the cached property

    def require_runnable(self) -> None:
        """Raise `UsageError` if a family's settings do not allow an agent to run."""
        for family in self.families.values():
            if family.unfit:
                raise UsageError(family.unfit)

    def require_training_tasks(self) -> None:
        for name, family in self.families.items():
            if not family.train:
                raise UsageError(f"{name} has no training tasks: set tasks.path, or tasks.dataset")

    def sample_tasks(self, count: int, rng: random.Random) -> list[int]:
        """Sample `count` pool indices. A task repeats only after every task of its family has been sampled."""
        family_count = len(self._train_splits)
        counts_by_family = Counter(rng.choices(range(family_count), self._weights, k=count))
        pool_indices = []
        for family_index, task_count in counts_by_family.items():
            all_indices = range(len(self._train_splits[family_index]))
            epoch_count, remainder = divmod(task_count, len(all_indices))
            indices = [index for _ in range(epoch_count) for index in all_indices]
            indices += rng.sample(all_indices, remainder)
            pool_indices += [index * family_count + family_index for index in indices]
        return rng.sample(pool_indices, count) if family_count > 1 else pool_indices

    def get_task(self, pool_index: int) -> Task:
        family_index, index = self._locate_task(pool_index)
        return self._train_splits[family_index][index]

    def get_goal(self, pool_index: int) -> str:
        return self.get_task(pool_index).goal

    def get_scope(self, pool_index: int) -> Scope:
        """Return the family name and the level of a task, without generating or loading it."""
        family_index, index = self._locate_task(pool_index)
        tasks = self._train_splits[family_index]
        level = tasks.get_level(index) if isinstance(tasks, GeneratedTasks | TaskTable) else tasks[index].level
        return list(self.families)[family_index], level

    def get_easier_scope(self, scope: Scope) -> Scope | None:
        """Return the scope of the next easier level, if there is one. Only generated tasks have ordered levels."""
        family_name, level = scope
        tasks = self.families[family_name].train
        if not isinstance(tasks, GeneratedTasks):
            return None
        level_index = tasks.levels.index(level)
        return (family_name, tasks.levels[level_index - 1]) if level_index else None

    def _locate_task(self, pool_index: int) -> tuple[int, int]:
        """Return the index of a task's family, and the task's index in that family.

        The latter wraps around, because a restored Proposer may hold indices from when fewer rows were skipped.
        """
        index, family_index = divmod(pool_index, len(self._train_splits))
        return family_index, index % len(self._train_splits[family_index])


def load_task_pool(config: TasksConfig, seed: int, packages: Sequence[str] = ()) -> TaskPool:
    """Load the family of `config` and those of `config.mix`.

    `packages` is `sandbox.packages`. By default, an answer in the `code` family may import what its cells could.
    """
    sources = [
        replace(source, options={"packages": list(packages), **source.options}) if source.family == "code" else source
        for source in (config, *config.mix)
    ]
    return TaskPool([load_family(source, seed) for source in sources], [source.weight for source in sources])
