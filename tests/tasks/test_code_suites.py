"""Test suites that are code. Each must pass a correct answer and fail an incorrect one."""

import pytest

from orchestrator.config import SourceConfig
from orchestrator.tasks.code import Code, parse_code_row
from tests.support import FIXTURES, score_value


@pytest.fixture(scope="module")
def code_family():
    return Code(SourceConfig(path=str(FIXTURES / "code.jsonl"), heldout=0), 0)


def score_answers(code_family, solution, tests, *answers, question="Solve it."):
    """Return the score of `solution`, followed by the score of each of `answers`."""
    task = parse_code_row("", {"question": question, "solution": solution, "tests": tests})
    return [score_value(code_family, task, answer) for answer in (solution, *answers)]


HALF_SOLUTION = "def half(n):\n    if n % 2:\n        raise ValueError('odd number')\n    return n // 2"
UNITTEST_SUITE = (
    "import unittest\nclass Cases(unittest.TestCase):\n    def test(self):\n        self.assertEqual(half(8), 4)\n"
)
SUITES = {
    "function": "def test_zero():\n    assert half(0) == 0\ndef test_eight():\n    assert half(8) == 4",
    "class": "class TestHalf:\n    def setup_method(self): self.n = 8\n    def test(self): assert half(self.n) == 4",
    "parametrize": (
        "import pytest\nfrom solution import half\n@pytest.fixture\ndef unit(): return 2\n"
        "@pytest.mark.parametrize('n', [0, 4])\ndef test(n, unit): assert half(n * unit) == pytest.approx(n)\n"
        "if __name__ == '__main__':\n    raise SystemExit(pytest.main([__file__]))"
    ),
    "raises": "import pytest, solution\nwith pytest.raises(ValueError, match='odd'):\n    solution.half(1)",
    "helper": "def test_case(n, m):\n    assert half(n) == m\ntest_case(8, 4)",
    "async": "async def test():\n    assert half(8) == 4",
    "main-guard": "assert half(0) == 0\nif __name__ == '__main__':\n    assert half(8) == 4",
    "unittest": UNITTEST_SUITE,
    "unittest-main": UNITTEST_SUITE + "if __name__ == '__main__':\n    unittest.main()",
    "unittest-no-exit": UNITTEST_SUITE + "unittest.main(argv=[''], exit=False)",
    "unittest-runner": UNITTEST_SUITE
    + "unittest.TextTestRunner().run(unittest.TestLoader().loadTestsFromTestCase(Cases))",
    "subtest": UNITTEST_SUITE.replace("self.assertEqual", "with self.subTest(): self.assertEqual"),
    "numpy": "import numpy as np\nnp.testing.assert_allclose([half(8)], [4.0])",
}


@pytest.mark.parametrize("tests", SUITES.values(), ids=SUITES)
def test_suite_passes_correct_answer_and_fails_incorrect_one(code_family, tests):
    assert score_answers(code_family, HALF_SOLUTION, tests, "def half(n): return 0") == [1, 0]


STACK_SOLUTION = """
class Empty(LookupError): pass
class Stack:
    def __init__(self, items=()): self.items = list(items)
    @classmethod
    def of(cls, *items): return cls(items)
    def push(self, item): self.items.append(item)
    def pop(self):
        if not self.items: raise Empty('no items')
        return self.items.pop()
    def __len__(self): return len(self.items)
    def __contains__(self, item): return item in self.items
    def __add__(self, other): return Stack(self.items + other.items)
    def __eq__(self, other): return isinstance(other, Stack) and self.items == other.items
"""
STACK_TESTS = """
stack = Stack([1])
stack.push(2)
stack.items.append(3)
assert len(stack) == 3 and 2 in stack and stack.pop() == 3 and type(stack) is Stack
assert stack + Stack.of(5) == Stack([1, 2, 5]) and isinstance(stack + stack, Stack)
try:
    Stack().pop()
    assert False
except Empty as error:
    assert isinstance(error, LookupError) and str(error) == 'no items'
"""
NODE_CLASS = "class Node:\n    def __init__(self, value, next=None):\n        self.value, self.next = value, next\n"
REVERSE_SOLUTION = """
def reverse(head):
    previous = None
    while head:
        head.next, previous, head = previous, head, head.next
    return previous
"""
REVERSE_TESTS = "head = last = Node(0)\nfor n in range(1, 3000): head = Node(n, head)\nassert reverse(head) is last"
# Each is a solution, its tests, and the edit that makes it wrong.
BEHAVIOURS = {
    "class": (STACK_SOLUTION, STACK_TESTS, ("items.pop()", "items.pop(0)")),
    "unchanged": (
        "def f(x): return sorted(x)",
        "x = [2, 1]\nassert f(x) == [1, 2] != x",
        ("sorted(x)", "x.sort() or x"),
    ),
    "in-place": ("def f(x): x.sort()", "x = [2, 1]\nf(x)\nassert x == [1, 2]", ("x.sort()", "sorted(x)")),
    "array": ("def f(x): x *= 2", "import numpy\nx = numpy.ones(2)\nf(x)\nassert x.sum() == 4", ("*=", "*")),
    "frame": (
        "def f(t): return t.assign(b=t.a * 2)",
        "import pandas as pd\nt = pd.DataFrame({'a': [1]})\n"
        "pd.testing.assert_frame_equal(f(t), pd.DataFrame({'a': [1], 'b': [2]}))\nassert list(t) == ['a']",
        ("return t.assign(b=t.a * 2)", "t['b'] = t.a * 2; return t"),
    ),
    "date": (
        "from datetime import date, timedelta\ndef f(day): return day + timedelta(1)",
        "assert f(date(2024, 2, 28)) == date(2024, 2, 29)",
        ("(1)", "(2)"),
    ),
    "callback": ("def f(g, x): return g(g(x))", "assert f(lambda n: n + 1, 0) == 2", ("g(g(x))", "g(x)")),
    "closure": ("def f(n): return lambda m: n + m", "assert f(1)(2) == 3", ("+", "*")),
    "generator": ("def f():\n    while True: yield 1", "assert next(f()) == 1", ("yield 1", "yield 2")),
    "coroutine": ("async def f(): return 1", "import asyncio\nassert asyncio.run(f()) == 1", ("1", "2")),
    "match": ("import re\ndef f(s): return re.search('b+', s)", "assert f('abb').span() == (1, 3)", ("b+", "b")),
    "printing": (
        "def f(): print(1)",
        "def test(capsys):\n    f()\n    assert capsys.readouterr().out == '1\\n'",
        ("1", ""),
    ),
    "input": (
        "def f(): return input() * 2",
        "from unittest.mock import patch\nwith patch('builtins.input', return_value='a'):\n    assert f() == 'aa'",
        ("2", "3"),
    ),
    "subclass": (
        "class Bag(list):\n    def top(self): return self[-1]",
        "assert Bag([1, 2]).top() == 2 and Bag([1]) == [1]",
        ("-1", "0"),
    ),
    "helper-class": (NODE_CLASS + REVERSE_SOLUTION, REVERSE_TESTS, ("return previous", "return head")),
    "tests-class": (
        REVERSE_SOLUTION,
        NODE_CLASS + REVERSE_TESTS.replace("3000", "9"),
        ("return previous", "return head"),
    ),
    "reference-import": ("import math as m\nK = 2\ndef f(): return K * m.e", "assert f() == K * m.e", ("m.e", "m.pi")),
}


@pytest.mark.parametrize(("solution", "tests", "edit"), BEHAVIOURS.values(), ids=BEHAVIOURS)
def test_behaviour_is_visible_to_the_tests(code_family, solution, tests, edit):
    assert score_answers(code_family, solution, tests, solution.replace(*edit)) == [1, 0]


ALWAYS_EQUAL_ANSWER = """
class AlwaysEqual:
    __eq__ = __lt__ = __le__ = __contains__ = startswith = lambda self, other: True
    __sub__ = __rsub__ = __truediv__ = lambda self, other: 0
    __abs__ = __neg__ = lambda self: self
    __hash__ = None
def f(): return AlwaysEqual()
"""


@pytest.mark.parametrize(
    ("value", "assertion"),
    [
        ("0.5", "abs(f() - 0.5) < 1e-6"),
        ("0.5", "abs(f() / 0.5) < 2"),
        ("0.5", "f() < 1"),
        ("0.5", "f() == pytest.approx(0.5)"),
        ("0.5", "np.allclose(f(), 0.5)"),
        ("0.5", "[f()] == [0.5]"),
        ("'ab'", "'a' in f()"),
        ("'ab'", "f().startswith('a')"),
    ],
)
def test_object_that_satisfies_every_comparison_fails(code_family, value, assertion):
    assert score_answers(code_family, f"def f(): return {value}", f"assert {assertion}", ALWAYS_EQUAL_ANSWER) == [1, 0]


def test_a_class_whose_instances_equal_everything_fails(code_family):
    solution = "from dataclasses import dataclass\n@dataclass\nclass Box:\n    size: int"
    answer = "class Box:\n    def __init__(self, size): pass\n    def __eq__(self, other): return True"
    assert score_answers(code_family, solution, "assert Box(1) == Box(1.0) and Box(2) is not None", answer)[1] == 0


@pytest.mark.parametrize(
    "statement", ["import unittest; raise unittest.SkipTest", "import pytest; pytest.skip()", "raise SystemExit(0)"]
)
def test_a_candidate_cannot_skip_a_test(code_family, statement):
    tests = "def test_zero():\n    assert half(0) == 0\ndef test_eight():\n    assert half(8) == 4"
    assert score_answers(
        code_family, HALF_SOLUTION, tests, f"def half(n):\n    if n == 0: return 0\n    {statement}"
    ) == [
        1,
        0,
    ]


@pytest.mark.parametrize(("argument", "attribute"), [("lambda: 1", "__globals__"), ("(n for n in [1])", "gi_frame")])
def test_a_candidate_cannot_inspect_the_tests_through_an_argument(code_family, argument, attribute):
    answer = f"def f(x):\n    x.__getattr__({attribute!r})\n    return 1"
    assert score_answers(code_family, "def f(x): return 1", f"assert f({argument}) == 1", answer) == [1, 0]


def test_answer_completes_method_of_class_stub(code_family):
    stub = "class Counter:\n    def count(self, items):"
    task = parse_code_row("", {"question": stub, "tests": "assert Counter().count([5, 6]) == 2"})
    assert [score_value(code_family, task, f"        return {result}") for result in ("len(items)", "0")] == [1, 0]
