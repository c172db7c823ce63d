"""The in-process sampler. It runs the trainer's model, and computes each distinct prefix once per weight version.

Requests with the same prompt, temperature and reply so far share one row of a decoding batch, which forks when their
tokens diverge.
"""

import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from orchestrator.agent.chat import ChatRenderer
from orchestrator.config import SamplerConfig
from orchestrator.inference.decode_attention import DecodeAttention
from orchestrator.inference.prefix_cache import PrefixCache
from orchestrator.inference.sampler import Completion, Sampler, SamplingRequest
from orchestrator.inference.token_sampler import TokenSampler
from orchestrator.models.policy import Policy
from orchestrator.models.tree_attention import TreeAttention

_PREFILL_CHUNK_TOKENS = 2048
_RETAINED_CACHE_FRACTION = 0.75
"""An eviction shrinks the prefix cache to this fraction of `sampler.cache_tokens`."""


class _PrefillChunk(NamedTuple):
    tokens: Sequence[int]
    path: list[int]
    """The cache slots of the prompt, up to the last of `tokens`."""


class _Branch(NamedTuple):
    """The unfinished requests of `source_row` that sampled the same token."""

    source_row: int
    request_indices: list[int]


class LocalSampler(Sampler):
    def __init__(self, policy: Policy, chat: ChatRenderer, config: SamplerConfig) -> None:
        self._policy = policy
        self._chat = chat
        self._config = config
        self._weight_version = 0
        self._cache = PrefixCache()
        self.prefill_token_count = 0
        """The number of prompt tokens that missed the prefix cache."""
        self.decode_token_count = 0
        """The number of tokens forwarded while decoding, one for each row in each step."""

    def update_weights(self, weight_version: int) -> None:
        """Invalidate the prefix cache. The weights are the trainer's, so there is nothing to load."""
        self._weight_version = weight_version
        self.reset_prefix_cache()

    def reset_prefix_cache(self) -> None:
        self._cache = PrefixCache()

    async def sample_completions(self, requests: Sequence[SamplingRequest]) -> list[Completion]:
        completions: dict[int, Completion] = {}
        # Batching prompts of similar length minimizes padding, and equal prompts in one batch share a row.
        sort_keys = [(len(request.prompt), tuple(request.prompt)) for request in requests]
        order = sorted(range(len(requests)), key=sort_keys.__getitem__)
        with torch.inference_mode(), self._policy.autocast():
            for batch in self._split_batches(requests, order):
                if len(self._cache) > self._config.cache_tokens:
                    pending_first = order[len(completions) :] + order[: len(completions)]
                    max_slots = int(self._config.cache_tokens * _RETAINED_CACHE_FRACTION)
                    self._cache.retain_prefixes((requests[index].prompt for index in pending_first), max_slots)
                batch_completions = self._decode_batch([requests[index] for index in batch])
                completions.update(zip(batch, batch_completions, strict=True))
        return [completions[index] for index in range(len(requests))]

    def _split_batches(self, requests: Sequence[SamplingRequest], order: Sequence[int]) -> Iterator[list[int]]:
        """Split `order` into batches of request indices within `sampler.batch` and `sampler.cache_tokens`."""
        prefix_length = len(os.path.commonprefix([list(request.prompt) for request in requests]))
        batch: list[int] = []
        for index in order:
            row_length = len(requests[index].prompt) - prefix_length + requests[index].max_tokens
            kv_token_count = (len(batch) + 1) * row_length
            if batch and (len(batch) == self._config.batch or kv_token_count > self._config.cache_tokens):
                yield batch
                batch = []
            batch.append(index)
        yield batch

    def _decode_batch(self, requests: Sequence[SamplingRequest]) -> list[Completion]:
        device = self._policy.device
        requests_by_row = _group_equal_requests(requests)
        prompts = [requests[row_requests[0]].prompt for row_requests in requests_by_row]
        paths = self._prefill_prompts([prompt[:-1] for prompt in prompts])
        parent_slots = {index: path[-1] for row, path in zip(requests_by_row, paths, strict=True) for index in row}
        attention = DecodeAttention(self._cache, paths, len(requests), device)
        token_sampler = TokenSampler(requests, self._chat)
        tokens = [prompt[-1] for prompt in prompts]

        def cache_finished_requests() -> None:
            """Add the input tokens of the requests that have just finished to the prefix cache, for their next turn."""
            first_slot = len(self._cache)
            source_rows: list[int] = []
            source_steps: list[int] = []
            for row, row_requests in enumerate(requests_by_row):
                for index in row_requests:
                    if token_sampler.is_finished[index]:
                        input_tokens = [requests[index].prompt[-1], *token_sampler.tokens[index][:-1]]
                        previous_size = len(self._cache)
                        self._cache.allocate_slots(input_tokens, parent_slots[index])
                        new_slot_count = len(self._cache) - previous_size
                        source_rows += [row] * new_slot_count
                        source_steps += range(len(input_tokens) - new_slot_count, len(input_tokens))
            if source_rows:
                attention.write_to_cache(self._cache, first_slot, source_rows, source_steps)

        while requests_by_row:
            logits = self._policy.model(
                input_ids=torch.tensor([tokens], device=device),
                position_ids=attention.positions[None],
                attend=attention,
                use_cache=False,
            ).logits[0]
            self.decode_token_count += len(tokens)
            token_sampler.sample_next_tokens(logits, requests_by_row)
            cache_finished_requests()
            branches = _assign_rows(_fork_rows(requests_by_row, token_sampler))
            requests_by_row = [branch.request_indices for branch in branches]
            attention.advance_step([branch.source_row for branch in branches], sum(map(len, requests_by_row)))
            tokens = token_sampler.get_last_tokens(requests_by_row)
        return token_sampler.build_completions(self._weight_version)

    def _prefill_prompts(self, prompts: Sequence[Sequence[int]]) -> list[list[int]]:
        """Compute the keys and values that the prefix cache lacks for `prompts`, and return each prompt's slots."""
        paths: list[list[int]] = []
        pending_chunks: list[_PrefillChunk] = []
        pending_token_count = 0
        for prompt in prompts:
            previous_size = len(self._cache)
            path = self._cache.allocate_slots(prompt)
            paths.append(path)
            cached_length = len(prompt) - (len(self._cache) - previous_size)
            for start in range(cached_length, len(prompt), _PREFILL_CHUNK_TOKENS):
                end = start + _PREFILL_CHUNK_TOKENS
                chunk = _PrefillChunk(prompt[start:end], path[:end])
                pending_chunks.append(chunk)
                pending_token_count += len(chunk.tokens)
                if pending_token_count >= _PREFILL_CHUNK_TOKENS:
                    self._prefill_chunks(pending_chunks)
                    pending_chunks = []
                    pending_token_count = 0
        if pending_chunks:
            self._prefill_chunks(pending_chunks)
        return paths

    def _prefill_chunks(self, chunks: Sequence[_PrefillChunk]) -> None:
        """Fill the slots of `chunks`, which must be consecutive, in one packed forward pass."""
        device = self._policy.device
        first_slot = chunks[0].path[-len(chunks[0].tokens)]
        attention = TreeAttention(
            [len(chunk.tokens) for chunk in chunks], [np.array(chunk.path) for chunk in chunks], device
        )

        def cache_and_attend(layer: int, query: Tensor, key: Tensor, value: Tensor, window: int | None) -> Tensor:
            keys, values = self._cache.write_slots(layer, first_slot, key, value)
            return attention(layer, query, keys, values, window)

        input_ids = [token for chunk in chunks for token in chunk.tokens]
        positions = [position for tokens, path in chunks for position in range(len(path) - len(tokens), len(path))]
        self._policy.backbone(
            input_ids=torch.tensor([input_ids], device=device),
            position_ids=torch.tensor([positions], device=device),
            attend=cache_and_attend,
            use_cache=False,
        )
        self.prefill_token_count += len(input_ids)


def _group_equal_requests(requests: Sequence[SamplingRequest]) -> list[list[int]]:
    """Return the indices of `requests`, grouped by prompt and temperature."""
    groups: dict[tuple[tuple[int, ...], float], list[int]] = {}
    for index, request in enumerate(requests):
        groups.setdefault((tuple(request.prompt), request.temperature), []).append(index)
    return list(groups.values())


def _fork_rows(requests_by_row: Sequence[Sequence[int]], token_sampler: TokenSampler) -> list[_Branch]:
    """Group the unfinished requests by their row and their last token."""
    groups: dict[tuple[int, int], list[int]] = {}
    for row, row_requests in enumerate(requests_by_row):
        for index in row_requests:
            if not token_sampler.is_finished[index]:
                groups.setdefault((row, token_sampler.tokens[index][-1]), []).append(index)
    return [_Branch(row, request_indices) for (row, _), request_indices in groups.items()]


def _assign_rows(branches: Sequence[_Branch]) -> list[_Branch]:
    """Order `branches` so that as many as possible keep their source row, since the others' keys must be copied."""
    branch_by_row: dict[int, _Branch] = {}
    moved_branches = []
    for branch in branches:
        if branch.source_row < len(branches) and branch.source_row not in branch_by_row:
            branch_by_row[branch.source_row] = branch
        else:
            moved_branches.append(branch)
    return [branch_by_row.get(row) or moved_branches.pop() for row in range(len(branches))]
