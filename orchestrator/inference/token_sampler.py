"""Samples tokens from logits for a batch. A completion's random numbers depend on its seed, not on its batch."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from orchestrator.agent.chat import ChatRenderer
from orchestrator.errors import Outage
from orchestrator.inference.sampler import Completion, SamplingRequest
from orchestrator.models.tree_attention import pad_paths


class TokenSampler:
    """Accumulates one completion for each request, by inverse transform sampling."""

    def __init__(self, requests: Sequence[SamplingRequest], chat: ChatRenderer) -> None:
        self._requests = requests
        self._chat = chat
        max_steps = max(request.max_tokens for request in requests)
        uniforms = np.stack([np.random.default_rng(request.seed).random(max_steps) for request in requests], axis=1)
        self._uniforms = uniforms.astype(np.float32)  # [steps, requests]
        self._temperatures = np.array([request.temperature for request in requests], dtype=np.float32)
        self._step_count = 0
        self._logprobs: list[list[float]] = [[] for _ in requests]
        self._is_complete = [False] * len(requests)
        self.tokens: list[list[int]] = [[] for _ in requests]
        self.is_finished = [False] * len(requests)

    def sample_next_tokens(self, logits: Tensor, requests_by_row: Sequence[Sequence[int]]) -> None:
        """Append a token to each unfinished request, drawn from its row of `logits` with its own random number.

        `requests_by_row` holds the indices of each row's requests, which must have the same temperature and tokens.
        """
        request_indices = pad_paths(requests_by_row)  # [rows, requests of a row]
        temperatures = torch.tensor(self._temperatures[request_indices[:, :1]], device=logits.device)
        is_greedy = temperatures == 0
        logprobs = (logits.float() / temperatures.masked_fill(is_greedy, 1)).log_softmax(-1)
        cdf = logprobs.exp().cumsum_(-1)
        if not cdf[:, -1].isfinite().all():
            raise Outage("sampler", "the model's logits are not finite")
        uniforms = torch.tensor(self._uniforms[self._step_count, request_indices], device=logits.device)
        thresholds = (uniforms * cdf[:, -1:]).clamp_(min=torch.finfo().tiny)
        tokens = torch.searchsorted(cdf, thresholds)
        if is_greedy.any():
            tokens = torch.where(is_greedy, logprobs.argmax(-1, keepdim=True), tokens)
        self._step_count += 1
        rows = zip(requests_by_row, tokens.tolist(), logprobs.gather(1, tokens).tolist(), strict=True)
        for row_requests, row_tokens, row_logprobs in rows:
            is_complete_by_token: dict[int, bool] = {}
            for index, token, logprob in zip(row_requests, row_tokens, row_logprobs, strict=False):
                if self.is_finished[index]:
                    continue
                self.tokens[index].append(token)
                self._logprobs[index].append(logprob)
                if token not in is_complete_by_token:
                    is_complete_by_token[token] = self._chat.is_reply_complete(self.tokens[index])
                self._is_complete[index] = is_complete_by_token[token]
                is_at_limit = self._step_count == self._requests[index].max_tokens
                self.is_finished[index] = is_at_limit or self._is_complete[index]

    def get_last_tokens(self, requests_by_row: Sequence[Sequence[int]]) -> list[int]:
        """Return the last token of each row's first request."""
        return [self.tokens[row_requests[0]][-1] for row_requests in requests_by_row]

    def build_completions(self, weight_version: int) -> list[Completion]:
        return [
            Completion(
                tokens=tuple(tokens),
                logprobs=tuple(logprobs),
                truncated=not is_complete,
                weight_version=weight_version,
            )
            for tokens, logprobs, is_complete in zip(self.tokens, self._logprobs, self._is_complete, strict=True)
        ]
