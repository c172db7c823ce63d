"""Reads rows from delimited text and from Excel workbooks. Both locate the header and build rows the same way."""

import contextlib
import csv
import datetime
import itertools
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from orchestrator.errors import UsageError
from orchestrator.tasks.columns import (
    ANSWER_COLUMNS,
    QUESTION_COLUMNS,
    AmbiguousNumber,
    CommaNumber,
    MalformedRow,
    Rows,
    describe_columns,
    normalize_column_name,
)

type _Record = tuple[int, list[str] | MalformedRow]
"""A row number, and that row's cells."""

_DELIMITERS = ",;\t"
_MAX_TITLE_ROWS = 5
_HEADER_SEARCH_ROWS = _MAX_TITLE_ROWS + 2
"""The titles, the header and the first data row."""
_SAMPLE_LINES = 20
_SAMPLE_LINE_CHARS = 1000
_MAX_WORKBOOK_BYTES = 1 << 30
_MAX_EXCERPT_CHARS = 200
_SHORT_NAME = re.compile(r"\s*([\w#()%/.-]+( [\w#()%/-]+){0,2})?\s*")
_COMMA_NUMBER = re.compile(r"\s*-?\d{1,30}(?:[.\s']\d{3})*,\d+\s*")
_COMMA_THOUSANDS = re.compile(r"\s*-?[1-9]\d{0,2},\d{3}\s*")
_POINT_THOUSANDS = re.compile(r"\s*-?[1-9]\d{0,2}(?:\.\d{3})+\s*")


def read_delimited(path: Path, lines: Iterator[str]) -> Rows:
    """Read CSV or TSV `lines`, with the delimiter that is detected in the first of them."""
    import clevercsv

    first_lines = list(itertools.islice(lines, _SAMPLE_LINES))
    sample = [line[:_SAMPLE_LINE_CHARS].rstrip("\r\n") for line in first_lines if line.strip()] or [""]
    candidates = [delimiter for delimiter in _DELIMITERS if delimiter in sample[0]] or list(_DELIMITERS)
    dialect = clevercsv.Detector().detect("\n".join(sample).replace("\0", ""), delimiters=candidates)
    delimiter = dialect.delimiter if dialect and dialect.delimiter in candidates else candidates[0]

    header = _find_header(_parse_sample(sample, delimiter))
    if len(header) < 2:
        delimiter = ","  # The detected delimiter is punctuation in a file of one column.
    is_padded = len(header) > 1 and all(name.startswith(" ") for name in header[1:])
    records = _parse_records(path, itertools.chain(first_lines, lines), delimiter, is_padded)
    return _build_rows(path, records, delimiter)


def read_workbook(path: Path) -> Rows:
    """Read the one visible sheet that holds a table. Sheets with a question and an answer column take precedence."""
    with _open_workbook(path) as sheets:
        headers = {sheet: _find_sheet_header(sheet) for sheet in sheets}
        tables = (
            [sheet for sheet in sheets if _is_task_header(headers[sheet])]
            or [sheet for sheet in sheets if len(headers[sheet]) > 1]
            or [sheet for sheet in sheets if headers[sheet]]
        )
        if len(tables) > 1:
            names = ", ".join(sheet.title for sheet in tables)[:_MAX_EXCERPT_CHARS]
            raise UsageError(f"{path} has tables on several sheets ({names}); save each sheet as a separate file")
        for sheet in tables:
            yield from _build_rows(path, _read_sheet(sheet), delimiter="")


def has_task_sheet(path: Path) -> bool:
    """Return whether a visible sheet has a question column and an answer column."""
    with _open_workbook(path) as sheets:
        return any(_is_task_header(_find_sheet_header(sheet)) for sheet in sheets)


def _parse_sample(sample: list[str], delimiter: str) -> list[list[str]]:
    return [cells for cells in csv.reader(sample, delimiter=delimiter) if _count_nonblank_cells(cells)]


def _parse_records(path: Path, lines: Iterable[str], delimiter: str, is_padded: bool) -> Iterator[_Record]:
    record_lines: list[str] = []

    def track_lines() -> Iterator[str]:
        for line in lines:
            record_lines.append(line)
            yield line

    reader = csv.reader(track_lines(), delimiter=delimiter, skipinitialspace=is_padded, strict=True)
    while True:
        record_lines.clear()
        cells: list[str] | MalformedRow
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if len(record_lines) > 1:  # The row boundaries are lost.
                first_line = reader.line_num - len(record_lines) + 1
                raise UsageError(
                    f"{path}, row {reader.line_num}: {error}; check the quote that opens in row {first_line}"
                ) from error
            # Many TSV writers never quote, so a cell may begin with a literal quote.
            cells = record_lines[0].rstrip("\r\n").split("\t") if delimiter == "\t" else MalformedRow(str(error))
        yield reader.line_num, cells


def _build_rows(path: Path, records: Iterable[_Record], delimiter: str) -> Rows:
    nonblank_records = (
        (row_number, cells)
        for row_number, cells in records
        if isinstance(cells, MalformedRow) or _count_nonblank_cells(cells)
    )
    first_records = list(itertools.islice(nonblank_records, _HEADER_SEARCH_ROWS))
    header = _find_header([cells for _, cells in first_records if isinstance(cells, list)])
    names = [normalize_column_name(name) for name in header if name.strip()]
    for name, count in Counter(names).items():
        if count > 1:
            raise UsageError(f"{path}: two columns are named {name[:100]!r}; {describe_columns(names)}")
    header_index = next((index for index, (_, cells) in enumerate(first_records) if cells is header), -1)
    for row_number, cells in itertools.chain(first_records[header_index + 1 :], nonblank_records):
        if isinstance(cells, MalformedRow):
            yield row_number, cells
        elif _count_nonblank_cells(cells[len(header) :]):
            detail = f"it has {len(cells)} cells, and the header {len(header)}; is a quote missing?"
            yield row_number, MalformedRow(detail)
        else:
            row = {name: _mark_ambiguous_number(cell, delimiter) for name, cell in zip(header, cells, strict=False)}
            yield row_number, row


def _find_header(records: Sequence[list[str]]) -> list[str]:
    """Return the header among the first non-empty `records`. The records above it are titles.

    It is the first record that names a question and an answer column. Otherwise it is the first record with
    several cells, provided that below a title these are short names and the next record has several cells too.
    """
    candidates = records[: _MAX_TITLE_ROWS + 1]
    for cells in candidates:
        if _is_task_header(cells):
            return cells
    for index, cells in enumerate(candidates):
        has_several_cells = _count_nonblank_cells(cells) > 1
        if index == 0 and (has_several_cells or not cells[0].strip()):  # A data frame's index has no name.
            return cells
        has_short_names = has_several_cells and all(map(_SHORT_NAME.fullmatch, cells))
        if has_short_names and index + 1 < len(records) and len(records[index + 1]) > 1:
            return cells
    return records[0] if records else []


def _is_task_header(cells: Sequence[str]) -> bool:
    names = set(map(normalize_column_name, cells))
    return not names.isdisjoint(QUESTION_COLUMNS) and not names.isdisjoint((*ANSWER_COLUMNS, "solution"))


def _count_nonblank_cells(cells: Sequence[str]) -> int:
    return sum(1 for cell in cells if cell and not cell.isspace())


def _mark_ambiguous_number(cell: str, delimiter: str) -> str:
    """Return `cell` as an `AmbiguousNumber` if its value depends on the locale.

    Semicolons separate cells in locales where the comma is the decimal mark and the point groups digits.
    """
    if _COMMA_NUMBER.fullmatch(cell):
        if delimiter == ";":
            return CommaNumber(cell)
        return cell if _COMMA_THOUSANDS.fullmatch(cell) else AmbiguousNumber(cell)
    return AmbiguousNumber(cell) if delimiter == ";" and _POINT_THOUSANDS.fullmatch(cell) else cell


@contextlib.contextmanager
def _open_workbook(path: Path) -> Iterator[list[Any]]:
    """Yield the visible worksheets of `path`, opened for streaming."""
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > _MAX_WORKBOOK_BYTES:
                raise UsageError(f"{path} unpacks to over {_MAX_WORKBOOK_BYTES >> 30} GiB; save it as CSV")
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # about styles and extensions
            workbook = openpyxl.load_workbook(path, read_only=True, data_only=True)
        with contextlib.closing(workbook):
            yield [sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible"]
    except UsageError:
        raise
    except Exception as error:  # zipfile, the XML parser and openpyxl share no exception class.
        cause = " ".join(str(error).split())[:_MAX_EXCERPT_CHARS]
        raise UsageError(f"cannot read {path} as an Excel workbook: {cause}") from error


def _find_sheet_header(sheet: Any) -> list[str]:
    nonblank_records = (cells for _, cells in _read_sheet(sheet) if _count_nonblank_cells(cells))
    return _find_header(list(itertools.islice(nonblank_records, _HEADER_SEARCH_ROWS)))


def _read_sheet(sheet: Any) -> Iterator[tuple[int, list[str]]]:
    sheet.reset_dimensions()  # Some writers store a wrong size, which would truncate the table.
    for row_number, cells in enumerate(sheet.iter_rows(), 1):
        yield row_number, list(map(_format_cell, cells))


def _format_cell(cell: Any) -> str:
    """Return the text that a CSV export of `cell` would hold, at Excel's precision of 15 digits."""
    value = cell.value
    if isinstance(value, int | float) and "%" in cell.number_format:
        return f"{value * 100:.15g}%"
    if isinstance(value, float):
        return f"{value:.15g}"
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    return "" if value is None else str(value)
