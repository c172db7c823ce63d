"""Records and reports the rows that yield no task. Each row is a task, is excluded by level, or is recorded here."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any, Protocol

from orchestrator.runtime.files import write_atomically
from orchestrator.tasks.spool import Spool
from skills.escaping import escape_control_characters

REPORT_NAME = "skipped_rows.jsonl"


class SkipReason(StrEnum):
    UNUSABLE = "unusable"
    UNANSWERABLE = "unanswerable"
    REPEATED = "repeated"
    CONFLICTING = "with conflicting answers"
    HELD_OUT = "also held out"


class UnanswerableRowError(ValueError):
    """The dataset marks the question as having no answer. Such a row does not count towards rejecting the file."""


@dataclass(frozen=True)
class SkippedRow:
    source: str
    row_number: int
    reason: SkipReason
    detail: str


def serialize_skipped_row(row: SkippedRow) -> dict[str, str | int]:
    """Return one record of `skipped_rows.jsonl`, which only users read."""
    return {"source": row.source, "row_number": row.row_number, "reason": row.reason.value, "detail": row.detail}


class SkippedRows(Sequence[SkippedRow]):
    """An append-only list on disk, because a dataset that repeats each problem 100 times skips millions of rows."""

    def __init__(self) -> None:
        self._spool = Spool()

    def append(self, row: SkippedRow) -> None:
        self._spool.append((row.source, row.row_number, row.reason.value, row.detail))

    def __len__(self) -> int:
        return len(self._spool)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[row_index] for row_index in range(len(self))[index]]
        source, row_number, reason, detail = self._spool[range(len(self))[index]]
        return SkippedRow(source, row_number, SkipReason(reason), detail)


class HasSkippedRows(Protocol):
    @property
    def skipped_rows(self) -> Sequence[SkippedRow]: ...


def report_skipped_rows(pool: HasSkippedRows, directory: Path) -> str | None:
    """Write `pool.skipped_rows` to `directory`, and return a one-line summary. Return None if there are none."""
    if not pool.skipped_rows:
        return None
    report_path = directory / REPORT_NAME
    counts = Counter[SkipReason]()
    with write_atomically(report_path) as partial_path, partial_path.open("w", encoding="utf-8") as file:
        for row in pool.skipped_rows:
            counts[row.reason] += 1
            file.write(json.dumps(serialize_skipped_row(row)) + "\n")
    noun = "row" if counts.total() == 1 else "rows"
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in counts.most_common())
    return escape_control_characters(f"Skipped {counts.total():,} {noun} ({reasons}); see {report_path}")
