"""Runs a library's answer check in worker processes, which are killed if a check does not terminate.

The limit applies to a check's CPU time, so neither queueing nor load on the machine changes a score.
"""

import asyncio
import contextlib
import os
import pickle
import pkgutil
import select
import signal
import site
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from orchestrator.errors import Outage
from orchestrator.sandbox.timing import read_queued_seconds

_MAX_WORKERS = 8
_MEMORY_LIMIT_BYTES = 4 << 30
_STALL_TIMEOUT_SECONDS = 120
"""The wall-clock timeout for a worker that neither replies nor uses CPU time."""
_EXIT_TIMEOUT_SECONDS = 1
_POLL_INTERVAL_MILLISECONDS = 500
_MAX_REPLY_BYTES = 512
_READY_REPLY = "ready"
_BOOTSTRAP_CODE = (
    "import sys; sys.path[:] = {search_path!r}; "
    "from orchestrator.sandbox.checker import serve_checks; serve_checks{arguments!r}"
)


class Checker:
    """A pool of threads, each of which owns one worker process and restarts it when it has exited."""

    def __init__(self, factory_path: str, cpu_seconds: float, evaluates_answers: bool) -> None:
        """`factory_path` is the `module:name` of a function that does the slow imports and returns the check.

        If the check `evaluates_answers` as Python code, its worker is confined.
        """
        search_path = [str(Path(__file__).parents[2]), *filter(None, sys.path)]
        arguments = (factory_path, cpu_seconds, evaluates_answers)
        self._bootstrap_code = _BOOTSTRAP_CODE.format(search_path=search_path, arguments=arguments)
        self._cpu_seconds = cpu_seconds
        self._executor = ThreadPoolExecutor(min(_MAX_WORKERS, os.cpu_count() or 1))
        self._thread_state = threading.local()

    async def __call__(self, *arguments: Any) -> float:
        """Return the check's score for `arguments`, or 0 if it raises, crashes or exceeds a limit."""
        return await asyncio.wrap_future(self._executor.submit(self._run_check, arguments))

    def _run_check(self, arguments: tuple[Any, ...]) -> float:
        worker = self._get_worker()
        with contextlib.suppress(BrokenPipeError, ValueError):
            worker.stdin.write(pickle.dumps(arguments))
            worker.stdin.flush()
            score = float(_read_reply(worker, self._cpu_seconds + _STALL_TIMEOUT_SECONDS))
            if 0 <= score <= 1:
                return score
        with contextlib.suppress(subprocess.TimeoutExpired):
            if worker.wait(_EXIT_TIMEOUT_SECONDS) in (-signal.SIGKILL, -signal.SIGTERM):
                raise Outage("checker", "another process killed the worker")
        worker.kill()
        worker.wait()
        return 0.0

    def _get_worker(self) -> Any:
        """Return the calling thread's worker, after starting one if it has none that is alive."""
        worker = getattr(self._thread_state, "worker", None)
        if worker is None or worker.poll() is not None:
            worker = self._start_worker()
            self._thread_state.worker = worker
        return worker

    def _start_worker(self) -> subprocess.Popen[bytes]:
        inherited_variables = {name: os.environ.get(name, "") for name in ("LD_LIBRARY_PATH", "HOME")}
        worker = subprocess.Popen(
            [sys.executable, "-PB", "-c", self._bootstrap_code],
            env=inherited_variables | {"OPENBLAS_NUM_THREADS": "1", "PYTHONHASHSEED": "0"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        reply = _read_reply(worker, _STALL_TIMEOUT_SECONDS).decode().strip()
        if reply != _READY_REPLY:
            worker.kill()
            worker.communicate()
            raise Outage("checker", f"the worker did not start: {reply or 'it sent no reply'}")
        return worker


def _read_reply(worker: Any, timeout_seconds: float) -> bytes:
    """Return the worker's next reply, or b"" on timeout.

    The timeout excludes time during which the host is suspended or `worker` waits on the run queue.
    """
    poller = select.poll()
    poller.register(worker.stdout, select.POLLIN)
    deadline = timeout_seconds - read_queued_seconds(worker.pid)
    waited_seconds = 0.0
    while not poller.poll(_POLL_INTERVAL_MILLISECONDS):
        waited_seconds += _POLL_INTERVAL_MILLISECONDS / 1000  # A poll that spans a suspension counts as one interval.
        if waited_seconds - read_queued_seconds(worker.pid) >= deadline:
            return b""
    return os.read(worker.stdout.fileno(), _MAX_REPLY_BYTES)


def serve_checks(factory_path: str, cpu_seconds: float, is_confined: bool) -> None:
    """Run in a worker process: score each request on standard input, until end of file."""
    reply_fd = os.dup(1)
    os.dup2(2, 1)  # What the check prints must not be read as a reply.
    try:
        check = pkgutil.resolve_name(factory_path)()
        _restrict_process(is_confined)
    except Exception as error:
        os.write(reply_fd, f"{type(error).__name__}: {error}".encode())
        return
    os.write(reply_fd, _READY_REPLY.encode())
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        arguments = pickle.load(sys.stdin.buffer)  # Only requests are pickled: the host parses a reply as one number.
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)  # SIGPROF ends the process, even inside a C loop.
        try:
            score = float(check(*arguments))
        except Exception:
            score = 0.0
        signal.setitimer(signal.ITIMER_PROF, 0)
        os.write(reply_fd, repr(score).encode())


def _restrict_process(is_confined: bool) -> None:
    # These load the C library and Linux's interfaces, which the host does not need.
    from orchestrator.sandbox import eval_guard, kernel, syscalls

    if sys.platform == "linux":
        kernel.apply_rlimits(_MEMORY_LIMIT_BYTES)
    if is_confined:
        seccomp_filter = syscalls.compile_filter(may_open_files=True, extra_syscalls=("setitimer",))
        os.environ.clear()
        kernel.forbid_new_privileges()
        kernel.apply_landlock(*map(Path, site.getsitepackages()))
        kernel.apply_seccomp(seccomp_filter)
        eval_guard.install_eval_guard()
