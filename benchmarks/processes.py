"""Runs the independent jobs of a benchmark in parallel, with one single-threaded process per core."""

import multiprocessing
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import psutil


def map_in_processes[Result](function: Callable[..., Result], *iterables: Iterable[Any]) -> list[Result]:
    """Return `list(map(function, *iterables))`, computed in spawned processes."""
    os.environ["OMP_NUM_THREADS"] = "1"
    core_count = len(os.sched_getaffinity(0)) if psutil.LINUX else os.cpu_count()
    with ProcessPoolExecutor(core_count, multiprocessing.get_context("spawn")) as executor:
        return list(executor.map(function, *iterables))
