"""The layout of a run's directory. Files are replaced atomically, and a resume drops what follows the last commit."""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sqlalchemy import URL

from orchestrator.errors import UsageError
from orchestrator.runtime.files import (
    append_jsonl,
    lock_directory,
    read_jsonl,
    remove_path,
    write_atomically,
    write_jsonl,
)

if TYPE_CHECKING:
    from orchestrator.config import KeepConfig

RUN_FORMAT = 2
"""Format 2 has `prompts.json`. A run of format 1 gains that file when it resumes, and keeps its format number."""
PRE_RL_CYCLE = -1
"""The cycle under which `taught.jsonl` lists the tasks that the initial weights were trained on."""
_RUN_ENTRIES = (
    *("checkpoints", "trees", "warm_start", "published", "teacher", "base_eval"),
    *("metrics.jsonl", "summary.json", "config.yaml", "taught.jsonl", "prompts.json"),
)
"""The subdirectories and files that a run overwrites."""
_CYCLE_ENTRY_NAME = re.compile(r"(?:cycle|train|test)-(\d+)(?:\.parquet)?")


@dataclass(frozen=True)
class RunDirectory:
    path: Path

    @property
    def warm_start_path(self) -> Path:
        return self.path / "warm_start"

    @property
    def teacher_eval_path(self) -> Path:
        return self.path / "teacher"

    @property
    def base_eval_path(self) -> Path:
        return self.path / "base_eval"

    @property
    def metrics_path(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def trained_tasks_path(self) -> Path:
        """The file with the `Task.digest` of each cycle's tasks. Unlike the trees, it is never pruned."""
        return self.path / "taught.jsonl"

    @property
    def default_library_url(self) -> URL:
        return URL.create("sqlite", database=str(self.path.absolute() / "library.sqlite"))

    @property
    def format_version(self) -> int | None:
        identity = self.read_identity()
        return identity["format"] if identity else None

    @property
    def has_weights(self) -> bool:
        return self.warm_start_path.exists() or self.last_checkpoint_cycle >= 0

    @property
    def last_checkpoint_cycle(self) -> int:
        """The cycle of the latest checkpoint, or -1 if there is none."""
        return max((cycle for _, cycle in self._list_by_cycle("checkpoints")), default=-1)

    def get_checkpoint_path(self, cycle: int) -> Path:
        return self.path / "checkpoints" / f"cycle-{cycle:06}"

    def get_trees_path(self, split: str, cycle: int) -> Path:
        return self.path / "trees" / f"{split}-{cycle:06}.parquet"

    @contextlib.contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Lock the directory for one run. Reject a directory with unrelated files that a run would overwrite."""
        if self.read_identity() is None:
            for name in _RUN_ENTRIES:
                if (self.path / name).exists():
                    raise UsageError(f"{self.path} is not a run's directory, and a run would overwrite its {name}")
        with lock_directory(self.path, "run"):
            yield

    def read_identity(self) -> dict[str, Any] | None:
        """Return the `format`, the `id` and the fixed `settings` in run.json, or None if there is no such file."""
        path = self.path / "run.json"
        if not path.is_file():
            return None
        try:
            identity: dict[str, Any] = json.loads(path.read_bytes())
            version = identity["format"]
        except (ValueError, KeyError, TypeError) as error:
            raise UsageError(f"{path} was not written by r2orch") from error
        if version not in range(1, RUN_FORMAT + 1):
            raise UsageError(f"{self.path} has format {version}, and this version of r2orch reads up to {RUN_FORMAT}")
        return identity

    def write_text(self, name: str, text: str) -> None:
        with write_atomically(self.path / name) as partial_path:
            partial_path.write_text(text, encoding="utf-8")

    def read_metrics(self) -> list[dict[str, Any]]:
        return read_jsonl(self.metrics_path)

    def append_metrics(self, row: dict[str, Any]) -> None:
        append_jsonl(self.metrics_path, [row])

    def rewind_to_cycle(self, last_cycle: int) -> list[dict[str, Any]]:
        """Delete everything that was written after `last_cycle`, and return the remaining metrics."""
        for path, cycle in self._list_by_cycle("checkpoints") + self._list_by_cycle("trees"):
            if cycle > last_cycle:
                remove_path(path)
        for path in (*self.path.glob("checkpoints/.*.partial"), *self.path.glob("trees/.*.partial")):
            remove_path(path)
        for path in (self.metrics_path, self.trained_tasks_path):
            write_jsonl(path, [row for row in read_jsonl(path) if row["cycle"] <= last_cycle])
        return self.read_metrics()

    def prune_old_files(self, keep: KeepConfig, best_cycle: int | None = None) -> None:
        """Delete the checkpoints and trees that are older than `keep` allows. Call this only just after a commit.

        The checkpoint of `best_cycle` is kept, and so are the trees of every cycle with an evaluation.
        """
        for path, cycle in self._list_by_cycle("checkpoints")[: -keep.checkpoints]:
            if cycle != best_cycle:
                remove_path(path)
        tree_files = self._list_by_cycle("trees")
        evaluated_cycles = {cycle for path, cycle in tree_files if path.name.startswith("test")}
        last_expired_cycle = self.last_checkpoint_cycle - keep.trees
        for path, cycle in tree_files:
            if cycle <= last_expired_cycle and cycle not in evaluated_cycles:
                remove_path(path)

    def _list_by_cycle(self, subdirectory: str) -> list[tuple[Path, int]]:
        """Return the path and the cycle of each entry in `subdirectory`, oldest first."""
        entries = []
        for path in self.path.glob(f"{subdirectory}/*"):
            if match := _CYCLE_ENTRY_NAME.fullmatch(path.name):
                entries.append((path, int(match[1])))
        return sorted(entries, key=lambda entry: entry[1])


def count_rollouts(row: Mapping[str, Any]) -> int:
    """Return the number of training trees in a cycle's metrics, with the attempts of the search."""
    return int(row.get("train/trees", 0) + row.get("search/trees", 0))
