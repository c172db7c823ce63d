"""A lazy sequence of procedurally generated tasks. A task depends only on the seed, the prefix and its index."""

import functools
import random
from collections.abc import Callable, Sequence
from typing import Any

from orchestrator.seeds import derive_seed
from orchestrator.types import Task

type TaskGenerator = Callable[[str, str, random.Random], Task]
"""Creates a task from its id, its level and a seeded random generator."""

_CACHE_SIZE = 1024


class GeneratedTasks(Sequence[Task]):
    """`size` tasks that cycle through `levels`, which are ordered from easy to hard. A slice is a list."""

    def __init__(
        self, generate_task: TaskGenerator, levels: Sequence[str], size: int, seed: int, prefix: str = "train"
    ) -> None:
        self.levels = levels
        self._size = size

        @functools.lru_cache(_CACHE_SIZE)
        def get_task(index: int) -> Task:
            rng = random.Random(derive_seed(seed, prefix, index))
            return generate_task(f"{prefix}:{index}", self.get_level(index), rng)

        self._get_task = get_task

    def get_level(self, index: int) -> str:
        """Return the level of a task without generating it."""
        return self.levels[index % len(self.levels)]

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self._get_task(task_index) for task_index in range(self._size)[index]]
        return self._get_task(range(self._size)[index])
