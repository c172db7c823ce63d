"""The behaviour that a cell can rely on in both CPython and Monty, and the limits on a misbehaving cell."""

import asyncio
import contextlib
import os
import time

import pytest

from orchestrator.config import Limits, SandboxConfig
from orchestrator.rollout.repl import LimitedRepl
from orchestrator.sandbox.factory import open_sandbox
from tests.support import get_root_outputs, make_agent, make_rollout_request, run_cells


@pytest.fixture(scope="module", params=["auto", "monty"])
def any_sandbox(request):
    with contextlib.closing(open_sandbox(SandboxConfig(request.param), Limits(cell_seconds=2))) as sandbox:
        yield sandbox


def open_limited_repl(sandbox, limits):
    return contextlib.closing(LimitedRepl(sandbox, limits, asyncio.Semaphore(), tools=[], context=None, seed=0))


def list_raised_flags(tree):
    return [step.raised for step in tree.nodes[0].steps]


def test_last_expression_shows_variable_of_earlier_cell(any_sandbox):
    tree = run_cells(any_sandbox, "x = 20", "print('x is')\nx + 1")
    assert get_root_outputs(tree)[:2] == ["(no output)", "x is\n21"]


def test_error_follows_printed_output(any_sandbox):
    tree = run_cells(any_sandbox, "print('before')\n1 / 0")
    assert get_root_outputs(tree)[0].startswith("before\nZeroDivisionError")


def test_variables_survive_errors(any_sandbox):
    tree = run_cells(any_sandbox, "x = 1\n1 / 0", "def (", "undefined(1)", "x")
    assert list_raised_flags(tree) == [True, True, True, False, False]
    assert get_root_outputs(tree)[3] == "1"


def test_finish_rejects_value_that_is_not_json_data(any_sandbox):
    assert get_root_outputs(run_cells(any_sandbox, "finish(b'x')"))[0].startswith("TypeError")


def test_finish_cannot_be_caught(any_sandbox):
    tree = run_cells(any_sandbox, "try:\n    finish({'a': (1, 2.5)})\nexcept BaseException:\n    note('after')")
    assert tree.nodes[0].value == {"a": [1, 2.5]}


def test_cell_receives_results_of_tools_and_subagents(any_sandbox):
    tree = run_cells(
        any_sandbox,
        "note(value='root')",
        "await launch_subagent('finish(context * 2)', context=21)",
        "await asyncio.gather(launch_subagent('finish(note(1))'), launch_subagent('finish(note(2))'))",
    )
    assert get_root_outputs(tree)[:3] == ["['root']", "42", "[['root', 1], ['root', 1, 2]]"]
    assert [node.path for node in tree.nodes] == [(), (0,), (1,), (2,)]


@pytest.mark.parametrize("code", ["while True: pass", "while True: print('x' * 999)", "x = 'a' * 10**10", "open('/')"])
def test_cell_that_exceeds_a_limit_affects_no_other_cell(any_sandbox, code):
    requests = [make_rollout_request(code, "1 + 1"), make_rollout_request("2 + 2")]
    offending_tree, other_tree = make_agent(any_sandbox, cell_seconds=0.5).roll_out(requests)
    assert list_raised_flags(offending_tree) == [True, False, False]
    assert get_root_outputs(offending_tree)[1] == "2"
    assert get_root_outputs(other_tree)[0] == "4"
    assert offending_tree.success == other_tree.success == 1


@pytest.mark.parametrize(
    ("code", "expected_message"),
    [
        ("import os; os._exit(0)", "ended its own process"),
        ("import ctypes; ctypes.string_at(0)", "ended its own process"),
        ("import time; time.sleep(60)", "seconds"),
        ("x = []\nwhile True: x.append(bytes(10**8))", "MemoryError"),
        ("while True: note(0)", "over 50 calls"),
        ("raise SystemExit", "SystemExit"),
        ("await asyncio.Event().wait()", "can never happen"),
        ("import os; os.write(3, b'not json\\n')", "malformed"),
        ("import os; os.write(3, b'[' * 10**5 + b'\\n')", "malformed"),
        ('import os; os.write(3, b\'{"kind": "done", "output": 7}\\n\')', "malformed"),
        ("import os\nwhile True: os.write(3, b'x' * 10**6)", "malformed"),
        ("finish('x' * 10**8)", "16 MiB"),
    ],
)
def test_misbehaving_cell_is_a_policy_error_and_node_continues(sandbox, code, expected_message):
    tree = run_cells(sandbox, code, "1 + 1", cell_seconds=2, cell_calls=50)
    assert expected_message in get_root_outputs(tree)[0]
    assert tree.nodes[0].steps[0].raised
    assert get_root_outputs(tree)[1] == "2"
    assert tree.outage is None


def test_truncated_output_keeps_start_and_end(any_sandbox):
    output, _ = get_root_outputs(run_cells(any_sandbox, "print('a' + 'x' * 10**6)\nprint(42)"))
    assert output == "a" + "x" * 999 + "\n[output cut]\n" + "x" * 996 + "\n42"


def test_truncated_output_keeps_error(any_sandbox):
    output, _ = get_root_outputs(run_cells(any_sandbox, "print('x' * 10**6)\n1 / 0"))
    assert "ZeroDivisionError" in output
    assert len(output) < 2020


def test_lone_surrogate_in_output_is_replaced(sandbox):
    tree = run_cells(sandbox, "x = 1; print('a\\ud800b')", "x")
    assert get_root_outputs(tree)[:2] == ["a?b", "1"]


def test_cell_output_depends_only_on_seed(sandbox):
    code = "import random\nprint(random.random(), set('abcdefgh'), object())"
    requests = [make_rollout_request(code, seed=seed) for seed in (0, 0, 1)]
    first, same_seed, other_seed = map(get_root_outputs, make_agent(sandbox).roll_out(requests))
    assert first == same_seed != other_seed


def test_asyncio_sleep_takes_no_real_time(sandbox):
    assert get_root_outputs(run_cells(sandbox, "await asyncio.sleep(3600, 'slept')"))[0] == "slept"


def test_asyncio_run_awaits_subagent(sandbox):
    assert get_root_outputs(run_cells(sandbox, "asyncio.run(launch_subagent('finish(5)'))"))[0] == "5"


@pytest.mark.parametrize("rebinding", ["finish = note = 3", "del finish, note", "def finish(x): pass\nnote = len"])
def test_rebinding_a_predefined_function_does_not_break_later_cells(any_sandbox, rebinding):
    assert run_cells(any_sandbox, rebinding, "finish(note(4))").nodes[0].value == [4]


def test_variable_named_finish_keeps_its_value(sandbox):
    assert run_cells(sandbox, "begin, finish = 2, 9", "finish(finish - begin)").nodes[0].value == 7


@pytest.mark.parametrize("statement", ["from finish import finish", "import finish", "from tools import note, finish"])
def test_importing_a_predefined_function_has_no_effect(any_sandbox, statement):
    assert run_cells(any_sandbox, f"{statement}\nfinish(7)").nodes[0].value == 7


def test_time_limit_accumulates_across_tool_calls(sandbox):
    tree = run_cells(sandbox, "import time\nfor _ in range(40): time.sleep(0.03); note(0)", cell_seconds=0.3)
    assert "over 0.3 seconds" in get_root_outputs(tree)[0]


def test_time_limit_excludes_blocked_host(sandbox):
    async def run_with_blocked_host():
        with open_limited_repl(sandbox, Limits(cell_seconds=1)) as repl:
            await repl.run_cell("import time", None)
            asyncio.get_running_loop().call_later(0.05, time.sleep, 1.2)
            return await repl.run_cell("time.sleep(0.2); 5", None)

    assert asyncio.run(run_with_blocked_host()).output == "5\n"


@pytest.mark.parametrize("kind", ["auto", "monty"])
def test_time_limit_excludes_suspension_of_host_and_cell(kind):
    limits = Limits(cell_seconds=0.8)
    code = "import time\nstart = time.time()\nwhile time.time() - start < 1.1: pass\nfor _ in range(10**4): pass\n5"

    async def run_across_suspension(sandbox):
        with open_limited_repl(sandbox, limits) as repl:
            await repl.run_cell("1", None)
            asyncio.get_running_loop().call_later(0.02, time.sleep, 1.1)
            return await repl.run_cell(code, None)

    with contextlib.closing(open_sandbox(SandboxConfig(kind), limits)) as sandbox:
        assert asyncio.run(run_across_suspension(sandbox)).output.strip() == "5"


def test_time_limit_excludes_run_queue_time(sandbox):
    """Four cells share one core, so each takes four times its CPU time."""
    core = min(os.sched_getaffinity(0))
    code = "import time\nstart = time.process_time()\nwhile time.process_time() - start < 0.15: pass"

    async def run_on_one_core():
        with open_limited_repl(sandbox, Limits(cell_seconds=0.4)) as repl:
            pid = int((await repl.run_cell("import os; os.getpid()", None)).output)
            os.sched_setaffinity(pid, {core})
            return (await repl.run_cell(code, None)).raised

    async def run_concurrently():
        return await asyncio.gather(*(run_on_one_core() for _ in range(4)))

    assert asyncio.run(run_concurrently()) == [False] * 4
