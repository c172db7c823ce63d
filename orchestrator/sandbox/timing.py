"""A limit on a REPL's running time, which excludes time on the run queue and time while the host is suspended."""

from collections.abc import Awaitable, Callable

from orchestrator.runtime.timeout import PausableTimeout
from orchestrator.sandbox.protocol import Repl, ReplEvent

_MIN_EXTENSION_SECONDS = 0.02


def read_queued_seconds(pid: int | None) -> float:
    """Return how long process `pid` has waited on a run queue, or 0 if the kernel does not report it."""
    try:
        with open(f"/proc/{pid}/schedstat", "rb", buffering=0) as file:
            return int(file.read(128).split()[1]) / 1e9
    except OSError:
        return 0.0


class TimeLimit:
    """One time budget for several steps, of one or more REPLs. On expiry it is extended by their run-queue time."""

    def __init__(self, seconds: float) -> None:
        self._timeout = PausableTimeout(seconds)
        self._accounted_seconds: dict[Repl, float] = {}
        """The part of each REPL's run-queue time that preceded this limit, or has already extended it."""

    async def run_until_event(self, repl: Repl, step: Callable[[], Awaitable[ReplEvent]]) -> ReplEvent:
        """Await `step`, which starts or resumes a cell of `repl`. Raise `TimeoutError` if the budget is exhausted."""
        if repl not in self._accounted_seconds:
            self._accounted_seconds[repl] = repl.get_queued_seconds()
        while True:
            try:
                async with self._timeout.count_down():
                    return await step()
            except TimeoutError:
                queued_seconds = {timed_repl: timed_repl.get_queued_seconds() for timed_repl in self._accounted_seconds}
                extension_seconds = sum(queued_seconds.values()) - sum(self._accounted_seconds.values())
                if extension_seconds < _MIN_EXTENSION_SECONDS:
                    raise
                self._accounted_seconds = queued_seconds
                self._timeout = PausableTimeout(extension_seconds)
                step = repl.receive_event
