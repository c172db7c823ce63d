"""Trains in a subprocess that can be killed at a chosen point of a commit, and reads what a run has stored."""

import multiprocessing
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq
import torch
from safetensors.torch import load_file
from sqlalchemy import Engine, event

import orchestrator.loop
import orchestrator.run.assembly
import orchestrator.trainer.packing  # noqa: F401  (The fork server preloads these, so each subprocess starts quickly.)
from orchestrator.launcher.exit_codes import exit_on_error
from orchestrator.launcher.job import run_job
from orchestrator.overrides.composition import compose_config
from orchestrator.reporting.metrics import CycleResult
from orchestrator.run.state import Run
from orchestrator.storage.library_access import open_library
from orchestrator.storage.run_directory import RunDirectory

_VARIABLE_METRIC_PREFIXES = ("seconds", "speed", "zero_skill", "with_skills", "skills/withdrawn")


def start_training_process(overrides: Sequence[str], log_path: Path, crash_point: tuple[int, int] | None = None) -> Any:
    """Start training in a subprocess, and return the process.

    `crash_point` is a cycle and the index of a point in its commit at which the process receives SIGKILL. There is a
    point before each fsync and each SQL commit, and one at the end. With a larger index the process exits with 0.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    process = context.Process(target=_run_training, args=(overrides, log_path, crash_point))
    process.start()
    return process


def _run_training(overrides: Sequence[str], log_path: Path, crash_point: tuple[int, int] | None) -> None:
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.stdout = sys.stderr = log_path.open("w", buffering=1)
    if crash_point:
        _inject_crash(*crash_point)
    try:
        with exit_on_error():
            run_job(compose_config(overrides))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


def _inject_crash(crash_cycle: int, point_index: int) -> None:
    original_commit_cycle = Run.commit_cycle
    original_fsync = os.fsync
    remaining_points = point_index

    def pass_crash_point(*_: object) -> None:
        nonlocal remaining_points
        if remaining_points == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        remaining_points -= 1

    def fsync_after_crash_point(descriptor: int) -> None:
        pass_crash_point()
        original_fsync(descriptor)

    def commit_cycle(run: Run, result: CycleResult) -> None:
        if result.number != crash_cycle:
            original_commit_cycle(run, result)
            return
        os.fsync = fsync_after_crash_point
        event.listen(Engine, "commit", pass_crash_point)
        original_commit_cycle(run, result)
        pass_crash_point()
        os._exit(0)

    Run.commit_cycle = commit_cycle


def read_tensor_bytes(path: Path) -> dict[str, bytes]:
    return {name: tensor.numpy().tobytes() for name, tensor in load_file(path).items()}


def read_run_contents(run_dir: Path) -> dict[str, Any]:
    """Return everything that a run has stored, except its timings, its evaluations and its admin changes."""
    run_directory = RunDirectory(run_dir)
    library = open_library(str(run_dir))
    checkpoint_path = run_directory.get_checkpoint_path(run_directory.last_checkpoint_cycle)
    decisions = [decision for decision in library.load_decisions() if not decision.admin_id]
    return {
        "weights": read_tensor_bytes(next(checkpoint_path.glob("*.safetensors"))),
        "optimizer": [read_tensor_bytes(path) for path in checkpoint_path.glob("optimizer/*")],
        "state": (checkpoint_path / "state.json").read_text(),
        "decisions": decisions,
        "evidence": library.load_contrasts([decision.card for decision in decisions]),
        "metrics": [
            {key: value for key, value in row.items() if not key.startswith(_VARIABLE_METRIC_PREFIXES)}
            for row in run_directory.read_metrics()
        ],
        "trees": [pq.read_table(path).to_pylist() for path in sorted(run_dir.glob("trees/train-*"))],
        "taught": run_directory.trained_tasks_path.read_text(),
    }
