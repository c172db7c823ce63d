"""Configures the decoder layers for a training pass: `torch.compile`, FlexAttention and activation checkpointing."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.utils.checkpoint import checkpoint

_MIN_BUCKET_LENGTH = 1024
_RECOMPILE_LIMIT = 1024


def round_to_bucket(length: int, down: bool = False) -> int:
    """Round `length` up, or `down`, to one of the sequence lengths that are compiled.

    Each new length costs seconds of compilation, so there are only four between one power of two and the next.
    """
    spacing = 1 << (max(length, _MIN_BUCKET_LENGTH).bit_length() - 3)
    multiple = length // spacing if down else (length + spacing - 1) // spacing
    return max(_MIN_BUCKET_LENGTH, multiple * spacing)


@functools.cache
def _compile_function(function: Callable[..., Any]) -> Callable[..., Any]:
    config = torch._dynamo.config
    # Past the limit, dynamo falls back to eager mode, in which attention is dense.
    config.recompile_limit = config.accumulated_recompile_limit = _RECOMPILE_LIMIT
    config.optimize_ddp = False  # One layer is already about the size of a DDP bucket.
    return torch.compile(function, dynamic=False)


class FlexTreeAttention:
    """Tree attention on a GPU. One block-sparse FlexAttention kernel skips the blocks that no path attends to."""

    def __init__(self, block_masks: Mapping[int | None, BlockMask]) -> None:
        self._block_masks = block_masks
        self._kernel = _compile_function(flex_attention)

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, window: int | None) -> Tensor:
        query, key, value = (tensor.transpose(0, 1)[None] for tensor in (query, key, value))
        output = self._kernel(query, key, value, block_mask=self._block_masks[window], scale=1.0, enable_gqa=True)
        return output[0].transpose(0, 1)


@contextlib.contextmanager
def configure_layers(layers: Sequence[torch.nn.Module], compiled: bool, recomputed_layers: int) -> Iterator[None]:
    """Compile `layers` if `compiled`, and apply activation checkpointing to the first `recomputed_layers` of them.

    Both last for one pass only, because the in-process sampler runs the same layers at arbitrary lengths.
    """
    for index, layer in enumerate(layers):
        unbound_forward = _compile_function(type(layer).forward) if compiled else type(layer).forward
        forward = functools.partial(unbound_forward, layer)
        if index < recomputed_layers:
            forward = functools.partial(checkpoint, forward, use_reentrant=False)
        layer.forward = forward
    hook = layers[0].register_forward_pre_hook(_require_input_grad) if compiled and layers else None
    try:
        yield
    finally:
        if hook is not None:
            hook.remove()
        for layer in layers:
            del layer.forward


def _require_input_grad(layer: torch.nn.Module, inputs: tuple[Tensor, ...]) -> None:
    """Give the first layer's input the `requires_grad` of later layers' inputs, so that all share one compiled graph.

    The output of frozen embeddings does not require a gradient.
    """
    inputs[0].requires_grad_(torch.is_grad_enabled())
