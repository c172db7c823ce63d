"""Defers a job scheduler's stop signal until the current cycle is committed.

With several ranks, only the master rank decides when to stop. The other ranks keep training until it stops them.
"""

import contextlib
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType

_TIME_LIMIT_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)
_DUPLICATE_SECONDS = 2.0
"""A SIGTERM that is sent to all processes of a job reaches a rank twice, because the launcher forwards its copy."""
_LAUNCHER_POLL_SECONDS = 0.2
_SIGNAL_EXIT_CODE_BASE = 128


def ignore_stop_signals() -> None:
    """Ignore stop signals on a worker rank. A launcher forwards them to every rank, and a commit needs all ranks."""
    for signal_number in (signal.SIGTERM, *_TIME_LIMIT_SIGNALS):
        signal.signal(signal_number, signal.SIG_IGN)


class DeferredStop:
    """Records a stop signal, so that the run can commit before it handles the signal."""

    def __init__(self, launcher_pid: int | None = None) -> None:
        """If the parent process `launcher_pid` exits, the run stops as it does on SIGTERM."""
        self.signal_number: int | None = None
        self._launcher_pid = launcher_pid
        self._first_sigterm_time: float | None = None

    @contextlib.contextmanager
    def defer_signals(self, on_signal: Callable[[], None]) -> Iterator[None]:
        """Record a stop signal inside the block and call `on_signal`. A second SIGTERM exits immediately."""

        def handle_signal(signal_number: int, frame: FrameType | None) -> None:
            if signal_number == signal.SIGTERM:
                self._exit_on_repeated_sigterm()
            self.signal_number = signal_number
            on_signal()

        deferred_signals = list(_TIME_LIMIT_SIGNALS)
        # submitit ignores SIGTERM and follows it with a time-limit signal, so its disposition is kept.
        if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
            deferred_signals.append(signal.SIGTERM)
        previous_handlers = {}
        if threading.current_thread() is threading.main_thread():
            previous_handlers = {number: signal.signal(number, handle_signal) for number in deferred_signals}
        block_exited = threading.Event()
        if self._launcher_pid is not None:
            threading.Thread(target=self._poll_launcher, args=(block_exited, on_signal), daemon=True).start()
        try:
            yield
        finally:
            block_exited.set()
            for signal_number, handler in previous_handlers.items():
                signal.signal(signal_number, handler)

    def _exit_on_repeated_sigterm(self) -> None:
        if self._first_sigterm_time is None:
            self._first_sigterm_time = time.monotonic()
        elif self._launcher_pid is None or time.monotonic() - self._first_sigterm_time > _DUPLICATE_SECONDS:
            raise SystemExit(_SIGNAL_EXIT_CODE_BASE + signal.SIGTERM)

    def _poll_launcher(self, block_exited: threading.Event, on_signal: Callable[[], None]) -> None:
        """Stop the run if the launcher exits. A signal that it does not forward kills it and orphans the ranks."""
        while not block_exited.wait(_LAUNCHER_POLL_SECONDS):
            if os.getppid() != self._launcher_pid:
                self.signal_number = self.signal_number or signal.SIGTERM
                on_signal()
                return

    def handle_pending_signal(self) -> None:
        """Exit if a signal was recorded. After a time-limit signal, requeue the Slurm job first."""
        if self.signal_number is None:
            return
        handler = signal.getsignal(self.signal_number)
        if callable(handler):  # submitit's handler requeues the job.
            handler(self.signal_number, None)
        elif self.signal_number in _TIME_LIMIT_SIGNALS and (job_id := os.environ.get("SLURM_JOB_ID")):
            subprocess.run(["scontrol", "requeue", job_id], check=False)
        raise SystemExit(_SIGNAL_EXIT_CODE_BASE + self.signal_number)
