"""The SQL library, on SQLite and PostgreSQL: transactions, resuming, concurrency and migrations."""

import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib.resources import files

import pytest
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.config import Config
from alembic.migration import MigrationContext
from sqlalchemy import select, text

from skills import admin, database, schema
from skills.cards import Card, Decision, Reason, State
from skills.errors import LibraryError
from skills.evidence import Contrast
from skills.library import Commit, Library

CARD = Card("iron", "Iron'); DROP TABLE cards; --", "Heat it. ✓", "Cold.", "craft", None, ("task:1",))
TRIAL = Decision(CARD, State.TRIAL, Reason.DISTILLED, 1)
ADMISSION = Decision(CARD, State.ACTIVE, Reason.HELPS, 2)
CONTRAST = Contrast("iron", 1, "task:1", 1 / 3, 0.25, 3, 4, frozenset({"oak", "wool"}))


@pytest.fixture
def committed_library(database_url):
    """Return a library that has committed cycle 1, with TRIAL and CONTRAST."""
    library = Library(database.open_engine(database_url), "run")
    database.upgrade_schema(library.engine)
    assert library.resume_run("first") is None
    library.record_cycle(1, [TRIAL], [(CARD, CONTRAST)], Commit(1, "one"))
    return library


def select_rows(library, table):
    with database.begin_transaction(library.engine) as connection:
        return connection.execute(select(table).order_by(table.c.id)).all()


def get_card_versions(library):
    return sorted(row.version for row in select_rows(library, schema.cards))


def assert_contains_only_the_first_cycle(library):
    assert library.load_decisions() == [TRIAL]
    assert library.load_contrasts([CARD]) == [CONTRAST]


def test_migrations_produce_the_declared_schema(committed_library):
    with database.begin_transaction(committed_library.engine) as connection:
        assert compare_metadata(MigrationContext.configure(connection), schema.metadata) == []
        assert database.get_revision(connection) == schema.REVISION


def test_decisions_and_contrasts_round_trip(committed_library):
    assert_contains_only_the_first_cycle(committed_library)


def test_resume_marks_uncommitted_rows_as_superseded(committed_library):
    committed_library.record_cycle(2, [ADMISSION], [(CARD, CONTRAST)], commit=None)
    assert committed_library.get_current_state() == {"iron": ADMISSION}
    assert committed_library.resume_run("first") == Commit(1, "one")
    assert_contains_only_the_first_cycle(committed_library)
    assert [row.superseded for row in select_rows(committed_library, schema.evidence)] == [False, True]


def test_record_cycle_is_atomic(committed_library):
    with pytest.raises(LibraryError, match=r"(?i)unique"):
        committed_library.record_cycle(1, [ADMISSION], [(CARD, CONTRAST)], Commit(1, "duplicate"))
    assert_contains_only_the_first_cycle(committed_library)


def test_runs_share_cards_but_not_decisions_or_evidence(committed_library):
    other_run = Library(committed_library.engine, "other")
    assert other_run.resume_run("second") is None
    assert other_run.load_decisions() == []
    other_run.record_cycle(1, [TRIAL, replace(TRIAL, card=replace(CARD, do="Heat it more."))], [], commit=None)
    assert get_card_versions(committed_library) == [1, 2]
    assert committed_library.load_decisions() == [TRIAL]
    assert other_run.load_contrasts([CARD]) == []


def test_admin_request_is_applied_again_after_its_cycle_is_superseded(committed_library):
    admin.override_state(committed_library, "withdraw", ["iron"])
    (decision,) = committed_library.apply_requests(2)
    assert (decision.state, decision.reason, decision.held) == (State.WITHDRAWN, Reason.MANUAL, True)
    committed_library.record_cycle(2, [decision], [], commit=None)
    assert committed_library.apply_requests(3) == []
    committed_library.resume_run("first")
    assert committed_library.apply_requests(2) == [decision]


def test_newer_schema_is_rejected_with_its_revision(committed_library):
    with database.begin_transaction(committed_library.engine, write=True) as connection:
        connection.execute(text("UPDATE alembic_version SET version_num = '9999'"))
    for operation in (database.upgrade_schema, database.require_current_schema):
        with pytest.raises(LibraryError, match=r"has schema 9999.*a later version"):
            operation(committed_library.engine)


def test_error_message_omits_the_password():
    with pytest.raises(LibraryError) as error:
        database.open_engine("nosuchdb://user:hunter2@localhost/library")
    assert "hunter2" not in str(error.value)


def test_older_schema_is_rejected_until_an_upgrade_migrates_its_rows(database_url):
    card = Card("a", "w", "d", "", "f")
    engine = database.open_engine(database_url)
    config = Config()
    config.set_main_option("script_location", str(files("r2orch_migrations")))
    with database.begin_transaction(engine, write=True) as connection:
        config.attributes["connection"] = connection
        command.upgrade(config, "0001")
        for statement in (
            "runs (id, name) VALUES ('run', 'old')",
            "cards (id, name, version, applies_when, advice, pitfall, family, sources) "
            f"VALUES ('{card.id}', 'a', 1, 'w', 'd', '', 'f', '[]')",
            f"admin_log (run_id, card_id, action) VALUES ('run', '{card.id}', 'pin')",
        ):
            connection.execute(text(f"INSERT INTO {statement}"))
    with pytest.raises(LibraryError, match=r"has schema 0001.*r2orch db upgrade"):
        database.require_current_schema(engine)
    database.upgrade_schema(engine)
    (decision,) = Library(engine, "run").apply_requests(1)
    assert (decision.card, decision.held) == (card, True)


def test_concurrent_runs_assign_distinct_card_versions(committed_library):
    def record_five_versions(run_index):
        library = Library(committed_library.engine, f"run{run_index}")
        library.resume_run("other")
        for cycle in range(5):
            card = replace(CARD, do=f"{run_index} {cycle}")
            library.record_cycle(cycle, [replace(TRIAL, card=card)], [], commit=None)

    with ThreadPoolExecutor(4) as executor:
        list(executor.map(record_five_versions, range(4)))
    assert get_card_versions(committed_library) == list(range(1, 22))


def test_run_retries_while_a_reader_locks_the_sqlite_file(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(database, "_BUSY_TIMEOUT_SECONDS", 0.02)
    sqlite_path = tmp_path / "library.sqlite"
    library = Library(database.open_engine(f"sqlite:///{sqlite_path}"), "run")
    database.upgrade_schema(library.engine)
    library.resume_run("run")
    reader = sqlite3.connect(sqlite_path, check_same_thread=False, isolation_level=None)
    reader.executescript("BEGIN; SELECT * FROM runs;")
    threading.Timer(0.3, reader.close).start()
    library.record_cycle(1, [TRIAL], [], commit=None)
    assert library.load_decisions() == [TRIAL]
    assert "still waiting" in caplog.text
