"""A scripted policy as a sampler. It receives the messages that a model would, and generates SFT demonstrations."""

import random
from collections.abc import Sequence

from orchestrator.agent.chat import BaseChatRenderer
from orchestrator.inference.sampler import Completion, Sampler, SamplingRequest
from orchestrator.types import Script


class ScriptedSampler(Sampler):
    def __init__(self, script: Script | Sequence[Script], chat: BaseChatRenderer) -> None:
        """`script` is one script for all trees, or a sequence that is indexed by `SamplingRequest.tree_index`."""
        self._script = script
        self._chat = chat
        self._weight_version = 0

    async def sample_completions(self, requests: Sequence[SamplingRequest]) -> list[Completion]:
        return [self._run_script(request) for request in requests]

    def _run_script(self, request: SamplingRequest) -> Completion:
        script = self._script if callable(self._script) else self._script[request.tree_index]
        all_tokens = self._chat.encode(script(request.messages, random.Random(request.seed)))
        tokens = all_tokens[: request.max_tokens]
        return Completion(
            tokens=tokens,
            logprobs=(0.0,) * len(tokens),
            truncated=len(tokens) < len(all_tokens),
            weight_version=self._weight_version,
        )

    def update_weights(self, weight_version: int) -> None:
        self._weight_version = weight_version
