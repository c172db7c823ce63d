"""Keeps a run's identity, and so its default directory, independent of the settings that later releases add."""

import functools
import json
from collections.abc import Iterator
from dataclasses import MISSING, fields, is_dataclass
from importlib.resources import files
from typing import Any


def omit_added_defaults(settings: dict[str, Any], config: Any, prefix: str = "") -> dict[str, Any]:
    """Remove each setting that format 1 lacked and that has its default value, in place, and return `settings`.

    `settings` is the dict of the dataclass `config`, and `prefix` is its dotted key.
    """
    released_names = _read_format_1_settings().get(prefix, "").split()
    for field in fields(config):
        value = getattr(config, field.name)
        default = field.default if field.default_factory is MISSING else field.default_factory()
        if field.name not in released_names and value == default:
            del settings[field.name]
            continue
        for section_settings, section, suffix in _iterate_sections(settings[field.name], value):
            omit_added_defaults(section_settings, section, f"{prefix}{field.name}{suffix}")
    return settings


def _iterate_sections(settings: Any, value: Any) -> Iterator[tuple[dict[str, Any], Any, str]]:
    """Yield the dataclasses that a setting holds, each with its dict and the suffix of its prefix."""
    if is_dataclass(value):
        yield settings, value, "."
    elif isinstance(value, list | dict):
        for key in value if isinstance(value, dict) else range(len(value)):
            if is_dataclass(value[key]):
                yield settings[key], value[key], ".*."


@functools.cache
def _read_format_1_settings() -> dict[str, str]:
    """Return the space-separated names under each dotted prefix."""
    names: dict[str, str] = json.loads((files(__package__) / "settings_1.json").read_bytes())
    return names
