"""Explores by retrieval: tries the policy's earlier replies on unsolved tasks, starting with those of similar tasks.

The search samples no token and reads no gold answer: each attempt is a rollout whose first reply is fixed, and only its
reward is observed. Its trees are off-policy, so they are trained only through the replay buffer.
"""

import random
from collections.abc import Callable, Sequence

import numpy as np

from orchestrator.config import Config
from orchestrator.curriculum.reply_memory import MAX_GOAL_CHARS, ReplyMemory
from orchestrator.rollout.tree import RolloutRequest
from orchestrator.seeds import derive_seed
from orchestrator.tasks.pool import TaskPool
from orchestrator.types import Group, SearchResult, Task, Tree
from skills.retrieval import build_bm25_index

_DRAWS_PER_TASK = 8
"""Tasks that are already solved or searched are skipped, so more are drawn than are needed."""


class ReplySearch:
    def __init__(
        self,
        config: Config,
        pool: TaskPool,
        memory: ReplyMemory,
        roll_out: Callable[[Sequence[RolloutRequest]], list[Tree]],
    ) -> None:
        self._config = config
        self._pool = pool
        self._memory = memory
        self._roll_out = roll_out
        self.closed_tasks: set[int] = set()
        """The pool indices of the tasks that are solved or were searched."""

    def search_tasks(self, cycle: int, task_count: int) -> SearchResult:
        """Search up to `task_count` open tasks of the families that share their replies.

        Each round makes one attempt at every task that is still unsolved, and ranks with the successes so far. A round
        without a success ends the search, since later rounds have only worse candidates.
        """
        tasks = self._select_tasks(cycle, task_count)
        tried: dict[int, set[str]] = {index: set() for index in tasks}
        solved_groups: list[Group] = []
        tree_count = 0
        for round_index in range(self._config.rollout.search_attempts):
            replies = self._select_replies(tasks, tried)
            if not replies:
                break
            seed = derive_seed(self._config.seed, "search", cycle, round_index)
            requests = [
                RolloutRequest(tasks[index], derive_seed(seed, index), first_reply=reply)
                for index, reply in replies.items()
            ]
            tree_count += len(requests)
            previous_solved_count = len(solved_groups)
            for (index, reply), tree in zip(replies.items(), self._roll_out(requests), strict=True):
                tried[index].add(reply)
                if tree.success is not None:  # After an outage the task stays open for a later cycle.
                    self._memory.record_tree(tasks[index], tree)
                    self.closed_tasks.add(index)
                if tree.success == 1:
                    solved_groups.append(Group(tasks[index], None, (tree,), cycle, index))
                if tree.success in (1, None):
                    del tried[index]
            if len(solved_groups) == previous_solved_count:
                break
        return SearchResult(solved_groups, len(tasks), tree_count)

    def _select_tasks(self, cycle: int, count: int) -> dict[int, Task]:
        """Return a uniform sample of the open tasks, by pool index."""
        rng = random.Random(derive_seed(self._config.seed, "search tasks", cycle))
        drawn = sorted(set(self._pool.sample_tasks(_DRAWS_PER_TASK * count, rng)) - self.closed_tasks)
        eligible = [index for index in drawn if self._pool.get_scope(index)[0] in self._memory.sharing_families]
        return {index: self._pool.get_task(index) for index in rng.sample(eligible, min(count, len(eligible)))}

    def _select_replies(self, tasks: dict[int, Task], tried: dict[int, set[str]]) -> dict[int, str]:
        """Return the best untried reply for each task in `tried`.

        A reply is ranked by the match of the goal with its text and its solved goals, and then by its fewest failures.
        """
        selected = {}
        for family in sorted({tasks[index].family for index in tried}):
            replies = self._memory.get_replies(family)
            documents = [" ".join([reply.text, *reply.solved_goals.values()]) for reply in replies]
            score_replies = build_bm25_index(documents)
            failure_counts = [reply.failure_count for reply in replies]
            for index in tried:
                if tasks[index].family != family:
                    continue
                scores = score_replies(tasks[index].goal[:MAX_GOAL_CHARS])
                ranked = (replies[position].text for position in np.lexsort((failure_counts, -scores)))
                if text := next((text for text in ranked if text not in tried[index]), None):
                    selected[index] = text
        return selected
