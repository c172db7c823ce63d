"""Computes the prompt prefix that all samples of a batch share once per update, instead of once per micro-batch.

Micro-batches attend to detached copies of its keys and values. Their gradients accumulate, and are then backpropagated
through the prefix once. That backward pass is not a collective and has no block mask, so it is used only on a single
rank with SDPA, where micro-batches are shortest.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from orchestrator.models.attention import AttentionFunction
from orchestrator.models.policy import Policy
from orchestrator.models.tree_attention import MIN_SHARED_PREFIX_LENGTH, TreeAttention
from orchestrator.trainer.samples import TrainingSample


def find_shared_prefix_length(samples: Sequence[TrainingSample], common_prefix_lengths: Sequence[int]) -> int:
    """Return the length of the prefix that all `samples` share, or 0 if it is too short to be worth a separate pass.

    The prefix ends before the first token whose output predicts a target.
    """
    if len(samples) < 2:
        return 0
    first_scored_index = min(int(sample.targets[0]) - 1 for sample in samples)
    length = min(first_scored_index, *common_prefix_lengths[1:])
    return length if length >= MIN_SHARED_PREFIX_LENGTH else 0


class SharedPrefix:
    """The differentiable KV cache of a prefix. The constructor runs its forward pass."""

    def __init__(self, policy: Policy, tokens: np.ndarray) -> None:
        self._attached_kv: dict[int, tuple[Tensor, Tensor]] = {}
        causal_attention = TreeAttention([len(tokens)], [np.arange(len(tokens))], policy.device)

        def record_and_attend(layer: int, query: Tensor, key: Tensor, value: Tensor, window: int | None) -> Tensor:
            # Under activation checkpointing, a layer calls this a second time during the backward pass.
            self._attached_kv.setdefault(layer, (key, value))
            return causal_attention(layer, query, key, value, window)

        input_ids = torch.tensor(tokens, device=policy.device)[None]
        with policy.autocast(cache_enabled=False):
            policy.backbone(input_ids=input_ids, attend=record_and_attend, use_cache=False)
        self._detached_kv = {
            layer: [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in key_and_value]
            for layer, key_and_value in self._attached_kv.items()
        }

    def prepend_to(self, attend: AttentionFunction) -> AttentionFunction:
        """Return a function that calls `attend` with the prefix's keys and values before the micro-batch's."""

        def attend_with_prefix(layer: int, query: Tensor, key: Tensor, value: Tensor, window: int | None) -> Tensor:
            prefix_key, prefix_value = self._detached_kv[layer]
            return attend(layer, query, torch.cat([prefix_key, key]), torch.cat([prefix_value, value]), window)

        return attend_with_prefix

    def backward(self) -> None:
        """Backpropagate the accumulated gradients of the keys and values through the prefix."""
        gradients = {}
        for layer, detached_tensors in self._detached_kv.items():
            for attached, detached in zip(self._attached_kv[layer], detached_tensors, strict=True):
                if detached.grad is not None:
                    gradients[attached] = detached.grad
        torch.autograd.backward(list(gradients), list(gradients.values()))
        self._attached_kv.clear()
