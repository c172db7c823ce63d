"""Remembers the short replies with which roots finished in one step, and detects families whose tasks share them.

Where the policy gives the same reply to different tasks, as in classification, a reply that solved one task is worth
trying on another. Where each task needs its own reasoning, replies do not recur, and nothing is reused.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from orchestrator.tasks.protocol import Environment
from orchestrator.types import Group, StopReason, Task, Tree

MAX_GOAL_CHARS = 1000
_MAX_REPLY_TOKENS = 64
_MAX_REPLIES_PER_FAMILY = 2048
_MAX_TASKS_PER_REPLY = 64
_MIN_SHARED_FRACTION = 0.5


@dataclass
class Reply:
    text: str
    first_task_id: str = ""
    is_shared: bool = False
    """Whether the policy has given it to two different tasks."""
    solved_goals: dict[str, str] = field(default_factory=dict)
    """The goals of the latest tasks that it solved, by task id."""
    failure_count: int = 0


class ReplyMemory:
    def __init__(self, families: Iterable[Environment] = ()) -> None:
        """A family that lists its `possible_replies` starts with those, and gains no others."""
        self._replies: dict[str, dict[str, Reply]] = defaultdict(dict)
        """By task family, and then by text."""
        for family in families:
            for text in family.possible_replies:
                self._replies[family.name][text] = Reply(text, is_shared=True)
        self._closed_families = set(self._replies)
        self.sharing_families: set[str] = set()
        """The families in which at least half of the latest cycle's roots gave a shared reply."""

    def get_replies(self, family: str) -> list[Reply]:
        return list(self._replies[family].values())

    def record_groups(self, groups: Sequence[Group]) -> None:
        """Record a cycle's on-policy trees, and update `sharing_families`."""
        root_replies: dict[str, list[Reply | None]] = defaultdict(list)
        for group in groups:
            for tree in group.trees:
                if tree.success is None:
                    continue
                reply = self.record_tree(group.task, tree)
                if reply and reply.first_task_id != group.task.id:
                    reply.is_shared = True
                root_replies[group.task.family].append(reply)
        self.sharing_families = {family for family, replies in root_replies.items() if _are_mostly_shared(replies)}

    def record_tree(self, task: Task, tree: Tree) -> Reply | None:
        """Record the outcome of a scored tree's reply, and return that reply, or None if it is not reusable."""
        root = tree.nodes[0]
        if root.stop_reason is not StopReason.FINISHED or len(root.steps) != 1 or len(tree.nodes) != 1:
            return None
        step = root.steps[0]
        replies = self._replies[task.family]
        may_be_added = task.family not in self._closed_families and step.end - step.start <= _MAX_REPLY_TOKENS
        if step.reply not in replies and not may_be_added:
            return None
        reply = replies.setdefault(step.reply, Reply(step.reply, task.id))
        if tree.success == 1:
            reply.solved_goals[task.id] = task.goal[:MAX_GOAL_CHARS]
            if len(reply.solved_goals) > _MAX_TASKS_PER_REPLY:
                del reply.solved_goals[next(iter(reply.solved_goals))]
        else:
            reply.failure_count += 1
        if len(replies) > _MAX_REPLIES_PER_FAMILY:
            worst = min(replies.values(), key=lambda other: (len(other.solved_goals), -other.failure_count))
            del replies[worst.text]
        return reply

    def serialize_replies(self) -> list[dict[str, Any]]:
        return [
            {
                "family": family,
                "text": reply.text,
                "first_task_id": reply.first_task_id,
                "is_shared": reply.is_shared,
                "solved_goals": reply.solved_goals,
                "failure_count": reply.failure_count,
            }
            for family in sorted(self._replies)
            for reply in self._replies[family].values()
        ]

    def load_replies(self, rows: Sequence[dict[str, Any]]) -> None:
        for row in rows:
            reply = Reply(
                text=row["text"],
                first_task_id=row["first_task_id"],
                is_shared=row["is_shared"],
                solved_goals=row["solved_goals"],
                failure_count=row["failure_count"],
            )
            self._replies[row["family"]][reply.text] = reply


def _are_mostly_shared(root_replies: Sequence[Reply | None]) -> bool:
    """A policy that gives one reply to every task has collapsed, which says nothing about the tasks."""
    counts = Counter(reply.text for reply in root_replies if reply and reply.is_shared)
    return len(counts) > 1 and counts.total() >= _MIN_SHARED_FRACTION * len(root_replies)
