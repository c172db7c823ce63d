"""A sequence of tasks that are stored on disk, so that memory grows with their number and not with their size."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from orchestrator.tasks.skipped import SkippedRow
from orchestrator.tasks.spool import Spool

RECORD_DTYPE = np.dtype(
    [
        ("spool_index", "u8"),
        ("level", "u8"),  # an index into `TaskTable.level_names`
        ("key", "u8"),  # `Task.digest(split_seed)`
        ("content", "u8"),  # a hash of the gold answer, or of `Task.data`
        ("variant", "u8"),  # a hash of what distinguishes tasks with the same goal, such as their passages
        ("part", "u8"),  # the index of the file or Hub split
        ("row_number", "u8"),
        ("from_heldout_source", "u8"),
    ]
)


@dataclass(frozen=True, eq=False)
class TaskTable(Sequence[Any]):
    """A subset of the tasks in `spool`. A slice is another table."""

    spool: Spool
    level_names: Sequence[str]
    records: np.ndarray
    """One `RECORD_DTYPE` record for each task of this subset."""
    usable_records: np.ndarray
    """The records of the source's usable, distinct tasks before the split, both training and held-out."""
    skipped_rows: Sequence[SkippedRow]
    """The rows of the source that yield no task."""

    def get_level(self, index: int) -> str:
        """Return the level of a task without loading it."""
        name: str = self.level_names[self.records["level"][index]]
        return name

    def select_subset(self, selection: Any) -> TaskTable:
        """Return the tasks that `selection` selects: a slice, a boolean mask or an array of indices."""
        return replace(self, records=self.records[selection])

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return self.select_subset(index)
        return self.spool[self.records["spool_index"][index]]
