"""Samples through transformers' `generate`, for models that cannot use tree attention. It has no prefix cache."""

from collections.abc import Sequence
from itertools import batched

import torch
from torch import Tensor
from transformers import GenerationConfig

from orchestrator.agent.chat import ChatRenderer
from orchestrator.config import SamplerConfig
from orchestrator.inference.sampler import Completion, Sampler, SamplingRequest
from orchestrator.inference.token_sampler import TokenSampler
from orchestrator.models.policy import Policy
from orchestrator.runtime.patching import override_attribute

_PADDING = -1


class GenerateSampler(Sampler):
    def __init__(self, policy: Policy, chat: ChatRenderer, config: SamplerConfig) -> None:
        self._policy = policy
        self._chat = chat
        self._config = config
        self._weight_version = 0

    def update_weights(self, weight_version: int) -> None:
        self._weight_version = weight_version

    async def sample_completions(self, requests: Sequence[SamplingRequest]) -> list[Completion]:
        max_length = max(len(request.prompt) + request.max_tokens for request in requests)
        batch_size = max(1, min(self._config.batch, self._config.cache_tokens // max_length))
        batches = batched(requests, batch_size, strict=False)
        return [completion for batch in batches for completion in self._generate_batch(batch)]

    def _generate_batch(self, requests: Sequence[SamplingRequest]) -> list[Completion]:
        model = self._policy.base_model
        device = self._policy.device
        token_sampler = TokenSampler(requests, self._chat)
        requests_by_row = [[index] for index in range(len(requests))]
        width = max(len(request.prompt) for request in requests)
        left_padded = [[_PADDING] * (width - len(request.prompt)) + list(request.prompt) for request in requests]
        input_ids = torch.tensor(left_padded, device=device)

        def force_sampled_tokens(_: Tensor, logits: Tensor) -> Tensor:
            """Return one-hot logits, so that greedy decoding selects the tokens of `token_sampler`."""
            token_sampler.sample_next_tokens(logits, requests_by_row)
            tokens = torch.tensor(token_sampler.get_last_tokens(requests_by_row), device=device)
            return torch.zeros_like(logits).scatter_(1, tokens[:, None], 1)

        # `generate` takes every unset option from the model's generation config, including a repetition penalty.
        greedy_config = GenerationConfig(do_sample=False, pad_token_id=0)
        with override_attribute(model, "generation_config", greedy_config), self._policy.autocast():
            model.generate(
                input_ids=input_ids.clamp(min=0),
                attention_mask=(input_ids != _PADDING).long(),
                max_new_tokens=max(request.max_tokens for request in requests),
                logits_processor=[force_sampled_tokens],
                stopping_criteria=[lambda *_, **__: torch.tensor(token_sampler.is_finished, device=device)],
            )
        return token_sampler.build_completions(self._weight_version)
