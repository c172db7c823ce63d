"""Self-imitation in a run: the search over earlier replies, and the replay buffer that its successes feed.

Both act only in a cycle in which a family's tasks share their replies and some of its roots failed.
"""

import json
import math
import random
from collections.abc import Iterator, Sequence
from pathlib import Path

from orchestrator.algorithms.replay import ReplayBuffer
from orchestrator.config import Config
from orchestrator.curriculum.reply_memory import ReplyMemory
from orchestrator.curriculum.reply_search import ReplySearch
from orchestrator.run.progress import Progress
from orchestrator.seeds import derive_seed
from orchestrator.trainer.samples import TrainingSample
from orchestrator.types import Group, SearchResult

_BUFFER_FILE = "replay.npz"
_SEARCH_FILE = "search.json"
_DEFAULT_REPLAY_STEPS = 24


def get_max_replay_steps(config: Config) -> int:
    """Return `update.replay_steps`. Its default is 0 in the recipes without skills or context distillation."""
    if config.model.api.url:  # There are no weights to train.
        return 0
    if config.update.replay_steps is not None:
        return config.update.replay_steps
    return _DEFAULT_REPLAY_STEPS if config.skills.enabled and config.update.internalisation else 0


class SelfImitation:
    """With no replay steps it does nothing and stores nothing."""

    def __init__(self, config: Config, progress: Progress, memory: ReplyMemory, search: ReplySearch) -> None:
        self._config = config
        self._progress = progress
        self._memory = memory
        self._search = search
        self._max_steps = get_max_replay_steps(config)
        self._buffer = ReplayBuffer()
        self._failure_count = 0
        """The number of the current cycle's failed roots in the families that share their replies."""

    def collect_successes(self, groups: Sequence[Group]) -> SearchResult:
        """Search one further task for each failed root, and add all successes to the buffer.

        The search therefore shrinks as the policy improves.
        """
        if not self._max_steps:
            return SearchResult()
        self._memory.record_groups(groups)
        sharing_groups = [group for group in groups if group.task.family in self._memory.sharing_families]
        self._failure_count = sum(tree.success == 0 for group in sharing_groups for tree in group.trees)
        self._search.closed_tasks.update(
            group.task_index for group in sharing_groups if any(tree.success == 1 for tree in group.trees)
        )
        result = SearchResult()
        if self._failure_count and self._config.rollout.search_attempts:
            result = self._search.search_tasks(self._progress.cycle, self._failure_count)
        self._progress.rollout_count += result.tree_count
        self._buffer.add_successes([*sharing_groups, *result.groups])
        return result

    def iterate_batches(self) -> Iterator[list[TrainingSample]]:
        """Yield this cycle's replay batches. A small buffer gives only enough of them to read it once."""
        if not self._failure_count:
            return
        batch_size = self._config.update.replay_batch
        rng = random.Random(derive_seed(self._config.seed, "replay", self._progress.cycle))
        for _ in range(min(self._max_steps, math.ceil(len(self._buffer) / batch_size))):
            yield self._buffer.sample_batch(batch_size, rng)

    def save_checkpoint(self, checkpoint_path: Path) -> None:
        if self._max_steps:
            self._buffer.save_samples(checkpoint_path / _BUFFER_FILE)
            state = {"replies": self._memory.serialize_replies(), "closed_tasks": sorted(self._search.closed_tasks)}
            (checkpoint_path / _SEARCH_FILE).write_text(json.dumps(state))

    def load_checkpoint(self, checkpoint_path: Path) -> None:
        """Restore the buffer and the search. A checkpoint of run format 1 has neither."""
        if (checkpoint_path / _SEARCH_FILE).exists():
            self._buffer.load_samples(checkpoint_path / _BUFFER_FILE)
            state = json.loads((checkpoint_path / _SEARCH_FILE).read_bytes())
            self._memory.load_replies(state["replies"])
            self._search.closed_tasks = set(state["closed_tasks"])
