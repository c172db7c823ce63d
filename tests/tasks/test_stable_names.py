"""Pins the keys and identifiers that runs store and users read, so that a rename in the source cannot change them."""

import json

import pytest

from orchestrator.config import SourceConfig
from orchestrator.tasks.factory import load_family
from orchestrator.tasks.skipped import SkippedRow, SkipReason, serialize_skipped_row
from tests.support import FIXTURES, ROOT

OPTIONS_BY_FAMILY = {
    "choice": {"answers": "auto"},
    "demo": {},
    "interactive": {"make": "tests.tasks.corridor.Corridor", "target": 1.0},
    "longdoc": {"lines": [4], "readable": 2},
    "qa": {"metric": "f1", "corpus": None, "search_url": None, "closed_book": False},
    "research": {"metric": "exact_match", "search_url": None},
    "safes": {"colours": 2, "words": 1, "choices": 2},
    "textcraft": {},
}


def test_skipped_row_is_serialized_with_documented_keys():
    row = SkippedRow("tasks.csv", 3, SkipReason.HELD_OUT, "cause")
    assert json.dumps(serialize_skipped_row(row)) == (
        '{"source": "tasks.csv", "row_number": 3, "reason": "also held out", "detail": "cause"}'
    )


def test_skip_reasons_keep_documented_values():
    assert list(SkipReason) == ["unusable", "unanswerable", "repeated", "with conflicting answers", "also held out"]


@pytest.mark.parametrize("name", OPTIONS_BY_FAMILY)
def test_built_in_family_keeps_its_name_guide_key_and_option_names(name):
    family = load_family(SourceConfig(name, heldout=1, options=OPTIONS_BY_FAMILY[name]), 0)
    assert (family.name, family.guide_key) == (name, name)


def test_qa_keeps_its_metric_keys():
    family = load_family(SourceConfig("qa", f"{FIXTURES}/qa.jsonl"), 0)
    assert list(family.measures(family.train[0], "")) == ["exact_match", "f1", "squad_exact_match", "squad_f1"]


@pytest.mark.parametrize(
    ("source", "expected_id", "expected_digest"),
    [
        (SourceConfig("demo", heldout=1), "train:0", 12825918073548694111),
        (SourceConfig("safes"), "red:29", 10678825744268996591),
        (SourceConfig("textcraft", heldout=1), "train:0", 7974247505223334679),
        (SourceConfig("longdoc"), "train:0", 8427115721669941573),
        (SourceConfig("longdoc", f"{FIXTURES}/longdoc.jsonl"), "longdoc.jsonl:1", 1281977381780390005),
        (SourceConfig(f"{ROOT}/examples/stockroom.py:Stockroom"), "Stockroom.tasks:1", 9033838980340268192),
    ],
    ids=["demo", "safes", "textcraft", "longdoc", "longdoc rows", "user class"],
)
def test_first_training_task_keeps_its_id_and_digest(source, expected_id, expected_digest):
    task = load_family(source, 0).train[0]
    assert (task.id, task.digest()) == (expected_id, expected_digest)
