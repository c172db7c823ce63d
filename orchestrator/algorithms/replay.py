"""Self-imitation: SFT on a replay buffer of the run's own successful nodes, without the skills that they read.

Batches are balanced across distinct solutions. Otherwise the answers that the policy finds first would be replayed
most, and it would collapse onto them.
"""

import hashlib
import random
from collections import deque
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from orchestrator.algorithms.context_distillation import build_context_distillation_sample, names_a_skill
from orchestrator.trainer.samples import TrainingSample
from orchestrator.types import Group

MAX_BUFFER_TOKENS = 4_000_000


class ReplayBuffer:
    """Holds distinct samples in one queue for each solution, which is a sequence of target tokens."""

    def __init__(self, max_tokens: int = MAX_BUFFER_TOKENS) -> None:
        self._max_tokens = max_tokens
        self._queues: dict[bytes, deque[TrainingSample]] = {}
        """Each queue starts with the sample that is replayed next."""
        self._sample_digests: set[bytes] = set()
        self._token_count = 0

    def __len__(self) -> int:
        return len(self._sample_digests)

    def add_successes(self, groups: Iterable[Group]) -> None:
        """Add every node of `groups` with a success of 1, unless the buffer already has its tokens."""
        nodes = (node for group in groups for tree in group.trees for node in tree.nodes)
        for node in nodes:
            if node.success != 1 or names_a_skill(node):
                continue
            if sample := build_context_distillation_sample(node, 1.0):
                self._add_sample(sample)
        while self._token_count > self._max_tokens:
            self._evict_sample()

    def sample_batch(self, size: int, rng: random.Random) -> list[TrainingSample]:
        """Return up to `size` distinct samples, weighted for a mean loss per target token.

        Solutions take turns in a random order, and so do the samples of one solution in the order of their queue.
        """
        queues = rng.sample(list(self._queues.values()), min(size, len(self._queues)))
        samples: list[TrainingSample] = []
        for turn in range(size):
            for queue in queues:
                if turn < len(queue) and len(samples) < size:
                    samples.append(queue[0])
                    queue.rotate(-1)
        target_count = sum(len(sample.targets) for sample in samples)
        return [replace(sample, weights=sample.weights / target_count) for sample in samples]

    def save_samples(self, path: Path) -> None:
        samples = [sample for queue in self._queues.values() for sample in reversed(queue)]
        np.savez_compressed(
            path,
            tokens=_concatenate_indices(sample.tokens for sample in samples),
            targets=_concatenate_indices(sample.targets for sample in samples),
            token_counts=np.array([len(sample.tokens) for sample in samples], np.int64),
            target_counts=np.array([len(sample.targets) for sample in samples], np.int64),
        )

    def load_samples(self, path: Path) -> None:
        """Fill an empty buffer from the file of `save_samples`, with its queues in the same order."""
        with np.load(path) as arrays:
            all_tokens = np.split(arrays["tokens"], arrays["token_counts"].cumsum())[:-1]
            all_targets = np.split(arrays["targets"], arrays["target_counts"].cumsum())[:-1]
        for tokens, targets in zip(all_tokens, all_targets, strict=True):
            self._add_sample(TrainingSample(tokens, targets, np.ones(len(targets), np.float32), None))

    def _add_sample(self, sample: TrainingSample) -> None:
        digest = _hash_tokens(sample.tokens)
        if digest not in self._sample_digests:
            self._sample_digests.add(digest)
            self._token_count += len(sample.tokens)
            self._queues.setdefault(_hash_tokens(sample.tokens[sample.targets]), deque()).appendleft(sample)

    def _evict_sample(self) -> None:
        """Remove a sample of the most common solution, or of the oldest among equally common ones."""
        solution = max(self._queues, key=lambda key: len(self._queues[key]))
        sample = self._queues[solution].pop()
        if not self._queues[solution]:
            del self._queues[solution]
        self._sample_digests.remove(_hash_tokens(sample.tokens))
        self._token_count -= len(sample.tokens)


def _hash_tokens(tokens: np.ndarray) -> bytes:
    return hashlib.blake2b(tokens.tobytes(), digest_size=16).digest()


def _concatenate_indices(arrays: Iterable[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.empty(0, np.int64), *arrays])
