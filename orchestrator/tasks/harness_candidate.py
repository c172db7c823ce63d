"""The candidate's process in a code test. This never runs in the host, and nothing here is trusted.

It is given the submitted source and the inputs of calls. It never holds a test or an expected output.
"""

import ast
import atexit
import builtins
import contextlib
import io
import os
import re
import resource
import sys
import threading
import types
from collections.abc import Callable, Sequence
from typing import Any

_FENCED_CODE = re.compile(r"```\w*\r?\n(.*?)```", re.DOTALL)
_JUDGE_MODULES = ("typing", "math", "collections", "itertools", "functools", "heapq", "bisect", "string")
"""LeetCode and the graders of APPS and LiveCodeBench import the contents of these for a solution."""
_JUDGE_RECURSION_LIMIT = 50_000


def load_solution(module: types.ModuleType, stub: str, sources: Sequence[str]) -> None:
    """Run `sources` in `module`. An indented source is the body of `stub`; any other runs after the stub."""
    sys.modules[module.__name__] = module
    sources = [_remove_fence(source, stub) for source in sources]
    if stub and sources[0].lstrip("\r\n")[:1].isspace():
        sources[0] = f"{stub}\n{sources[0]}"
    else:
        run_stub(stub, vars(module))
    for source in sources:
        exec(compile(source, "<solution>", "exec"), vars(module))


def run_stub(stub: str, namespace: dict[str, Any]) -> None:
    """Define the imports and helpers of `stub`, whose last definition may have no body. Prose defines nothing."""
    last_line = stub.rstrip().rpartition("\n")[2]
    indentation = last_line[: len(last_line) - len(last_line.lstrip())]
    for source in (stub, f"{stub}\n{indentation}    pass"):
        if _is_python(source):
            exec(source, namespace)
            return


def _is_python(source: str) -> bool:
    try:
        ast.parse(source)
    except SyntaxError:
        return False
    return True


def _remove_fence(source: str, stub: str) -> str:
    fenced = _FENCED_CODE.search(source)
    return source if not fenced or _is_python(source) or _is_python(f"{stub}\n{source}") else fenced[1]


def _create_judge_module(name: str) -> types.ModuleType:
    module = types.ModuleType(name)
    for library in map(__import__, _JUDGE_MODULES):
        names = getattr(library, "__all__", dir(library))
        vars(module).update({name: getattr(library, name) for name in names if name in vars(library)})
    for name in [name for name in vars(module) if hasattr(builtins, name) and not name.startswith("__")]:
        delattr(module, name)  # `math.pow` would shadow the built-in.
    for library_name in (*_JUDGE_MODULES, "sys", "re", "random", "operator", "copy"):
        setattr(module, library_name, __import__(library_name))
    module.__name__ = name
    sys.setrecursionlimit(_JUDGE_RECURSION_LIMIT)
    return module


def serve_calls(relay: Callable[..., Any], stub: str, sources: list[str], function_name: str) -> None:
    """Call the function, or the method of `Solution`, with each list of arguments that the host sends."""
    module = _create_judge_module("solution")
    sources = [f"{stub.rstrip()}\n{source}" if source[:1].isspace() and stub else source for source in sources]
    load_solution(module, stub="", sources=sources)
    arguments = relay()
    while True:
        owner = module.Solution() if hasattr(getattr(module, "Solution", None), function_name) else module
        arguments = relay(getattr(owner, function_name)(*map(_restore_integer_keys, arguments)))


def _restore_integer_keys(value: Any) -> Any:
    """Convert a dict's keys back to integers if all look like integers, because JSON keys are always strings."""
    if isinstance(value, dict) and all(re.fullmatch(r"0|-?[1-9]\d*", key) for key in value):
        return {int(key): item for key, item in value.items()}
    return value


class _Stream(io.BytesIO):
    """A standard stream in memory."""

    def __init__(self, descriptor: int, data: bytes = b"") -> None:
        super().__init__(data)
        self._descriptor = descriptor

    def fileno(self) -> int:
        return self._descriptor

    def close(self) -> None:
        """Do nothing, because the contents are read after the program has closed the stream."""


class _TextStream(io.TextIOWrapper):
    mode = "r"


def run_program(sources: list[str], input_text: str) -> str:
    """Run a script on `input_text`, and return what it prints. If it only defines functions, call its entry point."""
    stdin = _Stream(0, input_text.encode(errors="replace"))
    stdout = _Stream(1)
    text_stdout = _redirect_streams(stdin, stdout)
    # Contest programs start a thread, or raise a resource limit, only to get a deeper stack.
    threading.Thread.start = threading.Thread.run  # type: ignore[method-assign]
    threading.Thread.join = resource.setrlimit = lambda *_, **__: None  # type: ignore[assignment]
    module = _create_judge_module("__main__")
    try:
        load_solution(module, stub="", sources=sources)
        text_stdout.flush()
        has_used_streams = stdin.tell() > 0 or stdout.tell() > 0
        if not has_used_streams and (entry_point := _find_entry_point(module)):
            entry_point()
    except SystemExit as error:
        if error.code:
            raise
    atexit._run_exitfuncs()
    for stream in (sys.stdout, text_stdout):
        with contextlib.suppress(ValueError):  # The program has detached it.
            stream.flush()
    return stdout.getvalue().decode(errors="replace")


def _find_entry_point(module: types.ModuleType) -> Callable[[], Any] | None:
    """Return `main`, or else the last function without parameters that no other function calls."""
    functions = [
        value
        for value in vars(module).values()
        if isinstance(value, types.FunctionType) and value.__code__.co_filename == "<solution>"
    ]
    called_names = {name for function in functions for name in function.__code__.co_names}
    entry_points = [
        function
        for function in functions
        if function.__name__ not in called_names and not function.__code__.co_argcount
    ]
    return getattr(module, "main", entry_points[-1] if entry_points else None)


def _redirect_streams(stdin: _Stream, stdout: _Stream) -> io.TextIOWrapper:
    """Serve `sys`, `open` and `os` from memory, because a confined process cannot create a pipe or a file."""
    streams = {0: stdin, "/dev/stdin": stdin, 1: stdout, "/dev/stdout": stdout}
    text_stdout = _TextStream(stdout, "utf-8")
    text_stdout.mode = "w"
    sys.stdin = sys.__stdin__ = _TextStream(stdin, "utf-8")  # type: ignore[misc]
    sys.stdout = sys.__stdout__ = text_stdout  # type: ignore[misc]
    real_open = open
    real_read = os.read
    real_write = os.write
    real_fstat = os.fstat

    def open_stream(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if file not in streams:
            return real_open(file, mode, *args, **kwargs)
        return streams[file] if "b" in mode else _TextStream(streams[file], "utf-8", write_through=True)

    builtins.open = io.open = open_stream
    stdin_status = os.stat_result((0, 0, 0, 0, 0, 0, len(stdin.getvalue()), 0, 0, 0))
    os.read = lambda fd, size: stdin.read(size) if fd == 0 else real_read(fd, size)
    os.write = lambda fd, data: stdout.write(data) if fd == 1 else real_write(fd, data)
    os.fstat = lambda fd: stdin_status if fd == 0 else real_fstat(fd)
    return text_stdout
