"""Batches concurrent requests to an in-process sampler. It samples in a thread, and never during an optimizer step."""

import asyncio
import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager

from orchestrator.inference.sampler import Completion, Sampler, SamplingRequest
from orchestrator.runtime.batching import DynamicBatcher


class QueuedSampler(Sampler):
    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self._weights_lock = threading.RLock()
        self._batcher = DynamicBatcher(self._sample_batch)

    async def sample_completions(self, requests: Sequence[SamplingRequest]) -> list[Completion]:
        return await self._batcher(requests)

    def _sample_batch(self, requests: Sequence[SamplingRequest]) -> list[Completion]:
        with self._weights_lock:
            return asyncio.run(self._sampler.sample_completions(requests))

    def update_weights(self, weight_version: int) -> None:
        with self._weights_lock:
            self._sampler.update_weights(weight_version)

    def pause_generation(self) -> AbstractContextManager[object]:
        return self._weights_lock
