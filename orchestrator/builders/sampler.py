"""Selects and opens a run's sampler. The choice also limits how far rollouts may run ahead of training."""

import contextlib
import importlib.util
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from orchestrator.agent.chat import ChatRenderer
from orchestrator.config import Config
from orchestrator.errors import UsageError
from orchestrator.inference.in_process import build_local_sampler
from orchestrator.inference.queued_sampler import QueuedSampler
from orchestrator.inference.sampler import Completion, Sampler, SamplingRequest
from orchestrator.inference.vllm_server import VllmServer, assign_server_devices, build_server_arguments
from orchestrator.models.policy import load_policy, resolve_device

if TYPE_CHECKING:
    from orchestrator.trainer.learner import Learner

_DEFAULT_ASYNC_STALENESS = 3
"""The default of `rollout.staleness` for a sampler that does not share the trainer's device."""


@dataclass(frozen=True)
class SamplingMode:
    uses_vllm: bool
    max_staleness: int
    """The number of weight updates by which a group may lag the trained policy."""
    is_lockstep: bool
    """Whether requests are sampled in synchronous rounds, which makes a seeded run reproducible."""


def select_sampling_mode(config: Config) -> SamplingMode:
    """Resolve `sampler.kind` and `rollout.staleness` for this machine, and reject settings that conflict."""
    sampler_config = config.sampler
    uses_gpu = resolve_device(config.model.device).type == "cuda"
    has_separate_devices = bool(sampler_config.urls or sampler_config.devices)
    is_vllm_installed = bool(sampler_config.python or importlib.util.find_spec("vllm"))
    if sampler_config.kind == "auto":
        uses_vllm = has_separate_devices or (uses_gpu and is_vllm_installed and config.model.name is not None)
    else:
        uses_vllm = sampler_config.kind == "vllm"
    if uses_vllm and not (is_vllm_installed or sampler_config.urls):
        raise UsageError("vLLM is not installed: add the `vllm` extra, or set sampler.python or sampler.urls")
    for url in sampler_config.urls:
        if not url.startswith(("http://", "https://")):
            raise UsageError(f"sampler.urls: {url} does not begin with http:// or https://")

    max_staleness = config.rollout.staleness
    if max_staleness is None:
        can_overlap = uses_vllm and has_separate_devices and not sampler_config.sleeps
        max_staleness = _DEFAULT_ASYNC_STALENESS if can_overlap else 0
    if uses_vllm and sampler_config.sleeps and max_staleness:
        raise UsageError("with sampler.sleeps=true rollouts cannot overlap updates: set rollout.staleness=0")
    # vLLM on a GPU is not deterministic in any case, and would idle at the end of each lockstep round.
    is_lockstep = not max_staleness and not (uses_vllm and uses_gpu)
    return SamplingMode(uses_vllm, max_staleness, is_lockstep)


@contextlib.contextmanager
def open_sampler(
    config: Config, mode: SamplingMode, learner: Learner, chat: ChatRenderer, context_tokens: int, directory: Path
) -> Iterator[Sampler]:
    """Yield a sampler for the weights of `learner`.

    `directory` receives the logs of vLLM servers that are started here, or the weights for those at `sampler.urls`.
    """
    if mode.uses_vllm:
        with _open_vllm_sampler(config, mode, learner, chat, context_tokens, directory) as vllm_sampler:
            yield vllm_sampler
        return
    if learner.is_sharded:
        sampler: Sampler = _UnshardedSampler(learner, chat, config)
    else:
        sampler = build_local_sampler(learner.policy, chat, config)
    yield sampler if mode.is_lockstep else QueuedSampler(sampler)


@contextlib.contextmanager
def _open_vllm_sampler(
    config: Config, mode: SamplingMode, learner: Learner, chat: ChatRenderer, context_tokens: int, directory: Path
) -> Iterator[Sampler]:
    from orchestrator.inference.vllm_client import VllmClient
    from orchestrator.inference.vllm_sampler import VllmSampler, WeightUpdateSpec

    sampler_config = config.sampler
    with contextlib.ExitStack() as stack:
        if sampler_config.urls:
            weights_directory = directory / "published"
            clients = [VllmClient(url, sampler_config.stall_seconds) for url in sampler_config.urls]
        else:
            private_directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="r2orch-")))
            weights_directory = private_directory / "published"
            servers = stack.enter_context(
                _run_vllm_servers(config, learner, context_tokens, private_directory, directory)
            )
            clients = [
                VllmClient(server.address, sampler_config.stall_seconds, server.read_log_error) for server in servers
            ]
        update_spec = WeightUpdateSpec(
            export_weights=learner.export_for_vllm,
            directory=weights_directory,
            uses_adapter=learner.has_adapter,
            max_staleness=mode.max_staleness,
        )
        sampler = VllmSampler(clients, chat, update_spec, sampler_config.sleeps)
        stack.callback(sampler.close)
        sampler.check_context_length(context_tokens)
        yield sampler
        sampler.unload_all_versions()


@contextlib.contextmanager
def _run_vllm_servers(
    config: Config, learner: Learner, context_tokens: int, socket_directory: Path, log_directory: Path
) -> Iterator[list[VllmServer]]:
    """Start the servers in parallel, and yield them once all are ready."""
    device = learner.policy.device
    dtype = "bfloat16" if learner.policy.is_bf16 else "float32"
    arguments = build_server_arguments(
        learner.base_name, dtype, context_tokens, config.model.lora_rank, config.sampler, device.type == "cuda"
    )
    torch.cuda.empty_cache()
    with contextlib.ExitStack() as stack:
        servers = []
        for index, devices in enumerate(assign_server_devices(config.sampler, device.index or 0)):
            socket_path = socket_directory / f"{index}.socket"
            log_path = log_directory / f"vllm-{index}.log"
            server = VllmServer(config.sampler.python, arguments, devices, socket_path, log_path, index)
            stack.callback(server.close)
            servers.append(server)
        for server in servers:
            server.wait_until_ready(config.sampler.start_seconds)
        yield servers


class _UnshardedSampler(Sampler):
    """Samples from a full copy of the model on the master rank, because sampling cannot use FSDP's sharded weights."""

    def __init__(self, learner: Learner, chat: ChatRenderer, config: Config) -> None:
        self._learner = learner
        self._policy = load_policy(learner.base_name, None, config)
        self._sampler = build_local_sampler(self._policy, chat, config)
        self._weight_version: int | None = None

    async def sample_completions(self, requests: Sequence[SamplingRequest]) -> list[Completion]:
        return await self._sampler.sample_completions(requests)

    def update_weights(self, weight_version: int) -> None:
        if weight_version != self._weight_version:
            self._policy.model.load_state_dict(self._learner.gather_weights(), strict=False)
        self._weight_version = weight_version
        self._sampler.update_weights(weight_version)

    def reset_prefix_cache(self) -> None:
        self._sampler.reset_prefix_cache()
