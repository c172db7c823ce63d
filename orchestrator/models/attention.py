"""Registers tree attention with transformers, for both the trainer and the in-process sampler.

The input is a prefix trie. A token attends only to its path from the root, so a shared prefix is computed once.
"""

from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface, PreTrainedModel

from orchestrator.models.tree_attention import TreeAttention
from orchestrator.runtime.patching import override_attribute

ATTENTION_IMPLEMENTATION = "r2orch"
_SUPPORTED_LAYER_TYPES = {"full_attention", "sliding_attention"}
# The probe is a trie of 12 tokens: a trunk of 9, and a branch of 3 that forks from it after the third token.
_PROBE_TRUNK_LENGTH = 9
_PROBE_FORK_INDEX = 3
_PROBE_BRANCH_LENGTH = 3


class AttentionFunction(Protocol):
    """The `attend=` argument of a model. Its inputs and its output have the shape [tokens, heads, head_dim]."""

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, window: int | None) -> Tensor: ...


def _dispatch_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    attend: AttentionFunction,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Adapt a call of transformers' attention interface to `attend`, which receives queries that are scaled."""
    if any(kwargs.get(name) is not None for name in ("softcap", "s_aux", "position_bias")):
        raise NotImplementedError("tree attention does not support a soft cap, attention sinks or a position bias")
    query = query * (query.shape[-1] ** -0.5 if scaling is None else scaling)
    query, key, value = (tensor[0].transpose(0, 1).to(value.dtype) for tensor in (query, key, value))
    return attend(module.layer_idx, query, key, value, sliding_window)[None], None


AttentionInterface.register(ATTENTION_IMPLEMENTATION, _dispatch_attention)


@torch.no_grad()
def try_enable_tree_attention(model: PreTrainedModel) -> bool:
    """Switch `model` to tree attention if that reproduces its logits on a small probe, and return whether it did.

    Models with recurrent layers fail, because their state carries over from one branch to the next despite the mask.
    """
    config = model.config.get_text_config()
    if not set(getattr(config, "layer_types", None) or ()) <= _SUPPORTED_LAYER_TYPES:
        return False
    token_count = _PROBE_TRUNK_LENGTH + _PROBE_BRANCH_LENGTH
    input_ids = torch.arange(1, token_count + 1, device=model.device)[None]
    branch_path = [*range(_PROBE_FORK_INDEX), *range(_PROBE_TRUNK_LENGTH, token_count)]
    expected = model(input_ids=input_ids[:, branch_path], use_cache=False).logits[0, _PROBE_FORK_INDEX:].float()
    default_implementation = config._attn_implementation
    uses_window = _uses_sliding_window(model, input_ids)

    try:
        model.set_attn_implementation(ATTENTION_IMPLEMENTATION)
        actual, received_window = _run_probe(model, input_ids, branch_path)
        tolerance = 1e-4 if model.dtype == torch.float32 else 5e-2
        is_enabled = config._attn_implementation == ATTENTION_IMPLEMENTATION
        # A model such as PhiMoE applies its window only through the default mask. The probe is too short to show that.
        loses_window = uses_window and not received_window
        if is_enabled and not loses_window and (actual - expected).norm() <= tolerance * expected.norm():
            return True
    except NotImplementedError, TypeError, ValueError, AttributeError, RuntimeError:
        pass
    model.set_attn_implementation(default_implementation)
    return False


def _run_probe(model: PreTrainedModel, input_ids: Tensor, branch_path: list[int]) -> tuple[Tensor, bool]:
    """Return the branch's logits under tree attention, and whether any layer passed a sliding window."""
    tree_attention = TreeAttention(
        [_PROBE_TRUNK_LENGTH, _PROBE_BRANCH_LENGTH],
        [np.arange(_PROBE_TRUNK_LENGTH), np.array(branch_path)],
        model.device,
    )
    received_windows = []

    def record_and_attend(layer: int, query: Tensor, key: Tensor, value: Tensor, window: int | None) -> Tensor:
        received_windows.append(window)
        return tree_attention(layer, query, key, value, window)

    positions = [*range(_PROBE_TRUNK_LENGTH), *range(_PROBE_FORK_INDEX, len(branch_path))]
    position_ids = torch.tensor([positions], device=model.device)
    logits = model(input_ids=input_ids, position_ids=position_ids, attend=record_and_attend, use_cache=False).logits
    return logits[0, _PROBE_TRUNK_LENGTH:], any(received_windows)


def _uses_sliding_window(model: PreTrainedModel, input_ids: Tensor) -> bool:
    """Return whether the logits for `input_ids` under the default attention depend on the config's `sliding_window`."""
    config = model.config.get_text_config()
    if not getattr(config, "sliding_window", None):
        return False
    logits = []
    for window in (1, input_ids.shape[1] - 1):
        with override_attribute(config, "sliding_window", window):
            logits.append(model(input_ids=input_ids, use_cache=False).logits)
    return not torch.equal(*logits)
