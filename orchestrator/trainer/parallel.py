"""Distributes a model and a batch over ranks, with DDP or FSDP2."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor, init_device_mesh
from torch.nn.parallel import DistributedDataParallel

from orchestrator.models.policy import Policy, uses_bf16
from orchestrator.trainer.samples import TrainingSample, compute_common_prefix_lengths, sort_by_prefix


def wrap_with_ddp(policy: Policy) -> DistributedDataParallel:
    return DistributedDataParallel(policy.base_model, gradient_as_bucket_view=True)


def shard_with_fsdp(policy: Policy, device: torch.device, world_size: int) -> None:
    """Shard `policy` in place and move each shard to its device. Trainable shards and gradients stay in float32."""
    mesh = init_device_mesh(device.type, (world_size,))
    precision = MixedPrecisionPolicy(
        param_dtype=torch.bfloat16 if uses_bf16(device) else None, reduce_dtype=torch.float32, cast_forward_inputs=False
    )
    for module in (*policy.layers, policy.base_model):
        fully_shard(module, mesh=mesh, mp_policy=precision)


def gather_full_tensor(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def distribute_like(tensor: Tensor, reference: Tensor) -> Tensor:
    """Return `tensor` with the sharding of `reference` or, if that is not sharded, with its device and dtype."""
    if isinstance(reference, DTensor):
        return distribute_tensor(tensor, reference.device_mesh, reference.placements)
    return tensor.to(reference)


def select_rank_samples(
    samples: Sequence[TrainingSample], rank: int, world_size: int
) -> tuple[list[TrainingSample], list[int]]:
    """Return the samples of `rank`, sorted by prefix, and their common prefix lengths.

    Each rank gets a contiguous slice with about the same number of distinct tokens.
    """
    sorted_samples = sort_by_prefix(samples)
    prefix_lengths = compute_common_prefix_lengths(sorted_samples)
    distinct_counts = [
        len(sample.tokens) - length for sample, length in zip(sorted_samples, prefix_lengths, strict=True)
    ]
    midpoints = np.cumsum(distinct_counts) - np.divide(distinct_counts, 2)
    sample_ranks = np.minimum(midpoints * world_size // max(sum(distinct_counts), 1), world_size - 1)
    start, end = np.searchsorted(sample_ranks, [rank, rank + 1])
    return sorted_samples[start:end], prefix_lengths[start:end]
