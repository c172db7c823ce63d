"""Reads the metadata in a LoRA adapter's directory, without loading a model."""

import json
from pathlib import Path
from typing import Any

from orchestrator.errors import UsageError

ADAPTER_WEIGHTS_FILE = "adapter_model.safetensors"
_CONFIG_FILE = "adapter_config.json"


def is_adapter(name: str) -> bool:
    return (Path(name) / _CONFIG_FILE).is_file()


def get_adapter_base(adapter: Path) -> str:
    """Return the name or the directory of the model that `adapter` applies to.

    For a run's checkpoint, the run's `warm_start` takes precedence: the recorded path is stale if the run was moved.
    """
    checkpoints_directory = adapter.absolute().parent
    warm_start_directory = checkpoints_directory.parent / "warm_start"
    if checkpoints_directory.name == "checkpoints" and warm_start_directory.is_dir():
        return str(warm_start_directory)
    return str(_read_setting(adapter, "base_model_name_or_path"))


def get_adapter_rank(adapter: Path) -> int:
    return int(_read_setting(adapter, "r"))


def _read_setting(adapter: Path, key: str) -> Any:
    try:
        return json.loads((adapter / _CONFIG_FILE).read_bytes())[key]
    except (ValueError, LookupError, TypeError) as error:
        raise UsageError(f"{adapter / _CONFIG_FILE} has no {key}") from error
