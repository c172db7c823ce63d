"""Streams rows from JSON Lines, JSON, CSV, Excel, Parquet and Arrow files, and from Hub datasets."""

import codecs
import csv
import io
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

import ijson
import pyarrow as pa

from orchestrator.errors import UsageError
from orchestrator.runtime.files import list_visible_files
from orchestrator.tasks.columns import MalformedRow, Rows
from orchestrator.tasks.spreadsheets import has_task_sheet, read_delimited, read_workbook

MAX_ROW_CHARS = 64 << 20
_MAX_JSON_DEPTH = 200
_BATCH_ROWS = 256
_BLOCK_BYTES = 1 << 16
_PARQUET_BUFFER_BYTES = 1 << 20
_MAX_CAUSE_CHARS = 300
_COMPRESSED_SUFFIXES = (".gz", ".bz2", ".zst", ".lz4")
_METADATA_FILES = ("dataset_dict.json", "dataset_info.json", "dataset_infos.json", "state.json")
_WIDE_BOMS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_ENCODINGS = (
    *("utf-16", "utf-32"),
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp932", "cp949", "gb18030", "big5", "mac_roman"),
)
"""The encodings that editors and spreadsheets save. Each further candidate makes detection less reliable."""


def find_row_files(path: Path) -> list[Path]:
    """Return `path` if it is a file, or else the row files under it."""
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise UsageError(f"there is no file or directory {path}")
    files = [
        file
        for file in list_visible_files(path)
        if _get_suffix(file) in _READERS and file.name not in _METADATA_FILES and not file.name.startswith("~$")
    ]
    if all(_get_suffix(file) == ".xlsx" for file in files):
        return files
    # Beside other data files, a workbook is often notes or results.
    return [file for file in files if _get_suffix(file) != ".xlsx" or has_task_sheet(file)]


def read_rows(path: Path) -> Rows:
    """Yield the rows of `path`, with a `MalformedRow` for each that cannot be parsed."""
    reader = _READERS.get(_get_suffix(path))
    if reader is None:
        raise UsageError(f"{path}: its name must end in {', '.join(_READERS)}")
    try:
        yield from reader(path)
    except UnicodeError as error:
        raise UsageError(f"{path} is not text in one encoding; save it as UTF-8") from error
    except (OSError, pa.ArrowException) as error:
        raise UsageError(f"cannot read {path}: {' '.join(str(error).split())[:_MAX_CAUSE_CHARS]}") from error


def read_dataset(name: str, subset: str | None, split: str) -> Rows:
    """Download a split of a Hub dataset, and return its rows."""
    from datasets import load_dataset

    try:
        dataset = load_dataset(name, subset, split=split)
    except Exception as error:  # The Hub client, the builder and Arrow share no exception class.
        cause = str(error).strip().partition("\n")[0]
        raise UsageError(f"cannot load the dataset {name} ({cause}); for a local file, set tasks.path") from error
    return _read_batches(dataset.with_format("arrow").iter(_BATCH_ROWS))


def open_text(path: Path) -> TextIO:
    """Open a text file, which may be compressed, in its detected encoding."""
    with pa.input_stream(path) as file:
        # ASCII says nothing about the encoding, so the sample starts at the first block with another byte.
        blocks = iter(lambda: file.read(_BLOCK_BYTES), b"")
        sample = next((block for block in blocks if not block.isascii()), b"")
        sample += next(blocks, b"")
    return io.TextIOWrapper(pa.input_stream(path, buffer_size=_BLOCK_BYTES), _detect_encoding(sample), newline="")


def _detect_encoding(sample: bytes) -> str:
    """Return the encoding of `sample`.

    UTF-8 with a few damaged bytes is reported as UTF-8, so that decoding fails. chardet would pick a legacy code page.
    """
    text, decoded_size = codecs.utf_8_decode(sample, "ignore", False)  # The sample may end inside a character.
    invalid_byte_count = decoded_size - len(text.encode())
    multibyte_char_count = len(text) - len(text.encode("ascii", "ignore"))
    if 2 * invalid_byte_count <= multibyte_char_count and not sample.startswith(_WIDE_BOMS):
        return "utf-8-sig"
    import chardet

    return chardet.detect(sample, include_encodings=_ENCODINGS)["encoding"] or "utf-8"


def _get_suffix(path: Path) -> str:
    """Return the suffix that names the format: ".csv" for "a.CSV.gz"."""
    return (Path(path.stem) if path.suffix in _COMPRESSED_SUFFIXES else path).suffix.lower()


def _read_lines(path: Path, file: TextIO, prefix: str = "") -> Iterator[str]:
    """Yield the lines of `file`, of which the caller has already read `prefix`."""
    line = prefix + file.readline(MAX_ROW_CHARS)
    while line:
        if len(line) >= MAX_ROW_CHARS:
            raise UsageError(f"{path} has a line of over {MAX_ROW_CHARS >> 20} MiB")
        yield line
        line = file.readline(MAX_ROW_CHARS)


def _read_json(path: Path) -> Rows:
    """Read one JSON array, or JSON Lines. The content decides, because both are saved under either suffix."""
    with open_text(path) as file:
        leading_space = io.StringIO()
        while (first_char := file.read(1)).isspace():
            leading_space.write(first_char)
        if first_char == "[":
            yield from _JsonArrayReader(path, file).read_rows()
            return
        first_row_number = 1 + leading_space.getvalue().count("\n")
        for row_number, line in enumerate(_read_lines(path, file, first_char), first_row_number):
            if not line.isspace():
                yield row_number, _parse_json_line(line)


def _parse_json_line(line: str) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", "a number is too long, or it is nested too deeply")
        return MalformedRow(f"expected one JSON object a line, or one array ({cause})")


class _JsonArrayReader:
    """Feeds ijson the rest of an array whose "[" has been read, and limits each row's size and depth."""

    def __init__(self, path: Path, file: TextIO) -> None:
        self._path = path
        self._file = file
        self._prefix = "["
        self._row_number = 1
        self._row_chars = 0

    def read_rows(self) -> Rows:
        events = ijson.parse(self._limit_depth(ijson.basic_parse(self, use_float=True)))
        try:
            for row in ijson.items(events, "item"):
                yield self._row_number, row
                self._row_number += 1
                self._row_chars = 0
        except ijson.JSONError as error:
            cause = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else str(error)
            raise self._make_error(cause.splitlines()[0]) from error

    def read(self, size: int) -> bytes:
        """Return the next chunk for ijson.

        Chunks grow with the row, because the parser rescans an incomplete string after each, which is quadratic.
        """
        if not size:
            return b""
        if self._row_chars > MAX_ROW_CHARS:
            raise self._make_error(f"it is over {MAX_ROW_CHARS >> 20} MiB")
        chunk_chars = max(size, min(self._row_chars, MAX_ROW_CHARS - self._row_chars))
        text = self._prefix + self._file.read(chunk_chars)
        self._prefix = ""
        self._row_chars += len(text)
        return text.encode()

    def _limit_depth(self, events: Iterator[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
        depth = 0
        for event in events:
            if event[0] in ("start_map", "start_array"):
                depth += 1
                if depth > _MAX_JSON_DEPTH:
                    raise self._make_error(f"it is nested more than {_MAX_JSON_DEPTH} levels deep")
            elif event[0] in ("end_map", "end_array"):
                depth -= 1
            yield event

    def _make_error(self, cause: str) -> UsageError:
        return UsageError(f"{self._path}, row {self._row_number}: {cause}")


def _read_csv(path: Path) -> Rows:
    csv.field_size_limit(MAX_ROW_CHARS)
    with open_text(path) as file:
        yield from read_delimited(path, _read_lines(path, file))


def _read_parquet(path: Path) -> Rows:
    import pyarrow.parquet as pq

    with path.open("rb") as file:
        parquet_file = pq.ParquetFile(file, buffer_size=_PARQUET_BUFFER_BYTES, pre_buffer=False)
        yield from _read_batches(parquet_file.iter_batches(_BATCH_ROWS))


def _read_arrow(path: Path) -> Rows:
    with pa.input_stream(path) as file:
        yield from _read_batches(pa.ipc.open_stream(file))


def _read_batches(batches: Iterator[Any]) -> Rows:
    return enumerate((row for batch in batches for row in batch.to_pylist()), 1)


_READERS: dict[str, Callable[[Path], Rows]] = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), _read_json),
    **dict.fromkeys((".csv", ".tsv"), _read_csv),
    ".xlsx": read_workbook,
    ".parquet": _read_parquet,
    ".arrow": _read_arrow,
}
