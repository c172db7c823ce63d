"""The REPL inside a node's process. It is untrusted: the host validates every message and enforces every limit.

A cell can print the names, signatures and docstrings of `ToolError`, `finish`, `launch_subagent` and `call_tool`, and
its tracebacks name the functions that they call. Trained policies read that text, so those names are fixed.
"""

import ast
import asyncio
import builtins
import contextlib
import inspect
import json
import os
import sys
import types
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from orchestrator.sandbox.event_loop import CellLoop
from orchestrator.sandbox.history import CellHistory
from orchestrator.sandbox.importer import PackageFinder
from orchestrator.sandbox.interpreter import seed_generators
from orchestrator.sandbox.output import AWAIT_HINT, BoundedOutput, format_error
from orchestrator.sandbox.reserved import ReservedNames
from orchestrator.sandbox.values import convert_to_json, refuse_value

MAX_MESSAGE_BYTES = 16 << 20
_READ_CHUNK_BYTES = 1 << 16


class ToolError(Exception):
    """The host refused a call."""


class Worker:
    """Runs one node's cells. It is constructed once in the zygote, and each forked process serves with its copy."""

    def __init__(self, channel_fd: int, output_chars: int, packages: Sequence[str], finder: PackageFinder) -> None:
        self._channel_fd = channel_fd
        self._output_chars = output_chars
        self._packages = packages
        self._finder = finder
        self._output = BoundedOutput(output_chars)
        self._child_futures: dict[int, asyncio.Future[Any]] = {}
        """The pending result of each subagent, by launch id."""
        self._unsent_launches: list[dict[str, Any]] = []
        self._launch_coroutines: list[Coroutine[Any, Any, Any]] = []
        """What `launch_subagent` has returned in this cell, to detect a missing `await`."""
        self._last_launch_id = 0
        self._loop = CellLoop(self._wait_for_children)
        self._module = types.ModuleType("__main__")
        self._variables = vars(self._module)
        self._history = CellHistory(self._variables)
        self._variables.update(__builtins__=builtins, asyncio=asyncio, ToolError=ToolError)
        self._loop.install_globally()
        sys.modules["__main__"] = self._module  # doctest, unittest and pickle look up a cell's definitions there.
        sys.stdout = sys.stderr = sys.__stdout__ = sys.__stderr__ = self._output  # type: ignore[misc, assignment]

    def serve_requests(self, package_bytes: int) -> None:
        """Report that the process is confined and ready, then run cells until the host closes the channel."""
        request = self._exchange(kind="done", output="", value={"pid": os.getpid(), "package_bytes": package_bytes})
        seed_generators(request["seed"])
        self._variables["context"] = request["context"]
        functions = {name: self._make_tool(name) for name in request["tools"]}
        functions.update(finish=self.finish, launch_subagent=self.launch_subagent)
        self._reserved_names = ReservedNames(functions, self._variables)
        while True:
            self._output.clear_text()
            sys.stdout = sys.stderr = self._output
            error_message = ""
            if "imports_of" in request:
                self._finder.run_imports(request["imports_of"])
            else:
                error_message = self._run_cell(request["code"])
                self._output.write_line(self._reserved_names.restore_functions())
                self._output.write_line(error_message)
            request = self._exchange(kind="done", output=self._output.get_text(), raised=bool(error_message))

    def finish(self, value: object = None) -> None:
        value = self._convert_value(value)
        self._exchange(kind="done", output=self._output.get_text(), finished=True, value=value)

    def launch_subagent(self, goal: object, context: object = None, inherit: bool = False) -> Coroutine[Any, Any, Any]:
        coroutine = self._run_child(goal, context, bool(inherit))
        coroutine.__qualname__ = "launch_subagent"  # type: ignore[attr-defined]
        self._launch_coroutines.append(coroutine)
        return coroutine

    async def _run_child(self, goal: object, context: object, inherit: bool) -> Any:
        self._last_launch_id += 1
        # The arguments are copied and their size is checked now, so that an invalid one raises in this call,
        # and a later mutation does not reach the child.
        launch = self._convert_value({"id": self._last_launch_id, "goal": goal, "context": context, "inherit": inherit})
        _encode(launch)
        self._unsent_launches.append(launch)
        future = self._loop.create_future()
        self._child_futures[self._last_launch_id] = future
        return _unwrap(await future)

    def _convert_value(self, value: object) -> Any:
        """Return `value` as JSON data. An awaitable becomes its result, and a function or class its source."""

        def convert_other(item: object) -> Any:
            if inspect.isawaitable(item):
                if self._loop.is_running():
                    raise TypeError(f"a value has not been awaited: {AWAIT_HINT}")
                return self._loop.run_until_complete(item)
            return self._history.extract_source(item) if callable(item) else refuse_value(item)

        return convert_to_json(value, convert_other)

    def _make_tool(self, name: str) -> Callable[..., Any]:
        def call_tool(*args: object, **kwargs: object) -> Any:
            json_args, json_kwargs = self._convert_value((args, kwargs))
            return _unwrap(self._exchange(kind="call", name=name, args=json_args, kwargs=json_kwargs))

        return call_tool

    def _wait_for_children(self) -> bool:
        """Block until the host returns subagents' results. Return False at once if no subagent is pending."""
        cancelled_ids = [launch_id for launch_id, future in self._child_futures.items() if future.cancelled()]
        if len(cancelled_ids) == len(self._child_futures):
            return False
        launches = self._unsent_launches
        self._unsent_launches = []
        for launch_id in cancelled_ids:
            del self._child_futures[launch_id]
        reply = self._exchange(kind="wait", launched=launches, cancelled=cancelled_ids)
        for launch_id, result in reply["results"]:
            self._child_futures.pop(launch_id).set_result(result)
        return True

    def _run_cell(self, code: str) -> str:
        """Run one cell, and print the value of its last expression. Return its error message, or "" on success."""
        try:
            filename = self._history.get_next_filename()
            module = ast.parse(code, filename)
            self._reserved_names.rewrite_cell(module, code)
            ends_with_expression = _capture_last_expression(module)
            compiled = compile(module, filename, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
            self._history.add_cell(code)
            coroutine = eval(compiled, self._variables)
            if compiled.co_flags & inspect.CO_COROUTINE:
                self._loop.run_until_complete(coroutine)
            if ends_with_expression and self._variables["_"] is not None:
                print(self._variables["_"], file=self._output)
            if any(inspect.getcoroutinestate(launch) == inspect.CORO_CREATED for launch in self._launch_coroutines):
                self._output.write_line(f"A subagent has not started: {AWAIT_HINT}.")
        except BaseException as error:
            line_number = self._history.record_error(error)
            if isinstance(error, SystemExit) and error.code == 0:
                return ""
            message = format_error(f"{type(error).__name__}: {error}", self._packages, self._output_chars)
            return f"{message} (line {line_number})" if line_number else message
        finally:
            self._cancel_tasks()
        return ""

    def _cancel_tasks(self) -> None:
        """Cancel the tasks and discard the launches that the cell has left, so that none outlives it."""
        if tasks := asyncio.all_tasks(self._loop):
            for task in tasks:
                task.cancel()
            with contextlib.suppress(BaseException):
                self._loop.run_until_complete(asyncio.wait(tasks))
        self._child_futures.clear()
        self._unsent_launches.clear()
        self._launch_coroutines.clear()

    def _exchange(self, **event_fields: object) -> Any:
        """Send a `protocol.ReplEvent`, and return the host's reply. Exit if the host closes the channel."""
        unsent_bytes = memoryview(_encode(event_fields) + b"\n")
        while unsent_bytes:
            written_count = os.write(self._channel_fd, unsent_bytes)
            unsent_bytes = unsent_bytes[written_count:]
        reply = bytearray()
        while not reply.endswith(b"\n"):
            chunk = os.read(self._channel_fd, _READ_CHUNK_BYTES)
            if not chunk:
                os._exit(0)
            reply += chunk
        return json.loads(reply)


def _capture_last_expression(module: ast.Module) -> bool:
    """Rewrite a final expression statement to assign its value to `_`. Return whether there is one."""
    if not module.body:
        return False
    statement = module.body[-1]
    if not isinstance(statement, ast.Expr):
        return False
    target = ast.copy_location(ast.Name("_", ast.Store()), statement)
    module.body[-1] = ast.copy_location(ast.Assign([target], statement.value), statement)
    return True


def _encode(value: object) -> bytes:
    """Return `value` as JSON in UTF-8. Raise `ValueError` if it is too large for one message."""
    data = json.dumps(value, ensure_ascii=False).encode(errors="replace")
    if len(data) >= MAX_MESSAGE_BYTES:
        raise ValueError(f"a value sent out of the REPL must be under {MAX_MESSAGE_BYTES >> 20} MiB")
    return data


def _unwrap(result: dict[str, Any]) -> Any:
    """Return the value of a serialized `protocol.CallResult`, or raise its error."""
    if result["error"] is not None:
        raise ToolError(result["error"])
    return result["value"]
