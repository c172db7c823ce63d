"""Attention for a batch that decodes one token per row.

Decoding is bound by the memory bandwidth for keys and values. The prefix that all rows share is therefore read once
per batch, and only each row's suffix is copied out of the prefix cache.
"""

import itertools
import os
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from orchestrator.inference.prefix_cache import PrefixCache
from orchestrator.models.tree_attention import pad_paths

_GROWTH_COLUMNS = 32
_PADDING_POSITION = -1


class DecodeAttention:
    """Holds the keys and values of a decoding batch.

    A row's suffix buffer holds its prompt after the shared prefix, padding up to `_first_step_column`, and then one
    column for each decoding step. The buffers have spare rows, so that a fork copies only the row that forks.
    """

    def __init__(self, cache: PrefixCache, paths: Sequence[list[int]], max_rows: int, device: torch.device) -> None:
        """`paths` holds the cache slots of each row's prompt. Forks may grow the batch to `max_rows` rows."""
        prefix_slots = torch.tensor(os.path.commonprefix(paths), dtype=torch.long, device=device)
        suffix_paths = [np.array(path[len(prefix_slots) :], dtype=np.int64) for path in paths]
        suffix_slots = torch.from_numpy(pad_paths(suffix_paths, 0))
        self._prefix_kv = {  # [kv_heads, prefix_length, head_dim]
            layer: [buffer[prefix_slots].transpose(0, 1).contiguous() for buffer in kv]
            for layer, kv in cache.layers.items()
        }
        self._suffix_kv = {  # [rows, kv_heads, columns, head_dim]
            layer: [_grow_buffer(buffer[suffix_slots].transpose(1, 2), max_rows) for buffer in kv]
            for layer, kv in cache.layers.items()
        }
        self._max_rows = max_rows
        self._first_step_column = suffix_slots.shape[1]
        self._next_column = self._first_step_column
        self.positions = torch.tensor([len(path) for path in paths], device=device)
        """The position of each row's next input token."""
        key_indices = torch.arange(len(prefix_slots) + suffix_slots.shape[1], device=device).expand(len(paths), -1)
        self._key_positions = key_indices.masked_fill(key_indices >= self.positions[:, None], _PADDING_POSITION)
        self._bias_by_window: dict[int | None, Tensor] = {}

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, window: int | None) -> Tensor:
        """Append this step's `key` and `value`, and return the attention output for `query`."""
        row_count, kv_head_count = key.shape[:2]
        kv = self._suffix_kv[layer]
        if kv[0].shape[2] == self._next_column:
            kv[:] = [_grow_buffer(buffer[:row_count], self._max_rows) for buffer in kv]
        suffix_keys, suffix_values = (buffer[:row_count, :, : self._next_column + 1] for buffer in kv)
        suffix_keys[:, :, -1] = key
        suffix_values[:, :, -1] = value
        prefix_keys, prefix_values = self._prefix_kv[layer]
        query = query.unflatten(1, (kv_head_count, -1))  # [rows, kv_heads, query heads per kv head, head_dim]

        def multiply_by_prefix(per_row: Tensor, shared: Tensor) -> Tensor:
            """Multiply all rows by `shared` in one matrix product per head, which reads `shared` once."""
            product = per_row.transpose(0, 1).flatten(1, 2) @ shared
            return product.unflatten(1, (row_count, query.shape[2])).transpose(0, 1)

        scores = torch.cat([multiply_by_prefix(query, prefix_keys.mT), query @ suffix_keys.mT], dim=-1)
        weights = (scores + self._get_mask_bias(window)).softmax(-1).to(value.dtype)
        prefix_weights, suffix_weights = weights.split([prefix_keys.shape[1], suffix_keys.shape[2]], dim=-1)
        return (suffix_weights @ suffix_values + multiply_by_prefix(prefix_weights, prefix_values)).flatten(1, 2)

    def _get_mask_bias(self, window: int | None) -> Tensor:
        """Return the additive mask of this step, which hides padding and keys outside the sliding `window`."""
        if window not in self._bias_by_window:
            min_position = 0 if window is None else (self.positions[:, None] - window + 1).clamp(min=0)
            bias = torch.where(self._key_positions >= min_position, 0.0, -torch.inf)
            self._bias_by_window[window] = pad(bias, (0, 1))[:, None, None]
        return self._bias_by_window[window]

    def advance_step(self, source_rows: Sequence[int], max_rows: int) -> None:
        """Move to the next step, in which row i continues row `source_rows[i]`. `max_rows` must not increase."""
        self._max_rows = max_rows
        self._next_column += 1
        self._bias_by_window.clear()
        device = self.positions.device
        sources = torch.tensor(source_rows, dtype=torch.long, device=device)
        self._key_positions = torch.cat([self._key_positions, self.positions[:, None]], dim=1)[sources]
        self.positions = self.positions[sources] + 1
        if moved_rows := [row for row, source_row in enumerate(source_rows) if row != source_row]:
            destinations = torch.tensor(moved_rows, device=device)
            sources = sources[destinations]
            for buffer in itertools.chain.from_iterable(self._suffix_kv.values()):
                filled = buffer[:, :, : self._next_column]
                filled[destinations] = filled[sources]

    def write_to_cache(self, cache: PrefixCache, first_slot: int, rows: Sequence[int], steps: Sequence[int]) -> None:
        """Copy the key and value of each (row, step) pair into consecutive slots of `cache`, from `first_slot` on."""
        row_indices = torch.tensor(rows, device=self.positions.device)
        columns = self._first_step_column + torch.tensor(steps, device=self.positions.device)
        for layer, (keys, values) in self._suffix_kv.items():
            cache.write_slots(layer, first_slot, keys[row_indices, :, columns], values[row_indices, :, columns])


def _grow_buffer(buffer: Tensor, row_count: int) -> Tensor:
    """Return a copy of `buffer` with `row_count` rows and more columns. The new entries are uninitialized."""
    filled_rows, head_count, filled_columns, head_dim = buffer.shape
    grown = buffer.new_empty(row_count, head_count, filled_columns + _GROWTH_COLUMNS, head_dim)
    grown[:filled_rows, :, :filled_columns] = buffer
    return grown
