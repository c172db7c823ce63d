"""Takes one optimizer step on weighted samples. It knows no RL algorithm, and no non-finite value reaches the weights.

With several ranks, each rank calls the same methods with the same samples.
"""

import contextlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median_low

import numpy as np
import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from orchestrator.config import UpdateConfig
from orchestrator.models.attention import AttentionFunction
from orchestrator.models.policy import Policy
from orchestrator.trainer import packing, parallel
from orchestrator.trainer.compilation import FlexTreeAttention, configure_layers, round_to_bucket
from orchestrator.trainer.cost_model import CostModel, get_free_bytes
from orchestrator.trainer.loss import compute_cispo_loss, estimate_kl
from orchestrator.trainer.packing import MicroBatch
from orchestrator.trainer.samples import TrainingSample
from orchestrator.trainer.shared_prefix import SharedPrefix, find_shared_prefix_length
from orchestrator.trainer.world import World

_PADDING_SAMPLE = TrainingSample(
    tokens=np.zeros(2, dtype=np.int64),
    targets=np.array([1]),
    weights=np.zeros(1, dtype=np.float32),
    inference_logprobs=None,
)
_ADAM_BETAS = (0.9, 0.95)
# Bytes per trainable parameter: a float32 gradient with a bfloat16 copy of the weight, and two float32 moments.
_GRADIENT_AND_CAST_BYTES = 6
_ADAM_STATE_BYTES = 8


@dataclass
class UpdateMetrics:
    skip_reason: str | None = None
    """Why the weights did not change, or None if they did."""
    loss: float = 0.0
    grad_norm: float = 0.0
    sampler_kl: float | None = None
    """The mean estimate of KL(sampler ‖ trainer) over the targets that have inference log-probabilities."""
    raw_tokens: int = 0
    unique_tokens: int = 0
    """The tokens that were forwarded after prefix sharing, out of `raw_tokens`."""
    masked_tokens: int = 0
    """The targets that were excluded because their log-probability or weight was not finite."""
    flops: int = 0

    def add_cost(self, other: UpdateMetrics) -> None:
        self.raw_tokens += other.raw_tokens
        self.unique_tokens += other.unique_tokens
        self.flops += other.flops

    def to_metrics(self) -> dict[str, str | float | None]:
        """Return the `update/*` metrics without their prefix. The keys are stored in `metrics.jsonl`."""
        return {
            "skipped": self.skip_reason,
            "loss": self.loss,
            "grad_norm": self.grad_norm,
            "sampler_kl": self.sampler_kl,
            "raw_tokens": self.raw_tokens,
            "unique_tokens": self.unique_tokens,
            "masked_tokens": self.masked_tokens,
            "flops": self.flops,
        }


def should_compile(policy: Policy, config: UpdateConfig) -> bool:
    """Return whether to use compiled layers and FlexAttention, which has no backward pass on a CPU."""
    return config.compile and policy.uses_tree_attention and policy.device.type == "cuda"


class Trainer:
    """Accumulates gradients over micro-batches and runs AdamW. Under FSDP, `policy` must already be sharded."""

    def __init__(self, policy: Policy, config: UpdateConfig, world: World | None = None) -> None:
        self._policy = policy
        self._config = config
        self._world = world or World()
        uses_ddp = self._world.world_size > 1 and config.parallel == "ddp"
        self._module = parallel.wrap_with_ddp(policy) if uses_ddp else policy.base_model
        self._is_compiled = should_compile(policy, config)
        self._cost_model = CostModel.from_policy(policy, self._is_compiled)
        self._layers = policy.layers
        self.parameters = {name: weight for name, weight in policy.model.named_parameters() if weight.requires_grad}
        self.optimizer = torch.optim.AdamW(
            self.parameters.values(), lr=config.lr, betas=_ADAM_BETAS, weight_decay=config.weight_decay, fused=True
        )

    def train_step(self, samples: Sequence[TrainingSample]) -> UpdateMetrics:
        """Take one optimizer step on `samples`, unless their gradient is zero or not finite."""
        metrics = self.accumulate_gradients(samples)
        grad_norm = torch.nn.utils.clip_grad_norm_(self.parameters.values(), self._config.max_grad_norm)
        grad_norm = parallel.gather_full_tensor(grad_norm)
        if not grad_norm.isfinite():
            metrics.skip_reason = "the gradient is not finite"
            metrics.loss = 0.0
        elif grad_norm == 0:
            metrics.skip_reason = "no signal"
        else:
            metrics.grad_norm = grad_norm.item()
            self.optimizer.step()
        self.optimizer.zero_grad()
        return metrics

    def accumulate_gradients(self, samples: Sequence[TrainingSample]) -> UpdateMetrics:
        """Add the gradient of `samples` to the parameters. If all weights are zero, run only forward passes."""
        free_bytes = self._estimate_free_bytes()
        micro_batches, prefix_tokens = self._pack_rank_samples(samples, free_bytes)
        padding = self._build_padding(len(micro_batches))
        needs_gradient = any(sample.weights.any() for sample in samples)

        totals = Counter[str](unique_tokens=len(prefix_tokens))
        if needs_gradient:
            totals["flops"] = self._cost_model.count_flops(np.arange(len(prefix_tokens)), 0)
        with torch.set_grad_enabled(needs_gradient):
            prefix = self._forward_prefix(prefix_tokens, free_bytes) if len(prefix_tokens) else None
            last_index = len(micro_batches) + len(padding) - 1
            for index, micro_batch in enumerate(micro_batches + padding):
                with self._set_gradient_sync(enabled=index == last_index):
                    counts = self._forward_backward(micro_batch, prefix, free_bytes)
                if index < len(micro_batches):
                    totals.update(counts)
            if prefix:
                prefix.backward()
        return _reduce_metrics(self._world.all_gather(totals))

    def _pack_rank_samples(
        self, samples: Sequence[TrainingSample], free_bytes: int
    ) -> tuple[list[MicroBatch], np.ndarray]:
        """Return this rank's micro-batches, and the tokens of the shared prefix that they omit."""
        policy = self._policy
        rank_samples, common_lengths = parallel.select_rank_samples(samples, self._world.rank, self._world.world_size)
        prefix_length = 0
        if policy.uses_tree_attention and self._world.world_size == 1 and not self._is_compiled:
            prefix_length = find_shared_prefix_length(rank_samples, common_lengths)

        if not policy.uses_tree_attention:
            max_tokens = 0  # Each sample gets a micro-batch to itself.
        elif self._config.micro_batch_tokens:
            max_tokens = self._config.micro_batch_tokens
        else:
            shared_tokens = max(0, median_low(common_lengths or [0]) - prefix_length)
            max_tokens = self._cost_model.choose_micro_batch_tokens(free_bytes, policy.device, shared_tokens)
        prefix_tokens = rank_samples[0].tokens[:prefix_length] if prefix_length else np.empty(0, dtype=np.int64)
        return list(packing.pack_micro_batches(rank_samples, max_tokens, prefix_length)), prefix_tokens

    def _build_padding(self, micro_batch_count: int) -> list[MicroBatch]:
        """Return zero-weight micro-batches that give all ranks the same number of passes, as each is a collective."""
        padding_count = max(self._world.all_gather(micro_batch_count)) - micro_batch_count
        return list(packing.pack_micro_batches([_PADDING_SAMPLE], max_tokens=0)) * padding_count

    def _set_gradient_sync(self, enabled: bool) -> contextlib.AbstractContextManager[None]:
        """Return a context in which DDP all-reduces gradients only if `enabled`."""
        if isinstance(self._module, DistributedDataParallel) and not enabled:
            return self._module.no_sync()
        return contextlib.nullcontext()

    def _forward_prefix(self, tokens: np.ndarray, free_bytes: int) -> SharedPrefix:
        # The activations of the prefix stay in memory during all micro-batches, so they may use only half of it.
        recomputed_layers = self._cost_model.count_recomputed_layers(len(tokens), free_bytes // 2)
        with configure_layers(self._layers, compiled=False, recomputed_layers=recomputed_layers):
            return SharedPrefix(self._policy, tokens)

    def _forward_backward(
        self, micro_batch: MicroBatch, prefix: SharedPrefix | None, free_bytes: int
    ) -> dict[str, float]:
        """Accumulate the gradient of `micro_batch`, and return its terms of the sums in `_reduce_metrics`."""
        weights, inference_logprobs, is_sft = _collate_targets(micro_batch.samples, self._policy.device)
        logprobs = self._compute_logprobs(micro_batch, prefix, free_bytes)
        inference_logprobs = torch.where(is_sft, logprobs.detach(), inference_logprobs)
        is_finite = logprobs.isfinite() & inference_logprobs.isfinite() & weights.isfinite()
        loss = compute_cispo_loss(
            logprobs[is_finite], inference_logprobs[is_finite], weights[is_finite], self._config.max_ratio
        )
        flops = 0
        if loss.requires_grad:
            (loss * self._world.world_size).backward()  # DDP and FSDP average the gradients over ranks.
            flops = self._cost_model.count_flops(micro_batch.position_ids.numpy(), micro_batch.scored_count)
        kl_estimates = estimate_kl(logprobs.detach(), inference_logprobs)[is_finite & ~is_sft]
        return {
            "loss": loss.item(),
            "kl_sum": kl_estimates.sum().item(),
            "kl_count": len(kl_estimates),
            "raw_tokens": sum(len(sample.tokens) for sample in micro_batch.samples),
            "unique_tokens": len(micro_batch),
            "masked_tokens": int((~is_finite).sum()),
            "flops": flops,
        }

    def _compute_logprobs(self, micro_batch: MicroBatch, prefix: SharedPrefix | None, free_bytes: int) -> Tensor:
        policy = self._policy
        padded_length = round_to_bucket(len(micro_batch)) if self._is_compiled else len(micro_batch)
        attend: AttentionFunction | None = None
        if self._is_compiled:
            windows = {None, *self._cost_model.windows}  # A config can name a window that its model ignores.
            attend = FlexTreeAttention(packing.build_block_masks(micro_batch, padded_length, windows, policy.device))
        elif policy.uses_tree_attention:
            attend = packing.build_tree_attention(micro_batch, policy.device)
            if prefix:
                attend = prefix.prepend_to(attend)
        token_count = padded_length + micro_batch.prefix_length
        recomputed_layers = self._cost_model.count_recomputed_layers(token_count, free_bytes)
        with configure_layers(self._layers, self._is_compiled, recomputed_layers):
            return packing.compute_logprobs(policy, self._module, micro_batch, attend, padded_length)

    def _estimate_free_bytes(self) -> int:
        """Return free memory, less the gradients, weight casts and Adam state that this step has yet to allocate."""
        parameter_count = sum(weight.numel() for weight in self.parameters.values())
        if self._config.parallel == "fsdp":
            parameter_count //= self._world.world_size
        bytes_per_parameter = _GRADIENT_AND_CAST_BYTES
        if not self.optimizer.state:
            bytes_per_parameter += _ADAM_STATE_BYTES
        return get_free_bytes(self._policy.device) - parameter_count * bytes_per_parameter


def _collate_targets(samples: Sequence[TrainingSample], device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Return each target's weight, its inference log-probability (0 if it has none), and whether it has none."""
    weights = [sample.weights for sample in samples]
    inference_logprobs = [
        np.zeros_like(sample.weights) if sample.inference_logprobs is None else sample.inference_logprobs
        for sample in samples
    ]
    is_sft = [np.full(len(sample.weights), sample.inference_logprobs is None) for sample in samples]
    return (
        torch.tensor(np.concatenate(weights), device=device),
        torch.tensor(np.concatenate(inference_logprobs), device=device),
        torch.tensor(np.concatenate(is_sft), device=device),
    )


def _reduce_metrics(rank_totals: Sequence[Counter[str]]) -> UpdateMetrics:
    def sum_over_ranks(key: str) -> int:
        return sum(totals[key] for totals in rank_totals)

    kl_count = sum_over_ranks("kl_count")
    return UpdateMetrics(
        loss=float(sum_over_ranks("loss")),
        sampler_kl=sum_over_ranks("kl_sum") / kl_count if kl_count else None,
        raw_tokens=sum_over_ranks("raw_tokens"),
        unique_tokens=sum_over_ranks("unique_tokens"),
        masked_tokens=sum_over_ranks("masked_tokens"),
        flops=sum_over_ranks("flops"),
    )
