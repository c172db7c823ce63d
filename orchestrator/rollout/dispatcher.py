"""Dispatches rollouts. Groups are launched before the cycle that trains on them, and collected in launch order.

Collecting whichever groups finish first would bias training towards short trees, and slow trees are often in the hidden
arm. While a slow tree is awaited, the sampler works on the groups that were launched after it.
"""

import itertools
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass

import tenacity

from orchestrator.rollout.scheduler import Scheduler
from orchestrator.rollout.tree import Agent, RolloutRequest
from orchestrator.runtime.background_loop import BackgroundLoop
from orchestrator.types import Group, Task, Tree

_MAX_LOCKSTEP_ATTEMPTS = 2


@dataclass(frozen=True)
class GroupSpec:
    """A group before its rollout, with one request for each tree."""

    task: Task
    candidate: str | None
    requests: Sequence[RolloutRequest]
    cycle: int
    task_index: int = 0
    """The index by which the Proposer identifies `task`."""


def _has_sandbox_outage(trees: Sequence[Tree]) -> bool:
    return any(tree.failed_component == "sandbox" for tree in trees)


def _get_last_result(state: tenacity.RetryCallState) -> object:
    assert state.outcome
    return state.outcome.result()


class RolloutDispatcher:
    def __init__(self, agent: Agent, lockstep: bool) -> None:
        """With `lockstep`, rollouts are deterministic and block the caller. Otherwise they run in the background."""
        self._agent = agent
        self._background_loop = None if lockstep else BackgroundLoop()
        self._scheduler = Scheduler(agent.sampler, agent.config.concurrency)
        self._tree_indices = itertools.count()
        self._in_flight: deque[tuple[GroupSpec, list[Future[Tree]]]] = deque()

    def __len__(self) -> int:
        """Return the number of groups that are launched and not yet collected."""
        return len(self._in_flight)

    def launch_groups(self, specs: Sequence[GroupSpec]) -> None:
        futures = iter(self._start_trees([request for spec in specs for request in spec.requests]))
        for spec in specs:
            self._in_flight.append((spec, [next(futures) for _ in spec.requests]))

    def collect_groups(self, count: int) -> list[Group]:
        """Wait for the `count` oldest groups, and return them."""
        groups = []
        for _ in range(count):
            spec, futures = self._in_flight.popleft()
            trees = tuple(future.result() for future in futures)
            groups.append(Group(spec.task, spec.candidate, trees, spec.cycle, spec.task_index))
        return groups

    def generate_trees(self, requests: Sequence[RolloutRequest]) -> list[Tree]:
        """Roll out the trees of an evaluation. Raise `UsageError` if no prompt fits the context."""
        trees = self.roll_out(requests)
        self._agent.check_prompts_fit(trees)
        return trees

    def roll_out(self, requests: Sequence[RolloutRequest]) -> list[Tree]:
        """Roll out trees that belong to no group, and wait for them."""
        return [future.result() for future in self._start_trees(requests)]

    def close(self) -> None:
        if self._background_loop:
            self._background_loop.close()

    def _start_trees(self, requests: Sequence[RolloutRequest]) -> list[Future[Tree]]:
        if self._background_loop is None:
            return [_wrap_in_future(tree) for tree in self._roll_out_in_lockstep(requests)]
        return [self._background_loop.submit_coroutine(self._generate_tree(request)) for request in requests]

    @tenacity.retry(
        retry=tenacity.retry_if_result(_has_sandbox_outage),
        stop=tenacity.stop_after_attempt(_MAX_LOCKSTEP_ATTEMPTS),
        retry_error_callback=_get_last_result,
    )
    def _roll_out_in_lockstep(self, requests: Sequence[RolloutRequest]) -> list[Tree]:
        """Roll out from an empty prefix cache, as a resumed run does.

        If the sandbox's parent process dies, the retry therefore gives the trees of an uninterrupted attempt.
        """
        self._agent.sampler.reset_prefix_cache()
        return self._agent.roll_out(requests)

    async def _generate_tree(self, request: RolloutRequest) -> Tree:
        tree_index = next(self._tree_indices)
        return await self._scheduler.spawn_node(self._agent.generate_tree(tree_index, request, self._scheduler))


def _wrap_in_future(tree: Tree) -> Future[Tree]:
    future: Future[Tree] = Future()
    future.set_result(tree)
    return future
