"""Estimates the cost of a training pass from a model's shape: FLOPs for MFU, and memory for the micro-batch size."""

import math
import re
import resource
import sys
import time
from dataclasses import dataclass

import numpy as np
import psutil
import torch

from orchestrator.models.policy import Policy
from orchestrator.trainer.compilation import round_to_bucket

# Throughput does not improve with longer micro-batches than these.
_CPU_TARGET_TOKENS = 4096
_GPU_TARGET_TOKENS = 32_768
_CPU_MEMORY_BYTES = 4 << 30
"""CPU micro-batches are sized for this and not for free memory, or summation order would depend on other processes."""
_RESERVED_BYTES = 3 << 30
"""Memory for the fused head's tiles and for kernel workspaces."""
_USABLE_MEMORY_FRACTION = 0.9
"""The allocator loses the rest of free memory to fragmentation."""
# A layer saves this multiple of its matmuls' inputs and outputs, because norms, gates and activations save tensors too.
_COMPILED_ACTIVATION_FACTOR = 1.25
_EAGER_ACTIVATION_FACTOR = 2.5
_PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H200 NVL": 835, "H200": 989, "A100": 312}
"""Dense bfloat16 rates from NVIDIA's data sheets. The first name that matches is used."""
_RATE_SAMPLES = 8
_best_rates: dict[tuple[torch.device, torch.dtype], float] = {}


@dataclass(frozen=True)
class CostModel:
    layer_count: int
    body_parameters: int
    """The number of weights by which each forwarded token is multiplied."""
    head_parameters: int
    matmuls_per_weight: int
    """One for the forward pass, one for the input gradient and, unless the weight is frozen, one for its gradient."""
    query_width: int
    windows: tuple[int | None, ...]
    """The sliding window of each attention layer, or None for full attention."""
    activation_bytes: int
    """What one layer saves for the backward pass, per token."""
    recomputed_activation_bytes: int
    """The same for a layer under activation checkpointing, which saves only its input."""

    @classmethod
    def from_policy(cls, policy: Policy, compiled: bool) -> CostModel:
        config = policy.base_model.config.get_text_config()
        layers = policy.layers
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        layer_types = getattr(config, "layer_types", None) or ["sliding_attention"] * len(layers)
        window_by_type = {"full_attention": None, "sliding_attention": getattr(config, "sliding_window", None)}
        active_experts = getattr(config, "num_experts_per_tok", 1)
        matrices = [
            (weight.shape[-2:], active_experts if "experts" in name and weight.ndim == 3 else 1)
            for layer in layers
            for name, weight in layer.named_parameters()
            if weight.ndim > 1 and "lora_" not in name
        ]
        matmul_width_per_layer = sum(sum(shape) * count for shape, count in matrices) // max(len(layers), 1)
        element_bytes = 2 if policy.is_bf16 else 4
        activation_factor = _COMPILED_ACTIVATION_FACTOR if compiled else _EAGER_ACTIVATION_FACTOR
        return cls(
            layer_count=len(layers),
            body_parameters=sum(math.prod(shape) * count for shape, count in matrices),
            head_parameters=config.hidden_size * config.vocab_size,
            matmuls_per_weight=3 if policy.model is policy.base_model else 2,
            query_width=config.num_attention_heads * head_dim,
            windows=tuple(window_by_type[layer_type] for layer_type in layer_types if layer_type in window_by_type),
            activation_bytes=int(matmul_width_per_layer * element_bytes * activation_factor),
            recomputed_activation_bytes=4 * config.hidden_size,
        )

    def count_flops(self, positions: np.ndarray, scored_count: int) -> int:
        """Return the model FLOPs of a forward and a backward pass, of which `scored_count` tokens reach the head.

        Padding, masked attention and recomputation are not counted.
        """
        attention_pairs = sum(int(np.minimum(positions + 1, window or np.inf).sum()) for window in self.windows)
        weight_uses = self.body_parameters * len(positions) + self.head_parameters * scored_count
        return 2 * self.matmuls_per_weight * weight_uses + 12 * self.query_width * attention_pairs

    def choose_micro_batch_tokens(self, free_bytes: int, device: torch.device, shared_tokens: int) -> int:
        """Return the maximum number of distinct tokens in a micro-batch.

        Every micro-batch repeats a prefix of about `shared_tokens`. Once that is more than a quarter of it, a longer
        micro-batch with activation checkpointing is cheaper.
        """
        if device.type == "cpu":
            free_bytes = _CPU_MEMORY_BYTES
            target_tokens = max(_CPU_TARGET_TOKENS, 8 * shared_tokens)
        else:
            target_tokens = _GPU_TARGET_TOKENS
        capacity_without_recomputation = free_bytes // self._estimate_token_bytes(0)
        capacity_with_recomputation = free_bytes // self._estimate_token_bytes(self.layer_count)
        preferred_tokens = max(min(target_tokens, capacity_without_recomputation), 4 * shared_tokens)
        return round_to_bucket(max(0, min(preferred_tokens, capacity_with_recomputation)), down=True)

    def count_recomputed_layers(self, token_count: int, free_bytes: int) -> int:
        """Return the fewest layers that need activation checkpointing for `token_count` tokens to fit."""
        for recomputed_layers in range(self.layer_count):
            if token_count * self._estimate_token_bytes(recomputed_layers) <= free_bytes:
                return recomputed_layers
        return self.layer_count

    def _estimate_token_bytes(self, recomputed_layers: int) -> int:
        saved_layers = self.layer_count - recomputed_layers + 2
        return saved_layers * self.activation_bytes + recomputed_layers * self.recomputed_activation_bytes


def get_free_bytes(device: torch.device) -> int:
    """Return the memory on `device` that is available for activations."""
    if device.type == "cpu":
        free_bytes: int = psutil.virtual_memory().available
    else:
        cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        free_bytes = torch.cuda.mem_get_info(device)[0] + cached_bytes
    return int(_USABLE_MEMORY_FRACTION * free_bytes) - _RESERVED_BYTES


def get_peak_bytes(device: torch.device) -> int:
    """Return this process's peak memory use on `device`."""
    if device.type == "cpu":
        unit_bytes = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit_bytes
    return torch.cuda.max_memory_reserved(device)


def get_peak_flops(device: torch.device, bf16: bool) -> float:
    """Return the data sheet's FLOP/s for `device`, or else the best rate of a matrix product in any call so far.

    Other load can only lower a measured rate, so each call measures again and the maximum is kept.
    """
    dtype = torch.bfloat16 if bf16 else torch.float32
    if device.type == "cuda":
        for name, tflops in _PEAK_TFLOPS.items():
            if re.search(rf"\b{name}\b", torch.cuda.get_device_name(device)):
                return tflops * 1e12
        return _update_best_rate(device, dtype, size=4096)

    # A parallel product waits for its slowest thread, so on a busy host it can be slower than a whole update. One
    # thread's product of this size takes about a millisecond, which fits in one time slice of the scheduler.
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return thread_count * _update_best_rate(device, dtype, size=384)
    finally:
        torch.set_num_threads(thread_count)


def _update_best_rate(device: torch.device, dtype: torch.dtype, size: int) -> float:
    """Time square matrix products of order `size`, and return the highest FLOP/s seen for `device` and `dtype`."""
    matrix = torch.rand(size, size, device=device, dtype=dtype, generator=torch.Generator(device))
    for _ in range(_RATE_SAMPLES):
        start_time = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        rate = 2 * size**3 / (time.perf_counter() - start_time)
        _best_rates[device, dtype] = max(_best_rates.get((device, dtype), 0.0), rate)
    return _best_rates[device, dtype]
