"""Reproduces RAO's TextCraft-Synth table with a model trained from scratch, and reads a document beyond its context."""

import contextlib
import json
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks import BenchmarkResult, TableRow
from benchmarks.processes import map_in_processes
from orchestrator.api import Solver, evaluate
from orchestrator.config import SourceConfig
from orchestrator.launcher.job import run_job
from orchestrator.overrides.composition import compose_config
from orchestrator.storage.run_directory import RunDirectory
from orchestrator.tasks.longdoc import LongDoc
from orchestrator.tasks.rows import read_rows

_COMMON_OVERRIDES = "model=tiny recipe=rao wandb.mode=disabled tasks.heldout=0 commit_every=9999 rollout.refills=0"
_LARGE_MODEL_OVERRIDES = (
    "model.shape.hidden_size=512 model.shape.intermediate_size=1536 model.shape.num_hidden_layers=8 "
    "model.shape.head_dim=64 warm_start.lr=1e-3"
)
_TEXTCRAFT_OVERRIDES = (
    "tasks=textcraft tasks.levels=[medium] limits.context_tokens=768 limits.reply_tokens=192 "
    "warm_start.steps=500 warm_start.batch=12 cycles=20 rollout.groups=8 rollout.trees=4 update.lr=1e-4"
)
_OVERRIDES_BY_POLICY = {
    "Recursive": "warm_start.trees=400",
    # A single agent's tree has one node, so it needs more trees for the same number of demonstrations.
    "Single": "warm_start.trees=2400 limits.max_depth=0 limits.steps=200",
}
"""The keys are classes of `benchmarks.textcraft_policies`."""
_TASK_COUNTS_BY_LEVEL = {"easy": 1000, "medium": 1000, "hard": 30}
_LATENCY_TASK_COUNT = 12

_LONGDOC_CONTEXT_TOKENS = 256
_LONGDOC_LINES = 520
_LONGDOC_OVERRIDES = (
    f"tasks=longdoc tasks.options.lines=[{_LONGDOC_LINES}] tasks.options.readable=1 "
    f"limits.context_tokens={_LONGDOC_CONTEXT_TOKENS} limits.reply_tokens=96 "
    "warm_start.trees=50 warm_start.steps=600 cycles=0"
)
_SCORE_COLUMNS = ("level", "tasks", "success", "low", "high", "depth", "steps", "seconds")


def _run_training(run_dir: Path, overrides: str) -> tuple[Path, Path]:
    """Train, and return the checkpoints before and after RAO."""
    with contextlib.redirect_stdout(sys.stderr):
        run_job(compose_config(f"run_dir={run_dir} {_COMMON_OVERRIDES} {overrides}".split()), f"[{run_dir.name}] ")
    run_directory = RunDirectory(run_dir)
    return run_directory.get_checkpoint_path(0), run_directory.get_checkpoint_path(run_directory.last_checkpoint_cycle)


def _run_textcraft_experiment(policy_name: str, run_dir: Path, val_path: Path, model_overrides: str) -> list[TableRow]:
    train_path = val_path.with_name(val_path.name.replace("val", "train"))
    family_overrides = f"tasks.family=benchmarks.textcraft_policies.{policy_name} tasks.path={train_path}"
    checkpoints = _run_training(
        run_dir, f"{_TEXTCRAFT_OVERRIDES} {_OVERRIDES_BY_POLICY[policy_name]} {family_overrides} {model_overrides}"
    )
    # Evaluation uses the training temperature, because under greedy decoding the warm start would never delegate.
    eval_overrides = ["eval.temperature=1"]
    if policy_name == "Recursive":
        eval_overrides.append("limits.max_depth=12")
        latency_variants = {"sequential": ["rollout.concurrency=1"], "concurrent": []}
    else:
        latency_variants = {"single": []}

    rows = []
    for stage, checkpoint in zip(("warm start", "after RAO"), checkpoints, strict=True):
        for level, task_count in _TASK_COUNTS_BY_LEVEL.items():
            task_overrides = [f"tasks.path={val_path}", f"tasks.levels=[{level}]", f"tasks.heldout={task_count}"]
            scores = evaluate([f"run_dir={checkpoint}", *task_overrides, *eval_overrides])["scores"]
            rows.append(_report_score(f"{policy_name.lower()}, {stage}", scores[0]))
    for name, overrides in latency_variants.items():
        score = _measure_latency(run_dir, eval_overrides + overrides, val_path)
        rows.append(_report_score(f"{name}, one task at a time", score))
    return rows


def _measure_latency(run_dir: Path, overrides: list[str], val_path: Path) -> dict[str, Any]:
    """Return the mean time to answer one medium task, correctly or not, and the fraction that finished."""
    medium_tasks = [row for _, row in read_rows(val_path) if row["misc"]["difficulty"] == "medium"]
    finished_flags = []
    latencies = []
    with Solver(run_dir, overrides) as solver:
        for task in medium_tasks[:_LATENCY_TASK_COUNT]:
            start_time = time.perf_counter()
            finished_flags.append(solver.solve(task["goal"], json.dumps(task)).finished)
            latencies.append(time.perf_counter() - start_time)
    return {
        "level": "medium",
        "tasks": _LATENCY_TASK_COUNT,
        "success": fmean(finished_flags),
        "seconds": fmean(latencies),
    }


def _run_longdoc_experiment(run_dir: Path, model_overrides: str) -> list[TableRow]:
    """Evaluate a warm start, without RL, on a policy that halves a document until one line is left."""
    from transformers import AutoTokenizer

    _, checkpoint = _run_training(run_dir, f"{_LONGDOC_OVERRIDES} {model_overrides}")
    lines = LongDoc(SourceConfig(options={"lines": [_LONGDOC_LINES]}), 0).heldout[0].data.context
    document_tokens = len(AutoTokenizer.from_pretrained(checkpoint).encode("\n".join(lines)))
    (score,) = evaluate([f"run_dir={checkpoint}", "tasks.heldout=8"])["scores"]
    return [_report_score(f"longdoc, {document_tokens / _LONGDOC_CONTEXT_TOKENS:.0f} times the context", score)]


def _report_score(agent_name: str, score: Mapping[str, Any]) -> TableRow:
    """Return the table row of `score`, and print it to stderr as progress."""
    row = {"agent": agent_name} | {column: score.get(column, "") for column in _SCORE_COLUMNS}
    print(row, file=sys.stderr)
    return row


def _run_experiment(name: str, directory: Path, val_path: Path, model_overrides: str) -> list[TableRow]:
    if name == "longdoc":
        return _run_longdoc_experiment(directory / name, model_overrides)
    return _run_textcraft_experiment(name, directory / name, val_path, model_overrides)


def run_benchmark(options: Namespace) -> BenchmarkResult:
    if not options.tasks:
        raise SystemExit("recursion needs --tasks: TextCraft-Synth's val file, with the train file in its directory")
    with tempfile.TemporaryDirectory() as temporary_directory:
        run_experiment = partial(
            _run_experiment,
            directory=Path(options.keep or temporary_directory),
            val_path=Path(options.tasks).absolute(),
            model_overrides=_LARGE_MODEL_OVERRIDES if options.full else "",
        )
        rows_by_experiment = map_in_processes(run_experiment, [*_OVERRIDES_BY_POLICY, "longdoc"])
    rows = [row for experiment_rows in rows_by_experiment for row in experiment_rows]
    medium_rows = {row["agent"]: row for row in rows if row["level"] == "medium"}
    recursive = medium_rows["recursive, after RAO"]
    single = medium_rows["single, after RAO"]
    sequential_seconds = medium_rows["sequential, one task at a time"]["seconds"]
    concurrent_seconds = medium_rows["concurrent, one task at a time"]["seconds"]
    return rows, {
        "ratio": recursive["success"] / max(single["success"], 1 / single["tasks"]),
        "beats_single": recursive["low"] > single["high"],
        "beats_warm_start": recursive["low"] > medium_rows["recursive, warm start"]["high"],
        "sequential_over_concurrent": sequential_seconds / concurrent_seconds,
    }
