"""Runs cells in Monty, a safe interpreter for a subset of Python, on machines whose kernel cannot confine CPython."""

import asyncio
import contextlib
import os
import re
import signal
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import pydantic_monty as monty

from orchestrator.config import Limits
from orchestrator.errors import Outage
from orchestrator.sandbox.output import AWAIT_HINT, STDIN_HINT, BoundedOutput, format_error
from orchestrator.sandbox.programs import DEFINITION_HINT, CellSource, extract_program
from orchestrator.sandbox.protocol import (
    CallResult,
    CellResult,
    Repl,
    ReplCrashError,
    ReplEvent,
    SubagentLaunch,
    SubagentWait,
    ToolCall,
)
from orchestrator.sandbox.timing import read_queued_seconds
from orchestrator.sandbox.values import convert_to_json
from orchestrator.types import JsonValue

type _Continuation = Callable[[], Any]
"""It runs the cell until Monty suspends it again, and returns Monty's snapshot."""

_UNLIMITED = 1 << 30
"""The host limits the numbers of nodes and of calls itself."""
_ORPHAN_TIMEOUT_SECONDS = 24 * 3600
"""Monty's clock counts suspended time, so the host times a cell. This only stops a worker whose host was killed."""
_PRELUDE = f"""
import asyncio
ToolError = RuntimeError
async def _launch_subagent(goal, context=None, inherit=False):
    return await _launch(goal, context, bool(inherit))
def _finish_node(value=None):
    _finish(value)
def _make_tool(name):
    return lambda *args, **kwargs: _call_tool(name, args, kwargs)
def exit(code=None):
    raise SystemExit(str(code or 0))
quit = exit
def input(prompt=""):
    raise RuntimeError({STDIN_HINT!r})
"""
_HOST_FUNCTIONS = ("_launch", "_finish", "_call_tool")
"""The prelude calls these without defining them, so Monty suspends the cell and passes the call to the host."""
_DEFINITION_REPR = re.compile(r"<function (\S+) at 0x[0-9a-f]+>|<class '(\w+)'>|<bound method>")
"""Monty sends a function, a class or a coroutine to the host as its repr."""
_COROUTINE_REPR = re.compile(r"<coroutine object \S+>")


class MontySandbox:
    name = "monty"
    packages: tuple[str, ...] = ()

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._pool = monty.Monty(max_processes=_UNLIMITED).__enter__()

    async def open_repl(self, tools: Sequence[str], context: JsonValue, seed: int, first_cell: str = "") -> Repl:
        session = self._pool.checkout(
            limits={
                "max_feed_duration_secs": self._limits.cell_seconds + _ORPHAN_TIMEOUT_SECONDS,
                "max_memory": self._limits.cell_memory_mb << 20,
                "max_suspensions": _UNLIMITED,
            },
            os_policy={"sleep": "zero", "random_start": {"seed": seed}},
        )
        try:
            session.__enter__().feed_run(_PRELUDE, inputs={"context": context})
        except (monty.MontyError, OSError, RuntimeError) as error:
            raise Outage("sandbox", f"cannot start Monty: {error}") from error
        return _MontyRepl(session, tools, self._limits.output_chars)

    def close(self) -> None:
        self._pool.__exit__(None, None, None)


class _MontyRepl:
    """One Monty session. Its calls block, so they run in the event loop's default executor."""

    def __init__(self, session: monty.MontySession, tools: Sequence[str], output_chars: int) -> None:
        self._session = session
        self._output_chars = output_chars
        self._output = BoundedOutput(output_chars)
        self._cells: list[CellSource] = []
        self._reserved_names = {"finish": "_finish_node", "launch_subagent": "_launch_subagent"}
        """The source of the expression that defines each name."""
        self._reserved_names |= {name: f"_make_tool({name!r})" for name in tools if name.isidentifier()}
        self._unsent_launches: list[SubagentLaunch] = []
        self._snapshot: Any = None
        """The state of the suspended cell."""
        self._worker_pid = session.worker_pid
        self._pending_event: asyncio.Future[ReplEvent] | None = None

    async def import_packages(self, code: str) -> None:
        """Do nothing, because Monty has no packages."""

    async def run_cell(self, code: str) -> ReplEvent:
        self._output.clear_text()
        self._unsent_launches = []
        code = self._remove_reserved_imports(code)
        is_first_cell = not self._cells
        self._cells.append(CellSource(code))
        # An earlier cell may have rebound a reserved name. Its variable is replaced only if this cell calls the name.
        definitions = [
            f"{name} = {expression}"
            for name, expression in self._reserved_names.items()
            if is_first_cell or re.search(rf"\b{name}\(", code)
        ]

        def start_cell() -> Any:
            if definitions:
                self._session.feed_run("\n".join(definitions))
            return self._session.feed_start(code, print_callback=self._capture_output)

        return await self._run_in_thread(start_cell)

    async def send_tool_result(self, result: CallResult) -> ReplEvent:
        return await self._run_in_thread(partial(self._snapshot.resume, _convert_result(result)))

    async def send_subagent_results(self, results: Mapping[int, CallResult]) -> ReplEvent:
        monty_results = {launch_id: _convert_result(result) for launch_id, result in results.items()}
        return await self._run_in_thread(partial(self._snapshot.resume, monty_results))

    async def receive_event(self) -> ReplEvent:
        assert self._pending_event is not None
        return await asyncio.shield(self._pending_event)

    def get_queued_seconds(self) -> float:
        return read_queued_seconds(self._worker_pid)

    def close(self) -> None:
        exit_session = partial(self._session.__exit__, None, None, None)
        if self._pending_event is None or self._pending_event.done():
            exit_session()
            return
        # Exiting a session blocks until its running cell has ended.
        if self._worker_pid is not None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._worker_pid, signal.SIGTERM)
        self._pending_event.cancel()
        asyncio.get_running_loop().run_in_executor(None, exit_session)

    def _remove_reserved_imports(self, code: str) -> str:
        """Blank the lines that import only reserved names, such as `from tools import finish`."""
        any_name = "|".join(self._reserved_names)
        return re.sub(rf"(?m)^(from \S+ )?import ({any_name})(, *({any_name}))* *$", "", code)

    def _capture_output(self, stream: str, text: str) -> None:
        self._output.write(text)

    async def _run_in_thread(self, continuation: _Continuation) -> ReplEvent:
        self._pending_event = asyncio.get_running_loop().run_in_executor(None, self._run_until_event, continuation)
        return await self.receive_event()

    def _run_until_event(self, continuation: _Continuation) -> ReplEvent:
        try:
            while True:
                self._snapshot = continuation()
                outcome = self._handle_snapshot(self._snapshot)
                if not callable(outcome):
                    return outcome
                continuation = outcome
        except (monty.MontySyntaxError, monty.MontyRuntimeError) as error:
            return self._handle_cell_error(error)
        except monty.MontyError as error:
            raise ReplCrashError("the cell ended its own process") from error

    def _handle_cell_error(self, error: monty.MontySyntaxError | monty.MontyRuntimeError) -> CellResult:
        if isinstance(error.exception(), TimeoutError | MemoryError):  # Monty's heap may now be inconsistent.
            raise ReplCrashError("the cell ran out of time or memory") from error
        frames = error.traceback() if isinstance(error, monty.MontyRuntimeError) else []
        self._cells[-1].completed_lines = frames[0].line - 1 if frames else 0
        message = error.display("type-msg")
        if message == "SystemExit: 0":
            return CellResult(self._output.get_text())
        self._output.write_line(format_error(message, packages=(), char_limit=self._output_chars))
        return CellResult(self._output.get_text(), raised=True)

    def _handle_snapshot(self, snapshot: Any) -> ReplEvent | _Continuation:
        """Return the event for the host, or the continuation if the suspension does not involve the host."""
        if isinstance(snapshot, monty.MontyComplete):
            return self._complete_cell(snapshot.output)
        if isinstance(snapshot, monty.FutureSnapshot):
            launches = self._unsent_launches
            self._unsent_launches = []
            return SubagentWait(launched=launches, cancelled=[])
        if isinstance(snapshot, monty.NameLookupSnapshot):
            return snapshot.resume
        if snapshot.is_os_function:
            return snapshot.resume_not_handled
        if snapshot.function_name not in _HOST_FUNCTIONS:
            name_error = NameError(f"name {snapshot.function_name!r} is not defined")
            return partial(snapshot.resume, {"exception": name_error})
        try:
            return self._handle_host_call(snapshot)
        except (TypeError, ValueError, RecursionError) as error:
            return partial(snapshot.resume, {"exception": TypeError(str(error))})

    def _complete_cell(self, last_value: object) -> CellResult:
        try:
            self._output.write("" if last_value is None else str(last_value))
        except ValueError as error:  # `str` rejects an integer of over 4,300 digits.
            self._output.write_line(f"ValueError: {error}")
            return CellResult(self._output.get_text(), raised=True)
        return CellResult(self._output.get_text())

    def _handle_host_call(self, snapshot: Any) -> ReplEvent | _Continuation:
        args = convert_to_json(snapshot.args)
        if snapshot.function_name == "_finish":
            (value,) = args
            return CellResult(self._output.get_text(), finished=True, value=self._resolve_repr(value))
        if snapshot.function_name == "_launch":
            self._unsent_launches.append(SubagentLaunch(snapshot.call_id, *args))
            return partial(snapshot.resume, {"future": ...})
        tool_name, tool_args, tool_kwargs = args
        return ToolCall(str(tool_name), list(tool_args), dict(tool_kwargs))

    def _resolve_repr(self, value: JsonValue) -> JsonValue:
        """Return the source of the function or class whose repr `value` is, and any other value unchanged."""
        if not isinstance(value, str):
            return value
        if _COROUTINE_REPR.fullmatch(value):
            raise TypeError(f"a value has not been awaited: {AWAIT_HINT}")
        match = _DEFINITION_REPR.fullmatch(value)
        if match is None:
            return value
        with contextlib.suppress(SyntaxError, MemoryError):
            cells = [cell for cell in self._cells if cell.completed_lines]
            if program := extract_program(cells, [match[1] or match[2] or ""]):
                return program
        raise TypeError(DEFINITION_HINT)


def _convert_result(result: CallResult) -> dict[str, Any]:
    """Return `result` in the form that a snapshot's `resume` takes."""
    if result.error is not None:
        return {"exception": RuntimeError(result.error)}
    return {"return_value": result.value}
