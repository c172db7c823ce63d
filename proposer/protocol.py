"""The interface of a Proposer and of its inputs. A Proposer identifies a task by its index in the catalog."""

import random
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

type Scope = tuple[str, str]
"""A family and a level."""
type GetSkillNames = Callable[[int], Collection[str]]
"""Returns the skills in use that the task with a given index is known to retrieve."""


class TaskCatalog(Protocol):
    @property
    def size(self) -> int: ...

    def sample_tasks(self, count: int, rng: random.Random) -> list[int]:
        """Return `count` random task indices. A task repeats only after every task of its family has been sampled."""

    def get_scope(self, task_index: int, /) -> Scope: ...

    def get_easier_scope(self, scope: Scope) -> Scope | None:
        """Return the next lower level, if the family generates its tasks and has one."""

    def get_goal(self, task_index: int, /) -> str: ...


@dataclass(frozen=True)
class Observation:
    """The outcome of one group."""

    task_index: int
    cycle: int
    """The cycle in which the task was proposed."""
    skill_names: Collection[str]
    learnability: float
    success: float


class Proposer(Protocol):
    """Selects training tasks. The default methods describe a stateless Proposer."""

    def propose_tasks(self, count: int, cycle: int, get_skill_names: GetSkillNames, rng: random.Random) -> list[int]:
        """Return the indices of `count` tasks to train on."""

    def is_unlocked(self, task_index: int) -> bool:
        """Return whether tasks of this task's level may be proposed yet."""
        return True

    def add_observations(self, observations: Sequence[Observation]) -> None:
        """Learn from the groups of one cycle."""
        return

    def reset_skill_statistics(self, skill_name: str, task_indices: Iterable[int]) -> None:
        """Discard the statistics of a skill that went out of use and of the tasks that retrieved it."""
        return

    def state_dict(self) -> Any:
        """Return the state for a checkpoint, as JSON data."""
        return None

    def load_state_dict(self, state: Any) -> None:
        return
