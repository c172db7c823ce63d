"""Prints rows as an aligned table. Control characters in a value never reach the terminal."""

import shutil
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from orchestrator.runtime.terminal_text import sanitize_text

_COLUMN_SEPARATOR = "  "
_MIN_LAST_COLUMN_WIDTH = 20


def print_table(rows: Sequence[Mapping[str, Any]]) -> None:
    """Print a header and one line per row. On a terminal, the last column is truncated to fit the width."""
    column_names = list(dict.fromkeys(name for row in rows for name in row))
    row_cells = [[sanitize_text(str(row.get(name, ""))) for name in column_names] for row in rows]
    widths = [max(map(len, column)) for column in zip(column_names, *row_cells, strict=True)]
    header = _align_cells(column_names, widths)
    lines = [_align_cells(cells, widths) for cells in row_cells]
    if sys.stdout.isatty():
        min_width = sum(widths[:-1]) + len(_COLUMN_SEPARATOR) * len(widths) + _MIN_LAST_COLUMN_WIDTH
        max_width = max(shutil.get_terminal_size().columns, min_width)
        header = f"\x1b[1m{header}\x1b[0m"
        lines = [line if len(line) <= max_width else f"{line[: max_width - 1]}…" for line in lines]
    print(header, *lines, sep="\n")


def _align_cells(cells: Sequence[str], widths: Sequence[int]) -> str:
    return _COLUMN_SEPARATOR.join(map(str.ljust, cells, widths, strict=True)).rstrip()
