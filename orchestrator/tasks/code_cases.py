"""Code tasks whose tests are pairs of an input and an output, as APPS and LiveCodeBench publish them."""

import base64
import binascii
import json
import pickletools
import re
import zlib
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from pydantic import BaseModel

from orchestrator.tasks.columns import QUESTION_COLUMNS, Level, Row, build_column_field, parse_nested
from orchestrator.types import JsonValue, Task

_CASE_COLUMNS = ("tests", "test", "input_output", "public_test_cases", "private_test_cases", "test_cases")
_TEST_COLUMNS = ("tests", "test", "test_list", "input_output", "public_test_cases", "private_test_cases", "test_cases")
"""The first of these that a row has decides whether its tests are cases or code."""
_JSON_CASES = re.compile(r"\s*(\[\s*)?\{\s*[\"']")
_PICKLED_TEXT_HEADER = re.compile(rb"\x80[\x02-\x05](\x95.{8})?[\x8c\x8dX]", re.DOTALL)
_MAX_CASE_BYTES = 1 << 30
_NUMBER = re.compile(r"[-+]?(\d{1,400}\.?\d{0,400}|\.\d{1,400})([eE][-+]?\d{1,3})?")
_REAL_NUMBER = re.compile(r"(?<!\S)-?\d+\.\d+(?!\S)")
_ROUNDED_DIGITS = 6
"""An expected number with this many decimals is taken as rounded, and is compared to 1e-6."""
_PROGRAM_INSTRUCTION = (
    "Define a function main() that reads the input from standard input and prints the output, "
    "then call finish(main). To try it, set sys.stdin = io.StringIO(text) first."
)


@dataclass(frozen=True)
class Case:
    input: JsonValue
    """The text of standard input, or the list of a call's arguments."""
    expected: JsonValue


@dataclass(frozen=True)
class CaseProblem:
    stub: str
    function_name: str | None
    """None for a program that reads standard input."""
    cases: list[Case]
    compressed_cases: str
    """LiveCodeBench's private tests. They take gigabytes in all, so they are decoded for each answer."""
    solution: str | None

    def list_cases(self) -> list[Case]:
        if not self.compressed_cases:
            return self.cases
        return self.cases + _read_cases(json.loads(_decompress_text(self.compressed_cases)), self.function_name)


class _CaseRow(BaseModel):
    question: str = build_column_field(*QUESTION_COLUMNS, "question_content")
    starter_code: str = ""
    function_name: str | None = build_column_field("fn_name", "func_name", "entry_point", default=None)
    answer: str | None = build_column_field("answer", "canonical_solution", "code", "solution", default=None)
    level: Level = "all"


def has_cases(row: Row) -> bool:
    """Return whether the row's tests are input and output pairs rather than code."""
    name = next((name for name in _TEST_COLUMNS if name in row), "")
    value = row.get(name)
    if name in ("input_output", "public_test_cases", "private_test_cases"):
        return True
    if isinstance(value, str):
        return _JSON_CASES.match(value) is not None
    first_case = value[0] if isinstance(value, list) and value else value
    return isinstance(first_case, dict)


def parse_case_row(task_id: str, row: Row) -> Task:
    fields = _CaseRow.model_validate(row)
    columns = {name: row[name] for name in _CASE_COLUMNS if name in row}
    private_cases = columns.get("private_test_cases")
    compressed_cases = ""
    if isinstance(private_cases, str) and not private_cases.lstrip().startswith("["):
        compressed_cases = columns.pop("private_test_cases")
        _check_compressed_header(compressed_cases)
    tables = [parse_nested(value) for value in columns.values()]
    metadata = parse_nested(row.get("metadata"))
    function_name = fields.function_name or _find_function_name([*tables, metadata])
    cases = [case for table in tables for case in _read_cases(table, function_name, fields.starter_code)]
    solutions = parse_nested(row.get("solutions"))
    first_solution = str(solutions[0]) if isinstance(solutions, list) and solutions else None
    problem = CaseProblem(
        stub=fields.starter_code,
        function_name=function_name,
        cases=cases,
        compressed_cases=compressed_cases,
        solution=fields.answer or first_solution,
    )
    if not any(map(_expects_output, cases)) and not any(map(_expects_output, problem.list_cases())):
        raise ValueError("its tests pass an empty solution: no test expects an output")
    return Task(task_id, "code", fields.level, _build_goal(fields.question, problem), problem)


def _find_function_name(tables: list[Any]) -> str | None:
    for table in tables:
        if isinstance(table, dict) and (name := table.get("fn_name") or table.get("func_name")):
            return str(name)
    return None


def _build_goal(question: str, problem: CaseProblem) -> str:
    if problem.function_name is None:
        return "\n\n".join(filter(None, [question.strip(), problem.stub.strip(), _PROGRAM_INSTRUCTION]))
    name = "Solution" if re.search(r"^class Solution\b", problem.stub, re.MULTILINE) else problem.function_name
    starter = f"\n{problem.stub.rstrip()}" if problem.stub.strip() else ""
    return f"{question.strip()}\n\nDefine {name}, then call finish({name}).{starter}"


def _expects_output(case: Case) -> bool:
    return bool(case.expected.strip()) if isinstance(case.input, str) else case.expected is not None


def _read_cases(table: Any, function_name: str | None, stub: str = "") -> list[Case]:
    """Parse `table`, which has the lists `inputs` and `outputs`, or is a list of objects with `input` and `output`."""
    match table:
        case {"inputs": list(inputs), "outputs": list(outputs)} if len(inputs) == len(outputs):
            pass
        case list() if all(isinstance(case, dict) and {"input", "output"} <= case.keys() for case in table):
            if function_name is None and any(case.get("testtype") == "functional" for case in table):
                raise ValueError("its tests call a function, but metadata has no func_name")
            inputs = [case["input"] for case in table]
            outputs = [case["output"] for case in table]
        case _:
            raise ValueError("its test cases are not JSON with an output for each input")
    pairs = zip(inputs, outputs, strict=True)
    if function_name is None:
        return [Case(_join_lines(text), _join_lines(expected)) for text, expected in pairs]
    if all(isinstance(text, str) for text in (*inputs, *outputs)):
        # LiveCodeBench has one line of JSON for each argument.
        return [Case(list(map(json.loads, text.strip().split("\n"))), json.loads(output)) for text, output in pairs]
    if not all(isinstance(arguments, list) for arguments in inputs):
        raise ValueError(f"an input of {function_name} is not a list of arguments")
    # APPS wraps every output of some tasks in a list.
    is_wrapped = all(isinstance(output, list) and len(output) == 1 for output in outputs)
    if is_wrapped and not re.search(r"->\s*['\"]?[lL]ist", stub):
        return [Case(arguments, output[0]) for arguments, output in pairs]
    return [Case(arguments, output) for arguments, output in pairs]


def _join_lines(value: Any) -> str:
    return "".join(f"{line}\n" for line in value) if isinstance(value, list) else str(value)


def _decompress_prefix(encoded: str, byte_limit: int) -> bytes:
    try:
        return zlib.decompressobj().decompress(base64.b64decode(encoded), byte_limit)
    except (zlib.error, binascii.Error) as error:
        raise ValueError(f"private_test_cases is neither JSON nor zlib data in base64: {error}") from error


def _check_compressed_header(encoded: str) -> None:
    if not _PICKLED_TEXT_HEADER.match(_decompress_prefix(encoded[:1024], 16)):
        raise ValueError("private_test_cases holds a pickle of something other than text")


def _decompress_text(encoded: str) -> str:
    """Return the string in a compressed pickle. It is read from the opcodes, so nothing is unpickled."""
    for _, argument, _ in pickletools.genops(_decompress_prefix(encoded, _MAX_CASE_BYTES)):
        if isinstance(argument, str):
            return argument
    raise ValueError("private_test_cases holds no text")


def has_real_outputs(cases: list[Case]) -> bool:
    return any(_REAL_NUMBER.search(case.expected) for case in cases if "." in case.expected)


def compare_output(actual: str, expected: str, is_real_valued: bool) -> bool:
    """Compare line by line, ignoring blank lines and spacing. If `is_real_valued`, numbers are compared by value."""
    actual_lines = _tokenize_lines(actual)
    expected_lines = _tokenize_lines(expected)
    if actual_lines == expected_lines:
        return True
    if not is_real_valued or list(map(len, actual_lines)) != list(map(len, expected_lines)):
        return False
    return all(
        all(map(_compare_tokens, *lines, strict=True)) for lines in zip(actual_lines, expected_lines, strict=True)
    )


def _tokenize_lines(text: str) -> list[list[str]]:
    return [tokens for tokens in map(str.split, text.split("\n")) if tokens]


def _compare_tokens(actual: str, expected: str) -> bool:
    if actual == expected or not (_NUMBER.fullmatch(actual) and _NUMBER.fullmatch(expected)):
        return actual == expected
    error = abs(Decimal(actual) - Decimal(expected))
    decimal_count = len(expected.partition(".")[2])
    if decimal_count >= _ROUNDED_DIGITS:
        return error <= Decimal("1e-6") * max(Decimal(1), abs(Decimal(expected)))
    return error <= Decimal("1e-9")


def compare_result(actual: JsonValue, expected: JsonValue) -> bool:
    """Compare JSON data. An expected float with 4 or 5 decimals is taken as rounded, as on LeetCode."""
    if isinstance(expected, list):
        has_same_length = isinstance(actual, list) and len(actual) == len(expected)
        return has_same_length and all(map(compare_result, actual, expected, strict=True))
    if isinstance(expected, dict):
        has_same_keys = isinstance(actual, dict) and actual.keys() == expected.keys()
        return has_same_keys and all(compare_result(actual[key], item) for key, item in expected.items())
    if actual != expected and isinstance(expected, float) and isinstance(actual, float):
        decimal_count = len(repr(expected).partition(".")[2])
        tolerance = 1e-5 if decimal_count in (4, 5) else 1e-9 * max(1.0, abs(expected))
        return abs(actual - expected) <= tolerance
    return bool(actual == expected)
