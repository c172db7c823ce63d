"""The KV cache of every prefix computed under the current weights, as a trie with one slot for each token."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

_ROOT_SLOT = -1


class PrefixCache:
    def __init__(self) -> None:
        self._slots: dict[tuple[int, int], int] = {}
        """Maps (parent slot, token) to a slot. The entries are in slot order."""
        self.layers: dict[int, tuple[Tensor, Tensor]] = {}
        """The keys and the values of each layer, of shape [slots, heads, head_dim]."""

    def __len__(self) -> int:
        return len(self._slots)

    def allocate_slots(self, tokens: Iterable[int], parent_slot: int = _ROOT_SLOT) -> list[int]:
        """Return the slots of `tokens` as a continuation of `parent_slot`, allocating those that are missing.

        Slots from the previous `len(self)` on are new, and the caller must fill them with `write_slots`.
        """
        slots = self._slots
        path = []
        for token in tokens:
            parent_slot = slots.setdefault((parent_slot, token), len(slots))
            path.append(parent_slot)
        return path

    def write_slots(self, layer: int, first_slot: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Fill consecutive slots from `first_slot` on, and return all keys and values of `layer`."""
        end_slot = first_slot + len(key)
        keys, values = self.layers.get(layer, (key[:0], value[:0]))
        if end_slot > len(keys):
            capacity = end_slot * 5 // 4  # Geometric growth amortizes the copy.
            keys = _grow_to(keys, capacity)
            values = _grow_to(values, capacity)
        keys[first_slot:end_slot] = key
        values[first_slot:end_slot] = value
        self.layers[layer] = keys, values
        return keys, values

    def retain_prefixes(self, prompts: Iterable[Sequence[int]], max_slots: int) -> None:
        """Evict all slots except those of prefixes of `prompts`, up to `max_slots`. Earlier prompts have priority."""
        new_slot_by_old = {_ROOT_SLOT: _ROOT_SLOT}
        retained: dict[tuple[int, int], int] = {}
        for prompt in prompts:
            parent_slot = _ROOT_SLOT
            for token in prompt:
                slot = self._slots.get((parent_slot, token))
                if slot is None or len(retained) >= max_slots:
                    break
                if slot not in new_slot_by_old:
                    new_slot_by_old[slot] = len(retained)
                    retained[new_slot_by_old[parent_slot], token] = new_slot_by_old[slot]
                parent_slot = slot
        self._slots = retained
        del new_slot_by_old[_ROOT_SLOT]
        old_slots = torch.tensor(list(new_slot_by_old), dtype=torch.long)
        for layer, (keys, values) in self.layers.items():
            self.layers[layer] = keys[old_slots], values[old_slots]


def _grow_to(buffer: Tensor, capacity: int) -> Tensor:
    return torch.cat([buffer, buffer.new_empty(capacity - len(buffer), *buffer.shape[1:])])
