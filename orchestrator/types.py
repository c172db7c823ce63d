"""The core data types. A group holds the trees of one task, a tree holds nodes, and a node holds steps."""

import hashlib
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

type JsonValue = Any
"""A JSON-serializable value. Nothing else passes between a cell and the host."""

type NodePath = tuple[int, ...]
"""A node's position in its tree: () is the root, and (0, 2) the third child of its first child."""

SCORE_ERROR_PREFIX = "The score function raised "
"""Starts the line that is added to a node's last output when scoring its answer failed."""


@dataclass(frozen=True)
class Task:
    id: str
    family: str
    level: str
    goal: str
    data: Any = None
    """The family's private data, such as the world and the gold answer. It never reaches a prompt or a cell."""
    key: str = ""
    """Distinguishes this task from others with the same goal."""

    def digest(self, seed: int = 0) -> int:
        """Return a hash of the goal and the key that ignores letter case and spacing.

        It is stored in taught.jsonl and decides the held-out split, so it must not change.
        """
        normalized_goal = " ".join(self.goal.casefold().split())
        text = f"{seed} {normalized_goal} {self.key}"
        return int.from_bytes(hashlib.blake2b(text.encode(errors="replace"), digest_size=8).digest())


class Arm(StrEnum):
    """Whether a tree was shown all of its group's candidate skills, or had at least one hidden."""

    SHOWN = "shown"
    HIDDEN = "hidden"


class StopReason(StrEnum):
    """Why a node stopped. An exhausted budget is a failure, and an aborted node is unknown."""

    FINISHED = "finished"
    STEP_LIMIT = "out of steps"
    CONTEXT_LIMIT = "out of context"
    TOKEN_LIMIT = "out of tokens"
    ABORTED = "cut short"


@dataclass(frozen=True)
class Step:
    """One reply and its output. The reply is `node.tokens[start:end]`, and its cell begins at `cell_start`."""

    start: int
    cell_start: int
    logprobs: tuple[float, ...]
    weight_version: int
    reply: str
    output: str
    raised: bool
    truncated: bool

    @property
    def end(self) -> int:
        return self.start + len(self.logprobs)


@dataclass(frozen=True)
class Node:
    """One agent's trajectory. `tokens` holds the token ids as sampled: replies are never tokenized again."""

    path: NodePath
    goal: str
    tokens: tuple[int, ...]
    steps: tuple[Step, ...]
    skills: tuple[str, ...]
    """The names of the skills in its prompt. They are `tokens[skill_span[0]:skill_span[1]]`."""
    skill_span: tuple[int, int]
    stop_reason: StopReason
    success: float | None
    """In [0, 1], or None when unknown."""
    value: JsonValue = None
    cost: float = 0.0
    """The cost of its own worker calls, without its descendants'."""
    prompt_turns: tuple[str, ...] = ()
    """The turns before its first reply, without skills: its goal, after any history that it inherited."""

    @property
    def depth(self) -> int:
        return len(self.path)


@dataclass(frozen=True)
class Tree:
    """One rollout: a root node and its descendants."""

    arm: Arm
    nodes: tuple[Node, ...]
    """In path order, so the root is first."""
    retrieved_skills: frozenset[str] = frozenset()
    """Skills that its nodes retrieved, the hidden ones included."""
    outage: str | None = None
    """The infrastructure failure, as "component: detail". Every node of such a tree is unknown."""
    hidden_skills: frozenset[str] = frozenset()
    """The candidates that were hidden from it, whether or not it retrieved them. It is empty in the shown arm."""

    @property
    def failed_component(self) -> str | None:
        return self.outage and self.outage.partition(":")[0]

    @property
    def success(self) -> float | None:
        return None if self.outage else self.nodes[0].success

    @property
    def depth(self) -> int:
        return max((node.depth for node in self.nodes), default=0)


@dataclass(frozen=True)
class Group:
    """Trees of one task under one snapshot of the library: an experiment on its candidate skills, if it has any."""

    task: Task
    candidate: str | None
    """The skill that the group was planned for. `candidates` lists every skill that it tests."""
    trees: tuple[Tree, ...]
    launch_cycle: int = 0
    """The cycle of its skill snapshot. With asynchronous rollouts, it is trained in a later cycle."""
    task_index: int = 0
    """The task's index in the pool, which is its id for the Proposer."""

    @property
    def candidates(self) -> list[str]:
        """The sorted names of the skills that were hidden from any tree."""
        return sorted({name for tree in self.trees for name in tree.hidden_skills})


type Script = Callable[[Sequence[str], random.Random], str]
"""A scripted policy, which maps a node's messages so far to its next reply."""


@dataclass(frozen=True)
class SearchResult:
    """What one cycle's search over earlier replies found and cost."""

    groups: Sequence[Group] = ()
    """One for each solved task, holding only its successful tree."""
    task_count: int = 0
    tree_count: int = 0
    """All attempts, each of which counts as a rollout."""
