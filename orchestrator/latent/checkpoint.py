"""Saves and loads the checkpoints of a latent team.

A checkpoint holds `links.safetensors`, keyed by parameter name, and `optimizer.safetensors`, keyed by `INDEX.STATE`
such as `0.exp_avg`, where INDEX counts the parameters of the current stage. Renaming it into place is the commit.
"""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from orchestrator.config import Config
from orchestrator.errors import UsageError
from orchestrator.latent.team import Team, open_team
from orchestrator.overrides.composition import override_saved_config
from orchestrator.runtime.files import write_atomically
from orchestrator.storage.run_directory import RunDirectory
from orchestrator.storage.run_identity import get_run_directory
from orchestrator.storage.saved_config import read_settings

_LINKS_FILE = "links.safetensors"
_OPTIMIZER_FILE = "optimizer.safetensors"


def save_team_checkpoint(checkpoint: Path, team: Team, optimizer: torch.optim.Optimizer | None) -> None:
    states = optimizer.state_dict()["state"] if optimizer else {}
    optimizer_tensors = {f"{index}.{key}": tensor for index, state in states.items() for key, tensor in state.items()}
    with write_atomically(checkpoint) as partial_directory:
        partial_directory.mkdir()
        save_file(team.links.state_dict(), partial_directory / _LINKS_FILE)
        save_file(optimizer_tensors, partial_directory / _OPTIMIZER_FILE)


def load_links(checkpoint: Path, team: Team) -> None:
    team.links.load_state_dict(load_file(checkpoint / _LINKS_FILE))


def load_optimizer_state(checkpoint: Path, optimizer: torch.optim.Optimizer) -> None:
    state_dict = optimizer.state_dict()
    for name, tensor in load_file(checkpoint / _OPTIMIZER_FILE).items():
        index, _, key = name.partition(".")
        state_dict["state"].setdefault(int(index), {})[key] = tensor
    optimizer.load_state_dict(state_dict)


def load_team_config(path: str | Path, overrides: Sequence[str] = ()) -> Config:
    """Return the config of the team in the run directory `path`. A `tasks=` override replaces all task settings."""
    run_directory = RunDirectory(Path(path).expanduser().absolute())
    if not (run_directory.read_identity() and (_get_last_checkpoint(run_directory) / _LINKS_FILE).exists()):
        raise UsageError(f"{path} is not a directory that `r2orch team train` wrote")
    settings = read_settings(run_directory.path)
    if any(override.startswith("tasks=") for override in overrides):
        del settings["tasks"]
    return override_saved_config(settings | {"run_dir": str(run_directory.path)}, overrides)


@contextlib.contextmanager
def open_trained_team(config: Config) -> Iterator[Team]:
    """Yield the team with the frozen links of the last checkpoint in `config.run_dir`."""
    run_directory = get_run_directory(config)
    with open_team(config) as team:
        team.links.requires_grad_(False)
        try:
            load_links(_get_last_checkpoint(run_directory), team)
        except RuntimeError as error:
            raise UsageError(
                f"the links in {run_directory.path} were trained for other members: "
                "remove the overrides of team.members and team.model"
            ) from error
        yield team


def _get_last_checkpoint(run_directory: RunDirectory) -> Path:
    return run_directory.get_checkpoint_path(run_directory.last_checkpoint_cycle)
