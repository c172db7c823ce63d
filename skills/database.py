"""Opens a library's database, runs transactions on it, and keeps its schema at the revision that this code reads."""

import contextlib
import logging
import sqlite3
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path
from typing import Any

import tenacity
from sqlalchemy import URL, Connection, Engine, NullPool, create_engine, event, inspect, make_url, text
from sqlalchemy.exc import ArgumentError, DBAPIError

from skills.errors import LibraryError, LibraryLockedError
from skills.schema import REVISION

_BUSY_TIMEOUT_SECONDS = 20
_CONNECT_TIMEOUT_SECONDS = 20
_logger = logging.getLogger(__name__)


def parse_url(url: str | URL) -> URL:
    try:
        return make_url(url)
    except (ArgumentError, ValueError) as error:
        raise LibraryError("the library's URL is invalid; expected one like sqlite:///path/library.sqlite") from error


def redact_url(url: URL) -> str:
    """Return `url` as text, without its passwords."""
    return url.difference_update_query(["password", "sslpassword"]).render_as_string()


def get_sqlite_path(url: URL) -> Path | None:
    """Return the absolute path of the database file, or None if `url` is not a SQLite URL."""
    return Path(url.database or "").absolute() if url.get_backend_name() == "sqlite" else None


def open_engine(url: str | URL, read_only: bool = False) -> Engine:
    """Return an engine for a SQLite or PostgreSQL `url`. `read_only` applies only to SQLite."""
    url = parse_url(url)
    options: dict[str, Any]
    if sqlite_path := get_sqlite_path(url):
        options = {"creator": lambda: _connect_sqlite(sqlite_path, read_only)}
    elif url.get_backend_name() == "postgresql":
        options = {"connect_args": {"connect_timeout": _CONNECT_TIMEOUT_SECONDS}}
    else:
        raise LibraryError(f"the library's URL must be for SQLite or PostgreSQL, not {url.get_backend_name()}")
    try:
        engine = create_engine(url, poolclass=NullPool, **options)
    except (ArgumentError, ImportError) as error:
        raise LibraryError(f"cannot open {redact_url(url)}: {error}; PostgreSQL needs the `postgres` extra") from error
    event.listen(engine, "begin", _begin_sqlite if sqlite_path else _begin_postgresql)
    return engine


def _connect_sqlite(path: Path, read_only: bool) -> sqlite3.Connection:
    """Connect with the default rollback journal, because WAL mode fails on the network file systems of clusters."""
    uri = f"{path.as_uri()}?mode={'ro' if read_only else 'rwc'}"
    connection = sqlite3.connect(uri, timeout=_BUSY_TIMEOUT_SECONDS, isolation_level=None, uri=True)
    connection.execute("PRAGMA foreign_keys = ON")
    return connection


def _begin_sqlite(connection: Connection) -> None:
    """Take a writer's lock at the start, because upgrading a read lock fails regardless of the busy timeout."""
    connection.exec_driver_sql("BEGIN IMMEDIATE" if connection.get_execution_options()["write"] else "BEGIN")


def _begin_postgresql(connection: Connection) -> None:
    """Serialize writers with an advisory lock, and give a reader one consistent snapshot."""
    if connection.get_execution_options()["write"]:
        connection.exec_driver_sql("SELECT pg_advisory_xact_lock(hashtext('r2orch'))")
    else:
        connection.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")


@contextlib.contextmanager
def begin_transaction(engine: Engine, write: bool = False) -> Iterator[Connection]:
    """Yield a connection inside a transaction, and convert the driver's errors to `LibraryError`."""
    try:
        with engine.execution_options(write=write).begin() as connection:
            yield connection
    except DBAPIError as error:
        error_name = getattr(error.orig, "sqlite_errorname", "")
        if error_name == "SQLITE_READONLY_ROLLBACK":
            cause = "its run is writing, or was killed during a write; resume the run to repair the file"
        else:
            cause = str(error.orig).partition("\n")[0]
        error_class = LibraryLockedError if error_name == "SQLITE_BUSY" else LibraryError
        raise error_class(f"{redact_url(engine.url)}: {cause}") from error


def _log_lock_retry(retry_state: tenacity.RetryCallState) -> None:
    assert retry_state.outcome
    _logger.warning("%s; still waiting for the lock", retry_state.outcome.exception())


retry_on_lock = tenacity.retry(retry=tenacity.retry_if_exception_type(LibraryLockedError), after=_log_lock_retry)
"""Decorates a run's transactions, which retry without limit so that a reader can delay the run but never fail it."""


def get_revision(connection: Connection) -> str | None:
    """Return the schema revision, or None if the database contains no library."""
    if not inspect(connection).has_table("alembic_version"):
        return None
    revision: str | None = connection.scalar(text("SELECT version_num FROM alembic_version"))
    return revision


def require_current_schema(engine: Engine) -> None:
    with begin_transaction(engine) as connection:
        revision = get_revision(connection)
    if revision is None:
        raise LibraryError(f"{redact_url(engine.url)} contains no skill library")
    if revision != REVISION:
        raise LibraryError(_format_revision_mismatch(engine, revision))


@retry_on_lock
def upgrade_schema(engine: Engine) -> None:
    """Create the library's tables, or migrate them, in one transaction."""
    from alembic import command
    from alembic.config import Config
    from alembic.util import CommandError

    config = Config()
    config.set_main_option("script_location", str(files("r2orch_migrations")).replace("%", "%%"))
    with begin_transaction(engine, write=True) as connection:
        config.attributes["connection"] = connection
        try:
            command.upgrade(config, "head")
        except CommandError as error:
            raise LibraryError(_format_revision_mismatch(engine, get_revision(connection))) from error


def _format_revision_mismatch(engine: Engine, revision: str | None) -> str:
    hint = "run `r2orch db upgrade` on it" if str(revision) < REVISION else "a later version wrote it"
    return f"{redact_url(engine.url)} has schema {revision}, and this version of r2orch reads schema {REVISION}: {hint}"
