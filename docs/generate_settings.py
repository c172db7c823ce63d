"""Generates docs/settings.md from the config classes and their attribute docstrings. Run it with `make docs`."""

import ast
import dataclasses
import inspect
import itertools
import json
import re
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from orchestrator.config import Config, MemberConfig, WorkerConfig

OUTPUT_PATH = Path(__file__).with_name("settings.md")
HEADER = """# Settings reference

Generated from the config classes by `make docs`. These are the defaults before any [preset](configuration.md) applies;
`r2orch train --cfg job` prints the values after the presets and your overrides.
"""
NAMED_ENTRIES = {"workers": WorkerConfig, "team.members": MemberConfig}
BOUND_OPERATORS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}


def read_field_descriptions(config_class: type) -> dict[str, str]:
    """Return the attribute docstrings of `config_class` and its bases, by field name."""
    descriptions = {}
    for base in filter(dataclasses.is_dataclass, config_class.__mro__):
        (definition,) = ast.parse(inspect.getsource(base)).body
        for statement, following in itertools.pairwise(definition.body):
            if isinstance(statement, ast.AnnAssign) and isinstance(following, ast.Expr):
                descriptions[statement.target.id] = " ".join(following.value.value.split())
    return descriptions


def describe_values(annotation: Any) -> str:
    """Return the choices of a setting, or its type and its bounds."""
    schema = TypeAdapter(annotation).json_schema()
    schema = schema.get("anyOf", [schema])[0]  # the other alternative is null
    if choices := re.fullmatch(r"\^\((.*)\)\$", schema.get("pattern", "")):
        return ", ".join(f"`{choice}`" for choice in choices[1].split("|"))
    bounds = [f"{operator} {schema[key]:g}" for key, operator in BOUND_OPERATORS.items() if key in schema]
    return f"{schema['type']} {', '.join(bounds)}".strip()


def format_default(value: Any) -> str:
    if value == "???":
        return "required"
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


def render_sections(config_class: type, prefix: str = "") -> Iterator[str]:
    """Yield a Markdown section for `config_class`, and then one for each config class nested in it."""
    descriptions = read_field_descriptions(config_class)
    annotations = typing.get_type_hints(config_class, include_extras=True)
    defaults = config_class()
    rows = ["| Setting | Default | Values | Description |", "|---|---|---|---|"]
    nested_sections: list[str] = []
    for field in dataclasses.fields(config_class):
        key = prefix + field.name
        annotation = annotations[field.name]
        if annotation is WorkerConfig:
            rows.append(f"| `{key}` | | As [`workers.NAME`](#workersname) | {descriptions[field.name]} |")
        elif dataclasses.is_dataclass(annotation):
            nested_sections += render_sections(annotation, f"{key}.")
        else:
            default = format_default(getattr(defaults, field.name))
            rows.append(f"| `{key}` | {default} | {describe_values(annotation)} | {descriptions[field.name]} |")
        if key in NAMED_ENTRIES:
            nested_sections += render_sections(NAMED_ENTRIES[key], f"{key}.NAME.")
    title = f"`{prefix.removesuffix('.')}`" if prefix else "Run"
    summary = " ".join(config_class.__doc__.split())
    yield "\n".join([f"## {title}", "", summary, "", *rows, ""])
    yield from nested_sections


def render_reference() -> str:
    return "\n".join([HEADER, *render_sections(Config)])


if __name__ == "__main__":
    OUTPUT_PATH.write_text(render_reference(), encoding="utf-8")
