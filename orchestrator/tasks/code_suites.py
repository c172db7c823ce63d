"""Code tasks whose tests are code: assertions, a `check` function, or tests for pytest or unittest."""

import functools
import re
import sys
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator

from orchestrator.sandbox.packages import is_installed
from orchestrator.tasks.columns import QUESTION_COLUMNS, Level, Row, Text, build_column_field, parse_nested
from orchestrator.types import Task

_FUNCTION = re.compile(r"^def (\w+)", re.MULTILINE)
_CLASS = re.compile(r"^class (\w+)", re.MULTILINE)
_DEFINITION = re.compile(r"^(?:async def|def|class) (\w+)", re.MULTILINE)
_TEST_DEFINITION = re.compile(r"^(?:async )?def test|^class (?:Test|\w+\(.*Test)", re.MULTILINE)
_IDENTIFIER = re.compile(r"[^\W\d]\w*")
_ASSERTION = re.compile(r"\bassert(?![a-z])|\braises?\b|\.fail\(")
_IMPORT = re.compile(r"^[ \t]*(?:from ([\w.]+) )?import (\([^)]*\)|[^\n#;]*)", re.MULTILINE)
_NOT_NONE_LITERAL = r"(?:True|False|[-\d\[{'\"]|\([-\d\['\"])"
_STRICT_ASSERTION = re.compile(
    rf"(?:assert (\w+)\(.*\) *(?:==|is) *{_NOT_NONE_LITERAL}|self\.assertEqual\((\w+)\(.*\), *{_NOT_NONE_LITERAL})"
)
_UNCONDITIONAL_BLOCK = re.compile(
    r"def check\(candidate\):|def test\w*\((self)?\):|class \w+\((unittest\.)?TestCase\):"
)
_CONTROL_FLOW = re.compile(r"\b(?:or|not|if|return|skip\w*|xfail|expectedFailure|exit)\b")


def _join_lines(value: Any) -> Any:
    lines = parse_nested(value)
    return "\n".join(map(str, lines)) if isinstance(lines, list) else value


_Source = Annotated[str, BeforeValidator(_join_lines)]


class _SuiteRow(BaseModel):
    question: str = build_column_field(*QUESTION_COLUMNS)
    tests: _Source = build_column_field("tests", "test", "test_list", "test_cases")
    test_list: _Source = ""
    imports: _Source = build_column_field("test_imports", "test_setup_code", default="")
    entry_point: Text | None = None
    answer: str | None = build_column_field("answer", "canonical_solution", "code", "solution", default=None)
    level: Level = "all"


@dataclass(frozen=True)
class SuiteProblem:
    stub: str
    """The question, where it is code: imports, helpers and the head of the function."""
    names: list[str]
    """The names that the candidate must define."""
    target_classes: list[str]
    """Those of `names` that are classes."""
    helper_classes: list[str]
    """Classes that the task itself defines, such as a `ListNode`."""
    solution_modules: list[str]
    """The names under which the tests import the solution."""
    test_packages: list[str]
    """The packages that the tests import at their top level."""
    tests: str
    defines_tests: bool
    """Whether `tests` has functions or classes for pytest to collect."""
    solution: str | None
    rejects_empty_solution: bool
    """Whether static analysis shows that the tests fail an empty solution. False means unknown."""


def parse_suite_row(task_id: str, row: Row) -> Task:
    fields = _SuiteRow.model_validate(row)
    tests = fields.tests
    question = fields.question
    solution = fields.answer or ""
    if not _ASSERTION.search(tests):
        raise ValueError("its tests assert nothing")
    functions = [fields.entry_point] if fields.entry_point else _FUNCTION.findall(solution or question)
    candidates = list(dict.fromkeys(functions or _DEFINITION.findall(solution) or _DEFINITION.findall(question)))
    if "check" in _FUNCTION.findall(tests) and not re.search(r"^check\(", tests, re.MULTILINE) and candidates:
        tests += f"\ncheck({candidates[-1]})"
    test_source = f"{fields.imports}\n{tests}"
    test_identifiers = set(_IDENTIFIER.findall(test_source))
    imports = _find_imports(test_source)
    local_imports = {module: used_names for module, used_names in imports.items() if not _is_package(module)}
    names = _find_target_names(candidates, solution or question, test_identifiers, local_imports)
    stub_definitions = _DEFINITION.findall(question)
    stub = question if set(names) & set(stub_definitions) else ""
    tested_functions = [name for name in dict.fromkeys(functions) if re.search(rf"\b{re.escape(name)}\b", tests)]
    goal = _build_goal(fields, tests, tested_functions, names)

    # Any other definition of the reference is a helper of the task, unless the question asks for it.
    for name in _DEFINITION.findall(solution):
        is_undeclared = name not in names and name not in stub_definitions
        if is_undeclared and name in test_identifiers and re.search(rf"\b{name}\b", question):
            names.append(name)
    known_names = {"*", *names, *stub_definitions, *_DEFINITION.findall(solution)}
    solution_modules = [
        module for module, used_names in local_imports.items() if not used_names or known_names & set(used_names)
    ]
    unconditional_imports = [name for name in imports if re.search(rf"(?m)^(from|import) {re.escape(name)}\b", tests)]
    classes = _CLASS.findall(f"{question}\n{solution}\n{test_source}")
    if solution or stub:
        target_classes = [name for name in names if name in classes]
    else:
        target_classes = [name for name in names if name[0].isupper()]
    helper_classes = [name for name in classes if name not in names and name in test_identifiers and "Test" not in name]
    problem = SuiteProblem(
        stub=stub,
        names=names,
        target_classes=target_classes,
        helper_classes=helper_classes,
        solution_modules=solution_modules,
        test_packages=[module.partition(".")[0] for module in unconditional_imports if module not in solution_modules],
        tests=test_source,
        defines_tests=_TEST_DEFINITION.search(tests) is not None,
        solution=fields.answer,
        rejects_empty_solution=_has_strict_assertion(tests, names),
    )
    return Task(task_id, "code", fields.level, goal, problem)


def _find_target_names(
    candidates: list[str], definitions: str, test_identifiers: set[str], local_imports: dict[str, list[str]]
) -> list[str]:
    """Return the `candidates` that the tests use, else the names in `definitions` that they use, else their imports."""
    # An entry point can be an expression, as in `Solution().solve`.
    root_names = [name for candidate in candidates for name in _IDENTIFIER.findall(candidate)[:1]]
    if names := [name for name in root_names if name in test_identifiers]:
        return names
    if names := [name for name in _DEFINITION.findall(definitions) if name in test_identifiers]:
        return names
    imported_names = [name for used_names in local_imports.values() for name in used_names if name != "*"]
    if not imported_names:
        raise ValueError("cannot determine which function its tests call; add a column entry_point")
    return list(dict.fromkeys(imported_names))


def _build_goal(fields: _SuiteRow, tests: str, tested_functions: list[str], names: list[str]) -> str:
    """Return the task's prompt. It determines the task's digest, so a change to it changes the held-out split."""
    if not set(tested_functions or names).isdisjoint(_FUNCTION.findall(fields.question)):
        return f"Complete this function:\n{fields.question}"
    examples = [line for line in (fields.test_list or tests).splitlines() if line.startswith("assert")]
    if len(examples) > 1 and tested_functions:
        return f"{fields.question}\nIt must pass: {examples[0]}"
    return f"{fields.question}\nDefine {', '.join(tested_functions or names)}."


def _find_imports(tests: str) -> dict[str, list[str]]:
    """Return the modules outside the standard library that `tests` import, with the names that they use of each."""
    imports: dict[str, list[str]] = {}
    if "import" not in tests:
        return imports
    for from_module, clauses in _IMPORT.findall(tests):
        for clause in clauses.strip("()").split(","):
            tokens = clause.split()  # A name, optionally followed by `as alias`.
            if not tokens:
                continue
            module = from_module or tokens[0]
            if module.partition(".")[0] not in sys.stdlib_module_names:
                used_names = tokens[:1] if from_module else re.findall(rf"\b{re.escape(tokens[-1])}\.(\w+)", tests)
                imports.setdefault(module, []).extend(used_names)
    return imports


@functools.lru_cache(1024)
def _is_package(module: str) -> bool:
    """Return whether `module` is installed. A solution.py or main.py in the working directory does not count."""
    return module not in ("solution", "main") and is_installed(module.partition(".")[0])


def _has_strict_assertion(tests: str, names: list[str]) -> bool:
    """Return whether an assertion that always runs compares a call of the candidate with a literal that is not None.

    This decides most rows without starting a process. A false negative only costs a run with an empty solution.
    """
    blocks: list[tuple[int, str]] = []  # The indentation and the first line of each enclosing block.
    for line in tests.split("\n"):
        statement = line.strip()
        if not statement or statement.startswith("#"):
            continue
        if _CONTROL_FLOW.search(statement) and not statement.startswith(("assert", "self.assert")):
            return False
        indentation = len(line) - len(line.lstrip())
        blocks = [block for block in blocks if block[0] < indentation]
        match = _STRICT_ASSERTION.match(statement)
        is_strict = match and (match[1] or match[2]) in (*names, "candidate") and not _CONTROL_FLOW.search(statement)
        if is_strict and all(_UNCONDITIONAL_BLOCK.match(head) for _, head in blocks):
            return True
        blocks.append((indentation, statement))
    return False
