"""The ranks that torchrun or accelerate started. Rank 0, the master, runs the loop; the other ranks only train.

The launcher imports this module, so torch is imported only when there are several ranks.
"""

import functools
import os
import sys
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

from orchestrator.errors import FatalError
from orchestrator.runtime.patching import override_environment

_LAUNCHER_VARIABLE_PREFIXES = (
    "RANK",
    "WORLD_SIZE",
    "LOCAL_RANK",
    "LOCAL_WORLD_SIZE",
    "MASTER_",
    "TORCHELASTIC_",
    "ACCELERATE_",
)
_COLLECTIVE_TIMEOUT = timedelta(days=7)
"""The other ranks wait through the warm start and every rollout. A dead rank is detected without this timeout."""


@dataclass
class World:
    rank: int = 0
    world_size: int = 1
    launcher_variables: dict[str, str] = field(default_factory=dict)
    object_group: Any = None
    """The Gloo process group for Python objects, whose collectives block on the host and not on a GPU."""
    launcher_pid: int | None = None
    """The torchrun or accelerate process that is the parent of this one."""

    @property
    def is_master(self) -> bool:
        return self.rank == 0

    def init_process_group(self, device_type: str) -> None:
        if self.world_size == 1:
            return
        import torch

        backend = "gloo"
        if device_type == "cuda":
            backend = "cpu:gloo,cuda:nccl"
            torch.cuda.set_device(int(self.launcher_variables["LOCAL_RANK"]))
        if sys.platform == "linux" and self.launcher_variables.get("LOCAL_WORLD_SIZE") == str(self.world_size):
            # Ranks unpickle each other's messages, so on one host they listen on the loopback interface only.
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        with override_environment(self.launcher_variables):
            torch.distributed.init_process_group(backend, timeout=_COLLECTIVE_TIMEOUT)
            self.object_group = torch.distributed.new_group(backend="gloo", timeout=_COLLECTIVE_TIMEOUT)

    def all_gather(self, value: Any) -> list[Any]:
        """Return every rank's `value`, in rank order."""
        values = [value] * self.world_size
        if self.world_size > 1:
            from torch import distributed

            distributed.all_gather_object(values, value, group=self.object_group)
        return values

    def broadcast_object(self, value: Any = None) -> Any:
        """Return the master's `value` on every rank."""
        values = [value]
        if self.world_size > 1:
            from torch import distributed

            try:
                distributed.broadcast_object_list(values, src=0, group=self.object_group)
            except RuntimeError as error:
                raise FatalError(f"rank {self.rank} has lost its connection to the other ranks") from error
        return values[0]

    def close(self) -> None:
        if self.object_group is not None:
            from torch import distributed

            distributed.destroy_process_group()


@functools.cache
def get_world() -> World:
    """Return the world that the launcher's environment variables describe, and remove them from the environment.

    Otherwise vLLM would read them and join the same process group.
    """
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return World()
    names = [name for name in os.environ if name.startswith(_LAUNCHER_VARIABLE_PREFIXES)]
    variables = {name: os.environ.pop(name) for name in names}
    return World(
        rank=int(variables["RANK"]),
        world_size=int(variables["WORLD_SIZE"]),
        launcher_variables=variables,
        launcher_pid=os.getppid() if "TORCHELASTIC_RUN_ID" in variables else None,
    )
