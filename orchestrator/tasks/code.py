"""The `code` family: HumanEval, MBPP, EvalPlus, APPS, LiveCodeBench and files like them.

A node finishes with source text. No answer is rewarded on a task whose tests pass an empty solution.
"""

import asyncio
import hashlib
from concurrent.futures import Future
from functools import partial

from pydantic import BaseModel

from orchestrator.config import PositiveFloat, SourceConfig
from orchestrator.tasks.code_cases import has_cases, parse_case_row
from orchestrator.tasks.code_runner import CodeRunner, Problem
from orchestrator.tasks.code_suites import SuiteProblem, parse_suite_row
from orchestrator.tasks.columns import Row
from orchestrator.tasks.files import has_rows, load_split
from orchestrator.tasks.options import parse_options
from orchestrator.tasks.protocol import Answer, Family, Question
from orchestrator.types import JsonValue, Task

_MAX_RUNS_AT_LOAD = 500
"""The number of rows that are run with an empty solution at load time. Others are run when an answer first passes."""


class _Options(BaseModel):
    seconds: PositiveFloat = 20.0
    case_seconds: PositiveFloat = 6.0
    packages: list[str] = []


def parse_code_row(task_id: str, row: Row) -> Task:
    return parse_case_row(task_id, row) if has_cases(row) else parse_suite_row(task_id, row)


class Code(Family):
    name = "code"
    tool_guide = "Define the function or class, and pass it to finish without calling it."

    def __init__(self, config: SourceConfig, seed: int) -> None:
        options = parse_options(config, _Options)
        if has_rows(config):
            self._runner = CodeRunner(
                suite_seconds=options.seconds, case_seconds=options.case_seconds, packages=options.packages
            )
        self._passes_empty_solution: dict[bytes, bool] = {}
        """The results of the runs with an empty solution, by `_hash_problem`."""
        self.train, self.heldout = load_split(config, self._parse_and_check)

    def _parse_and_check(self, task_id: str, row: Row) -> Task:
        task = parse_code_row(task_id, row)
        if isinstance(task.data, SuiteProblem):
            self._check_suite(task.data)
        return task

    def _check_suite(self, problem: SuiteProblem) -> None:
        """Raise `ValueError` if the tests import an unavailable package, or are found to pass an empty solution."""
        for name in problem.test_packages:
            if name not in self._runner.importable_packages:
                raise ValueError(f"its tests import {name}; install it and add it to tasks.options.packages")
        if problem.rejects_empty_solution:
            return
        key = _hash_problem(problem)
        if key not in self._passes_empty_solution and len(self._passes_empty_solution) < _MAX_RUNS_AT_LOAD:
            self._passes_empty_solution[key] = self._submit_empty_solution(problem).result()
        if self._passes_empty_solution.get(key):
            raise ValueError("its tests pass an empty solution")

    def _submit_empty_solution(self, problem: SuiteProblem) -> Future[bool]:
        return self._runner.submit_solution(problem, [_build_constant_solution(problem, result=None)])

    def start(self, task: Task) -> Question:
        return Question(task.goal, partial(self.score, task.data))

    async def score(self, problem: Problem, value: JsonValue) -> float:
        """Return 1 if `value` passes every test. It is source text, or a list of texts as `finish([f, g])` gives."""
        sources = value if isinstance(value, list) else [value]
        if not (sources and all(isinstance(source, str) and source.strip() for source in sources)):
            return 0.0
        if not await asyncio.wrap_future(self._runner.submit_solution(problem, sources)):
            return 0.0
        if not isinstance(problem, SuiteProblem) or problem.rejects_empty_solution:
            return 1.0
        key = _hash_problem(problem)
        if key not in self._passes_empty_solution:
            self._passes_empty_solution[key] = await asyncio.wrap_future(self._submit_empty_solution(problem))
        return 0.0 if self._passes_empty_solution[key] else 1.0

    def reference(self, task: Task) -> Answer | None:
        return Answer(task.data.solution) if task.data.solution else None

    def solution(self, task: Task) -> str | None:
        stub = task.data.stub if isinstance(task.data, SuiteProblem) else ""
        return task.data.solution and f"```python\n{stub}{task.data.solution}\n```"

    def answer_in(self, reply: str) -> JsonValue:
        return reply.removeprefix("Answer: ")

    def wrong(self, task: Task) -> Answer:
        if isinstance(task.data, SuiteProblem):
            return Answer(_build_constant_solution(task.data, result="wrong"))
        if task.data.function_name is None:
            return Answer("print('wrong')")
        return Answer(f"def {task.data.function_name}(*args):\n    return 'wrong'\n")


def _hash_problem(problem: SuiteProblem) -> bytes:
    return hashlib.blake2b(ascii(problem).encode(), digest_size=16).digest()


def _build_constant_solution(problem: SuiteProblem, result: str | None) -> str:
    """Return a solution whose every function and method only returns `result`."""
    function = f"lambda *args, **kwargs: {result!r}"
    class_body = f"    def __init__(self, *args, **kwargs): pass\n    def __getattr__(self, name): return {function}\n"
    return "".join(
        f"class {name}:\n{class_body}" if name in problem.target_classes else f"{name} = {function}\n"
        for name in problem.names
    )
