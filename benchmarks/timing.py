"""Measures the wall-clock time and the peak memory of a call."""

import ctypes
import gc
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

import psutil
import torch

_MEMORY_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Measurement[Result]:
    seconds: float
    peak_mib: int
    """The peak of allocated GPU memory, or without a GPU the peak growth of the process's resident memory."""
    result: Result


def measure_call[Result](function: Callable[[], Result]) -> Measurement[Result]:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # Otherwise memory that an earlier call freed would count toward the baseline.
    process = psutil.Process()
    resident_sizes = [process.memory_info().rss]
    call_finished = threading.Event()

    def poll_memory() -> None:
        while not call_finished.wait(_MEMORY_POLL_SECONDS):
            resident_sizes.append(process.memory_info().rss)

    has_gpu = torch.cuda.is_available()
    if has_gpu:
        torch.cuda.reset_peak_memory_stats()
    threading.Thread(target=poll_memory, daemon=True).start()
    start_time = time.perf_counter()
    result = function()
    if has_gpu:
        torch.cuda.synchronize()
    seconds = time.perf_counter() - start_time
    call_finished.set()
    peak_bytes = torch.cuda.max_memory_allocated() if has_gpu else max(resident_sizes) - resident_sizes[0]
    return Measurement(seconds, peak_bytes // 2**20, result)
