"""Measures the update against the hardware: MFU on trees, and tokens per second on long unshared sequences."""

from argparse import Namespace

import numpy as np

from benchmarks import BenchmarkResult
from benchmarks.update import build_samples, measure_update, run_trainer_update
from benchmarks.workload import RAO_PROMPT_TOKENS, open_workload
from orchestrator.trainer.cost_model import get_peak_flops
from orchestrator.trainer.samples import TrainingSample

_SEQUENCE_LENGTH = 16_384
"""The sequence length of prime-rl's published figures."""


def _generate_unshared_samples(count: int) -> list[TrainingSample]:
    rng = np.random.default_rng(0)
    return [
        TrainingSample(
            tokens=rng.integers(0, 1000, _SEQUENCE_LENGTH),
            targets=np.arange(1, _SEQUENCE_LENGTH),
            weights=np.full(_SEQUENCE_LENGTH - 1, 1e-5, dtype=np.float32),
            inference_logprobs=None,
        )
        for _ in range(count)
    ]


def run_benchmark(options: Namespace) -> BenchmarkResult:
    rows = []
    with open_workload(options) as workload:
        policy = workload.create_policy(uses_tree_attention=True)
        batches = {
            "trees": build_samples(workload.generate_trees(RAO_PROMPT_TOKENS)),
            "unshared 16k": _generate_unshared_samples(8 if options.full else 1),
        }
        for name, samples in batches.items():
            measurement = measure_update(run_trainer_update, policy, samples)
            metrics = measurement.result
            rows.append(
                {
                    "batch": name,
                    "seconds": measurement.seconds,
                    "raw tokens": metrics.raw_tokens,
                    "forwarded": metrics.unique_tokens,
                    "tokens/s": metrics.unique_tokens / measurement.seconds,
                    "MFU": metrics.flops / measurement.seconds / get_peak_flops(policy.device, policy.is_bf16),
                    "peak MiB": measurement.peak_mib,
                }
            )
    trees_row, unshared_row = rows
    return rows, {"mfu_on_trees": trees_row["MFU"], "tokens_per_s_at_16k": unshared_row["tokens/s"]} | workload.metadata
