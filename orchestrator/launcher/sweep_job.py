"""Runs one job of a sweep. A finished job is skipped, and on a machine with GPUs a job waits until enough are free."""

import json
import os
import pickle
import subprocess
import sys
from typing import Any

from orchestrator.config import Config
from orchestrator.errors import FatalError
from orchestrator.launcher.exit_codes import exit_on_error
from orchestrator.launcher.gpu_locks import list_visible_gpus, lock_gpus
from orchestrator.launcher.job import run_job
from orchestrator.run.reporter import get_summary_score
from orchestrator.sandbox.kernel import die_with_parent
from orchestrator.storage.run_identity import compute_fingerprint, get_run_directory, require_same_run

_SUBPROCESS_CODE = "from orchestrator.launcher.sweep_job import run_job_from_stdin; run_job_from_stdin()"


def run_sweep_job(config: Config, label: str, is_scheduled: bool) -> float | None:
    """Run the job unless it has finished, and return its last held-out score.

    `is_scheduled` means that a cluster scheduler has already given the job its process and its devices.
    """
    run_directory = get_run_directory(config)
    if _has_finished(config):
        require_same_run(run_directory, compute_fingerprint(config))
        print(f"{label}{run_directory.path} has finished already.", flush=True)
    else:
        needs_gpu_lock = not (is_scheduled or config.model.device == "cpu" or config.model.api.url)
        devices = list_visible_gpus() if needs_gpu_lock else []
        if not devices:
            return run_job(config, label)
        _run_on_locked_gpus(config, label, devices)
    summary = _read_summary(config)
    return get_summary_score(summary) if summary else None


def run_job_from_stdin() -> None:
    """Run the job whose pickled config and label are on standard input. This is the subprocess's entry point."""
    die_with_parent()
    with exit_on_error():
        config, label = pickle.load(sys.stdin.buffer)
        run_job(config, label)


def _run_on_locked_gpus(config: Config, label: str, devices: list[str]) -> None:
    """Run the job in a subprocess: CUDA reads its visible devices once, and Hydra's launchers reuse processes."""

    def report_waiting() -> None:
        print(f"{label}Waiting for a free GPU.", flush=True)

    gpu_count = 1 + max(config.sampler.devices, default=0)
    with lock_gpus(devices, gpu_count, report_waiting) as gpu_environment:
        process = subprocess.run(
            [sys.executable, "-c", _SUBPROCESS_CODE],
            input=pickle.dumps((config, label)),
            env=os.environ | gpu_environment,
        )
    if process.returncode:
        raise FatalError(f"{label}the job exited with status {process.returncode}")


def _has_finished(config: Config) -> bool:
    summary = None if config.probe else _read_summary(config)
    if not summary:
        return False
    return config.has_reached_stop_condition(summary["cycles"], summary["rollouts"], get_summary_score(summary))


def _read_summary(config: Config) -> dict[str, Any] | None:
    path = get_run_directory(config).path / "summary.json"
    return json.loads(path.read_bytes()) if path.exists() else None
