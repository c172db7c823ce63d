"""Trains tiny models on `safes` with the real training loop, and records the cost of reaching the target success."""

import contextlib
import io
import math
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from benchmarks import TableRow
from benchmarks.processes import map_in_processes
from orchestrator.launcher.job import run_job
from orchestrator.overrides.composition import compose_config
from orchestrator.reporting.comparison import EvaluationPoint, build_curve, find_first_reaching
from orchestrator.storage import trees
from orchestrator.storage.library_access import open_library
from orchestrator.storage.run_directory import RunDirectory
from skills.cards import State

TARGET_SUCCESS = 0.8
"""The zero-skill success at which a run has reached its target."""
_SEEDS = (0, 1, 2)
_COMMON_OVERRIDES = (
    "model=tiny tasks=safes tasks.heldout=48 sandbox.kind=monty wandb.mode=disabled commit_every=9999 "
    "eval.skills=without"
)
_WITHDRAWAL_WINDOW_CYCLES = 10
"""Success is compared over this many cycles before and after a withdrawal."""


@dataclass(frozen=True)
class RunOutcome:
    last_point: EvaluationPoint
    target_point: EvaluationPoint | None
    """The first evaluation that reached `TARGET_SUCCESS`."""
    successes_before_withdrawal: Sequence[float]
    """The success of each tree on the tasks of a withdrawn skill, in the window before its withdrawal."""
    successes_after_withdrawal: Sequence[float]


def run_training(overrides: str) -> RunOutcome:
    """Train with the space-separated `overrides`, in a temporary directory unless they set `run_dir`."""
    with tempfile.TemporaryDirectory() as temporary_directory, contextlib.redirect_stdout(io.StringIO()):
        config = compose_config(f"run_dir={temporary_directory} {_COMMON_OVERRIDES} {overrides}".split())
        run_job(config)
        run_directory = RunDirectory(Path(config.run_dir))
        curve = build_curve(run_directory.read_metrics())
        successes_before, successes_after = _read_successes_around_withdrawals(run_directory)
    print(f"{overrides}: {curve[-1].success:.2f} after {curve[-1].rollouts} rollouts", file=sys.stderr)
    return RunOutcome(curve[-1], find_first_reaching(curve, TARGET_SUCCESS), successes_before, successes_after)


def _read_successes_around_withdrawals(run_directory: RunDirectory) -> tuple[list[float], list[float]]:
    """Return the successes before and after each withdrawal whose entire window has stored trees."""
    successes_before: list[float] = []
    successes_after: list[float] = []
    for decision in open_library(str(run_directory.path)).load_decisions():
        cycles = range(decision.cycle - _WITHDRAWAL_WINDOW_CYCLES + 1, decision.cycle + _WITHDRAWAL_WINDOW_CYCLES + 1)
        files_by_cycle = {cycle: run_directory.get_trees_path("train", cycle) for cycle in cycles}
        if decision.state is not State.WITHDRAWN or not all(file.exists() for file in files_by_cycle.values()):
            continue
        colour = decision.card.name.partition("-")[0]
        for cycle, file in files_by_cycle.items():
            nodes = trees.read_columns(file, ["goal", "success"]).to_pylist()
            successes = successes_after if cycle > decision.cycle else successes_before
            successes.extend(node["success"] for node in nodes if node["goal"].split()[0] == colour)
    return successes_before, successes_after


@contextlib.contextmanager
def create_warm_starts(code_length: int, choice_count: int) -> Iterator[list[str]]:
    """Train a warm start for each seed, and yield for each the overrides with which every recipe starts from it."""
    task_overrides = f"tasks.options.words={code_length} tasks.options.choices={choice_count}"
    with tempfile.TemporaryDirectory() as directory:
        map_in_processes(
            run_training,
            [
                f"seed={seed} {task_overrides} run_dir={directory}/{seed} cycles=0 warm_start.steps=200"
                for seed in _SEEDS
            ],
        )
        rl_overrides = "warm_start.trees=0 cycles=9999 eval_every=4"
        yield [
            f"seed={seed} {task_overrides} model.name={directory}/{seed}/warm_start {rl_overrides}" for seed in _SEEDS
        ]


def train_variants(warm_starts: Sequence[str], variants: Mapping[str, str]) -> dict[str, list[RunOutcome]]:
    """Train each variant, given as overrides, from each of `warm_starts`. Return the outcomes by variant name."""
    jobs = [f"{warm_start} {overrides}" for overrides in variants.values() for warm_start in warm_starts]
    outcomes = iter(map_in_processes(run_training, jobs))
    return {name: [next(outcomes) for _ in warm_starts] for name in variants}


def compute_median_cost(outcomes: Sequence[RunOutcome], unit: str = "rollouts") -> float:
    """Return the median cost of reaching the target, in `rollouts`, `tokens` or `seconds`.

    A run that missed the target counts with its total cost, so the result may be a lower bound.
    """
    return median(getattr(outcome.target_point or outcome.last_point, unit) for outcome in outcomes)


def get_ranking_key(outcomes: Sequence[RunOutcome]) -> tuple[float, float]:
    """Return a key that sorts the best variant first: by rollouts to the target, and then by final success."""
    return _compute_rollouts_to_target(outcomes), -median(outcome.last_point.success for outcome in outcomes)


def _compute_rollouts_to_target(outcomes: Sequence[RunOutcome]) -> float:
    return median(outcome.target_point.rollouts if outcome.target_point else math.inf for outcome in outcomes)


def build_outcome_row(environment: str, variant: str, outcomes: Sequence[RunOutcome]) -> TableRow:
    """Return a table row. A seed that missed the target shows its final success in parentheses."""
    seed_results = [
        str(outcome.target_point.rollouts) if outcome.target_point else f"({outcome.last_point.success:.2f})"
        for outcome in outcomes
    ]
    row = {"environment": environment, "training": variant, "rollouts by seed": " ".join(seed_results)}
    lower_bound_prefix = "> " if math.isinf(_compute_rollouts_to_target(outcomes)) else ""
    for unit in ("rollouts", "tokens", "seconds"):
        row[unit] = f"{lower_bound_prefix}{compute_median_cost(outcomes, unit):,.0f}"
    return row
