"""Times one update on complete trees: with a prefix trie, with one sequence per node, and with padded batches."""

from argparse import Namespace
from collections.abc import Callable, Sequence
from functools import partial
from itertools import batched
from typing import Any

import numpy as np
import torch

from benchmarks import BenchmarkResult
from benchmarks.timing import Measurement, measure_call
from benchmarks.workload import RAO_PROMPT_TOKENS, open_workload
from orchestrator.algorithms.batch import build_on_policy_sample
from orchestrator.config import UpdateConfig
from orchestrator.models.policy import Policy
from orchestrator.trainer.compilation import configure_layers
from orchestrator.trainer.cost_model import CostModel, get_free_bytes
from orchestrator.trainer.loss import compute_cispo_loss
from orchestrator.trainer.packing import pack_micro_batches
from orchestrator.trainer.samples import TrainingSample
from orchestrator.trainer.trainer import Trainer, UpdateMetrics
from orchestrator.types import Tree

_PADDED_BATCH_SIZE = 4
_IGNORE_INDEX = -100

type UpdateFunction = Callable[[Policy, Sequence[TrainingSample]], UpdateMetrics]


def build_samples(trees: Sequence[Tree]) -> list[TrainingSample]:
    """Return a sample for every node, as if no advantage were zero."""
    return [build_on_policy_sample(node, [1e-3] * len(node.steps)) for tree in trees for node in tree.nodes]


def run_trainer_update(policy: Policy, samples: Sequence[TrainingSample]) -> UpdateMetrics:
    metrics = Trainer(policy, UpdateConfig()).train_step(samples)
    assert not metrics.skip_reason
    return metrics


def _run_unshared_update(policy: Policy, samples: Sequence[TrainingSample]) -> UpdateMetrics:
    """Run a separate forward pass for each sample, so that no prefix is shared."""
    trainer = Trainer(policy, UpdateConfig())
    sample_metrics = [trainer.accumulate_gradients([sample]) for sample in samples]
    step_metrics = trainer.train_step([])
    assert not step_metrics.skip_reason
    return UpdateMetrics(
        unique_tokens=sum(metrics.unique_tokens for metrics in sample_metrics),
        flops=sum(metrics.flops for metrics in sample_metrics),
    )


def _run_padded_update(policy: Policy, samples: Sequence[TrainingSample]) -> UpdateMetrics:
    optimizer = Trainer(policy, UpdateConfig()).optimizer
    cost_model = CostModel.from_policy(policy, compiled=False)
    forwarded_tokens = 0
    for batch in batched(samples, _PADDED_BATCH_SIZE, strict=False):
        input_ids, labels = _pad_batch(batch)
        recomputed_layers = cost_model.count_recomputed_layers(input_ids.numel(), get_free_bytes(policy.device))
        with policy.autocast(), configure_layers(policy.layers, compiled=False, recomputed_layers=recomputed_layers):
            output = policy.base_model(
                input_ids=input_ids.to(policy.device), labels=labels.to(policy.device), fused_lm_head=True
            )
        logprobs = output.log_probs[output.label_mask]
        weights = logprobs.new_tensor(np.concatenate([sample.weights for sample in batch]))
        compute_cispo_loss(logprobs, logprobs.detach(), weights, max_ratio=5).backward()
        forwarded_tokens += input_ids.numel()
    optimizer.step()
    optimizer.zero_grad()
    return UpdateMetrics(unique_tokens=forwarded_tokens)


def _pad_batch(samples: Sequence[TrainingSample]) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the input ids and the labels, padded on the right so that causal attention needs no mask."""
    input_ids = torch.zeros(len(samples), max(len(sample.tokens) for sample in samples), dtype=torch.long)
    labels = torch.full_like(input_ids, _IGNORE_INDEX)
    for index, sample in enumerate(samples):
        input_ids[index, : len(sample.tokens)] = torch.from_numpy(sample.tokens)
        labels[index, sample.targets] = input_ids[index, sample.targets]
    return input_ids, labels


def measure_update(
    run_update: UpdateFunction, policy: Policy, samples: Sequence[TrainingSample]
) -> Measurement[UpdateMetrics]:
    """Time `run_update` after a warm-up. On a GPU the warm-up uses all samples, so that every length is compiled."""
    run_update(policy, samples if policy.device.type == "cuda" else samples[:2])
    return measure_call(partial(run_update, policy, samples))


def _count_min_flops(policy: Policy, samples: Sequence[TrainingSample]) -> int:
    """Return the FLOPs of an update that computes each shared token once in the entire batch."""
    (micro_batch,) = pack_micro_batches(samples, max_tokens=10**9)
    target_count = len(micro_batch.packed["token_index"].unique())
    cost_model = CostModel.from_policy(policy, compiled=False)
    return cost_model.count_flops(micro_batch.packed["position_ids"].numpy(), target_count)


_VARIANTS: dict[str, tuple[UpdateFunction, bool]] = {
    "prefix trie (r2orch)": (run_trainer_update, True),
    "one row per node, r2orch kernels": (_run_unshared_update, True),
    "one row per node, transformers layers": (run_trainer_update, False),
    "padded batch, transformers layers": (_run_padded_update, False),
}
"""The update function of each variant, and whether its policy uses tree attention."""


def run_benchmark(options: Namespace) -> BenchmarkResult:
    rows = []
    summary: dict[str, Any] = {}
    with open_workload(options) as workload:
        for prompt_tokens, key_suffix in ((RAO_PROMPT_TOKENS, ""), (None, "_own_prompt")):
            samples = build_samples(workload.generate_trees(prompt_tokens))
            measurements = {
                name: measure_update(run_update, workload.create_policy(uses_tree_attention), samples)
                for name, (run_update, uses_tree_attention) in _VARIANTS.items()
            }
            rows += [
                {
                    "system prompt": prompt_tokens or "unpadded",
                    "update": name,
                    "seconds": measurement.seconds,
                    "raw tokens": sum(len(sample.tokens) for sample in samples),
                    "forwarded": measurement.result.unique_tokens,
                    "peak MiB": measurement.peak_mib,
                }
                for name, measurement in measurements.items()
            ]
            trie, unshared, *baselines = measurements.values()
            min_flops = _count_min_flops(workload.create_policy(uses_tree_attention=True), samples)
            summary[f"ratio{key_suffix}"] = min(baseline.seconds for baseline in baselines) / trie.seconds
            summary[f"sharing{key_suffix}"] = unshared.seconds / trie.seconds
            summary[f"flops_allow{key_suffix}"] = unshared.result.flops / min_flops
    return rows, summary | {"nodes": len(samples)} | workload.metadata
