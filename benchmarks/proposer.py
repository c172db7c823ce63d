"""Compares the `bayes` and `uniform` Proposers without skills, by rollouts to the target, and times a proposal."""

import math
import random
import time
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean, median, stdev

from benchmarks import BenchmarkResult
from benchmarks.learning import (
    TARGET_SUCCESS,
    RunOutcome,
    build_outcome_row,
    compute_median_cost,
    create_warm_starts,
    train_variants,
)
from orchestrator.config import SourceConfig
from orchestrator.tasks.pool import TaskPool
from orchestrator.tasks.safes import Safe, Safes
from orchestrator.types import Task
from proposer.bayes import BayesProposer
from proposer.protocol import Observation
from proposer.settings import ProposerConfig

# At a higher learning rate, RL without skills often loses one code permanently, with either Proposer.
_COMMON_OVERRIDES = f"skills.enabled=false update.lr=3e-4 rollouts=16000 stop_at={TARGET_SUCCESS}"
_VARIANTS = {kind: f"{_COMMON_OVERRIDES} proposer={kind}" for kind in ("bayes", "uniform")}
_FIRST_EVEN_POOL_SEED = 9
_FIXED_OUTCOMES_BY_LEVEL = {"trivial": True, "out of reach": False}

_TIMED_POOL_SIZE = 100_000
_WARMUP_CYCLES = 100
_TIMED_CYCLES = 100


class SkewedSafes(Safes):
    """Adds two trivial and two unsolvable copies of each task. Each kind of copy is a level."""

    def __init__(self, config: SourceConfig, seed: int) -> None:
        super().__init__(config, seed)
        copies = [
            replace(task, id=f"{task.id}:{copy_index}", level=level)
            for copy_index, level in enumerate(("trivial", "trivial", "out of reach", "out of reach"))
            for task in self.train
        ]
        self.train = [*self.train, *copies]

    def start(self, task: Task) -> Safe:
        return Safe(task.goal, task.data, is_open=_FIXED_OUTCOMES_BY_LEVEL.get(task.level))


def _measure_cycle_milliseconds() -> float:
    """Return the time to propose 16 tasks and to observe their outcomes, after a warm-up that fills the posterior."""

    def get_skill_names(task_index: int) -> list[str]:
        return [f"skill {task_index % 30}"]

    family = Safes(SourceConfig(), 0)
    family.train = [Task(str(index), "safes", f"level {index % 10}", "") for index in range(_TIMED_POOL_SIZE)]
    proposer = BayesProposer(TaskPool([family]), ProposerConfig())
    rng = random.Random(0)
    cycle_seconds = []
    for cycle in range(_WARMUP_CYCLES + _TIMED_CYCLES):
        start_time = time.perf_counter()
        observations = [
            Observation(task_index, cycle, get_skill_names(task_index), learnability=rng.random(), success=0.5)
            for task_index in proposer.propose_tasks(16, cycle, get_skill_names, rng)
        ]
        proposer.add_observations(observations)
        cycle_seconds.append(time.perf_counter() - start_time)
    return 1000 * median(cycle_seconds[_WARMUP_CYCLES:])


def _compute_paired_ratio(numerators: Sequence[RunOutcome], denominators: Sequence[RunOutcome]) -> dict[str, float]:
    """Return the geometric mean over seeds of the ratio of rollouts, with its 95% interval."""
    log_ratios = [
        math.log(compute_median_cost([numerator]) / compute_median_cost([denominator]))
        for numerator, denominator in zip(numerators, denominators, strict=True)
    ]
    mean = fmean(log_ratios)
    half_width = 1.96 * stdev(log_ratios) / math.sqrt(len(log_ratios))
    return {"mean": math.exp(mean), "low": math.exp(mean - half_width), "high": math.exp(mean + half_width)}


def run_benchmark(options: Namespace) -> BenchmarkResult:
    with create_warm_starts(code_length=1, choice_count=4) as warm_starts:
        skewed_runs = [f"{warm_start} tasks.family=benchmarks.proposer.SkewedSafes" for warm_start in warm_starts]
        skewed_outcomes = train_variants(skewed_runs, _VARIANTS)
        # The difference on an even pool is small and needs more seeds. A warm start works for any seed's codes.
        repeated_warm_starts = warm_starts * (48 if options.full else 4)
        even_runs = [
            f"{warm_start} seed={seed}" for seed, warm_start in enumerate(repeated_warm_starts, _FIRST_EVEN_POOL_SEED)
        ]
        even_outcomes = train_variants(even_runs, _VARIANTS)
    rows = [build_outcome_row("skewed", kind, outcomes) for kind, outcomes in skewed_outcomes.items()]
    rows += [build_outcome_row("even", kind, outcomes) for kind, outcomes in even_outcomes.items()]
    return rows, {
        "ratio": compute_median_cost(skewed_outcomes["uniform"]) / compute_median_cost(skewed_outcomes["bayes"]),
        "ratio_even_pool": _compute_paired_ratio(even_outcomes["uniform"], even_outcomes["bayes"]),
        "fell_short_even_pool": {
            kind: sum(outcome.target_point is None for outcome in outcomes) for kind, outcomes in even_outcomes.items()
        },
        "ms_a_cycle_from_100000_tasks": _measure_cycle_milliseconds(),
    }
