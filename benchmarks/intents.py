"""Compares recipes on intent classification from rewards alone, with SmolLM2-135M-Instruct.

All runs on a dataset share one warm start. Each recipe's learning rate is tuned on CLINC, with a seed and test messages
that are not reported. Every training tree counts as a rollout, the attempts of the search included.
"""

import contextlib
import io
import json
import math
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from types import SimpleNamespace

from benchmarks import BenchmarkResult, TableRow, get_data_path
from benchmarks.processes import map_in_processes
from orchestrator.config import SourceConfig
from orchestrator.launcher.job import run_job
from orchestrator.overrides.composition import compose_config
from orchestrator.reporting import metrics
from orchestrator.reporting.comparison import Curve, EvaluationPoint, build_curve, find_first_reaching
from orchestrator.reporting.intervals import compute_wilson_interval
from orchestrator.runtime.patching import override_attribute
from orchestrator.storage.run_directory import RunDirectory
from orchestrator.tasks.classify import Classify

# The default writes no skills on these tasks, so `cards` measures what skills add. Each recipe evaluates about every
# 500 rollouts.
# `paper` ranks tasks by its own learnability with `bayes`, since its `llm`
# Proposer makes a cycle five times as slow with this model.
RECIPES = {
    "default": "eval_every=2",
    "cards": "eval_every=2 skills.writer.kind=replies",
    "rao": "eval_every=4 recipe=rao",
    "paper": "eval_every=6 recipe=paper proposer=bayes",
}
LEARNING_RATES = (1e-4, 3e-4)
TUNING_SEED = 100
_HELDOUT_COUNT = 100
# A policy that has collapsed onto one label has no learning signal, and its run stops.
_COMMON_OVERRIDES = "experiment=intents wandb.mode=disabled eval.skills=without rollout.max_idle=10 commit_every=9999"


@dataclass(frozen=True)
class Dataset:
    name: str
    train_path: Path
    test_path: Path
    target_success: float
    """The success at which costs are compared."""
    final_success: float
    """`default` and `cards` go on to this success. Any run stops at `max_rollouts`."""
    max_rollouts: int
    seeds: Sequence[int]


@dataclass(frozen=True)
class Trial:
    directory: Path
    dataset: Dataset
    recipe: str
    learning_rate: float
    seed: int


def list_datasets(options: Namespace) -> list[Dataset]:
    """Return CLINC's banking domain or the files of `--intents`, and then Banking77."""
    clinc_paths = options.intents or [get_data_path(f"real/clinc-banking-{split}.csv") for split in ("train", "test")]
    banking_paths = [get_data_path(f"real/banking77-{split}.csv.gz") for split in ("train", "test")]
    datasets = [Dataset("clinc", *clinc_paths, 0.6, 0.8, max_rollouts=4096, seeds=(0, 1, 2))]
    if options.full:
        datasets.append(Dataset("banking77", *banking_paths, 0.4, 0.4, max_rollouts=12_000, seeds=(0,)))
    return datasets


def _train_once(run_path: Path, dataset: Dataset, overrides: Sequence[str]) -> None:
    """Train into `run_path`, unless that has been completed. Phases are timed in CPU seconds."""
    marker_path = run_path / "complete"
    if marker_path.exists():
        return
    task_overrides = [f"tasks.path={dataset.train_path}", f"tasks.heldout_path={dataset.test_path}"]
    config = compose_config([*_COMMON_OVERRIDES.split(), *task_overrides, f"run_dir={run_path}", *overrides])
    cpu_clock = SimpleNamespace(perf_counter=time.process_time)
    with contextlib.redirect_stdout(io.StringIO()), override_attribute(metrics, "time", cpu_clock):
        run_job(config)
    marker_path.touch()


def train_warm_start(directory: Path, dataset: Dataset) -> None:
    _train_once(directory / dataset.name / "initial", dataset, ["cycles=0", "tasks.heldout=8"])


def run_trial(trial: Trial) -> Curve:
    dataset = trial.dataset
    dataset_directory = trial.directory / dataset.name
    run_path = dataset_directory / f"{trial.recipe}-lr{trial.learning_rate:g}-seed{trial.seed}"
    final_success = dataset.final_success if trial.recipe in ("default", "cards") else dataset.target_success
    overrides = (
        f"{RECIPES[trial.recipe]} seed={trial.seed} update.lr={trial.learning_rate} warm_start.trees=0 cycles=9999 "
        f"tasks.heldout={_HELDOUT_COUNT} rollouts={dataset.max_rollouts} stop_at={final_success}"
    )
    _train_once(run_path, dataset, [*overrides.split(), f"model.name={dataset_directory}/initial/warm_start"])
    curve = build_curve(RunDirectory(run_path).read_metrics())
    print(f"{run_path}: {curve[-1].success:.2f} after {curve[-1].rollouts} rollouts", file=sys.stderr)
    return curve


def build_tuning_dataset(directory: Path, dataset: Dataset) -> Dataset:
    """Return `dataset` with only the test messages that are not reported, and stopping at its target."""
    source = SourceConfig(path=str(dataset.train_path), heldout_path=str(dataset.test_path), heldout=_HELDOUT_COUNT)
    reported_goals = {task.goal for task in Classify(source, 0).heldout}
    test_tasks = Classify(replace(source, heldout=sys.maxsize), 0).heldout
    rows = [{"text": task.goal, "label": task.data} for task in test_tasks if task.goal not in reported_goals]
    path = directory / "tuning.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return replace(dataset, test_path=path, final_success=dataset.target_success)


def _tune_learning_rates(directory: Path, dataset: Dataset) -> dict[str, float]:
    """Return the rate with which each recipe reaches the target in the fewest rollouts, or else scores highest."""
    tuning_dataset = build_tuning_dataset(directory, dataset)
    trials = [Trial(directory, tuning_dataset, name, rate, TUNING_SEED) for name in RECIPES for rate in LEARNING_RATES]
    ranking_keys = {}
    for trial, curve in zip(trials, map_in_processes(run_trial, trials), strict=True):
        point = find_first_reaching(curve, dataset.target_success)
        ranking_keys[trial.recipe, trial.learning_rate] = (point.rollouts if point else math.inf, -curve[-1].success)
    return {name: min(LEARNING_RATES, key=lambda rate, name=name: ranking_keys[name, rate]) for name in RECIPES}


def _get_cost(curve: Curve, dataset: Dataset) -> EvaluationPoint:
    """Return the first point at the target. A run that missed it counts with its budget and its total time."""
    return find_first_reaching(curve, dataset.target_success) or replace(curve[-1], rollouts=dataset.max_rollouts)


def _build_row(trial: Trial, curve: Curve) -> TableRow:
    cost = _get_cost(curve, trial.dataset)
    bound = "" if cost.success >= trial.dataset.target_success else "> "
    low, high = compute_wilson_interval([curve[-1].success] * _HELDOUT_COUNT)
    return {
        "dataset": trial.dataset.name,
        "recipe": f"{trial.recipe}, lr {trial.learning_rate:g}",
        "seed": trial.seed,
        "rollouts to target": f"{bound}{cost.rollouts:,}",
        "CPU seconds": f"{bound}{cost.seconds:,.0f}",
        "final success": f"{curve[-1].success:.2f} ({low:.2f} to {high:.2f})",
        "final rollouts": f"{curve[-1].rollouts:,}",
    }


def run_benchmark(options: Namespace) -> BenchmarkResult:
    datasets = list_datasets(options)
    clinc = datasets[0]
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(options.keep or temporary_directory).absolute()
        map_in_processes(train_warm_start, [directory] * len(datasets), datasets)
        learning_rates = _tune_learning_rates(directory, clinc)
        trials = [
            Trial(directory, dataset, name, learning_rates[name], seed)
            for dataset in datasets
            for name in RECIPES
            for seed in dataset.seeds
        ]
        results = list(zip(trials, map_in_processes(run_trial, trials), strict=True))

    def compute_median_cost(recipe: str, unit: str) -> float:
        curves = [curve for trial, curve in results if trial.dataset == clinc and trial.recipe == recipe]
        return median(getattr(_get_cost(curve, clinc), unit) for curve in curves)

    summary = {
        "ratio": compute_median_cost("rao", "rollouts") / compute_median_cost("default", "rollouts"),
        "ratio_is": "rao's rollouts to 0.6 on CLINC over the default's; a run that misses it counts as its budget",
        "seconds_ratio": compute_median_cost("rao", "seconds") / compute_median_cost("default", "seconds"),
        "skills_ratio": compute_median_cost("default", "rollouts") / compute_median_cost("cards", "rollouts"),
    }
    return [_build_row(trial, curve) for trial, curve in results], summary
