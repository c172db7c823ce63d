"""Attention over a prefix trie, implemented with SDPA.

A chain is a run of consecutive tokens of the packed input that do not branch. Its path lists the indices of the keys
from the root of the trie to the chain's last token. Chains are split into segments, and segments of similar size are
padded to one shape, a bucket, which takes one kernel call.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

# Splitting a long chain skips most of the masked work. Each segment copies its path's keys, so there are few.
_MIN_SEGMENT_LENGTH = 128
_MAX_SEGMENTS_PER_CHAIN = 8
_MAX_BUCKET_KEYS = 1 << 15
MIN_SHARED_PREFIX_LENGTH = 128
"""A shorter shared prefix is not worth a separate kernel call or forward pass."""

type _Segment = tuple[int, int, np.ndarray]
"""The index of a segment's first query, its number of queries, and the indices of its keys."""


class TreeAttention:
    """An `AttentionFunction` in which chain c is the next `lengths[c]` queries, and ends the path `paths[c]`."""

    def __init__(self, lengths: Sequence[int], paths: Sequence[np.ndarray], device: torch.device) -> None:
        self._lengths = lengths
        self._paths = paths
        self._device = device
        self._layout_by_window: dict[int | None, _BucketLayout] = {}

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, window: int | None) -> Tensor:
        if window not in self._layout_by_window:
            layout = _BucketLayout(self._lengths, self._paths, window, self._device, query.dtype)
            self._layout_by_window[window] = layout
        return self._layout_by_window[window].compute_attention(query, key, value)


class _BucketLayout:
    """The gather indices and the masks of all buckets, which every layer with the same window reuses.

    On a CPU, the segments that follow the prefix common to all paths attend to it jointly, with no copy and no mask.
    """

    def __init__(
        self,
        lengths: Sequence[int],
        paths: Sequence[np.ndarray],
        window: int | None,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        prefix_length = _find_common_prefix_length(paths) if device.type == "cpu" and window is None else 0
        self._buckets: list[tuple[bool, Tensor]] = []
        query_indices = []
        key_indices = [paths[0][None, :prefix_length]]
        output_indices = np.empty(sum(lengths), dtype=np.int64)
        output_offset = 0
        for follows_prefix, segments in _group_into_buckets(lengths, paths, prefix_length):
            starts, query_counts, segment_keys = zip(*segments, strict=True)
            key_counts = np.array([len(keys) for keys in segment_keys])
            width = max(query_counts)
            # Padding repeats the last query of its segment.
            query_offsets = np.minimum(np.arange(width), np.array(query_counts)[:, None] - 1)
            queries = np.array(starts)[:, None] + query_offsets
            output_indices[queries] = output_offset + np.arange(len(starts))[:, None] * width + query_offsets
            output_offset += queries.size
            query_indices.append(queries)
            key_indices.append(pad_paths(segment_keys))

            positions = (key_counts - query_counts)[:, None, None, None] + query_offsets[:, None, :, None]
            mask = _build_causal_mask(torch.from_numpy(positions).to(device), int(key_counts.max()), window, dtype)
            self._buckets.append((follows_prefix, mask))
        self._output_indices = torch.from_numpy(output_indices).to(device)
        self._gather_queries = _BucketGather(query_indices, device)
        self._gather_keys = _BucketGather(key_indices, device)

    def compute_attention(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        prefix_key, *keys = self._gather_keys(key)
        prefix_value, *values = self._gather_keys(value)
        queries = self._gather_queries(query)
        outputs = []
        for q, k, v, (follows_prefix, mask) in zip(queries, keys, values, self._buckets, strict=True):
            if follows_prefix:
                outputs.append(_SharedPrefixAttention.apply(q, k, v, mask, prefix_key, prefix_value))
            else:
                outputs.append(scaled_dot_product_attention(q, k, v, mask, scale=1.0, enable_gqa=True))
        padded_output = torch.cat([output.transpose(1, 2).flatten(0, 1) for output in outputs])
        return padded_output.index_select(0, self._output_indices)


def _group_into_buckets(
    lengths: Sequence[int], paths: Sequence[np.ndarray], prefix_length: int
) -> Iterator[tuple[bool, tuple[_Segment, ...]]]:
    """Split the chains into segments, and yield for each bucket whether it follows the prefix, and its segments.

    No segment crosses the end of the common prefix, and the keys of a segment that follows the prefix exclude it.
    """
    segments_by_class: dict[tuple[bool, int, int], list[_Segment]] = {}
    for offset, length, path in zip(itertools.accumulate([0, *lengths]), lengths, paths, strict=False):
        chain_start = len(path) - length
        prefix_end = min(max(prefix_length, chain_start), len(path))
        stride = max(_MIN_SEGMENT_LENGTH, length // _MAX_SEGMENTS_PER_CHAIN)
        boundaries = [*range(chain_start, prefix_end, stride), *range(prefix_end, len(path), stride), len(path)]
        for start, end in itertools.pairwise(boundaries):
            follows_prefix = 0 < prefix_length <= start
            keys = path[prefix_length:end] if follows_prefix else path[:end]
            query_count = end - start
            # Within a class, sizes differ by at most a factor of √2.
            query_class = int(2 * np.log2(max(query_count, 8)))
            key_class = int(2 * np.log2(max(len(keys), 32)))
            segment = (offset + start - chain_start, query_count, keys)
            segments_by_class.setdefault((follows_prefix, query_class, key_class), []).append(segment)

    for (follows_prefix, _, _), segments in sorted(segments_by_class.items()):
        _, _, first_keys = segments[0]
        for bucket in itertools.batched(segments, max(1, _MAX_BUCKET_KEYS // len(first_keys)), strict=False):
            yield follows_prefix, bucket


class _BucketGather:
    """Gathers each bucket as [segments, heads, tokens, head_dim] in one call, so the backward pass is one scatter."""

    def __init__(self, indices: Sequence[np.ndarray], device: torch.device) -> None:
        self._shapes = [index.shape for index in indices]
        self._index = torch.from_numpy(np.concatenate([index.ravel() for index in indices])).to(device)

    def __call__(self, tensor: Tensor) -> list[Tensor]:
        sizes = [segment_count * token_count for segment_count, token_count in self._shapes]
        buckets = tensor.index_select(0, self._index).split(sizes)
        return [bucket.unflatten(0, shape).transpose(1, 2) for bucket, shape in zip(buckets, self._shapes, strict=True)]


class _SharedPrefixAttention(torch.autograd.Function):
    """One softmax over a segment's local keys and the prefix's keys, from two kernel calls merged by log-sum-exp.

    Given the merged output and log-sum-exp, the kernel's backward pass is exact for each set of keys separately.
    """

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, prefix_key: Tensor, prefix_value: Tensor
    ) -> Tensor:
        kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        local_output, local_lse = kernel(query, key, value, attn_mask=mask, scale=1.0)
        prefix_output, prefix_lse = kernel(_merge_segments(query), prefix_key, prefix_value, scale=1.0)
        prefix_output = _split_segments(prefix_output, len(query))
        prefix_lse = _split_segments(prefix_lse, len(query))
        lse = torch.logaddexp(local_lse, prefix_lse)
        prefix_weight = (prefix_lse - lse).exp()[..., None].to(local_output.dtype)
        output: Tensor = local_output.lerp_(prefix_output, prefix_weight)
        ctx.save_for_backward(query, key, value, mask, output, lse, prefix_key, prefix_value)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
        query, key, value, mask, output, lse, prefix_key, prefix_value = ctx.saved_tensors
        grad_query, grad_key, grad_value = kernel(
            grad_output, query, key, value, output, lse, dropout_p=0.0, is_causal=False, attn_mask=mask, scale=1.0
        )
        grad_merged_query, grad_prefix_key, grad_prefix_value = kernel(
            _merge_segments(grad_output),
            _merge_segments(query),
            prefix_key,
            prefix_value,
            _merge_segments(output),
            _merge_segments(lse),
            dropout_p=0.0,
            is_causal=False,
            scale=1.0,
        )
        grad_query.add_(_split_segments(grad_merged_query, len(query)))
        return grad_query, grad_key, grad_value, None, grad_prefix_key, grad_prefix_value


def _merge_segments(tensor: Tensor) -> Tensor:
    """Reshape [segments, heads, tokens, ...] to [1, heads, segments * tokens, ...]."""
    return tensor.transpose(1, 2).flatten(0, 1)[None].transpose(1, 2)


def _split_segments(tensor: Tensor, segment_count: int) -> Tensor:
    """Invert `_merge_segments`."""
    return tensor.transpose(1, 2)[0].unflatten(0, (segment_count, -1)).transpose(1, 2)


def _find_common_prefix_length(paths: Sequence[np.ndarray]) -> int:
    """Return the length of the prefix common to all `paths`, or 0 if there is one path or the prefix is too short."""
    min_length = min(map(len, paths))
    if min_length < MIN_SHARED_PREFIX_LENGTH or len(paths) == 1:
        return 0
    is_common = np.all([path[:min_length] == paths[0][:min_length] for path in paths], axis=0)
    length = int(is_common.cumprod().sum())
    return length if length >= MIN_SHARED_PREFIX_LENGTH else 0


def _build_causal_mask(query_positions: Tensor, key_count: int, window: int | None, dtype: torch.dtype) -> Tensor:
    """Return an additive mask that hides later keys, and keys outside the sliding `window`."""
    key_positions = torch.arange(key_count, device=query_positions.device)
    is_visible = key_positions <= query_positions
    if window is not None:
        is_visible &= key_positions > query_positions - window
    return torch.where(is_visible, 0.0, -torch.inf).to(dtype)


def pad_paths(paths: Sequence[np.ndarray | Sequence[int]], padding_index: int | None = None) -> np.ndarray:
    """Stack `paths` into one array. Padding must index a real key, because an additive mask does not hide a NaN."""
    if padding_index is None:
        padding_index = paths[0][0]
    padded = np.full((len(paths), max(map(len, paths))), padding_index)
    for row, path in zip(padded, paths, strict=True):
        row[: len(path)] = path
    return padded
