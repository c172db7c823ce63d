"""Injects the faults of a long run into a small one, and checks that resuming gives the result of a fault-free run."""

import contextlib
import itertools
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from argparse import Namespace
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil

from benchmarks import BenchmarkResult, TableRow
from benchmarks.fault_trial import CYCLE_COUNT, Fault, FaultTrial, Injector
from benchmarks.presets import CPU_VLLM_ENVIRONMENT, CPU_VLLM_PYTHON, SMALL_RUN_OVERRIDES, SMALL_WARM_START_OVERRIDES
from orchestrator.tasks.protocol import Answer
from orchestrator.tasks.safes import Safes
from orchestrator.types import Task
from tests.crash_injection import read_run_contents
from tests.mock_endpoints import create_completion_body, serve_mock_endpoint
from tests.postgres import find_postgres_bin_directory, run_postgres_server

_FATAL_ERROR_EXIT_CODE = 1
_USAGE_ERROR_EXIT_CODE = 2
_DAMAGE_COUNTERS = (
    "cycles lost",
    "admin changes lost",
    "processes left",
    "runs that differ",
    "wrong exits",
    "tracebacks",
)


class JudgedSafes(Safes):
    """Its nodes finish with a string, so that the judge is called for those that fail."""

    def reference(self, task: Task) -> Answer:
        return Answer("a secret")

    def script(self, messages: Sequence[str], rng: random.Random) -> str:
        return super().script(messages, rng).replace("print(", "str(")


def _find_descendants(process: psutil.Process, command_substring: str) -> list[psutil.Process]:
    """Return the descendants whose command line contains `command_substring`.

    REPL processes exit all the time. One that has exited is skipped, because an error would postpone the fault.
    """
    descendants = []
    for descendant in process.children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if command_substring in " ".join(descendant.cmdline()):
                descendants.append(descendant)
    return descendants


def _kill_zygote(training_process: psutil.Process) -> None:
    if zygotes := _find_descendants(training_process, "zygote"):
        zygotes[0].kill()


def _kill_vllm(training_process: psutil.Process) -> None:
    for process in _find_descendants(training_process, "VLLM::"):
        process.kill()


class _FaultScenarios:
    """Each public method runs one scenario and adds to `counts`. If it cannot run here, it returns the reason."""

    def __init__(self, directory: Path, vllm_python: str | None) -> None:
        self.counts: Counter[str] = Counter()
        self._directory = directory
        self._vllm_python = vllm_python
        self._rng = random.Random(0)
        FaultTrial(directory / "warm", [*SMALL_RUN_OVERRIDES, *SMALL_WARM_START_OVERRIDES, "cycles=0"]).run_until_exit()
        self._overrides = [
            *SMALL_RUN_OVERRIDES,
            f"model.name={directory}/warm/warm_start",
            "warm_start.trees=0",
            f"cycles={CYCLE_COUNT}",
            "commit_every=2",
        ]
        self._expected_contents = self._run_without_faults()

    def _run_without_faults(self, *extra_overrides: str) -> dict[str, Any]:
        trial = FaultTrial(self._directory / "reference", [*self._overrides, *extra_overrides])
        trial.run_until_exit()
        contents = read_run_contents(trial.run_dir)
        shutil.rmtree(trial.run_dir)
        return contents

    def _create_trial(self, *extra_overrides: str, parent_directory: Path | None = None) -> FaultTrial:
        run_dir = (parent_directory or self._directory) / "run"
        return FaultTrial(run_dir, [*self._overrides, *extra_overrides], self.counts)

    def _check_exit(self, is_expected: bool) -> None:
        if not is_expected:
            self.counts["wrong exits"] += 1

    def _inject_repeatedly(
        self, inject: Injector, fault_count: int, expected_exit_code: int, includes_startup: bool = False
    ) -> None:
        """Inject `fault_count` faults at random times. Each run is resumed until it finishes."""
        while self.counts["faults"] < fault_count:
            trial = self._create_trial()
            while self.counts["faults"] < fault_count:
                # A negative offset stands for a fault during startup.
                offset = self._rng.uniform(-0.4, 0.8) if includes_startup else self._rng.random() / 2
                exit_code = trial.run_until_exit(Fault(inject, abs(offset), waits_for_cycle=offset >= 0))
                if exit_code == 0:
                    break
                self._check_exit(exit_code == expected_exit_code)
            trial.finish_and_compare(self._expected_contents)

    def kill_at_random_times(self) -> None:
        self._inject_repeatedly(
            psutil.Process.kill, fault_count=100, expected_exit_code=-signal.SIGKILL, includes_startup=True
        )

    def kill_at_each_save_stage(self) -> None:
        for stage in itertools.count():
            trial = self._create_trial()
            if trial.run_until_exit(crash_point=(2, stage)) == 0:  # The save has no further stage.
                shutil.rmtree(trial.run_dir)
                return
            self.counts["faults"] += 1
            trial.finish_and_compare(self._expected_contents)

    def send_sigterm(self) -> None:
        self._inject_repeatedly(psutil.Process.terminate, fault_count=5, expected_exit_code=128 + signal.SIGTERM)

    def send_sigint(self) -> None:
        self._inject_repeatedly(
            lambda process: process.send_signal(signal.SIGINT), fault_count=10, expected_exit_code=128 + signal.SIGINT
        )

    def kill_sandbox_zygote(self) -> None:
        self._inject_repeatedly(_kill_zygote, fault_count=10, expected_exit_code=0)

    def start_concurrent_run(self) -> None:
        trial = self._create_trial()

        def run_second_process(first_process: psutil.Process) -> None:
            first_process.suspend()
            log_path = self._directory / "second"
            second_process = trial.start_process(log_path)
            second_process.join()
            is_rejected = "another run is using" in log_path.read_text()
            self._check_exit(is_rejected and second_process.exitcode == _USAGE_ERROR_EXIT_CODE)
            first_process.resume()

        trial.run_until_exit(Fault(run_second_process))
        trial.finish_and_compare(self._expected_contents)

    def fill_disk(self) -> str | None:
        mount_point = self._directory / "disk"
        mount_point.mkdir()
        mount = subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", mount_point], capture_output=True)
        if mount.returncode:
            return "mounting a small tmpfs is not permitted"
        filler_path = mount_point / "filler"

        def write_filler(training_process: psutil.Process) -> None:
            with contextlib.suppress(OSError):
                remaining_bytes = self._rng.choice([0, 10**4, 10**5, 10**6])
                filler_path.write_bytes(bytes(max(0, shutil.disk_usage(mount_point).free - remaining_bytes)))

        try:
            while self.counts["faults"] < 10:
                trial = self._create_trial(parent_directory=mount_point)
                for _ in range(2):
                    exit_code = trial.run_until_exit(Fault(write_filler, self._rng.random() / 2))
                    reports_full_disk = bool(re.search("No space left|disk is full", trial.log_path.read_text()))
                    self._check_exit(exit_code == 0 or reports_full_disk)
                    filler_path.unlink(missing_ok=True)
                trial.finish_and_compare(self._expected_contents)
        finally:
            subprocess.run(["umount", mount_point], check=True)
        return None

    def kill_database(self) -> str | None:
        if not find_postgres_bin_directory():
            return "PostgreSQL is not installed"
        with run_postgres_server() as server:
            trial = self._create_trial(f"library.url='{server.create_database('faults')}'")
            for _ in range(3):
                exit_code = trial.run_until_exit(Fault(lambda process: server.kill_server(), self._rng.random() / 4))
                self._check_exit(exit_code == _USAGE_ERROR_EXIT_CODE)
                server.start_server()
                trial.audit_library()
            trial.finish_and_compare(self._expected_contents)
        return None

    def stall_judge(self) -> None:
        is_responding = threading.Event()
        is_responding.set()

        def handle_request(*request: object) -> Any:
            is_responding.wait()
            return create_completion_body("Verdict: no")

        with serve_mock_endpoint(handle_request) as url:
            overrides = (
                f"scoring.judge.url={url}",
                "scoring.judge.model=m",
                "scoring.judge.seconds=1",
                "scoring.roots=judge",
                "tasks.family=benchmarks.faults.JudgedSafes",
                "warm_start.trees=100",
                "warm_start.steps=30",
            )
            expected_contents = self._run_without_faults(*overrides)
            trial = self._create_trial(*overrides)
            exit_code = trial.run_until_exit(Fault(lambda process: is_responding.clear()))
            self._check_exit(exit_code == _FATAL_ERROR_EXIT_CODE and "stalled" in trial.log_path.read_text())
            is_responding.set()
            trial.finish_and_compare(expected_contents)

    def kill_vllm_server(self) -> str | None:
        if not self._vllm_python:
            return "vLLM is not installed; see --vllm"
        trial = self._create_trial(
            "sampler=vllm",
            f"sampler.python={self._vllm_python}",
            "sampler.arguments=['--enforce-eager']",
            "sampler.stall_seconds=60",
        )
        exit_code = trial.run_until_exit(Fault(_kill_vllm, delay_seconds=1))
        self._check_exit(exit_code == _FATAL_ERROR_EXIT_CODE)
        if exit_code != _FATAL_ERROR_EXIT_CODE:
            print(f"{trial.log_path.read_text()}The exit code was {exit_code}, not 1.", file=sys.stderr)
        # vLLM batches requests by arrival time, so there is no deterministic fault-free run to compare with.
        trial.finish_and_compare(expected_contents=None)
        return None


_SCENARIOS_BY_NAME = {
    "sigkill_at_random": _FaultScenarios.kill_at_random_times,
    "sigkill_at_each_stage_of_a_save": _FaultScenarios.kill_at_each_save_stage,
    "sigterm": _FaultScenarios.send_sigterm,
    "ctrl_c": _FaultScenarios.send_sigint,
    "sandbox_parent_killed": _FaultScenarios.kill_sandbox_zygote,
    "second_run_in_the_folder": _FaultScenarios.start_concurrent_run,
    "disk_filled": _FaultScenarios.fill_disk,
    "database_killed": _FaultScenarios.kill_database,
    "judge_stalled": _FaultScenarios.stall_judge,
    "sampler_killed": _FaultScenarios.kill_vllm_server,
}
"""`--only` is matched against these names."""


def run_benchmark(options: Namespace) -> BenchmarkResult:
    os.environ.update(CPU_VLLM_ENVIRONMENT, OMP_NUM_THREADS="1")
    vllm_python = options.vllm or shutil.which(CPU_VLLM_PYTHON)
    rows: list[TableRow] = []
    with tempfile.TemporaryDirectory() as directory:
        scenarios = _FaultScenarios(Path(directory), vllm_python and str(Path(vllm_python).absolute()))
        for name, run_scenario in _SCENARIOS_BY_NAME.items():
            if options.only not in name:
                continue
            scenarios.counts.clear()
            skip_reason = run_scenario(scenarios)
            counts = {counter: scenarios.counts[counter] for counter in ("faults", "runs", *_DAMAGE_COUNTERS)}
            row = {"fault": name.replace("_", " "), **counts, "skipped": skip_reason or ""}
            print(row, file=sys.stderr)
            rows.append(row)
    harmless_rows = [row for row in rows if row["faults"] and not any(row[counter] for counter in _DAMAGE_COUNTERS)]
    return rows, {
        "ratio": len(harmless_rows) / len(rows),
        "ratio_is": "the share of faults that did no harm",
        "faults": sum(row["faults"] for row in rows),
    }
