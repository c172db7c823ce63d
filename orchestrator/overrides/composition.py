"""Composes Hydra overrides into a validated `Config`. An unknown key or a value out of range is an error."""

import argparse
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import TypeAdapter, ValidationError

from orchestrator.config import Config, TeamConfig
from orchestrator.errors import UsageError
from skills.validation import format_validation_error

CONFIG_MODULE = "r2orch_conf"
_NAMED_ENTRY_PREFIX = re.compile(r"^\+?(?=(workers|team\.members)\.)")
"""Matches an override of a worker or a team member, which may add a key with or without a plus sign."""


@dataclass
class _TeamSchema(TeamConfig):
    members: dict[str, Any] = field(default_factory=dict)


@dataclass
class _Schema(Config):
    """Hydra cannot add to a dict of dataclasses from the command line, so `validate_config` checks the entries."""

    workers: dict[str, Any] = field(default_factory=dict)
    team: _TeamSchema = field(default_factory=_TeamSchema)


ConfigStore.instance().store("schema", _Schema)


def compose_config(arguments: Sequence[str], config_name: str = "config") -> Config:
    """Compose the primary config `config_name` with `arguments`, which are overrides and `--config-dir`."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config-dir", "-cd", type=Path)
    flags, overrides = parser.parse_known_args(list(arguments))
    if flags.config_dir:
        overrides.append(f"hydra.searchpath=['file://{flags.config_dir.absolute()}']")
    try:
        with hydra.initialize_config_module(CONFIG_MODULE, version_base="1.3"):
            return validate_config(hydra.compose(config_name, add_implied_presets(overrides)))
    except HydraException as error:
        raise UsageError(format_hydra_error(error)) from error


def override_saved_config(saved: Mapping[str, Any], overrides: Sequence[str]) -> Config:
    """Apply `overrides` to the settings that a run or an agent saved. Saved text is never interpolated."""
    escaped = json.loads(json.dumps(saved).replace("${", "\\\\${"))
    if not overrides:  # Hydra may already be initialized by the calling run
        return validate_config(OmegaConf.create(escaped))
    ConfigStore.instance().store("saved", escaped)
    return compose_config(overrides, "over_saved")


def add_implied_presets(arguments: Sequence[str]) -> list[str]:
    """Normalize `arguments`, and select the presets that a custom model or family needs instead of the demo's.

    `model=Org/Name` is short for `model.name=Org/Name`.
    """
    overrides = []
    for argument in arguments:
        argument = re.sub("^model=(?=.*/)", "model.name=", argument)
        overrides.append(_NAMED_ENTRY_PREFIX.sub("++", argument))
    values_by_key = {key: value for key, _, value in (override.partition("=") for override in overrides)}
    selected = get_selected_groups(values_by_key)
    presets = []
    if "model.api.url" in values_by_key and "model" not in values_by_key:  # It also replaces an experiment's model.
        presets.append("model=endpoint")
    elif "model.name" in selected and "model" not in selected:
        presets.append("model=pretrained")
    if "tasks.family" in selected and "tasks" not in selected:
        presets.append("tasks=own")
    return presets + overrides


def get_selected_groups(overrides: Mapping[str, str]) -> set[str]:
    """Return the keys of `overrides`, and the config groups that their experiment selects."""
    experiments = overrides.get("experiment", "").split(",")
    return overrides.keys() | {group for name in experiments for group in _get_experiment_groups(name)}


def _get_experiment_groups(experiment: str) -> set[str]:
    """Return the config groups that `experiment` selects. A user-defined experiment is assumed to select both."""
    file = files(CONFIG_MODULE) / "experiment" / f"{experiment}.yaml"
    if not file.is_file():
        return {"model", "tasks"} if experiment else set()
    groups: set[str] = set()
    for entry in yaml.safe_load(file.read_bytes()).get("defaults", ()):
        if isinstance(entry, str):
            groups |= _get_experiment_groups(entry)
        else:
            groups |= {key.rpartition("/")[2] for key in entry}
    return groups


def validate_config(raw: DictConfig) -> Config:
    """Convert `raw` to a `Config`, and raise `UsageError` for an unknown key or an invalid value."""
    try:
        values = OmegaConf.to_container(raw, resolve=True, throw_on_missing=True)
        merged = OmegaConf.merge(Config, values)  # "+key=value" bypasses Hydra's check of keys
        return TypeAdapter(Config).validate_python(OmegaConf.to_container(merged))
    except OmegaConfBaseException as error:
        raise UsageError(f"{error.full_key}: {str(error).splitlines()[0]}") from error
    except ValidationError as error:
        raise UsageError(f"{format_validation_error(error)}, not {error.errors()[0]['input']!r}") from error


def format_hydra_error(error: Exception) -> str:
    """Return Hydra's message and its cause as one line, without the search path or the advice to append the key."""
    message_lines = str(error).partition("Config search path")[0].splitlines()
    cause_lines = str(error.__cause__ or "").splitlines()[:1]
    lines = [line.strip() for line in message_lines + cause_lines if not line.startswith("To append")]
    return " ".join(filter(None, lines))
