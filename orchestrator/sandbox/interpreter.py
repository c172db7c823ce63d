"""Makes a node's process behave like an ordinary, repeatable Python interpreter. None of this is confinement."""

import builtins
import contextlib
import functools
import io
import os
import random
import sys
import zoneinfo
from pathlib import Path
from typing import Any, NoReturn

from orchestrator.sandbox.output import STDIN_HINT

_entropy = random.Random(0)


class _MissingStdin(io.TextIOBase):
    @property
    def buffer(self) -> _MissingStdin:
        return self

    def read(self, size: int | None = -1) -> NoReturn:
        raise EOFError(STDIN_HINT)

    def readline(self, size: int = -1) -> NoReturn:  # type: ignore[override]
        raise EOFError(STDIN_HINT)


def _exit_cell(code: object = None) -> NoReturn:
    raise SystemExit(0 if code is None else code)


def configure_interpreter() -> None:
    """Patch the standard library for cells. Call this once in a zygote, before it imports any package."""
    sys.set_int_max_str_digits(0)  # `limits.cell_seconds` bounds a slow conversion.
    sys.stdin = _MissingStdin()
    sys.exit = _exit_cell
    vars(builtins).update(exit=_exit_cell, quit=_exit_cell)
    # Packages call `uname` on import. The system call stays denied, because it reveals the host's name.
    system, _, release, version, machine = os.uname()
    os.uname = lambda: os.uname_result((system, "sandbox", release, version, machine))
    _replace_entropy_source()
    with contextlib.suppress(ImportError):  # Python can be built without SQLite.
        _configure_sqlite()


def configure_time_zones(directory: Path, may_open_files: bool) -> None:
    """Make `ZoneInfo` read the zones in `directory`, from memory unless nodes `may_open_files`."""
    zoneinfo.reset_tzpath([directory])
    if may_open_files:
        return
    zone_files = {key: (directory / key).read_bytes() for key in zoneinfo.available_timezones()}

    def open_zone(key: str) -> io.BytesIO:
        if key not in zone_files:
            raise zoneinfo.ZoneInfoNotFoundError(f"No time zone found with key {key}")
        return io.BytesIO(zone_files[key])

    zoneinfo.reset_tzpath([])
    sys.modules["zoneinfo._common"].load_tzdata = open_zone  # type: ignore[attr-defined]
    zoneinfo.available_timezones = lambda: set(zone_files)


def _configure_sqlite() -> None:
    """Make SQLite sort in memory. By default it spills to a temporary file, which a cell cannot create."""
    import sqlite3

    connect = sqlite3.connect

    @functools.wraps(connect)
    def connect_without_files(*args: Any, **kwargs: Any) -> sqlite3.Connection:
        connection = connect(*args, **kwargs)
        connection.execute("PRAGMA temp_store = MEMORY")
        return connection

    sqlite3.connect = connect_without_files  # type: ignore[assignment]


def _replace_entropy_source() -> None:
    """Draw what would come from the kernel from `_entropy`: `Random()`, `default_rng()`, `secrets` and `uuid4`."""
    seed_generator = random.Random.seed

    def seed_from_entropy(generator: random.Random, a: Any = None, version: int = 2) -> None:
        seed_generator(generator, _entropy.getrandbits(128) if a is None else a, version)

    random.Random.seed = seed_from_entropy  # type: ignore[assignment]
    random.seed = random.seed.__self__.seed  # type: ignore[attr-defined]
    os.urandom = random._urandom = _entropy.randbytes  # type: ignore[attr-defined]


def seed_generators(seed: int) -> None:
    """Seed every global generator. One that a cell imports later seeds itself from `_entropy`."""
    random.seed(seed)
    _entropy.seed(seed + (1 << 128))  # The offset makes this stream differ from that of `random`.
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    if "sympy.core.random" in sys.modules:
        sys.modules["sympy.core.random"].seed(seed)
