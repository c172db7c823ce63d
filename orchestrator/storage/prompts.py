"""Reads and writes the prompt text of a run or an exported agent. Format 1 stored none: its text is in a data file."""

import json
from collections.abc import Iterable
from dataclasses import asdict, replace
from importlib.resources import files
from typing import TYPE_CHECKING, Any

from pydantic import TypeAdapter

from orchestrator.agent.prompts import Prompts, build_default_prompts
from orchestrator.config import Config
from orchestrator.errors import UsageError
from orchestrator.storage.run_directory import RunDirectory

if TYPE_CHECKING:
    from orchestrator.tasks.protocol import Family

_FILE_NAME = "prompts.json"


def serialize_prompts(prompts: Prompts) -> dict[str, Any]:
    """Return `prompts` as the JSON object that prompts.json and agent.json store."""
    return {
        "instructions": prompts.instructions,
        "packages_note": prompts.packages_note,
        "packages": list(prompts.packages),
        "delegation_note": prompts.delegation_note,
        "inherit_note": prompts.inherit_note,
        "examples": dict(prompts.examples),
        "tool_guides": dict(prompts.tool_guides),
        "workers_note": prompts.workers_note,
        "skill": prompts.skill,
        "skill_pitfall": prompts.skill_pitfall,
        "context_note": prompts.context_note,
        "context_length": prompts.context_length,
        "context_preview": prompts.context_preview,
        "depth_limit_note": prompts.depth_limit_note,
        "same_goal": prompts.same_goal,
        "output": prompts.output,
        "repeat_note": prompts.repeat_note,
        "no_output": prompts.no_output,
        "no_cell": prompts.no_cell,
        "truncated": prompts.truncated,
        "child_failure": prompts.child_failure,
        "tags_only": prompts.tags_only,
        "template_args": dict(prompts.template_args),
        "template_date": prompts.template_date,
    }


def deserialize_prompts(values: object) -> Prompts:
    """Return the prompts in `values`, with defaults for absent keys. Raise `ValidationError` for a wrong type."""
    stored = serialize_prompts(Prompts()) | TypeAdapter(dict[str, Any]).validate_python(values)
    prompts = Prompts(
        instructions=stored["instructions"],
        packages_note=stored["packages_note"],
        packages=stored["packages"],
        delegation_note=stored["delegation_note"],
        inherit_note=stored["inherit_note"],
        examples=stored["examples"],
        tool_guides=stored["tool_guides"],
        workers_note=stored["workers_note"],
        skill=stored["skill"],
        skill_pitfall=stored["skill_pitfall"],
        context_note=stored["context_note"],
        context_length=stored["context_length"],
        context_preview=stored["context_preview"],
        depth_limit_note=stored["depth_limit_note"],
        same_goal=stored["same_goal"],
        output=stored["output"],
        repeat_note=stored["repeat_note"],
        no_output=stored["no_output"],
        no_cell=stored["no_cell"],
        truncated=stored["truncated"],
        child_failure=stored["child_failure"],
        tags_only=stored["tags_only"],
        template_args=stored["template_args"],
        template_date=stored["template_date"],
    )
    return TypeAdapter(Prompts).validate_python(asdict(prompts))


def read_format_1_prompts() -> Prompts:
    return deserialize_prompts(json.loads((files(__package__) / "prompts_1.json").read_bytes()))


def read_run_prompts(run_directory: RunDirectory) -> Prompts | None:
    """Return the prompts that the run was trained on, or None if it has no weights yet."""
    path = run_directory.path / _FILE_NAME
    if not run_directory.has_weights:
        return None
    if not path.exists() and run_directory.format_version == 1:
        return read_format_1_prompts()
    try:
        return deserialize_prompts(json.loads(path.read_bytes()))
    except (OSError, ValueError) as error:
        raise UsageError(f"{path} is missing or damaged, and holds the prompts that the run was trained on") from error


def write_run_prompts(run_directory: RunDirectory, prompts: Prompts) -> None:
    run_directory.write_text(_FILE_NAME, json.dumps(serialize_prompts(prompts), indent=2) + "\n")


def resolve_prompts(stored_prompts: Prompts | None, config: Config, families: Iterable[Family]) -> Prompts:
    """Return `stored_prompts` or the defaults, with the tool guides and packages that `config` adds."""
    prompts = stored_prompts or build_default_prompts(config.rollout)
    tool_guides = dict(prompts.tool_guides)
    for family in families:
        if family.is_guide_from_data or family.guide_key not in tool_guides:
            tool_guides[family.guide_key] = family.tool_guide
    packages = list(dict.fromkeys([*prompts.packages, *config.sandbox.packages]))
    return replace(prompts, tool_guides=tool_guides, packages=packages)
