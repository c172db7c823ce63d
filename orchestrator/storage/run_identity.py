"""Identifies a run by its fixed settings. A resume with another model, task file or method is rejected.

The descriptions of files and models ("a file with SHA-256 ...") are stored in run.json and compared on resume, so
their text must not change.
"""

import hashlib
import json
import re
import uuid
from pathlib import Path

from omegaconf import OmegaConf

from orchestrator.config import Config
from orchestrator.errors import UsageError
from orchestrator.runtime.files import list_visible_files
from orchestrator.storage.added_settings import omit_added_defaults
from orchestrator.storage.run_directory import RUN_FORMAT, RunDirectory
from orchestrator.storage.saved_config import (
    CLASS_PATH_KEYS,
    DATA_PATH_KEYS,
    Settings,
    redact_settings,
    replace_paths,
    serialize_config,
)

_MUTABLE_KEYS = {
    *("run_dir", "label", "cycles", "rollouts", "stop_at", "eval_every", "commit_every", "keep", "probe"),
    *("wandb", "sampler", "sandbox", "model.device", "eval", "team.recompute", "team.eval_batch"),
    *("update.micro_batch_tokens", "update.compile", "update.parallel"),
    *("rollout.staleness", "rollout.concurrency", "rollout.max_idle", "rollout.max_outages"),
}
"""The settings of a run's duration, location and speed, which may change between starts."""
_ENDPOINT_CONNECTION_KEY = re.compile(
    r"(model\.api|workers\..+|scoring\.judge|skills\.writer|warm_start\.teacher)\.(url|key_variable|seconds)"
)
"""Matches an endpoint's connection settings, which may change too."""
_UNFLATTENED_KEYS = {"model.shape", "model.template_args", "tasks.options", "team.members"}
"""Mappings with user-defined keys. Each is compared as one value, so adding or removing a key is a change."""
_MODEL_FILE_SUFFIXES = (".safetensors", ".bin", ".json", ".jinja")
_UNSET = "not set"


def get_run_directory(config: Config) -> RunDirectory:
    return RunDirectory(Path(config.run_dir).expanduser() if config.run_dir else get_default_run_path(config))


def get_default_run_path(config: Config) -> Path:
    """Return a path under `runs/` that ends in a hash of the fixed settings, so that the same command resumes."""
    settings = _flatten_fixed_settings(omit_added_defaults(serialize_config(config), config))
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:8]
    family_name = re.split("[.:]", config.tasks.family)[-1]
    name = f"{family_name}-{config.label}-seed{config.seed}-{digest}"
    return Path("runs", re.sub(r"[^\w-]", "_", name.lower()))


def compute_fingerprint(config: Config) -> Settings:
    """Return the settings that define a run. Data and weights are identified by content, so they may be moved."""
    values = omit_added_defaults(replace_paths(serialize_config(config), _identify_path), config)
    for member in (values["team"], *values["team"]["members"].values()):
        member["model"] = member["model"] and compute_model_version(member["model"])
    values["team"]["order"] = list(values["team"]["members"])
    model_version = config.model.name and compute_model_version(config.model.name)
    return _flatten_fixed_settings(values) | {"model.name": model_version}


def claim_run_directory(run_directory: RunDirectory, config: Config, fingerprint: Settings | None = None) -> str:
    """Check that `config` continues the run in `run_directory`, or start a run there, and return the run's id.

    A caller that has computed the `fingerprint` of `config` passes it, so that no file is hashed twice.
    """
    fingerprint = fingerprint or compute_fingerprint(config)
    require_same_run(run_directory, fingerprint)
    stored_identity = run_directory.read_identity()
    run_id: str = stored_identity["id"] if stored_identity else uuid.uuid4().hex
    format_version = stored_identity["format"] if stored_identity and run_directory.has_weights else RUN_FORMAT
    identity = {"format": format_version, "id": run_id, "settings": fingerprint}
    run_directory.write_text("run.json", json.dumps(identity, indent=2))
    run_directory.write_text("config.yaml", OmegaConf.to_yaml(serialize_config(config)))
    return run_id


def require_same_run(run_directory: RunDirectory, fingerprint: Settings) -> None:
    """Raise `UsageError`, with each changed setting, if `run_directory` has weights from another `fingerprint`."""
    stored_identity = run_directory.read_identity()
    if not (stored_identity and run_directory.has_weights):
        return
    stored_fingerprint = redact_settings(stored_identity["settings"])
    changes = ""
    for key in stored_fingerprint | fingerprint:
        stored_value = stored_fingerprint.get(key, _UNSET)
        new_value = fingerprint.get(key, _UNSET)
        if stored_value != new_value:
            changes += f"\n  {key}: was {stored_value}, now {new_value}"
    if changes:
        raise UsageError(
            f"{run_directory.path} holds a different run. Undo the change, or set another run_dir.{changes}"
        )


def compute_model_version(name: str) -> str:
    """Identify a local model by the hash of its files, and a Hub model by its revision."""
    path = Path(name)
    if path.is_dir():
        model_files = sorted(file for file in path.iterdir() if file.suffix in _MODEL_FILE_SUFFIXES)
        return f"a folder with SHA-256 {_hash_paths(*model_files)}"
    from transformers.utils import cached_file

    try:
        revision = Path(cached_file(name, "config.json")).parent.name
    except (OSError, ValueError) as error:
        raise UsageError(f"{name} is neither a directory nor a model that the Hub serves here") from error
    return f"{name} at {revision}"


def _identify_path(key: str, path: Path) -> str | Path:
    """Identify data by its hash, and a class's file by its name only, so that code may be fixed between starts."""
    if key in DATA_PATH_KEYS:
        return f"a file with SHA-256 {_hash_paths(path)}"
    if key in CLASS_PATH_KEYS:
        return path.name
    return path


def _flatten_fixed_settings(values: Settings, prefix: str = "") -> Settings:
    """Return the settings in `values` that may not change between starts, under their dotted keys."""
    fixed_settings: Settings = {}
    for name, value in values.items():
        key = prefix + name
        if key in _MUTABLE_KEYS or _ENDPOINT_CONNECTION_KEY.fullmatch(key):
            continue
        if isinstance(value, dict) and key not in _UNFLATTENED_KEYS:
            fixed_settings |= _flatten_fixed_settings(value, f"{key}.")
        else:
            fixed_settings[key] = value
    return fixed_settings


def _hash_paths(*paths: Path) -> str:
    """Return one hash of the contents of `paths`. A directory contributes all its files that are not hidden."""
    digest = hashlib.sha256()
    for path in paths:
        for file_path in list_visible_files(path) if path.is_dir() else [path]:
            with file_path.open("rb") as file:
                hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()[:16]
