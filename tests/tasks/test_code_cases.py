"""Tests that are pairs of an input and an output, in the layouts of APPS and LiveCodeBench."""

import base64
import json
import pickle
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.config import SourceConfig
from orchestrator.tasks.code import Code, parse_code_row
from orchestrator.tasks.code_cases import compare_output, compare_result
from tests.support import FIXTURES, run_cells, score_value

SUM_ROW = {
    "question": "Print the sum of the numbers on the second line.",
    "input_output": json.dumps({"inputs": ["2\n1 2\n", ["1", "7"]], "outputs": ["3\n", ["7"]]}),
    "solutions": json.dumps(["input()\nprint(sum(map(int, input().split())))"]),
    "difficulty": "introductory",
}


@pytest.fixture(scope="module")
def code_family():
    return Code(SourceConfig(path=str(FIXTURES / "code.jsonl"), heldout=0, options={"case_seconds": 1}), 0)


def compress_pickle(value):
    return base64.b64encode(zlib.compress(pickle.dumps(value))).decode()


def make_livecodebench_row(private_cases):
    return {
        "question_content": "Repeat each word.",
        "starter_code": "class Solution:\n    def repeat(self, words: List[str], n: int) -> List[str]:\n        ",
        "public_test_cases": json.dumps([{"input": '["a"]\n2', "output": '["aa"]', "testtype": "functional"}]),
        "private_test_cases": private_cases,
        "metadata": json.dumps({"func_name": "repeat"}),
    }


@pytest.mark.parametrize(
    "program",
    [
        json.loads(SUM_ROW["solutions"])[0],
        "def main():\n    input()\n    print(sum(map(int, input().split())))",
        "def solve():\n    print(sum(map(int, sys.stdin.read().split()[1:])))",
        "def main():\n    print(sum(map(int, open(0).read().split()[1:])))\nif __name__ == '__main__':\n    main()",
        "import os\nos.write(1, b'%d' % sum(map(int, os.read(0, os.fstat(0).st_size).split()[1:])))",
        "import sys\nprint(sum(map(int, sys.stdin.buffer.read().split()[1:])), ' ')\nexit()\nprint(1)",
        "import threading\ndef f(): print(sum(map(int, [*open(0)][1].split())))\nthreading.Thread(target=f).start()",
    ],
)
def test_correct_program_passes(code_family, program):
    assert score_value(code_family, parse_code_row("", SUM_ROW), program) == 1


@pytest.mark.parametrize(
    "program",
    ["print(3)", "pass", "print(3); print(7)", "while True: pass", "print(3 if input() == '2' else 7); 1 / 0"],
)
def test_incorrect_program_fails(code_family, program):
    assert score_value(code_family, parse_code_row("", SUM_ROW), program) == 0


def test_program_submitted_as_the_goal_instructs_passes(code_family, sandbox):
    task = parse_code_row("", SUM_ROW)
    cells = [
        "import io, sys\ndef main():\n    input()\n    print(sum(map(int, sys.stdin.read().split())))",
        "sys.stdin = io.StringIO('1\\n4\\n')\nmain()\nfinish(main)",
    ]
    assert "finish(main)" in task.goal
    assert score_value(code_family, task, run_cells(sandbox, *cells).nodes[0].value) == 1


@pytest.mark.parametrize("encode", [str, compress_pickle])
def test_a_solution_method_must_pass_the_private_cases(code_family, encode):
    private_cases = json.dumps([{"input": '["b", "c"]\n3', "output": '["bbb", "ccc"]', "testtype": "functional"}])
    task = parse_code_row("", make_livecodebench_row(encode(private_cases)))
    template = "class Solution:\n    def repeat(self, words, n):\n        return [word * {} for word in words]"
    assert [score_value(code_family, task, template.format(count)) for count in ("n", "2")] == [1, 0]


def test_pickled_object_is_rejected_without_unpickling(tmp_path):
    class CreatesDirectory:
        def __reduce__(self):
            return (tmp_path / "created").mkdir, ()

    with pytest.raises(ValueError, match="private_test_cases"):
        parse_code_row("", make_livecodebench_row(compress_pickle([CreatesDirectory()])))
    assert not list(tmp_path.iterdir())


def test_apps_outputs_that_are_wrapped_in_lists_are_unwrapped(code_family):
    cases = {"fn_name": "pair", "inputs": [[1], [2]], "outputs": [[[1, 1]], [[2, 2]]]}
    task = parse_code_row(
        "", {"question": "Pair it.", "starter_code": "def pair(x):\n\t", "input_output": json.dumps(cases)}
    )
    assert [score_value(code_family, task, f"def pair(x): return {result}") for result in ("x, x", "[[x, x]]")] == [
        1,
        0,
    ]


@pytest.mark.parametrize(
    ("cases", "message"),
    [
        ('{"inputs": ["1"], "outputs": [" \\n"]}', "empty solution"),
        ('{"inputs": [], "outputs": []}', "empty solution"),
        ('{"inputs": ["1", "2"], "outputs": ["1"]}', "an output for each input"),
        ('{"inputs": ', "an output for each input"),
    ],
)
def test_unusable_cases_are_rejected(cases, message):
    with pytest.raises(ValueError, match=message):
        parse_code_row("", {"question": "Solve it.", "input_output": cases})


LINES = st.lists(st.lists(st.integers(), min_size=1), min_size=1)


def format_lines(lines, separator=" ", ending="\n"):
    return "".join(separator.join(map(str, line)) + ending for line in lines)


@given(LINES, st.sampled_from([" ", "  ", "\t"]), st.sampled_from(["\n", " \n", "\r\n", "\n\n"]), st.booleans())
def test_output_comparison_ignores_whitespace(lines, separator, ending, is_real_valued):
    assert compare_output(format_lines(lines, separator, ending), format_lines(lines), is_real_valued)


@given(LINES, st.booleans())
def test_an_integer_that_is_off_by_one_fails_at_any_size(lines, is_real_valued):
    changed = [[lines[0][0] + 1, *lines[0][1:]], *lines[1:]]
    assert not compare_output(format_lines(changed), format_lines(lines), is_real_valued)
    assert not compare_result(changed, lines)


@pytest.mark.parametrize(
    ("actual", "expected", "is_real_valued", "matches"),
    [
        ("0.3333333333", "0.333333", True, True),
        ("2.0", "2", True, True),
        ("0.33", "0.333333", True, False),
        ("1000000.51", "1000000.50", True, False),
        ("nan", "0.5", True, False),
        ("7", "007", False, False),
    ],
)
def test_numbers_in_output_are_compared_by_value_only_if_real_valued(actual, expected, is_real_valued, matches):
    assert compare_output(actual, expected, is_real_valued) == matches
