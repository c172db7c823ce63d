"""Code that models commonly write in a cell either works, or raises an error that states the fix."""

import contextlib

import pytest

from orchestrator.config import Limits, SandboxConfig
from orchestrator.sandbox.factory import open_sandbox
from tests.support import get_root_outputs, run_cells


@pytest.fixture(scope="module", params=["landlock", "seccomp"])
def cpython_sandbox(request):
    with contextlib.closing(open_sandbox(SandboxConfig(request.param), Limits())) as sandbox:
        yield sandbox


@pytest.fixture(scope="module")
def monty_sandbox():
    with contextlib.closing(open_sandbox(SandboxConfig("monty"), Limits())) as sandbox:
        yield sandbox


def test_zoneinfo_loads_time_zone(cpython_sandbox):
    code = "import datetime, zoneinfo; datetime.datetime(2021, 7, 1, tzinfo=zoneinfo.ZoneInfo('America/Lima'))"
    assert get_root_outputs(run_cells(cpython_sandbox, code))[0] == "2021-07-01 00:00:00-05:00"


@pytest.mark.parametrize("source", ["def item():\n    return 1", "@(lambda c: c)\nclass item:\n    size = 1"])
def test_getsource_finds_a_definition_of_an_earlier_cell(cpython_sandbox, source):
    assert (
        get_root_outputs(run_cells(cpython_sandbox, f"x = 1\n{source}", "import inspect; inspect.getsource(item)"))[1]
        == source
    )


def test_integer_to_string_conversion_has_no_digit_limit(cpython_sandbox):
    assert get_root_outputs(run_cells(cpython_sandbox, "len(str(10**9000))"))[0] == "9001"


def test_doctest_reports_a_failure(cpython_sandbox):
    code = "def one():\n    '''\n    >>> one()\n    1\n    '''\n    return 2\nimport doctest\ndoctest.testmod()"
    assert "failed=1, attempted=1" in get_root_outputs(run_cells(cpython_sandbox, code))[0]


@pytest.mark.parametrize(("value", "verdict", "raised"), [(1, "OK", False), (2, "FAILED (failures=1)", True)])
def test_unittest_main_runs_tests_defined_in_cell(cpython_sandbox, value, verdict, raised):
    code = f"import unittest\nclass T(unittest.TestCase):\n    def test(self): assert {value} == 1\nunittest.main()"
    step = run_cells(cpython_sandbox, code).nodes[0].steps[0]
    assert "Ran 1 test" in step.output
    assert verdict in step.output
    assert step.raised == raised


@pytest.mark.parametrize("call", ["exit()", "quit(0)", "import sys; sys.exit()"])
def test_exit_ends_only_the_cell(cpython_sandbox, call):
    tree = run_cells(cpython_sandbox, f"x = 1\nprint('before')\n{call}\nx = 2", "x")
    assert get_root_outputs(tree)[:2] == ["before", "1"]
    assert not tree.nodes[0].steps[0].raised


def test_finish_extracts_source_without_opening_a_file(cpython_sandbox):
    assert (
        run_cells(cpython_sandbox, "N = 1\ndef f(): return N\nfinish(f)").nodes[0].value
        == "N = 1\n\ndef f(): return N\n"
    )


@pytest.mark.parametrize("text", ["register at 0x7ffe", "<Node at 0x10a4b3c2d0>", "fault at 0x7fffdeadbeef"])
def test_printed_addresses_are_kept(sandbox, text):
    assert get_root_outputs(run_cells(sandbox, f"print({text!r})"))[0] == text


def test_default_reprs_have_no_address(sandbox):
    code = "import weakref\ndef f(): pass\nprint(f, f.__code__, weakref.ref(f), [object()], map(f, []), [].append)"
    assert "0x" not in get_root_outputs(run_cells(sandbox, code))[0]


@pytest.mark.parametrize(
    "code",
    [
        "finish(launch_subagent('finish(5)'))",
        "async def main(): finish(await launch_subagent('finish(5)'))\nasyncio.run(main(), debug=False)",
        "loop = asyncio.new_event_loop(); x = loop.run_until_complete(asyncio.sleep(1, 5)); loop.close()\n"
        "finish(asyncio.run(asyncio.sleep(1, x)))",
        "import io, sys; sys.stdin = io.StringIO('5\\n'); finish(int(input()))",
    ],
)
def test_common_asyncio_and_stdin_idioms_work(sandbox, code):
    assert run_cells(sandbox, code).nodes[0].value == 5


@pytest.mark.parametrize(
    ("code", "fix"),
    [
        ("result = launch_subagent('finish(5)'); print(result)", "await launch_subagent"),
        ("launch_subagent('finish(5)') + 1", "await launch_subagent"),
        ("await asyncio.sleep(0); finish(launch_subagent('finish(5)'))", "await launch_subagent"),
        ("await asyncio.sleep(0); asyncio.run(asyncio.sleep(0))", "replace asyncio.run(x) with `await x`"),
        ("await note(1)", "without `await`"),
        ("input()", "no standard input"),
        ("import sys; sys.stdin.buffer.read()", "no standard input"),
        ("return 5", "finish(value)"),
        ("import sqlite3; sqlite3.connect('shop.db')", ":memory:"),
        ("def finish(x): return x\nfinish(5)", "predefined"),
    ],
)
def test_error_for_common_mistake_states_the_fix(sandbox, code, fix):
    assert fix in get_root_outputs(run_cells(sandbox, code))[0]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["import datetime\nfinish([{2, 1}, datetime.date(2020, 1, 2)])"], [[1, 2], "2020-01-02"]),
        (["N = 1\ndef g(): return 1 / 0\ng()\nN = 2", "def f(): return N\nfinish(f)"], "N = 1\n\ndef f(): return N\n"),
        (["x = 1\nexit()\nx = 2", "finish(x)"], 1),
        (["finish(launch_subagent('finish(5)'))", "finish('refused')"], "refused"),
    ],
)
def test_monty_finishes_with_same_value_as_cpython(monty_sandbox, cells, expected):
    assert run_cells(monty_sandbox, *cells).nodes[0].value == expected
