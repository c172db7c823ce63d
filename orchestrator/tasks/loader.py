"""Parses rows into a table of distinct tasks, and records each row that it skips."""

import hashlib
import pickle
import re
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from orchestrator.config import SourceConfig
from orchestrator.errors import UsageError
from orchestrator.tasks.columns import Row, Rows, format_row_error
from orchestrator.tasks.layouts import normalize_row
from orchestrator.tasks.skipped import SkippedRow, SkippedRows, SkipReason, UnanswerableRowError
from orchestrator.tasks.spool import Spool
from orchestrator.tasks.table import RECORD_DTYPE, TaskTable
from orchestrator.types import Task
from skills.escaping import escape_control_characters

type RowParser = Callable[[str, Row], Task]
"""Creates a task from its id and a row. Raises `ValueError` if the row is unusable."""
type Part = tuple[str, Rows]
"""Rows, with the name of their file or Hub split."""
type Fingerprint = Callable[[Task], Any]
"""Returns a value whose `repr` identifies one aspect of a task."""

_TOTALS_LABEL = re.compile(r"(grand |sub)?totals?:?", re.IGNORECASE)
_MAX_LEADING_UNUSABLE_ROWS = 10_000
"""A file that begins with this many unusable rows is rejected without reading the rest."""
_MAX_DETAIL_CHARS = 400


class TaskLoader:
    """Loads the training and held-out parts of one source.

    With `get_gold`, rows that share a digest are repeats if their gold answers agree, and conflict otherwise.
    Without it they are repeats if their `Task.data` agree, and distinct tasks otherwise.
    `get_variant` distinguishes rows that share a digest. It changes the digest of those rows only.
    """

    def __init__(
        self, config: SourceConfig, parse_row: RowParser, get_gold: Fingerprint | None, get_variant: Fingerprint | None
    ) -> None:
        self._config = config
        self._parse_row = parse_row
        self._get_gold = get_gold
        self._get_variant = get_variant
        self._selected_levels = [level.lower() for level in config.levels]
        self._spool = Spool()
        self._record_fields = array("Q")
        self._level_indices: dict[str, int] = {}
        self._sources: list[str] = []
        self._skipped_rows = SkippedRows()

    def load_parts(self, train: Sequence[Part], heldout: Sequence[Part]) -> TaskTable:
        """Return the usable, distinct tasks in file order, without the training tasks that `heldout` also has."""
        self._read_parts(train, is_heldout=False)
        self._read_parts(heldout, is_heldout=True)
        records = np.frombuffer(self._record_fields, RECORD_DTYPE)
        self._rekey_variants(records)
        train_records = self._drop_duplicates(records[records["from_heldout_source"] == 0])
        heldout_records = self._drop_duplicates(records[records["from_heldout_source"] == 1])
        records = np.concatenate([self._drop_overlap(train_records, heldout_records), heldout_records])
        return TaskTable(self._spool, list(self._level_indices), records, records, self._skipped_rows)

    def _read_parts(self, parts: Sequence[Part], is_heldout: bool) -> None:
        if not parts:
            return
        levels: set[str] = set()
        for source, rows in parts:
            levels |= self._read_part(source, rows, is_heldout)
        first_source, _ = parts[0]
        if not levels:
            raise UsageError(f"{first_source} holds no tasks")
        for level in self._selected_levels:
            if level not in levels:
                raise UsageError(f"{first_source} has no tasks of level {level!r}; it has {', '.join(sorted(levels))}")

    def _read_part(self, source: str, rows: Rows, is_heldout: bool) -> set[str]:
        """Spool the tasks of one file, and return the levels that it has."""
        self._sources.append(source)
        file_name = escape_control_characters(Path(source).name)
        levels = set()
        usable_count = 0
        skip_counts = Counter[SkipReason]()
        first_skipped: dict[SkipReason, SkippedRow] = {}
        for row_number, raw_row in rows:
            row: Row = {}
            try:
                if row := normalize_row(raw_row, self._config.columns):
                    task = self._parse_row(f"{file_name}:{row_number}", row)
                    levels.add(self._add_task(task, row_number, is_heldout))
                    usable_count += 1
            except (ValueError, RecursionError) as error:
                reason = SkipReason.UNANSWERABLE if isinstance(error, UnanswerableRowError) else SkipReason.UNUSABLE
                detail = (
                    "it is nested too deeply" if isinstance(error, RecursionError) else format_row_error(error, row)
                )
                skipped_row = SkippedRow(source, row_number, reason, detail[:_MAX_DETAIL_CHARS])
                self._skipped_rows.append(skipped_row)
                first_skipped.setdefault(reason, skipped_row)
                skip_counts[reason] += 1
                if not usable_count and skip_counts[SkipReason.UNUSABLE] == _MAX_LEADING_UNUSABLE_ROWS:
                    break
        _require_usable_part(usable_count, skip_counts, first_skipped.values())
        return levels

    def _add_task(self, task: Task, row_number: int, is_heldout: bool) -> str:
        """Spool `task` unless `tasks.levels` excludes it, and return its level."""
        if _TOTALS_LABEL.fullmatch(task.goal):
            raise ValueError("a row of totals is no task")
        if not task.level.isprintable():
            task = replace(task, level=escape_control_characters(task.level))
        if self._selected_levels and task.level not in self._selected_levels:
            return task.level
        content = ascii(self._get_gold(task)).encode() if self._get_gold else pickle.dumps(task.data)
        record = (  # in the order of `RECORD_DTYPE`
            len(self._spool),
            self._level_indices.setdefault(task.level, len(self._level_indices)),
            task.digest(self._config.split_seed),
            _hash_bytes(content),
            _hash_bytes(ascii(self._get_variant(task)).encode()) if self._get_variant else 0,
            len(self._sources) - 1,
            row_number,
            is_heldout,
        )
        self._spool.append(task)
        self._record_fields.extend(record)
        return task.level

    def _rekey_variants(self, records: np.ndarray) -> None:
        """Give distinct digests to the tasks that share a digest but differ in their variant."""
        if self._get_variant is None:
            return
        for index in np.flatnonzero(_differs_within_key(records, "variant")):
            task = self._spool[records["spool_index"][index]]
            task = replace(task, key=f"{task.key}{records['variant'][index]:016x}")
            records["spool_index"][index] = len(self._spool)
            records["key"][index] = task.digest(self._config.split_seed)
            self._spool.append(task)

    def _drop_duplicates(self, records: np.ndarray) -> np.ndarray:
        """Keep the first of the records that have the same key and content."""
        if self._get_gold is not None:
            records = self._drop_conflicts(records)
        order = np.lexsort((records["content"], records["key"]))  # It is stable, so the first copy starts its run.
        keys = records["key"][order]
        contents = records["content"][order]
        starts_run = np.ones(len(records), bool)
        starts_run[1:] = (keys[1:] != keys[:-1]) | (contents[1:] != contents[:-1])
        first_copies = np.empty(len(records), np.intp)
        first_copies[order] = order[starts_run][np.cumsum(starts_run) - 1]
        is_repeat = first_copies != np.arange(len(records))
        self._skip_records(records[is_repeat], records[first_copies[is_repeat]], SkipReason.REPEATED, "it repeats")
        return records[~is_repeat]

    def _drop_conflicts(self, records: np.ndarray) -> np.ndarray:
        """Drop every copy of a question that has several gold answers, since any of them may be the wrong one."""
        is_conflict = _differs_within_key(records, "content")
        conflicts = records[is_conflict]
        first_copies = conflicts[_find_first_indices(conflicts, conflicts)]
        self._skip_records(conflicts, first_copies, SkipReason.CONFLICTING, "answers differ among the copies of")
        if 2 * len(conflicts) > len(records):
            raise UsageError(
                f"{self._format_location(conflicts[0])}: its question occurs again with another answer, as in "
                f"{len(conflicts):,} of {len(records):,} rows; if another column completes the question, "
                "set tasks.columns.question or tasks.columns.context"
            )
        return records[~is_conflict]

    def _drop_overlap(self, train: np.ndarray, heldout: np.ndarray) -> np.ndarray:
        is_heldout = np.isin(train["key"], heldout["key"])
        overlap = train[is_heldout]
        if len(train) and is_heldout.all():
            raise UsageError(f"every task in {self._sources[0]} is also held out, so none is left to train on")
        self._skip_records(
            overlap, heldout[_find_first_indices(overlap, heldout)], SkipReason.HELD_OUT, "it is held out as"
        )
        return train[~is_heldout]

    def _skip_records(
        self, records: np.ndarray, related_records: np.ndarray, reason: SkipReason, relation: str
    ) -> None:
        """Record each of `records` as skipped, citing the location of its counterpart in `related_records`."""
        for record, related in zip(records, related_records, strict=True):
            detail = f"{relation} {self._format_location(related)}"
            self._skipped_rows.append(
                SkippedRow(self._sources[record["part"]], int(record["row_number"]), reason, detail)
            )

    def _format_location(self, record: Any) -> str:
        return f"{self._sources[record['part']]}, row {record['row_number']}"


def _require_usable_part(
    usable_count: int, skip_counts: Counter[SkipReason], first_skipped_rows: Iterable[SkippedRow]
) -> None:
    """Raise `UsageError` if all rows of a part were skipped, or more than half of them are unusable."""
    row_count = usable_count + skip_counts.total()
    for row in first_skipped_rows:
        skip_count = skip_counts[row.reason]
        if not usable_count or (row.reason is SkipReason.UNUSABLE and 2 * skip_count > row_count):
            raise UsageError(
                f"{row.source}, row {row.row_number}: {row.detail} "
                f"({skip_count:,} of {row_count:,} rows read are {row.reason})"
            )


def _hash_bytes(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest())


def _find_first_indices(records: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """For each of `records`, return the index of the first candidate with the same key, which must exist."""
    keys, first_indices = np.unique(candidates["key"], return_index=True)
    return first_indices[np.searchsorted(keys, records["key"])]


def _differs_within_key(records: np.ndarray, field: str) -> np.ndarray:
    """Return a mask of the records whose key occurs with more than one value of `field`."""
    differs_from_first = records[field] != records[field][_find_first_indices(records, records)]
    return np.isin(records["key"], records["key"][differs_from_first])
