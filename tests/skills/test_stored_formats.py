"""The stored formats of the skill library keep their literal keys and ids, whatever the Python names are."""

import json
import tarfile
from pathlib import Path

import pytest
from sqlalchemy import text

from skills import database
from skills.cards import Card, Decision, Reason, State, deserialize_card, serialize_card
from skills.evidence import Contrast
from skills.formats.files import read_skills, write_skills
from skills.inbox import deserialize_request, serialize_request
from skills.library import Commit, Library

RELEASED_ARCHIVE = Path(__file__).parents[1] / "fixtures/stored-0.1.0.tar.gz"
CARD = Card("a-b", "When é.", "Do.", "Not.", "f", "l", ("t1", "t2"))
CARD_JSON = {
    "name": "a-b",
    "when": "When é.",
    "do": "Do.",
    "pitfall": "Not.",
    "family": "f",
    "level": "l",
    "sources": ["t1", "t2"],
    "extra": "",
}


@pytest.fixture(scope="module")
def released_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("released")
    with tarfile.open(RELEASED_ARCHIVE) as archive:
        members = [member for member in archive if member.name.startswith(("run/library", "skills.jsonl"))]
        archive.extractall(directory, members)
    return directory


@pytest.fixture(scope="module")
def released_library(released_directory):
    (inbox_directory,) = (released_directory / "run/library.sqlite.inbox").iterdir()
    engine = database.open_engine(f"sqlite:///{released_directory}/run/library.sqlite", read_only=True)
    return Library(engine, inbox_directory.name)


@pytest.mark.parametrize(
    ("card", "expected_id"),
    [
        (CARD, "e923c964913188e8c822a854e265e66a"),
        (Card("a-b", "When.", "Do.", "", "*", extra='{"k": 1}'), "f001c9d222f55adb7591f525115875d8"),
    ],
)
def test_card_id_is_stable(card, expected_id):
    assert card.id == expected_id


def test_serialized_card_has_literal_keys_in_order():
    assert list(serialize_card(CARD).items()) == list(CARD_JSON.items())


def test_deserialize_card_inverts_serialize_card():
    assert deserialize_card(CARD_JSON) == CARD


@pytest.mark.parametrize("data", [{"name": "a"}, CARD_JSON | {"colour": "red"}])
def test_deserialize_card_rejects_missing_and_unknown_keys(data):
    with pytest.raises(TypeError, match="key"):
        deserialize_card(data)


def test_released_inbox_request_round_trips(released_directory):
    (path,) = released_directory.glob("run/library.sqlite.inbox/*/*.json")
    request = deserialize_request(json.loads(path.read_text()))
    assert json.dumps(serialize_request(request)) == path.read_text()


def test_released_library_has_the_card_ids_that_are_computed_now(released_library):
    with database.begin_transaction(released_library.engine) as connection:
        stored_ids = set(connection.scalars(text("SELECT card_id FROM decisions")))
    assert {decision.card.id for decision in released_library.load_decisions()} == stored_ids


def test_history_export_equals_the_released_export(released_directory, released_library, tmp_path):
    released_path = released_directory / "skills.jsonl"
    write_skills(released_library, read_skills(released_path).cards, tmp_path / "skills.jsonl", ".jsonl")
    assert (tmp_path / "skills.jsonl").read_text() == released_path.read_text()


def test_recorded_cycle_fills_every_sql_column(tmp_path):
    library = Library(database.open_engine(f"sqlite:///{tmp_path}/library.sqlite"), "run")
    database.upgrade_schema(library.engine)
    library.resume_run("name")
    decision = Decision(CARD, State.ACTIVE, Reason.HELPS, 2, held=True)
    contrast = Contrast("a-b", 1, "t1", 0.75, 0.25, 4, 3, frozenset("yx"))
    library.record_cycle(2, [decision], [(CARD, contrast)], Commit(2, "checkpoint"))
    expected_rows = {
        "SELECT card_id, cycle, state, reason, held FROM decisions": (CARD.id, 2, "active", "helps", 1),
        "SELECT cycle, launched, task_id, shown, hidden FROM evidence": (2, 1, "t1", 0.75, 0.25),
        "SELECT shown_trees, hidden_trees, others_read FROM evidence": (4, 3, '["x", "y"]'),
        "SELECT run_id, cycle, checkpoint FROM commits": ("run", 2, "checkpoint"),
        "SELECT applies_when, advice, pitfall FROM cards": ("When é.", "Do.", "Not."),
        "SELECT level, sources FROM cards": ("l", '["t1", "t2"]'),
    }
    with database.begin_transaction(library.engine) as connection:
        assert {query: tuple(connection.execute(text(query)).one()) for query in expected_rows} == expected_rows
