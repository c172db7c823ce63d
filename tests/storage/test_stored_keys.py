"""The JSON keys of state.json, prompts.json and agent.json do not depend on Python names."""

import json
import tarfile
from dataclasses import fields

import pytest
from pydantic import ValidationError

from orchestrator.agent.prompts import Prompts
from orchestrator.run.progress import Progress, deserialize_progress, serialize_progress
from orchestrator.storage.prompts import deserialize_prompts, read_format_1_prompts, serialize_prompts
from tests.support import FIXTURES

PROMPT_KEYS = [
    *("instructions", "packages_note", "packages", "delegation_note", "inherit_note", "examples", "tool_guides"),
    *("workers_note", "skill", "skill_pitfall", "context_note", "context_length", "context_preview"),
    *("depth_limit_note", "same_goal", "output", "repeat_note", "no_output", "no_cell", "truncated", "child_failure"),
    *("tags_only", "template_args", "template_date"),
]


def test_progress_of_the_first_release_round_trips():
    with tarfile.open(FIXTURES / "stored-0.1.0.tar.gz") as archive:
        member = next(member for member in archive if member.name.endswith("/state.json"))
        stored = json.load(archive.extractfile(member))["progress"]
    progress = deserialize_progress(stored)
    assert progress == Progress(cycle=4, weight_version=4, idle_cycle_count=0, rollout_count=64, heldout_success=0.75)
    assert json.dumps(serialize_progress(progress)) == json.dumps(stored)


def test_prompts_are_stored_under_fixed_keys():
    assert list(serialize_prompts(Prompts())) == PROMPT_KEYS


def test_every_prompt_field_is_stored():
    assert len(serialize_prompts(Prompts())) == len(fields(Prompts))


def test_every_stored_prompt_key_round_trips():
    stored = {key: f"text of {key}" for key in PROMPT_KEYS} | {
        "packages": ["numpy"],
        "examples": {"math": "example"},
        "tool_guides": {"math": "guide"},
        "tags_only": True,
        "template_args": {"enable_thinking": True},
    }
    assert serialize_prompts(deserialize_prompts(stored)) == stored


def test_format_1_prompts_use_only_tags():
    assert serialize_prompts(read_format_1_prompts())["tags_only"] is True


@pytest.mark.parametrize("stored", [[], {"instructions": 3}, {"packages": "numpy"}])
def test_prompts_of_the_wrong_type_are_rejected(stored):
    with pytest.raises(ValidationError):
        deserialize_prompts(stored)
