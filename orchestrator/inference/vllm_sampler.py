"""Sampling on vLLM replicas, and the weight update to vLLM (`VllmSampler.update_weights`).

Each weight version has a unique name. It is the cache salt of the version's requests, so that no request reads a prefix
that was cached under other weights.
"""

import asyncio
import contextlib
import shutil
import uuid
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from orchestrator.agent.cells import CLOSE_TAG, FENCE
from orchestrator.agent.chat import ChatRenderer
from orchestrator.errors import Outage, UsageError
from orchestrator.inference.sampler import Completion, Sampler, SamplingRequest
from orchestrator.inference.vllm_client import VllmClient
from orchestrator.runtime.background_loop import BackgroundLoop
from orchestrator.seeds import derive_seed

_NEUTRAL_SAMPLING_PARAMETERS = {
    "top_p": 1,
    "top_k": -1,
    "min_p": 0,
    "repetition_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
}
"""They are always sent, because a server takes every unset parameter from the model's `generation_config`."""


@dataclass(frozen=True)
class WeightUpdateSpec:
    """How a weight update gets from the trainer to the replicas: through files in `directory`."""

    export_weights: Callable[[Path], None]
    """Writes the trainer's current weights, or its LoRA adapter, to the given directory."""
    directory: Path
    uses_adapter: bool
    max_staleness: int = 0
    """The number of later weight updates during which a version may still have requests in flight."""


class _LoadedVersion(NamedTuple):
    weight_version: int
    name: str


class VllmSampler(Sampler):
    def __init__(
        self,
        clients: Sequence[VllmClient],
        chat: ChatRenderer,
        update_spec: WeightUpdateSpec,
        sleeps_during_update: bool = False,
    ) -> None:
        self._clients = clients
        self._chat = chat
        self._update_spec = update_spec
        self._sleeps_during_update = sleeps_during_update
        self._background_loop = BackgroundLoop()
        self._loaded_versions: deque[_LoadedVersion] = deque()
        self._is_asleep = False

    def check_context_length(self, context_tokens: int) -> None:
        """Raise `UsageError` if a replica's maximum sequence length is below `context_tokens`."""
        responses = self._run_on_all_replicas(lambda client: client.send_request("/v1/models"))
        for client, response in zip(self._clients, responses, strict=True):
            max_model_len = response["data"][0]["max_model_len"]
            if max_model_len < context_tokens:
                raise UsageError(
                    f"{client.name} has max_model_len={max_model_len}, below limits.context_tokens={context_tokens}: "
                    "lower that setting, or start the server with a larger --max-model-len"
                )

    async def sample_completions(self, requests: Sequence[SamplingRequest]) -> list[Completion]:
        batch = _gather_all([self._sample_completion(request) for request in requests])
        return await asyncio.wrap_future(self._background_loop.submit_coroutine(batch))

    async def _sample_completion(self, request: SamplingRequest) -> Completion:
        """Sample until the reply is complete or reaches `request.max_tokens`.

        That may take several calls, because the server's stop strings also match inside reasoning or a string literal.
        """
        version = self._loaded_versions[-1]
        tokens: list[int] = []
        logprobs: list[float] = []
        stop_length = None
        while stop_length is None and len(tokens) < request.max_tokens:
            checked_length = len(tokens)
            choice = await self._request_continuation(request, version.name, tokens)
            if not choice["token_ids"]:
                raise Outage("sampler", "vLLM returned no tokens")
            tokens += choice["token_ids"]
            logprobs += choice["logprobs"]["token_logprobs"]
            stop_length = self._chat.find_stop_length(tokens, checked_length)
        return Completion(
            tokens=tuple(tokens[:stop_length]),
            logprobs=tuple(logprobs[:stop_length]),
            truncated=stop_length is None,
            weight_version=version.weight_version,
        )

    async def _request_continuation(self, request: SamplingRequest, version_name: str, tokens: Sequence[int]) -> Any:
        """Return vLLM's choice for the prompt of `request` followed by `tokens`."""
        body = {
            "model": version_name if self._update_spec.uses_adapter else None,
            "cache_salt": version_name,
            "prompt": [*request.prompt, *tokens],
            "max_tokens": request.max_tokens - len(tokens),
            "temperature": request.temperature,
            "seed": derive_seed(request.seed, len(tokens)) if tokens else request.seed,
            **_NEUTRAL_SAMPLING_PARAMETERS,
            # A bare FENCE would match the opening fence of every cell.
            "stop": [CLOSE_TAG, f"{FENCE}\n"] if self._chat.stops_at_cell_end else [],
            "stop_token_ids": sorted(self._chat.end_tokens),
            "ignore_eos": True,
            "logprobs": 0,
            "return_token_ids": True,  # The returned text is cut at the stop string, which may be inside a token.
        }
        client = self._clients[request.tree_index % len(self._clients)]
        response = await client.send_request("/v1/completions", body)
        return response["choices"][0]

    def update_weights(self, weight_version: int) -> None:
        """Apply a weight update: export the trainer's weights or adapter, and load them on every vLLM replica."""
        if self._is_asleep:
            torch.cuda.empty_cache()
            self._post_to_all_replicas("/wake_up")
            self._is_asleep = False
        if self._loaded_versions and self._loaded_versions[-1].weight_version == weight_version:
            return
        name = f"r2orch-{uuid.uuid4().hex}"  # A replica can outlive a run, and version numbers repeat across runs.
        directory = self._update_spec.directory.absolute() / name
        self._update_spec.export_weights(directory)
        if self._update_spec.uses_adapter:
            self._post_to_all_replicas("/v1/load_lora_adapter", lora_name=name, lora_path=str(directory))
        else:
            self._post_to_all_replicas(
                "/collective_rpc", method="reload_weights", kwargs={"weights_path": str(directory)}
            )
            # vLLM skips the reset while requests are in flight. Correctness relies on the cache salt.
            self._post_to_all_replicas("/reset_prefix_cache")
            shutil.rmtree(directory)
        self._loaded_versions.append(_LoadedVersion(weight_version, name))
        if len(self._loaded_versions) > self._update_spec.max_staleness + 1:
            self._unload_oldest_version()

    @contextlib.contextmanager
    def pause_generation(self) -> Iterator[None]:
        """With `sleeps_during_update`, free the replicas' GPU memory until the next `update_weights`."""
        if self._sleeps_during_update:
            self._post_to_all_replicas("/sleep?level=1")
            self._is_asleep = True
        yield

    def unload_all_versions(self) -> None:
        """Remove this run's adapters from the replicas, which may outlive the run."""
        while self._loaded_versions:
            self._unload_oldest_version()

    def close(self) -> None:
        self._run_on_all_replicas(VllmClient.close)
        self._background_loop.close()
        shutil.rmtree(self._update_spec.directory, ignore_errors=True)

    def _unload_oldest_version(self) -> None:
        name = self._loaded_versions.popleft().name
        if self._update_spec.uses_adapter:
            self._post_to_all_replicas("/v1/unload_lora_adapter", lora_name=name)
            shutil.rmtree(self._update_spec.directory / name)

    def _post_to_all_replicas(self, path: str, **body: Any) -> None:
        self._run_on_all_replicas(lambda client: client.send_request(path, body))

    def _run_on_all_replicas(self, operation: Callable[[VllmClient], Awaitable[Any]]) -> list[Any]:
        operations = [operation(client) for client in self._clients]
        return self._background_loop.submit_coroutine(_gather_all(operations)).result()


async def _gather_all(awaitables: Sequence[Awaitable[Any]]) -> list[Any]:
    """Return the results of `awaitables`. If one fails, raise the first exception only after all have ended."""
    outcomes = await asyncio.gather(*awaitables, return_exceptions=True)
    for outcome in outcomes:
        if isinstance(outcome, BaseException):
            raise outcome
    return outcomes
