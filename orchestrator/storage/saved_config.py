"""The saved and logged form of a config: without credentials, and with paths that are valid from any directory.

Its keys are the field names of the config dataclasses.
"""

from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml

from orchestrator.config import Config
from orchestrator.errors import mask_credentials
from skills.database import get_sqlite_path, parse_url, redact_url

type Settings = dict[str, Any]

DATA_PATH_KEYS = ("path", "heldout_path", "corpus", "seed_file")
"""The settings that name a data file."""
CLASS_PATH_KEYS = ("family", "make")
"""The settings that may name a class as `file.py:Class`."""


def serialize_config(config: Config) -> Settings:
    """Return `config` as a dict, with its credentials masked and its local paths absolute."""
    settings: Settings = redact_settings(asdict(config))
    if config.warm_start.path:
        settings["warm_start"]["path"] = str(Path(config.warm_start.path).expanduser().absolute())
    if config.library.url:
        url = parse_url(config.library.url)
        if sqlite_path := get_sqlite_path(url):
            url = url.set(database=str(sqlite_path))
        settings["library"]["url"] = redact_url(url)
    return replace_paths(settings, lambda _, path: path.expanduser().absolute())


def read_settings(directory: Path) -> Settings:
    """Return the saved config of the run or the team in `directory`."""
    return resolve_paths(yaml.safe_load((directory / "config.yaml").read_bytes()), directory)


def resolve_paths(settings: Settings, directory: Path) -> Settings:
    """Resolve the relative paths in `settings`, which an exported agent has, against `directory`."""
    return replace_paths(settings, lambda _, path: directory / path, directory)


def replace_paths(
    settings: Settings, convert_path: Callable[[str, Path], object], base_directory: Path = Path()
) -> Settings:
    """Replace each local path in `settings`, in place, by `convert_path(key, path)`, and return `settings`.

    A model's name counts as a path if it is a directory, relative to `base_directory`.
    """
    for section, key in list(_iterate_path_settings(settings, base_directory)):
        if key in CLASS_PATH_KEYS:
            path, _, class_name = section[key].rpartition(":")
            section[key] = f"{convert_path(key, Path(path))}:{class_name}"
        else:
            section[key] = str(convert_path(key, Path(section[key])))
    return settings


def list_task_sources(settings: Settings) -> list[Settings]:
    """Return the settings of each task family: `tasks`, and then the entries of `tasks.mix`."""
    return [settings["tasks"], *settings["tasks"]["mix"]]


def redact_settings(value: Any) -> Any:
    """Return a copy of the nested `value` with the credentials in its strings masked."""
    if isinstance(value, dict):
        return {key: redact_settings(item) for key, item in value.items()}
    if isinstance(value, list):
        return [redact_settings(item) for item in value]
    return mask_credentials(value) if isinstance(value, str) else value


def _iterate_path_settings(settings: Settings, base_directory: Path) -> Iterator[tuple[Settings, str]]:
    """Yield the section and the key of each setting that names a local file or directory."""
    sources = list_task_sources(settings)
    workers = settings["workers"].values()

    file_settings = [(source, key) for source in sources for key in ("path", "heldout_path")]
    file_settings += [(source["options"], "corpus") for source in sources]
    file_settings += [(worker, "team") for worker in workers]
    file_settings.append((settings["skills"], "seed_file"))
    yield from ((section, key) for section, key in file_settings if isinstance(section.get(key), str))

    class_settings = [(source, "family") for source in sources]
    class_settings += [(source["options"], "make") for source in sources]
    yield from ((section, key) for section, key in class_settings if ".py:" in str(section.get(key)))

    members = [settings["team"], *settings["team"]["members"].values()] if "team" in settings else []
    local_workers = [worker for worker in (*workers, settings["scoring"]["judge"]) if not worker["url"]]
    model_settings = [(section, "model") for section in (*members, *local_workers)]
    model_settings += [(settings["model"], "name"), (settings["skills"], "embeddings")]
    for section, key in model_settings:
        if section[key] and (base_directory / section[key]).is_dir():
            yield section, key
