"""The event loop of a node's cells."""

import asyncio
from collections.abc import Awaitable, Callable


class CellLoop(asyncio.BaseEventLoop):
    """An event loop with a virtual clock and no file descriptors. It is its own selector.

    Subagents take no virtual time and `asyncio.sleep` takes no real time, so a cell's behaviour does not depend on
    the sampler's latency.
    """

    def __init__(self, wait_for_children: Callable[[], bool]) -> None:
        super().__init__()
        self._selector = self
        self._wait_for_children = wait_for_children
        self._now = 0.0

    def install_globally(self) -> None:
        """Make every way in which a cell gets or runs a loop use this one."""
        asyncio.set_event_loop(self)
        asyncio.run = lambda main, **_: self.run_until_complete(main)
        asyncio.new_event_loop = asyncio.events.new_event_loop = lambda: self

    def run_until_complete[T](self, future: Awaitable[T]) -> T:
        if self.is_running():
            raise RuntimeError("this cell already uses `await`: replace asyncio.run(x) with `await x`")
        return super().run_until_complete(future)

    def close(self) -> None:
        """Do nothing, because later cells run on the same loop."""

    def time(self) -> float:
        return self._now

    def select(self, timeout: float | None) -> None:
        if timeout == 0 or self._wait_for_children():
            return
        if timeout is None:
            raise RuntimeError("the cell waits for something that can never happen")
        self._now += timeout

    def _process_events(self, events: None) -> None:
        """Do nothing, because `select` has already resolved the futures."""

    def _write_to_self(self) -> None:
        """Do nothing, because there is no other thread to wake."""
