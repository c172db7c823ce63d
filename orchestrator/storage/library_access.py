"""Opens the skill library that the option `--db` names, which is a run directory or a database URL."""

from pathlib import Path

from sqlalchemy import URL

from orchestrator.errors import UsageError
from orchestrator.storage.run_directory import RunDirectory
from skills import database
from skills.library import SHELF_RUN_ID, Library, get_run_names


def locate_library(db: str) -> tuple[URL, str | None]:
    """Return the database's URL, and the run's id if `db` is a run directory."""
    if "://" in db:
        return database.parse_url(db), None
    run_directory = RunDirectory(Path(db).expanduser())
    identity = run_directory.read_identity() if run_directory.path.is_dir() else None
    if identity is None:
        raise UsageError(f"{db} is neither a run directory nor a URL such as sqlite:///path/library.sqlite")
    saved_url = database.parse_url(identity["settings"]["library.url"] or run_directory.default_library_url)
    # The saved password is a mask. Without one, PostgreSQL's client reads PGPASSWORD.
    return saved_url._replace(password=None), identity["id"]


def library_exists(db: str) -> bool:
    url, _ = locate_library(db)
    if _is_missing_sqlite_file(url):
        return False
    with database.begin_transaction(database.open_engine(url, read_only=True)) as connection:
        return database.get_revision(connection) is not None


def open_library(db: str, run: str | None = None, create: bool = False) -> Library:
    """Open the library of the run with the name or id `run`, or the shelf if the database has no run.

    A run's SQLite file is opened read-only. With `create`, a URL without a library gets an empty one.
    """
    url, directory_run_id = locate_library(db)
    if create and not directory_run_id and not library_exists(db):
        database.upgrade_schema(database.open_engine(url))
    if _is_missing_sqlite_file(url):
        raise UsageError(f"there is no library at {url.database}")
    engine = database.open_engine(url, read_only=True)
    database.require_current_schema(engine)

    run_names = get_run_names(engine)
    requested_run = run or directory_run_id
    has_training_runs = bool(run_names.keys() - {SHELF_RUN_ID})
    if requested_run == SHELF_RUN_ID or not (requested_run or has_training_runs):
        return Library(database.open_engine(url), SHELF_RUN_ID)
    matching_ids = [run_id for run_id, name in run_names.items() if requested_run in (None, run_id, name)]
    if len(matching_ids) != 1:
        choices = ", ".join(f"{name} ({run_id})" for run_id, name in run_names.items())
        raise UsageError(f"choose one of this library's runs with --run: {choices or 'it has none'}")
    return Library(engine, matching_ids[0])


def _is_missing_sqlite_file(url: URL) -> bool:
    sqlite_path = database.get_sqlite_path(url)
    return sqlite_path is not None and not sqlite_path.is_file()
