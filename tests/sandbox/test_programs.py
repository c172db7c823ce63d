"""`finish(f)` submits the source of `f` with what it depends on."""

import pytest

from tests.support import get_root_outputs, run_cells


def submit_program(sandbox, *cells):
    return run_cells(sandbox, *cells).nodes[0].value


def load_program(program):
    namespace = {"__name__": "solution"}
    exec(program, namespace)
    return namespace


def test_program_has_the_latest_dependencies_and_no_tests(sandbox):
    program = submit_program(
        sandbox,
        "import math, json\nimport heapq\nSCALE = 1\nunused = 5\ndef scale(x):\n    return 'old'",
        "from functools import cache\nSCALE = 10\ndef scale(x):\n    return SCALE * x  # kept\nprint(scale(1))",
        "@cache\ndef root(x):\n    return scale(math.isqrt(x))\nassert root(4) == 20\nroot(9)\nfinish(root)",
    )
    assert program == (
        "import math, json\n\nfrom functools import cache\n\nSCALE = 10\n\n"
        "def scale(x):\n    return SCALE * x  # kept\n\n@cache\ndef root(x):\n    return scale(math.isqrt(x))\n"
    )


@pytest.mark.parametrize(
    "cells",
    [
        ["T = []\nfor i in range(8):\n    T.append(i)\n    print(i)", "def f(): return T[7]"],
        ["T = {}\nT['a'] = 3\nT['a'] += 4\ndef f(): return T['a']"],
        ["n = 3\nn += 4\ndef f(): return n"],
        ["def f(): return T\ndef build():\n    global T\n    T = 7\nbuild()"],
        ["N = 7\ndef build(): return N\nT = build()", "N = 0\ndef f(): return T + N"],
        ["def f(): return 6\ndef plus(g): return lambda: g() + 1\nf = plus(f)"],
        ["def plus(g): return lambda: g() + 1\n@plus\ndef f(): return 6"],
        ["from math import *\nf = lambda: isqrt(49)"],
        ["try:\n    import missing as m\nexcept ImportError:\n    import math as m\ndef f(): return m.isqrt(49)"],
        ["K = 7\nclass A:\n    k = K\nclass B(A):\n    def get(self): return self.k\ndef f(): return B().get()"],
        ["def g(): return 7\n1 / 0\ndef g(): return 0", "def f(): return g()"],
        ["def g(): return 7", "def g(): return 0\nreturn", "def f(): return g()"],
        ["def f(): return N\nif __name__ == '__main__':\n    N = 7\n    print(f())"],
        ["def f():\n    x = 7\n    return x\nfor x in range(2):\n    print(f())"],
        ["M = {}\ndef f():\n    return M.setdefault(1, 7)\nf()", "from __future__ import annotations"],
        ["def g(): return 7\nf = g"],
        ["import heapq\nH = [9, 7]\nheapq.heapify(H)\ndef f(): return H[0]"],
        ["async def g(): return 7\ndef f(): return 7 * asyncio.iscoroutine(c := g()) + (c.close() or 0)"],
    ],
)
def test_program_returns_same_value_as_cells(sandbox, cells, capsys):
    assert load_program(submit_program(sandbox, *cells, "finish(f)"))["f"]() == 7
    assert capsys.readouterr().out == ""


def test_program_keeps_interpreter_settings_and_drops_a_test_input(sandbox):
    settings = ["import sys, decimal, io", "sys.setrecursionlimit(5000)", "decimal.getcontext().prec = 40"]
    function = "def f(): return decimal.Decimal(sys.stdin.read())"
    program = submit_program(sandbox, *settings, function, "sys.stdin = io.StringIO('1')\nfinish(f)")
    assert program == "\n\n".join([*settings, function]) + "\n"


def test_program_excludes_statements_after_finish(sandbox):
    assert submit_program(sandbox, "def f(): return 1\nfinish(f)\ndef f(): return 2") == "def f(): return 1\n"


@pytest.mark.parametrize("argument", ["Solution", "Solution.solve", "Solution().solve"])
def test_a_method_submits_its_class(sandbox, argument):
    source = "class Solution:\n    def solve(self):\n        return 1\n"
    assert submit_program(sandbox, source + f"Solution().solve()\nfinish({argument})") == source


@pytest.mark.parametrize("code", ["finish(lambda: 1)", "finish(len)", "from math import gcd\nfinish(gcd)"])
def test_a_function_without_a_definition_in_a_cell_is_an_error(sandbox, code):
    assert "define it by name" in get_root_outputs(run_cells(sandbox, code))[0]
