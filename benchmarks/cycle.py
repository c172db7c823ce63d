"""Times rollouts followed by an update, against `generate()` for each turn followed by one sequence per node."""

from argparse import Namespace
from functools import partial

from benchmarks import BenchmarkResult
from benchmarks.timing import measure_call
from benchmarks.update import build_samples, measure_update, run_trainer_update
from benchmarks.workload import RAO_PROMPT_TOKENS, open_workload


def run_benchmark(options: Namespace) -> BenchmarkResult:
    rows = []
    with open_workload(options) as workload:
        for name, uses_tree_attention in (("r2orch", True), ("generate(), one row per node", False)):
            policy = workload.create_policy(uses_tree_attention)
            sampler = workload.create_local_sampler(policy)
            rollout = measure_call(partial(workload.generate_trees, RAO_PROMPT_TOKENS, sampler))
            sampler.update_weights(1)  # This frees the sampler's KV cache.
            samples = build_samples(rollout.result)
            update = measure_update(run_trainer_update, policy, samples)
            rows.append(
                {
                    "cycle": name,
                    "seconds": rollout.seconds + update.seconds,
                    "rollout": rollout.seconds,
                    "update": update.seconds,
                    "raw tokens": sum(len(sample.tokens) for sample in samples),
                    "forwarded": update.result.unique_tokens,
                    "peak MiB": max(rollout.peak_mib, update.peak_mib),
                }
            )
    r2orch_row, baseline_row = rows
    return rows, {"ratio": baseline_row["seconds"] / r2orch_row["seconds"]} | workload.metadata
