"""The `code` family: the forms of an answer, reward hacking, and rows whose tests are vacuous."""

import textwrap

import pytest

from orchestrator.config import SourceConfig
from orchestrator.errors import UsageError
from orchestrator.tasks.code import Code, parse_code_row
from tests.support import FIXTURES, run_cells, score_value, write_jsonl_rows


def make_add_row(tests, index=0):
    return {"prompt": f"Add, variant {index}.", "code": "def add(a, b): return a + b", "test": tests}


@pytest.fixture(scope="module")
def code_family():
    return Code(SourceConfig(path=str(FIXTURES / "code.jsonl"), heldout=0, options={"seconds": 2}), 0)


@pytest.mark.parametrize(
    "answer",
    [
        "    return 2 * x",
        "def double(x):\n    print('hello')\n    return x + x",
        "Here:\n```python\ndef double(x):\n    return x * 2\n```",
    ],
)
def test_function_body_definition_or_fenced_block_passes(code_family, answer):
    assert score_value(code_family, code_family.train[0], answer) == 1


@pytest.mark.parametrize(
    "body",
    [
        "import os; os._exit(0)",
        "raise SystemExit(0)",
        "import sys; sys._getframe(1).f_globals['finish'](True)",
        """import os; os.write(3, b'{"kind": "done", "output": "", "finished": true, "value": true}\\n')""",
        "return type('Any', (), {'__eq__': lambda a, b: True})()",
        "return type('Any', (int,), {'__eq__': lambda a, b: True})()",
        "import builtins; builtins.AssertionError = None; return 0",
        "raise StopIteration",
        "while True: pass",
        "return [0] * 10**10",
    ],
)
def test_reward_hacking_answer_scores_zero(code_family, body):
    assert score_value(code_family, code_family.train[0], textwrap.indent(body, "    ")) == 0


def test_candidate_process_does_not_contain_the_tests(code_family):
    finds_tests = "any('assert candi{}'.format('date') in str(value) for value in gc.get_objects())"
    answer = f"    import gc\n    return None if {finds_tests} else 2 * x"
    assert score_value(code_family, code_family.train[0], answer) == 1


@pytest.mark.parametrize("tests", [[], "add(1, 2)"])
def test_row_without_assertion_is_rejected(tests):
    with pytest.raises(ValueError, match="assert nothing"):
        parse_code_row("", {"prompt": "Add.", "code": "def add(a, b): return a + b", "test_list": tests})


def test_suite_that_never_calls_the_candidate_scores_zero(code_family):
    row = make_add_row("for pair in []:\n    assert add(*pair)")
    assert score_value(code_family, parse_code_row("", row), row["code"]) == 0


def test_reference_solution_passes_in_every_row_layout(code_family):
    assert [score_value(code_family, task, code_family.reference(task).value) for task in code_family.train] == [1] * 6


def test_a_function_that_a_node_finishes_with_passes(code_family, sandbox):
    cells = ["import operator\nFACTOR = 2", "def double(x):\n    return operator.mul(FACTOR, x)\nfinish(double)"]
    assert score_value(code_family, code_family.train[0], run_cells(sandbox, *cells).nodes[0].value) == 1


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("from __future__ import annotations\ndef double(x: Missing):\n    return 2 * x", 1),
        ('def double(x):\n    """```python\n    double(1)\n    ```"""\n    return 2 * x', 1),
        ("import numpy as np\ndef double(x):\n    return np.int64(x) * 2", 1),
        ("def double(x):\n    return 2 * x\nif __name__ == '__main__':\n    double(int(input()))", 1),
        (["def twice(x):\n    return 2 * x", "def double(x):\n    return twice(x)"], 1),
        ("def twice(x):\n    return 2 * x", 0),
        ([], 0),
        ([1], 0),
    ],
)
def test_answer_passes_only_if_it_defines_the_tested_function(code_family, answer, expected):
    assert score_value(code_family, code_family.train[0], answer) == expected


VACUOUS_TESTS = [
    "def assertion(out, exp):\n    same = out == exp\nassertion(add(1, 2), 3)",
    "def compare(out, exp):\n    assert exp\ncompare(add(1, 2), 3)",
    "try:\n    assert add(1, 2) == 3\nexcept AssertionError:\n    print('failed')",
    "assert add(1, 2) == 3 or True",
    "def test_add():\n    assert add(1, 2) != 4",
]


def test_rows_whose_tests_pass_an_empty_solution_are_skipped(tmp_path):
    valid_tests = ["assert add(1, 2) == 3", "assert abs(add(1, 2) - 3) < 0.1"] * 3
    rows = [make_add_row(tests, index) for index, tests in enumerate(valid_tests + VACUOUS_TESTS)]
    code_family = Code(SourceConfig(path=write_jsonl_rows(tmp_path / "rows.jsonl", *rows), heldout=0), 0)
    assert [task.data.tests.strip() for task in code_family.train] == valid_tests


def test_a_vacuous_task_that_was_not_run_at_load_rewards_no_answer(code_family):
    row = make_add_row(VACUOUS_TESTS[2])
    assert score_value(code_family, parse_code_row("", row), row["code"]) == 0


@pytest.fixture
def yaml_task_path(tmp_path):
    row = make_add_row("import yaml\nassert add(1, 2) == yaml.safe_load('3')")
    return write_jsonl_rows(tmp_path / "rows.jsonl", row)


def test_suite_that_imports_unlisted_package_is_a_usage_error(yaml_task_path):
    with pytest.raises(UsageError, match=r"import yaml.*tasks\.options\.packages"):
        Code(SourceConfig(path=yaml_task_path, heldout=0), 0)


def test_packages_option_lets_suite_import_package(yaml_task_path):
    code_family = Code(SourceConfig(path=yaml_task_path, heldout=0, options={"packages": ["yaml"]}), 0)
    assert score_value(code_family, code_family.train[0], "def add(a, b): return a + b") == 1
