"""Fuzzes each file reader with damaged copies of a valid file. It must succeed, or raise a one-line usage error."""

import gzip
import json
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.config import SourceConfig
from orchestrator.errors import UsageError
from orchestrator.tasks.choice import Choice
from orchestrator.tasks.code import parse_code_row
from orchestrator.tasks.corpus import read_corpus
from orchestrator.tasks.files import load_split
from orchestrator.tasks.longdoc import parse_longdoc_row
from orchestrator.tasks.math import parse_math_row
from orchestrator.tasks.qa import Qa
from orchestrator.tasks.textcraft import parse_textcraft_row
from skills.errors import LibraryError
from skills.formats.files import read_skills
from tests.support import FIXTURES
from tests.tasks.support import ROWS, SHEET_CELLS, encode_csv, encode_json_array, encode_parquet, encode_workbook

MAX_ERROR_CHARS = 600
VERL_ROW = {"prompt": [{"role": "user", "content": "a"}], "reward_model": {"ground_truth": {"target": "1"}}}
CARD = {"name": "a", "when": "b", "do": "c", "pitfall": "", "family": "f"}
SKILL_HISTORY = {"versions": [CARD], "entries": [], "decisions": [], "evidence": []}
SKILL_MARKDOWN = b"""---
name: pdf-forms
description: Filling in PDF forms.
metadata: {r2orch: '{"level": "a"}'}
license: MIT
---

# Steps

---

Read.
"""
SKILL_BANK = {
    "general_skills": [{"skill_id": "g1", "title": "Look First", "principle": "Look.", "when_to_apply": "Always."}],
    "query_type_skills": {
        "cook": [{"skill_id": "c1", "title": "Look first!", "principle": "Taste.", "when_to_apply": "Soup."}]
    },
    "common_mistakes": [
        {"mistake_id": "e1", "description": "Loops.", "why_it_happens": "No map.", "how_to_avoid": "Map."}
    ],
}
BYTE_FRAGMENTS = st.sampled_from(
    [b"", b"null", b"[]", b"{}", b"1", b"true", b'"', b"\n", b"\0", b"\\ud800", b"9" * 5000, b"[" * 5000]
)
REPLACEMENT_VALUES = (None, [], {}, 1.5, True, "", [None], [[1]], {"text": 1}, "[1]", "\ud800")


def read_tasks(parse_row, path):
    return [list(tasks) for tasks in load_split(SourceConfig(path=str(path)), parse_row)]


def construct_family(family_class, path):
    return family_class(SourceConfig(path=str(path)), 0)


def read_first_fixture_line(family_name):
    return (FIXTURES / f"{family_name}.jsonl").read_bytes().partition(b"\n")[0]


read_math_tasks = partial(read_tasks, parse_math_row)
READER_CASES = {
    "a.csv": (encode_csv(ROWS[:2]), read_math_tasks),
    "a.json": (encode_json_array(ROWS[:2]), read_math_tasks),
    "a.jsonl.gz": (gzip.compress(read_first_fixture_line("math"), mtime=0), read_math_tasks),
    "a.xlsx": (encode_workbook(tasks=SHEET_CELLS[:3]), read_math_tasks),
    "a.parquet": (encode_parquet(ROWS[:2]), read_math_tasks),
    "verl.jsonl": (json.dumps(VERL_ROW).encode(), read_math_tasks),
    "code.jsonl": (read_first_fixture_line("code"), partial(read_tasks, parse_code_row)),
    "longdoc.jsonl": (read_first_fixture_line("longdoc"), partial(read_tasks, parse_longdoc_row)),
    "textcraft.jsonl": (read_first_fixture_line("textcraft"), partial(read_tasks, parse_textcraft_row)),
    "choice.jsonl": (read_first_fixture_line("choice"), partial(construct_family, Choice)),
    "qa.jsonl": (read_first_fixture_line("qa"), partial(construct_family, Qa)),
    "corpus.jsonl": (b'{"title": "a", "text": "b c"}', lambda path: read_corpus(path).search("b")),
    "SKILL.md": (SKILL_MARKDOWN, read_skills),
    "bank.json": (json.dumps(SKILL_BANK).encode(), read_skills),
    "cards.json": (json.dumps([CARD]).encode(), read_skills),
    "history.jsonl": (json.dumps(SKILL_HISTORY).encode(), read_skills),
}
"""By file name, valid content and the function that reads it."""


def generate_mutations(value):
    """Yield copies of `value` in which one nested value is replaced. Of a list, only the first item is mutated."""
    yield from REPLACEMENT_VALUES
    if isinstance(value, dict):
        for key, item in value.items():
            yield from (value | {key: mutation} for mutation in generate_mutations(item))
    elif isinstance(value, list) and value:
        yield from ([mutation, *value[1:]] for mutation in generate_mutations(value[0]))


def is_file_accepted(directory, name, data):
    """Return whether the reader for `name` accepts `data`, and assert that a rejection has a short message."""
    _, read_file = READER_CASES[name]
    (directory / name).write_bytes(data)
    try:
        read_file(directory / name)
    except (UsageError, LibraryError) as error:
        assert len(str(error)) < MAX_ERROR_CHARS
        assert "\n" not in str(error)
        return False
    return True


@pytest.mark.parametrize("name", READER_CASES)
def test_valid_file_is_accepted(tmp_path, name):
    valid_data, _ = READER_CASES[name]
    assert is_file_accepted(tmp_path, name, valid_data)


@pytest.mark.parametrize("name", READER_CASES)
@settings(max_examples=40)
@given(st.floats(0, 1), st.integers(0, 12), BYTE_FRAGMENTS | st.binary(max_size=4))
def test_damaged_bytes_raise_only_usage_errors(tmp_path_factory, name, relative_offset, deleted_count, fragment):
    valid_data, _ = READER_CASES[name]
    offset = int(relative_offset * len(valid_data))
    damaged_data = valid_data[:offset] + fragment + valid_data[offset + deleted_count :]
    is_file_accepted(tmp_path_factory.getbasetemp(), name, damaged_data)


@pytest.mark.parametrize("name", [name for name in READER_CASES if name.endswith((".json", ".jsonl"))])
def test_values_of_the_wrong_type_raise_only_usage_errors(tmp_path, name):
    valid_data, _ = READER_CASES[name]
    mutations = generate_mutations(json.loads(valid_data))
    results = [is_file_accepted(tmp_path, name, json.dumps(mutation).encode()) for mutation in mutations]
    assert False in results
