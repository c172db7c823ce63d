"""A timeout that excludes time during which the host is suspended or stalled, so that Ctrl-Z costs no reward."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

_TICK_SECONDS = 0.1
_MAX_CHARGE_SECONDS = 2 * _TICK_SECONDS
"""Elapsed time is charged once per tick. A late tick is charged this much at most."""


class PausableTimeout:
    def __init__(self, seconds: float) -> None:
        self._remaining_seconds = seconds

    @contextlib.asynccontextmanager
    async def count_down(self) -> AsyncIterator[None]:
        """Charge the block's duration to the timeout. Raise `TimeoutError` once all blocks together exceed it."""
        loop = asyncio.get_running_loop()
        last_charge_time = loop.time()
        timer: asyncio.TimerHandle

        def charge_elapsed_time() -> None:
            nonlocal last_charge_time
            now = loop.time()
            self._remaining_seconds -= min(now - last_charge_time, _MAX_CHARGE_SECONDS)
            last_charge_time = now

        def on_tick() -> None:
            nonlocal timer
            charge_elapsed_time()
            if self._remaining_seconds > 0:
                timer = loop.call_later(min(_TICK_SECONDS, self._remaining_seconds), on_tick)
            else:
                timeout.reschedule(last_charge_time)

        async with asyncio.timeout(None) as timeout:
            timer = loop.call_later(min(_TICK_SECONDS, self._remaining_seconds), on_tick)
            try:
                yield
            finally:
                timer.cancel()
                charge_elapsed_time()
