"""Trains for 1,000 cycles, and checks that memory, file descriptors and CPU time per cycle do not grow."""

import tempfile
import time
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from statistics import median
from typing import NamedTuple

import psutil

from benchmarks import BenchmarkResult, TableRow
from benchmarks.presets import LONG_RUN_OVERRIDES, SMALL_RUN_OVERRIDES, SMALL_WARM_START_OVERRIDES
from tests.crash_injection import start_training_process

_CYCLE_COUNT = 1000
_WINDOW_CYCLES = 100
_POLL_SECONDS = 0.1


class _ResourceUsage(NamedTuple):
    cpu_seconds: float
    resident_mib: int
    descriptor_count: int


def _monitor_run(directory: Path) -> dict[int, _ResourceUsage]:
    """Train in a separate process, and return its resource usage by the number of cycles that it had logged."""
    overrides = [*SMALL_RUN_OVERRIDES, *SMALL_WARM_START_OVERRIDES, *LONG_RUN_OVERRIDES]
    log_path = directory / "log"
    training_process = start_training_process(
        [*overrides, f"run_dir={directory}/run", f"cycles={_CYCLE_COUNT}"], log_path
    )
    process = psutil.Process(training_process.pid)
    usage_by_cycle = {}
    while training_process.is_alive():
        time.sleep(_POLL_SECONDS)
        cycle = log_path.read_text().count("\ncycle ") if log_path.exists() else 0
        if 0 < cycle < _CYCLE_COUNT:
            cpu_times = process.cpu_times()
            usage_by_cycle[cycle] = _ResourceUsage(
                cpu_seconds=cpu_times.user + cpu_times.system,
                resident_mib=process.memory_info().rss // 2**20,
                descriptor_count=process.num_fds(),
            )
    if training_process.exitcode:
        raise SystemExit(f"the run ended with exit code {training_process.exitcode}")
    return usage_by_cycle


def _summarize_window(usage_by_cycle: Mapping[int, _ResourceUsage], first_cycle: int) -> TableRow:
    cycles = [cycle for cycle in usage_by_cycle if first_cycle <= cycle < first_cycle + _WINDOW_CYCLES]
    usages = [usage_by_cycle[cycle] for cycle in cycles]
    cpu_seconds_per_cycle = (usages[-1].cpu_seconds - usages[0].cpu_seconds) / (cycles[-1] - cycles[0])
    return {
        "from cycle": first_cycle,
        "CPU ms per cycle": 1000 * cpu_seconds_per_cycle,
        "MiB": median(usage.resident_mib for usage in usages),
        "descriptors": min(usage.descriptor_count for usage in usages),
    }


def run_benchmark(options: Namespace) -> BenchmarkResult:
    with tempfile.TemporaryDirectory() as directory:
        usage_by_cycle = _monitor_run(Path(directory))
    first_cycles = (_WINDOW_CYCLES, _CYCLE_COUNT // 2, _CYCLE_COUNT - _WINDOW_CYCLES)
    rows = [_summarize_window(usage_by_cycle, first_cycle) for first_cycle in first_cycles]
    ratio = min(rows[0][column] / rows[-1][column] for column in ("CPU ms per cycle", "MiB", "descriptors"))
    return rows, {"ratio": ratio, "ratio_is": "early over late"}
