"""The KV cache of a frozen model over a batch of padded prompts. No position is forwarded twice."""

import copy
import functools
import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache

from orchestrator.errors import UsageError
from orchestrator.models.policy import Policy

PADDING_ID = -1


class ContextOverflowError(UsageError):
    """A prompt, with its messages and its reply, exceeds the model's context length."""


@dataclass(frozen=True)
class Chunk:
    """Input embeddings for each row of a batch. Padding may be anywhere: it is masked, and has no position id."""

    embeddings: Tensor
    mask: Tensor
    """False for padding."""

    @staticmethod
    def from_embeddings(embeddings: Tensor) -> Chunk:
        return Chunk(embeddings, embeddings.new_ones(embeddings.shape[:2], dtype=torch.bool))

    @staticmethod
    def from_tokens(policy: Policy, rows: Sequence[Sequence[int]], padding_side: str = "left") -> Chunk:
        tokens = pad_rows(rows, padding_side).to(policy.device)
        return Chunk(policy.base_model.get_input_embeddings()(tokens.clamp(min=0)), tokens != PADDING_ID)

    def __add__(self, other: Chunk) -> Chunk:
        embeddings = torch.cat([self.embeddings, other.embeddings.to(self.embeddings)], dim=1)
        return Chunk(embeddings, torch.cat([self.mask, other.mask], dim=1))


def pad_rows(rows: Sequence[Sequence[int]], padding_side: str) -> Tensor:
    """Stack `rows` of token ids into one tensor, padded with `PADDING_ID`."""
    tensors = [torch.tensor(row, dtype=torch.long) for row in rows]
    return pad_sequence(tensors, batch_first=True, padding_value=PADDING_ID, padding_side=padding_side)


@functools.cache
def _get_cache_parameter_name(forward: Any) -> str:
    """Return the name of the KV cache parameter. transformers renamed it, and vLLM pins a version from before that."""
    return "cache" if "cache" in inspect.signature(forward).parameters else "past_key_values"


class DecoderState:
    """A KV cache and its attention mask. Each `compute_` method appends its chunk to both."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._cache = DynamicCache(config=policy.base_model.config)
        self._attention_mask = torch.zeros(0, dtype=torch.bool, device=policy.device)

    @property
    def row_lengths(self) -> Tensor:
        """The number of positions that each row has consumed, without padding."""
        return self._attention_mask.sum(dim=1)

    @property
    def remaining_positions(self) -> int:
        """The number of positions that the longest row has left in the model's context."""
        return self._policy.max_positions - int(self.row_lengths.max())

    def clone_state(self) -> DecoderState:
        """Return an independent copy. The cache must have been computed without gradients."""
        clone = copy.copy(self)
        clone._cache = copy.deepcopy(self._cache)
        return clone

    def compute_hidden_states(self, chunk: Chunk) -> Tensor:
        hidden_states: Tensor = self._policy.backbone(**self._prepare_inputs(chunk)).last_hidden_state
        return hidden_states

    def compute_logits(self, chunk: Chunk, logits_to_keep: int = 1) -> Tensor:
        logits: Tensor = self._policy.base_model(**self._prepare_inputs(chunk), logits_to_keep=logits_to_keep).logits
        return logits.float()

    def _prepare_inputs(self, chunk: Chunk) -> dict[str, Any]:
        """Extend the attention mask by `chunk`, and return the model's keyword arguments."""
        model = self._policy.base_model
        self._attention_mask = torch.cat([self._attention_mask, chunk.mask], dim=1)
        if self.remaining_positions < 0:
            raise ContextOverflowError(
                f"the input has {int(self.row_lengths.max())} tokens, "
                f"but the context length of {model.name_or_path} is {self._policy.max_positions}"
            )
        position_ids = (self._attention_mask.cumsum(dim=1) - 1).clamp(min=0)
        return {
            "inputs_embeds": chunk.embeddings.to(model.dtype),
            "attention_mask": self._attention_mask,
            "position_ids": position_ids[:, -chunk.mask.shape[1] :],
            _get_cache_parameter_name(type(model).forward): self._cache,
            "use_cache": True,
        }
