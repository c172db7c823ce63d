"""Atomic writes, JSON Lines files and directory locks."""

import contextlib
import errno
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from orchestrator.errors import UsageError

_MIN_FREE_BYTES = 1 << 16
"""A disk with less free space than this counts as full."""


def lock_directory(directory: Path, holder_name: str) -> AbstractContextManager[object]:
    """Create `directory` and lock it exclusively. Errors call the lock's holder `holder_name`, such as "run"."""
    from filelock import FileLock, Timeout

    try:
        directory.mkdir(parents=True, exist_ok=True)
        return FileLock(directory / ".lock").acquire(blocking=False)
    except Timeout:
        raise UsageError(f"another {holder_name} is using {directory}") from None
    except OSError as error:
        raise UsageError(f"cannot use {directory} as the {holder_name}'s directory: {error.strerror}") from error


def require_empty_target(target: Path) -> Path:
    """Return `target` as an absolute path. Raise `UsageError` if it exists and is not an empty directory."""
    path = target.expanduser().absolute()
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise UsageError(f"{target} already exists")
    return path


def read_jsonl(path: Path) -> list[dict[str, Any]]:
    """Return the rows of `path`, or none if it is missing. An unterminated last line is a torn write and is skipped."""
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in lines]


def append_jsonl(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
        file.flush()
        os.fsync(file.fileno())


def write_jsonl(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    with write_atomically(path) as temporary_path:
        append_jsonl(temporary_path, rows)


@contextlib.contextmanager
def write_atomically(target: Path) -> Iterator[Path]:
    """Yield a temporary path at which to write a file or a directory, then fsync it and rename it to `target`."""
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = target.with_name(f".{target.name}.partial")
    remove_path(temporary_path)
    try:
        yield temporary_path
        for path in temporary_path.rglob("*.safetensors"):  # safetensors ignores the umask and writes mode 0600.
            path.chmod(path.parent.stat().st_mode & 0o666)
        for path in (*temporary_path.rglob("*"), temporary_path):
            _fsync_path(path)
    except Exception as error:
        is_disk_full = _is_disk_full(error, target.parent)  # Checked before the removal frees space.
        remove_path(temporary_path)
        if is_disk_full:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(target)) from error
        raise
    temporary_path.replace(target)
    _fsync_path(target.parent)


def _is_disk_full(error: Exception, directory: Path) -> bool:
    """Return whether a full disk caused `error`. Each library raises a different type, and some omit the cause."""
    return os.strerror(errno.ENOSPC) in str(error) or shutil.disk_usage(directory).free < _MIN_FREE_BYTES


def _fsync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove_path(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def list_visible_files(directory: Path) -> list[Path]:
    """Return the files under `directory`, sorted, except those with a path component that starts with a dot."""
    files = (path for path in directory.rglob("*") if path.is_file())
    return sorted(file for file in files if not any(part.startswith(".") for part in file.relative_to(directory).parts))
