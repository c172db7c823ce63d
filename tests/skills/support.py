"""Helpers for the tests of `r2orch skills`."""

import json

import pytest

from skills import database
from skills.cards import Card, Decision, Reason, State
from skills.evidence import Contrast
from skills.library import Commit, Library
from tests.support import run_cli

IRON = Card("iron", "Forging iron.", "Heat the forge \x1b[2J first.", "", "craft", None, ("task:1",))
OAK = Card("oak", "Carving oak.", "Follow the grain.", "", "wood")
sqlite_only = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)


def create_populated_library(database_url):
    """Return a library at cycle 12, with `oak` on trial and `iron` active with ten contrasts of zero."""
    library = Library(database.open_engine(database_url), "id")
    database.upgrade_schema(library.engine)
    library.resume_run("first", {"margin": 0.1, "alpha": 0.05})
    decisions = [
        Decision(IRON, State.TRIAL, Reason.DISTILLED, 1),
        Decision(OAK, State.TRIAL, Reason.DISTILLED, 1),
        Decision(IRON, State.ACTIVE, Reason.HELPS, 2),
    ]
    evidence = [(IRON, Contrast("iron", cycle, "t", 0.75, 0.75, 4, 4)) for cycle in range(3, 13)]
    library.record_cycle(12, decisions, evidence, Commit(12, "c"))
    return library


def run_skills_command(database_url, *arguments):
    """Run `r2orch skills` with `--json` in this process, and return the parsed output."""
    return json.loads(run_cli("skills", *arguments, "--db", database_url, "--json"))
