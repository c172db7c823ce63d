"""Runs one node's cells within their limits. A crash or an exceeded limit loses at most the REPL's variables."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Protocol

from orchestrator.config import Limits
from orchestrator.sandbox.output import shorten_text
from orchestrator.sandbox.protocol import (
    CallResult,
    CellResult,
    Repl,
    ReplCrashError,
    ReplEvent,
    Sandbox,
    SubagentWait,
    ToolCall,
)
from orchestrator.sandbox.timing import TimeLimit
from orchestrator.types import JsonValue


class CellHost(Protocol):
    """Handles the requests that a running cell makes."""

    async def handle_call(self, call: ToolCall) -> CallResult: ...

    async def handle_wait(self, wait: SubagentWait) -> Mapping[int, CallResult]: ...


class LimitedRepl:
    """A REPL that is opened for its first cell, and reopened after a crash."""

    def __init__(
        self,
        sandbox: Sandbox,
        limits: Limits,
        cpu_slots: asyncio.Semaphore,
        tools: Sequence[str],
        context: JsonValue,
        seed: int,
    ) -> None:
        self._open_repl = partial(sandbox.open_repl, tools, context, seed)
        self._limits = limits
        self._cpu_slots = cpu_slots
        self._repl: Repl | None = None

    async def run_cell(self, code: str, host: CellHost) -> CellResult:
        """Run `code`, and return its result with the output truncated to `limits.output_chars`."""
        try:
            result = await self._run_until_done(code, host)
        except ReplCrashError as error:
            self.close()
            return CellResult(f"Stopped: {error}. The REPL has restarted, without its variables.", raised=True)
        return replace(result, output=shorten_text(result.output, self._limits.output_chars))

    async def _run_until_done(self, code: str, host: CellHost) -> CellResult:
        async with self._cpu_slots:
            if self._repl is None:
                self._repl = await self._open_repl(code)
            await self._repl.import_packages(code)
        time_limit = TimeLimit(self._limits.cell_seconds)
        resume_cell: Callable[[], Awaitable[ReplEvent]] = partial(self._repl.run_cell, code)
        for _ in range(self._limits.cell_calls + 1):
            try:
                async with self._cpu_slots:
                    event = await time_limit.run_until_event(self._repl, resume_cell)
            except TimeoutError:
                raise ReplCrashError(f"the cell ran for over {self._limits.cell_seconds:g} seconds") from None
            match event:
                case CellResult():
                    return event
                case ToolCall():
                    resume_cell = partial(self._repl.send_tool_result, await host.handle_call(event))
                case SubagentWait():
                    resume_cell = partial(self._repl.send_subagent_results, await host.handle_wait(event))
        raise ReplCrashError(f"the cell made over {self._limits.cell_calls} calls")

    def close(self) -> None:
        if self._repl:
            self._repl.close()
            self._repl = None
