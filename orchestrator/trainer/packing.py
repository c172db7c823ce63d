"""Packs samples into prefix tries, and computes their log-probabilities.

This is the only module that reads the layout of TRL's `TreeRow` and the output of its fused head.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask
from torch.nn.functional import pad

from orchestrator.models.attention import AttentionFunction
from orchestrator.models.policy import Policy
from orchestrator.models.tree_attention import TreeAttention
from orchestrator.models.trl_imports import guard_trl_import
from orchestrator.trainer.samples import TrainingSample, sort_by_prefix

with guard_trl_import():
    from trl.kernels.tree_indexed_attention import TreePaths
    from trl.trainer.async_grpo_trainer import TreeRow


@dataclass(frozen=True)
class MicroBatch:
    """The input of one forward pass: samples packed into a prefix trie, in which a shared token appears once."""

    samples: Sequence[TrainingSample]
    packed: dict[str, Tensor]
    prefix_length: int = 0
    """The number of leading tokens of every sample that `packed` omits, because a `SharedPrefix` computes them."""

    @property
    def position_ids(self) -> Tensor:
        return self.packed["position_ids"] + self.prefix_length

    @property
    def scored_count(self) -> int:
        """The number of distinct positions whose output predicts a target."""
        return len(self.packed["token_index"].unique())

    def __len__(self) -> int:
        return len(self.packed["input_ids"])


def pack_micro_batches(
    samples: Sequence[TrainingSample], max_tokens: int, prefix_length: int = 0
) -> Iterator[MicroBatch]:
    """Yield micro-batches of at most `max_tokens` distinct tokens. A longer sample gets a micro-batch to itself."""
    trie = TreeRow()
    packed_samples: list[TrainingSample] = []
    for sample in sort_by_prefix(samples):
        trl_sample = _to_trl_sample(sample, prefix_length)
        trie.trained = 0  # TRL also limits the number of loss terms, which is unnecessary for scalar terms.
        if packed_samples and not trie.fits(trl_sample, max_tokens):
            yield MicroBatch(packed_samples, trie.pack(), prefix_length)
            trie = TreeRow()
            packed_samples = []
        trie.add(trl_sample)
        packed_samples.append(sample)
    if packed_samples:
        yield MicroBatch(packed_samples, trie.pack(), prefix_length)


def _to_trl_sample(sample: TrainingSample, prefix_length: int) -> dict[str, Any]:
    length = len(sample.tokens) - prefix_length
    completion_mask = np.zeros(length, dtype=bool)
    completion_mask[sample.targets - prefix_length] = True
    return {
        "input_ids": sample.tokens[prefix_length:],
        "completion_mask": completion_mask,
        # `TreeRow` requires the remaining keys, but only TRL's loss reads them.
        "group_id": 0,
        "advantage": 0.0,
        "old_log_probs": np.zeros(length, dtype=np.float32),
        "sampling_mask": np.zeros(0, dtype=np.int64),
        "sampling_mask_counts": np.zeros(length, dtype=np.int64),
        "sampler_ids": np.zeros((length, 0), dtype=np.int64),
        "sampler_log_probs": np.zeros((length, 0), dtype=np.float32),
    }


def build_block_masks(
    micro_batch: MicroBatch, padded_length: int, windows: Iterable[int | None], device: torch.device
) -> dict[int | None, BlockMask]:
    """Return FlexAttention's mask for each window. The padding is a separate root, so no real token attends to it."""
    packed = micro_batch.packed
    paths = TreePaths(
        pad(packed["tree_cu_seqlens_q"], (0, 1), value=padded_length).to(device),
        pad(packed["tree_segment_parents"], (0, 1), value=-1).to(device),
        pad(packed["tree_segment_depths"], (0, 1)).to(device),
        pad(packed["position_ids"], (0, padded_length - len(micro_batch))).to(device),
    )
    return {window: paths.block_mask(window) for window in windows}


def build_tree_attention(micro_batch: MicroBatch, device: torch.device) -> TreeAttention:
    """Return SDPA tree attention whose paths index the keys of the shared prefix, followed by the micro-batch's."""
    packed = micro_batch.packed
    paths = np.split(packed["tree_kv_index"].numpy(), packed["tree_cu_chains_k"][1:-1].tolist())
    if prefix_length := micro_batch.prefix_length:
        paths = [np.concatenate([np.arange(prefix_length), path + prefix_length]) for path in paths]
    return TreeAttention(packed["tree_cu_chains_q"].diff().tolist(), paths, device)


def compute_logprobs(
    policy: Policy,
    module: torch.nn.Module,
    micro_batch: MicroBatch,
    attend: AttentionFunction | None,
    padded_length: int,
) -> Tensor:
    """Return log π of all samples' targets, concatenated, without materializing all logits.

    `module` is `policy.base_model` or its DDP wrapper. Without `attend`, the model uses its default attention.
    """
    packed = micro_batch.packed
    device = policy.device
    scored_indices, target_to_scored = packed["token_index"].unique(return_inverse=True)
    labels = packed["shift_labels"][None, scored_indices].to(device)
    scored_indices = scored_indices.to(device)

    def pad_input(values: Tensor) -> Tensor:
        return pad(values, (0, padded_length - len(micro_batch)))[None].to(device)

    def select_scored_states(module: object, args: object, output: dict[str, Tensor]) -> None:
        # On a CPU, the fused head would otherwise project every position, including those of the prompts.
        output["last_hidden_state"] = output["last_hidden_state"][:, scored_indices]

    tree_inputs = {"position_ids": pad_input(micro_batch.position_ids), "attend": attend} if attend else {}
    with policy.backbone.register_forward_hook(select_scored_states), policy.autocast(cache_enabled=False):
        output = module(
            input_ids=pad_input(packed["input_ids"]), **tree_inputs, shift_labels=labels, fused_lm_head=True
        )
    return torch.index_select(output.log_probs[0], 0, target_to_scored.to(device))
