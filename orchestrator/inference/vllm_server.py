"""Starts vLLM servers for a run. No server process outlives the run, even if the run is killed.

The endpoints that load weights allow arbitrary code execution, and vLLM's API key does not protect all of them. A
server therefore has no TCP port: it listens on a Unix socket in a directory that only its owner can access.
"""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from itertools import batched
from pathlib import Path

from orchestrator.config import SamplerConfig
from orchestrator.errors import FatalError, UsageError

SERVER_MODULE = "vllm.entrypoints.launchers.api_server.entry"
SERVER_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_SERVER_DEV_MODE": "1",
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
}
_WATCHDOG_SCRIPT = 'exec 3<&0; (read _ <&3; rm -rf "$0"; kill -KILL 0) & exec "$@" 3<&- </dev/null'
"""Runs the command `$@`. Its stdin closes when the run dies, even by SIGKILL. It then removes the directory `$0` and
kills its process group."""
_PORTS_PER_SERVER = 20
_POLL_SECONDS = 0.2
_MAX_SEQUENCES = 256
"""vLLM's default on an H100 is 1,024, and a model with recurrent layers needs a cache block for each to start."""
_SUPPORTED_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
_MAX_LORAS = 2
"""A second adapter slot keeps requests in flight from blocking a new adapter."""
_DEDICATED_MEMORY_SHARE = 0.9
_COLOCATED_MEMORY_SHARE = 0.4
_LOG_ERROR = re.compile(r"(?m)(?:^|[\])] )(\S*Error: .*|\S+: error: .*|sh: .*|.*: exec: .*)")
_MAX_ERROR_CHARS = 300


def build_server_arguments(
    model: str, dtype: str, context_tokens: int, lora_rank: int, config: SamplerConfig, uses_gpu: bool
) -> list[str]:
    """Return vLLM's command-line arguments. `config.arguments` comes last, so that it overrides the others."""
    arguments = ["--model", model, "--dtype", dtype, "--max-model-len", context_tokens, "--enable-prefix-caching"]
    arguments += ["--logprobs-mode", "processed_logprobs", "--generation-config", "vllm"]
    arguments += ["--disable-uvicorn-access-log", "--language-model-only"]
    if lora_rank:
        max_lora_rank = next((rank for rank in _SUPPORTED_LORA_RANKS if rank >= lora_rank), lora_rank)
        arguments += ["--enable-lora", "--max-lora-rank", max_lora_rank, "--max-loras", _MAX_LORAS]
    if uses_gpu:
        default_memory_share = _DEDICATED_MEMORY_SHARE if config.devices else _COLOCATED_MEMORY_SHARE
        arguments += ["--gpu-memory-utilization", config.memory_share or default_memory_share]
        arguments += ["--max-num-seqs", _MAX_SEQUENCES, "--tensor-parallel-size", config.tensor_parallel]
        if config.sleeps:
            arguments.append("--enable-sleep-mode")
    return [*map(str, arguments), *config.arguments]


def assign_server_devices(config: SamplerConfig, trainer_device: int) -> list[str]:
    """Return CUDA_VISIBLE_DEVICES for each server. `config.devices` indexes the GPUs that are visible to the run."""
    devices = config.devices or [trainer_device]
    if len(devices) % config.tensor_parallel:
        raise UsageError(
            f"sampler.devices: the number of GPUs, {len(devices)}, "
            f"must be a multiple of sampler.tensor_parallel={config.tensor_parallel}"
        )
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible_devices is None:
        device_ids = [str(device) for device in devices]
    else:
        visible_ids = visible_devices.split(",")
        if max(devices) >= len(visible_ids):
            raise UsageError(
                f"sampler.devices: there is no GPU {max(devices)} in CUDA_VISIBLE_DEVICES={visible_devices}"
            )
        device_ids = [visible_ids[device] for device in devices]
    return [",".join(server_ids) for server_ids in batched(device_ids, config.tensor_parallel, strict=True)]


class VllmServer:
    def __init__(
        self,
        python: str | None,
        arguments: Sequence[str],
        devices: str,
        socket_path: Path,
        log_path: Path,
        server_index: int = 0,
    ) -> None:
        """`socket_path` must be in a private directory, which is removed if the run is killed."""
        self.address = str(socket_path)
        self._log_path = log_path
        command = [python or sys.executable, "-P", "-m", SERVER_MODULE, "--uds", self.address, *arguments]
        environment = os.environ | SERVER_ENVIRONMENT | {"CUDA_VISIBLE_DEVICES": devices}
        # vLLM searches upwards from VLLM_PORT for ports that connect its processes, so each server gets a range.
        if base_port := os.environ.get("VLLM_PORT"):
            environment["VLLM_PORT"] = str(int(base_port) + _PORTS_PER_SERVER * server_index)
        with log_path.open("wb") as log_file:
            self.process = subprocess.Popen(
                ["sh", "-c", _WATCHDOG_SCRIPT, socket_path.parent, *command],
                env=environment,
                stdin=subprocess.PIPE,
                stdout=log_file,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def wait_until_ready(self, timeout_seconds: float) -> None:
        """Wait until the server accepts connections.

        The timeout counts poll intervals, so time during which this process is suspended is excluded.
        """
        remaining_seconds = timeout_seconds
        while self.process.poll() is None:
            with socket.socket(socket.AF_UNIX) as probe:
                if probe.connect_ex(self.address) == 0:
                    return
            if remaining_seconds <= 0:
                raise FatalError(
                    f"the vLLM server did not start in {timeout_seconds:g} seconds (sampler.start_seconds)"
                )
            time.sleep(_POLL_SECONDS)
            remaining_seconds -= _POLL_SECONDS
        raise FatalError(f"the vLLM server did not start{self.read_log_error()}")

    def read_log_error(self) -> str:
        """Return a message suffix with the log's path and first error. Later errors only report the engine's death."""
        first_error = _LOG_ERROR.search(self._log_path.read_text(errors="replace"))
        cause = f": {first_error[1][:_MAX_ERROR_CHARS]}" if first_error else ""
        return f"{cause} (see {self._log_path})"

    def close(self) -> None:
        with self.process, contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
