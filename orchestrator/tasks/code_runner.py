"""Runs a submission against a task's tests in confined processes. The host only relays text and compares outputs."""

import asyncio
import base64
import contextlib
import functools
import marshal
import os
import weakref
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path

from orchestrator.config import Limits, SandboxConfig
from orchestrator.errors import UsageError
from orchestrator.sandbox.factory import open_sandbox
from orchestrator.sandbox.packages import check_installed, locate_packages
from orchestrator.sandbox.protocol import CallResult, CellResult, Repl, ReplCrashError, ReplEvent, ToolCall
from orchestrator.sandbox.timing import TimeLimit
from orchestrator.tasks.code_cases import CaseProblem, compare_output, compare_result, has_real_outputs
from orchestrator.tasks.code_suites import SuiteProblem
from orchestrator.types import JsonValue

type Problem = SuiteProblem | CaseProblem

_MEMORY_LIMIT_MB = 2048
_CASE_MODULES = ("harness_candidate",)
_SUITE_MODULES = (*_CASE_MODULES, "harness_values", "harness_proxies", "harness_suites", "harness")
"""Each module follows those that it imports. The last is the entry point, which a cell knows as `harness`."""
_LOAD_MODULES_CODE = """
import base64, marshal, sys, types
for name, code in context.pop("modules"):
    harness = sys.modules[name] = types.ModuleType(name)
    exec(marshal.loads(base64.b64decode(code)), vars(harness))
"""


@functools.cache
def _compile_module(name: str) -> tuple[str, str]:
    """Return the full name and the bytecode, in base64, of a harness module.

    A confined process cannot read this package, and would take longer to compile it than to run most tests.
    """
    code = compile(Path(__file__).with_name(f"{name}.py").read_text("utf-8"), name, "exec", optimize=0)
    return f"{__package__}.{name}", base64.b64encode(marshal.dumps(code)).decode()


class CodeRunner:
    def __init__(self, suite_seconds: float, case_seconds: float, packages: Sequence[str]) -> None:
        self._suite_seconds = suite_seconds
        self._case_seconds = case_seconds
        check_installed(packages, setting="tasks.options.packages")
        try:
            limits = Limits(cell_memory_mb=_MEMORY_LIMIT_MB)
            self._sandbox = open_sandbox(SandboxConfig(), limits, unchecked_packages=("numpy", "pytest", *packages))
        except UsageError as error:
            raise UsageError("tasks.family=code runs tests in CPython, which this machine cannot confine") from error
        self.importable_packages = {*self._sandbox.packages, *locate_packages(self._sandbox.packages).modules}
        weakref.finalize(self, self._sandbox.close)
        # With one thread per core, a submission's time limit starts only when a core is available.
        self._executor = ThreadPoolExecutor(os.process_cpu_count())

    def submit_solution(self, problem: Problem, sources: Sequence[str]) -> Future[bool]:
        """Return a future for whether `sources`, run in order, pass every test of `problem`."""
        return self._executor.submit(lambda: asyncio.run(self._run_tests(problem, list(sources))))

    async def _run_tests(self, problem: Problem, sources: list[str]) -> bool:
        with contextlib.suppress(ReplCrashError, TimeoutError):
            if isinstance(problem, SuiteProblem):
                return await self._run_suite(problem, sources)
            if problem.function_name is None:
                return await self._run_program_cases(problem, sources)
            return await self._run_call_cases(problem, sources)
        return False

    async def _open_repl(
        self, stack: contextlib.ExitStack, modules: Sequence[str], arguments: JsonValue, sources: Sequence[str]
    ) -> Repl:
        """Start a process whose `context` holds `arguments`. If `sources` import a package, it has them loaded."""
        context = {"modules": list(map(_compile_module, modules)), "arguments": arguments}
        import_lines = "\n".join(line.strip() for source in sources for line in source.split("\n") if "import" in line)
        repl = await self._sandbox.open_repl(tools=["relay"], context=context, seed=0, first_cell=import_lines)
        return stack.enter_context(contextlib.closing(repl))

    async def _run_suite(self, problem: SuiteProblem, sources: list[str]) -> bool:
        """Relay messages between the candidate's process and the tests' process, until the latter gives its verdict."""
        time_limit = TimeLimit(self._suite_seconds)
        test_sources = [problem.stub, problem.tests, "import pytest" if problem.defines_tests else ""]
        with contextlib.ExitStack() as stack:
            arguments: list[JsonValue] = [problem.stub, sources, problem.target_classes, problem.helper_classes]
            candidate = await self._open_repl(stack, _SUITE_MODULES, arguments, [problem.stub, *sources])
            first_message = _get_message(await _call_harness(candidate, "serve_tests(relay, {})", time_limit))
            if first_message is None:
                return False
            arguments = [_serialize_problem(problem), first_message]
            tester = await self._open_repl(stack, _SUITE_MODULES, arguments, test_sources)
            tester_event = await _call_harness(tester, "run_tests(relay, {})", time_limit)
            while (request := _get_message(tester_event)) is not None:
                reply = _get_message(await _resume_harness(candidate, request, time_limit))
                if reply is None:
                    return False
                tester_event = await _resume_harness(tester, reply, time_limit)
            return isinstance(tester_event, CellResult) and tester_event.value is True

    async def _run_program_cases(self, problem: CaseProblem, sources: list[str]) -> bool:
        """Run each case in a new process, as an online judge does."""
        cases = problem.list_cases()
        is_real_valued = has_real_outputs(cases)
        for case in cases:
            with contextlib.ExitStack() as stack:
                repl = await self._open_repl(stack, _CASE_MODULES, [sources, case.input], sources)
                event = await _call_harness(repl, "run_program({})", TimeLimit(self._case_seconds))
            output = event.value if isinstance(event, CellResult) else None
            if not (isinstance(output, str) and compare_output(output, case.expected, is_real_valued)):
                return False
        return True

    async def _run_call_cases(self, problem: CaseProblem, sources: list[str]) -> bool:
        with contextlib.ExitStack() as stack:
            repl = await self._open_repl(stack, _CASE_MODULES, [problem.stub, sources, problem.function_name], sources)
            event = await _call_harness(repl, "serve_calls(relay, {})", TimeLimit(self._case_seconds))
            if not isinstance(event, ToolCall):
                return False
            for case in problem.list_cases():
                event = await _resume_harness(repl, case.input, TimeLimit(self._case_seconds))
                if not (isinstance(event, ToolCall) and compare_result(event.args, [case.expected])):
                    return False
        return True


async def _call_harness(repl: Repl, call_template: str, time_limit: TimeLimit) -> ReplEvent:
    """Load the harness in `repl`, and run `call_template` with the REPL's arguments in place of its `{}`."""
    call = call_template.format("*context['arguments']")
    cell = f"{_LOAD_MODULES_CODE}finish(harness.{call})"
    return await time_limit.run_until_event(repl, partial(repl.run_cell, cell))


async def _resume_harness(repl: Repl, value: JsonValue, time_limit: TimeLimit) -> ReplEvent:
    """Make the pending call of `relay` in `repl` return `value`."""
    return await time_limit.run_until_event(repl, partial(repl.send_tool_result, CallResult(value)))


def _serialize_problem(problem: SuiteProblem) -> dict[str, JsonValue]:
    """Return the fields that `harness.run_tests` reads."""
    return {
        "stub": problem.stub,
        "names": problem.names,
        "target_classes": problem.target_classes,
        "helper_classes": problem.helper_classes,
        "solution_modules": problem.solution_modules,
        "tests": problem.tests,
        "defines_tests": problem.defines_tests,
        "solution": problem.solution,
    }


def _get_message(event: ReplEvent) -> str | None:
    """Return the text that a process passed to `relay`, or None if it did anything else."""
    if isinstance(event, ToolCall) and len(event.args) == 1 and isinstance(event.args[0], str):
        return event.args[0]
    return None
