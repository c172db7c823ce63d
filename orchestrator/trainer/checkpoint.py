"""Saves and loads the optimizer state of a checkpoint.

Each rank writes its own shards, under the keys `PARAMETER.step`, `PARAMETER.exp_avg` and `PARAMETER.exp_avg_sq`. Any
number of ranks can read them.
"""

import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor
from torch.distributed import checkpoint as dcp

from orchestrator.trainer.trainer import Trainer
from orchestrator.trainer.world import World

OPTIMIZER_DIRECTORY = "optimizer"


def save_optimizer_state(trainer: Trainer, world: World, directory: Path) -> None:
    with _translate_dcp_errors():
        dcp.save(
            _flatten_optimizer_state(trainer),
            storage_writer=dcp.HuggingFaceStorageWriter(str(directory), save_distributed=True),
            process_group=world.object_group,
            no_dist=world.world_size == 1,
        )


def load_optimizer_state(trainer: Trainer, world: World, directory: Path) -> None:
    # DCP loads in place, so the state must exist with the sharding of its parameter.
    for parameter in trainer.parameters.values():
        trainer.optimizer.state[parameter] = {
            "step": torch.zeros((), device=parameter.device),
            "exp_avg": torch.zeros_like(parameter),
            "exp_avg_sq": torch.zeros_like(parameter),
        }
    with _translate_dcp_errors():
        dcp.load(
            _flatten_optimizer_state(trainer),
            storage_reader=dcp.HuggingFaceStorageReader(str(directory)),
            process_group=world.object_group,
            no_dist=world.world_size == 1,
        )


def _flatten_optimizer_state(trainer: Trainer) -> dict[str, Tensor]:
    """Return views of the optimizer's tensors by their stored keys. A scalar is stored with shape [1]."""
    return {
        f"{name}.{key}": tensor if tensor.ndim else tensor[None]
        for name, parameter in trainer.parameters.items()
        for key, tensor in trainer.optimizer.state[parameter].items()
    }


@contextlib.contextmanager
def _translate_dcp_errors() -> Iterator[None]:
    """Raise the cause of a `CheckpointException`, which is not an `Exception` and hides errors such as a full disk."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        try:
            yield
        except dcp.CheckpointException as error:
            cause, _ = next(iter(error.failures.values()))
            raise cause from error
