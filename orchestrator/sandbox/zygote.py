"""The parent process from which nodes' processes are forked.

It starts with an empty environment and never receives a task, so a child inherits no secret and no answer. Only the
zygote signals and reaps its children, so a pid is never used after it has been freed.
"""

import ast
import contextlib
import gc
import importlib
import json
import os
import resource
import signal
import socket
import sys
import warnings
from pathlib import Path
from typing import Any, NoReturn

from orchestrator.sandbox import kernel
from orchestrator.sandbox.importer import PackageFinder, list_shared_libraries, preload_packages
from orchestrator.sandbox.interpreter import configure_interpreter, configure_time_zones
from orchestrator.sandbox.worker import Worker

PRELOADED_MODULES = (
    *("array", "base64", "bisect", "collections", "copy", "csv", "dataclasses", "datetime", "decimal", "fractions"),
    *("functools", "hashlib", "heapq", "itertools", "math", "cmath", "operator", "pprint", "statistics", "string"),
    *("textwrap", "time", "typing", "unicodedata", "zlib", "zoneinfo", "__future__"),
)
"""A cell can import these without opening a file. Without Landlock, it can import only what is preloaded."""
_PRELOADED_WITHOUT_LANDLOCK = ("calendar", "doctest", "pickle", "queue", "unittest", "unittest.mock", "uuid")
"""Under Landlock these are imported on demand, so that only a cell that uses one spends the time."""
_LAZILY_IMPORTED_MODULES = (
    *("_pylong", "_strptime", "encodings.ascii", "encodings.latin_1", "encodings.unicode_escape"),
    *("encodings.utf_16", "encodings.utf_8_sig"),
)
"""Python itself imports these on first use, to divide large integers, parse a date or encode text."""
_THREAD_COUNT_VARIABLES = ("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS")

_CHANNEL_FD = 3
"""A node's socket to the host."""
_MAX_FILTER_BYTES = 1 << 16
_MAX_SETTINGS_BYTES = 1 << 20
_MAX_REPL_ID_BYTES = 32


def main(control_fd: int, use_landlock: bool, memory_bytes: int, output_chars: int) -> None:
    """Load what nodes inherit, then fork and kill them on request until the host closes `control_fd`."""
    control_socket = socket.socket(fileno=control_fd)
    warnings.simplefilter("ignore")
    _preload_standard_library(use_landlock)
    seccomp_filter = control_socket.recv(_MAX_FILTER_BYTES)
    settings = json.loads(control_socket.recv(_MAX_SETTINGS_BYTES))
    finder = PackageFinder(settings["modules"], settings["data_paths"])
    package_bytes = _prepare_process(settings, finder, use_landlock)
    worker = Worker(_CHANNEL_FD, output_chars, settings["packages"], finder)
    gc.freeze()  # Otherwise a child's first garbage collection would write to, and so copy, every page.

    def run_node(channel_fd: int) -> NoReturn:
        try:
            kernel.die_with_parent()
            os.close(control_fd)
            if channel_fd != _CHANNEL_FD:
                os.dup2(channel_fd, _CHANNEL_FD)
                os.close(channel_fd)
            kernel.apply_rlimits(memory_bytes + package_bytes)
            kernel.apply_seccomp(seccomp_filter)
            worker.serve_requests(package_bytes)
        finally:
            os._exit(1)

    # The loop is in this function because each frame below a cell counts against the cell's recursion limit.
    live_pids: dict[bytes, int] = {}
    unreaped_pids: list[int] = []
    while True:
        # A REPL's id with a file descriptor starts a node, and the same id without one kills it.
        repl_id, channel_fds, _, _ = socket.recv_fds(control_socket, _MAX_REPL_ID_BYTES, maxfds=1)
        if not repl_id:
            return
        if channel_fds:
            with contextlib.suppress(BlockingIOError):  # At the process limit, the host sees the channel close.
                pid = os.fork()
                if pid == 0:
                    run_node(channel_fds[0])
                live_pids[repl_id] = pid
            os.close(channel_fds[0])
        elif repl_id in live_pids:
            pid = live_pids.pop(repl_id)
            os.kill(pid, signal.SIGKILL)
            unreaped_pids.append(pid)
        unreaped_pids = [pid for pid in unreaped_pids if os.waitpid(pid, os.WNOHANG)[0] == 0]


def _preload_standard_library(use_landlock: bool) -> None:
    names = [*PRELOADED_MODULES, *_LAZILY_IMPORTED_MODULES]
    if not use_landlock:
        names += _PRELOADED_WITHOUT_LANDLOCK
    for name in names:
        with contextlib.suppress(ImportError):  # Python can be built without zlib.
            importlib.import_module(name)
    ast.unparse(ast.Pass())  # It imports its implementation on first use.


def _prepare_process(settings: dict[str, Any], finder: PackageFinder, use_landlock: bool) -> int:
    """Configure the interpreter, preload packages and apply Landlock. Return the packages' address space in bytes."""
    readable_paths = [*finder.list_paths(), *list_shared_libraries()] if use_landlock else []
    os.environ.clear()
    for name in _THREAD_COUNT_VARIABLES:
        os.putenv(name, "1")  # Native libraries see this, and `os.environ` does not.
    configure_interpreter()
    sys.meta_path.append(finder)
    if tzdata_directory := settings["modules"].get("tzdata"):
        configure_time_zones(Path(tzdata_directory, "zoneinfo"), may_open_files=use_landlock)
    package_bytes = 0
    if settings["preload"]:
        bytes_before = _measure_address_space()
        preload_packages(settings["preload"], may_open_files=use_landlock)
        package_bytes = _measure_address_space() - bytes_before
        os.environ.clear()  # Some packages set variables on import.
    kernel.forbid_new_privileges()
    if use_landlock:
        kernel.apply_landlock(*readable_paths)
    return package_bytes


def _measure_address_space() -> int:
    return int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
