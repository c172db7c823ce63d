"""Decides the order in which nodes run: on arrival, or in lockstep. Both schedulers admit nodes depth-first."""

import asyncio
import heapq
import os
from collections.abc import Coroutine
from typing import Any

from orchestrator.inference.sampler import Completion, Sampler, SamplingRequest

type NodeKey = tuple[int, ...]
"""A tree's index followed by a node's path. Sorted keys are in depth-first order."""

_CELLS_PER_CPU = 2


class Scheduler:
    """Serves each node on arrival, so that a slow node blocks no other."""

    def __init__(self, sampler: Sampler, concurrency: int) -> None:
        self._sampler = sampler
        self._concurrency = concurrency
        self._running_count = 0
        self._admission_queue: list[tuple[NodeKey, asyncio.Future[None]]] = []
        self.cpu_slots = asyncio.Semaphore(_CELLS_PER_CPU * (os.cpu_count() or 1))
        """Held while a cell computes, so that queueing for a CPU does not count against the cell's timeout."""

    def spawn_node[T](self, node: Coroutine[Any, Any, T], end_event: SchedulerEvent | None = None) -> asyncio.Task[T]:
        """Start `node`, and set `end_event` when it ends. It counts as running unless it blocks on this scheduler."""
        self._running_count += 1

        def on_end(_: object) -> None:
            if end_event:
                end_event.set()  # The parent is woken first, so that the running count never omits both nodes.
            self._release_slot()

        task = asyncio.create_task(node)
        task.add_done_callback(on_end)
        return task

    async def wait_for_admission(self, key: NodeKey) -> None:
        """Wait until fewer than `concurrency` nodes run. A parent that waits for its children is not counted."""
        future = asyncio.get_running_loop().create_future()
        heapq.heappush(self._admission_queue, (key, future))
        await self.block_on(future)

    async def wait_for_turn(self, key: NodeKey) -> None:
        """Wait until the node may access its tree's shared state, which it may then do until its next `await`."""

    async def sample_completion(self, key: NodeKey, request: SamplingRequest) -> Completion:
        return (await self._sampler.sample_completions([request]))[0]

    async def block_on[T](self, future: asyncio.Future[T]) -> T:
        """Wait for `future`, which `wake_node` resolves. The calling node does not count as running meanwhile."""
        self._release_slot()
        try:
            return await future
        finally:
            if future.cancelled():  # Otherwise the code that resolved `future` has counted the node.
                self._running_count += 1

    def wake_node[T](self, future: asyncio.Future[T], value: T) -> None:
        if not future.done():
            self._running_count += 1
            future.set_result(value)

    def _release_slot(self) -> None:
        self._running_count -= 1
        while self._admission_queue and self._running_count < self._concurrency:
            self._admit_next_node()

    def _admit_next_node(self) -> None:
        _, future = heapq.heappop(self._admission_queue)
        self.wake_node(future, None)


class LockstepScheduler(Scheduler):
    """Lets nodes access shared state only when every live node is blocked, and then in path order.

    Cells run concurrently in separate processes and finish in any order. That order never affects an environment, a
    budget or the composition of a batch, so a run on a CPU is deterministic unless a timeout fires.
    """

    def __init__(self, sampler: Sampler, concurrency: int) -> None:
        super().__init__(sampler, concurrency)
        self._all_blocked = asyncio.Event()
        self._pending_turns: dict[NodeKey, asyncio.Future[None]] = {}
        self._pending_samples: dict[NodeKey, tuple[SamplingRequest, asyncio.Future[Completion]]] = {}

    async def wait_for_turn(self, key: NodeKey) -> None:
        future = asyncio.get_running_loop().create_future()
        self._pending_turns[key] = future
        await self.block_on(future)

    async def sample_completion(self, key: NodeKey, request: SamplingRequest) -> Completion:
        future: asyncio.Future[Completion] = asyncio.get_running_loop().create_future()
        self._pending_samples[key] = request, future
        return await self.block_on(future)

    async def run_rounds(self) -> None:
        """Wake blocked nodes in rounds until no node is left. Turns come first, then admissions, then sampling."""
        while True:
            while self._running_count:
                self._all_blocked.clear()
                await self._all_blocked.wait()
            self._drop_cancelled_samples()
            free_slot_count = self._concurrency - len(self._pending_samples)
            if self._pending_turns:
                self._grant_turns()
            elif self._admission_queue and free_slot_count > 0:
                for _ in range(min(free_slot_count, len(self._admission_queue))):
                    self._admit_next_node()
            elif self._pending_samples:
                await self._sample_batch()
            else:
                return

    def _drop_cancelled_samples(self) -> None:
        self._pending_samples = {
            key: (request, future) for key, (request, future) in self._pending_samples.items() if not future.cancelled()
        }

    def _grant_turns(self) -> None:
        for key in sorted(self._pending_turns):
            self.wake_node(self._pending_turns.pop(key), None)

    async def _sample_batch(self) -> None:
        batch = [self._pending_samples.pop(key) for key in sorted(self._pending_samples)]
        requests, futures = zip(*batch, strict=True)
        try:
            completions = await self._sampler.sample_completions(requests)
        except Exception as error:
            self._running_count += len(futures)
            for future in futures:
                future.set_exception(error)
        else:
            for future, completion in zip(futures, completions, strict=True):
                self.wake_node(future, completion)

    def _release_slot(self) -> None:
        self._running_count -= 1
        if not self._running_count:
            self._all_blocked.set()


class SchedulerEvent:
    """Like `asyncio.Event`, for one waiting node, which its scheduler counts as blocked."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._waiter: asyncio.Future[None] | None = None
        self._is_set = False

    def set(self) -> None:
        self._is_set = True
        if self._waiter:
            self._scheduler.wake_node(self._waiter, None)

    def clear(self) -> None:
        self._is_set = False

    async def wait(self) -> None:
        if not self._is_set:
            self._waiter = asyncio.get_running_loop().create_future()
            await self._scheduler.block_on(self._waiter)
