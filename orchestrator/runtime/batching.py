"""Dynamic batching for a blocking function: the inputs that arrive while one batch runs form the next batch."""

import asyncio
from collections.abc import Callable, Sequence


class DynamicBatcher[Input, Output]:
    def __init__(self, process_batch: Callable[[list[Input]], list[Output]]) -> None:
        self._process_batch = process_batch
        self._queued_inputs: list[Input] = []
        self._running_batch: asyncio.Task[list[Output]] | None = None
        self._next_batch: asyncio.Task[list[Output]] | None = None

    async def __call__(self, inputs: Sequence[Input]) -> list[Output]:
        """Add `inputs` to the next batch, and return their outputs."""
        # A batch that has not started is done only if it was cancelled together with its event loop.
        if self._next_batch is None or self._next_batch.done():
            self._queued_inputs = []
            self._next_batch = asyncio.create_task(self._run_batch())
        start = len(self._queued_inputs)
        self._queued_inputs += inputs
        outputs = await asyncio.shield(self._next_batch)
        return outputs[start : start + len(inputs)]

    async def _run_batch(self) -> list[Output]:
        """Process the queued inputs in a thread, because a blocked event loop would make cells time out."""
        if self._running_batch and not self._running_batch.done():
            await asyncio.wait([self._running_batch])
        self._running_batch = self._next_batch
        self._next_batch = None
        return await asyncio.to_thread(self._process_batch, self._queued_inputs)
