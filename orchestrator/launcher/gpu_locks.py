"""Shares a machine's GPUs among one user's jobs. A job holds a file lock on each of its GPUs until it exits."""

import contextlib
import itertools
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from filelock import FileLock, Timeout

from orchestrator.errors import UsageError

_FIRST_PORT = 20_000
"""The jobs' ports lie below Linux's ephemeral port range."""
_PORTS_PER_JOB = 200
_POLL_SECONDS = 0.2


def list_visible_gpus() -> list[str]:
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible_devices is not None:
        return [name for name in visible_devices.replace(" ", "").split(",") if name not in ("", "-1")]
    import torch

    return [str(index) for index in range(torch.cuda.device_count())]


@contextlib.contextmanager
def lock_gpus(devices: Sequence[str], count: int, on_wait: Callable[[], None]) -> Iterator[dict[str, str]]:
    """Lock `count` of `devices` and a range of ports, and yield the environment that restricts a process to them.

    This blocks until enough GPUs are free, and calls `on_wait` once if it has to wait.
    """
    if count > len(devices):
        raise UsageError(f"a job needs {count} GPUs, and {len(devices)} are visible")
    lock_directory = Path(tempfile.gettempdir(), f"r2orch-locks-{os.getuid()}")
    lock_directory.mkdir(0o700, exist_ok=True)
    allocation_id = os.environ.get("SLURM_JOB_ID", "")  # Each Slurm allocation numbers its GPUs from 0.

    def create_lock(name: str) -> FileLock:
        return FileLock(lock_directory / name.replace("/", "-"))

    with contextlib.ExitStack() as held_locks:

        def try_acquire(lock: FileLock, timeout: float = 0) -> bool:
            try:
                held_locks.enter_context(lock.acquire(timeout=timeout))
            except Timeout:
                return False
            return True

        # Only the holder of this lock acquires GPUs. Otherwise two jobs could deadlock with half of their GPUs each.
        queue_lock = create_lock(f"queue-{allocation_id}-{devices[0]}")
        locked_devices: list[str] = []
        for poll_index in itertools.count():
            if queue_lock.is_locked or try_acquire(queue_lock, _POLL_SECONDS):
                for device in devices:
                    is_needed = len(locked_devices) < count and device not in locked_devices
                    if is_needed and try_acquire(create_lock(f"gpu-{allocation_id}-{device}")):
                        locked_devices.append(device)
            if len(locked_devices) == count:
                break
            if poll_index == 0:
                on_wait()
            time.sleep(_POLL_SECONDS)
        queue_lock.release()

        port_range_index = next(index for index in itertools.count() if try_acquire(create_lock(f"ports-{index}")))
        yield {
            "CUDA_VISIBLE_DEVICES": ",".join(locked_devices),
            "VLLM_PORT": str(_FIRST_PORT + port_range_index * _PORTS_PER_JOB),
        }
