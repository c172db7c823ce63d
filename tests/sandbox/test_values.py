"""The conversion to JSON data of the values that leave a REPL."""

import datetime
import json
from collections import Counter, deque
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
import sympy
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.sandbox.values import convert_to_json
from tests.support import get_root_outputs, run_cells

TABLE = pd.DataFrame({"city": ["b", "a", "b"], "count": [1, 2, 3]})


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ([np.int8(3), np.float32(0.5), np.longdouble(2), np.bool_(True), np.str_("a")], [3, 0.5, 2.0, True, "a"]),
        (np.arange(4).reshape(2, 2), [[0, 1], [2, 3]]),
        (np.array(["2020-01-02"], "datetime64[D]"), ["2020-01-02"]),
        ({np.int64(1): 2, (np.int64(1), "a"): 3, None: 4}, {"1": 2, "(1, 'a')": 3, "null": 4}),
        ([Fraction(7, 2), Fraction(8, 2)], ["7/2", 4]),
        ([Decimal("0.1"), Decimal("3.00"), Decimal(1) / 3, Decimal("NaN")], [0.1, 3, "0." + "3" * 28, "NaN"]),
        ([{10, 9, Fraction(1, 2)}, frozenset({"b", 1})], [["1/2", 9, 10], [1, "b"]]),
        ([sympy.Integer(2), sympy.Float(0.5), sympy.Rational(1, 3), sympy.true], [2, 0.5, "1/3", True]),
        ([sympy.sqrt(8), sympy.Float("1e-999", 2)], ["2*sqrt(2)", "1.0e-999"]),
        ([sympy.eye(2), sympy.FiniteSet(3, -3), set(sympy.symbols("y x"))], [[[1, 0], [0, 1]], [-3, 3], ["x", "y"]]),
        (TABLE[TABLE["count"] > 2], [{"city": "b", "count": 3}]),
        (TABLE.groupby("city").sum(), [{"city": "a", "count": 2}, {"city": "b", "count": 4}]),
        ([TABLE["count"], TABLE.columns, pd.NA, pd.NaT], [[1, 2, 3], ["city", "count"], None, None]),
        ([datetime.date(2020, 1, 2), pd.Timestamp("2020-01-02 03:04")], ["2020-01-02", "2020-01-02T03:04:00"]),
        ([range(2), deque([1]), Counter("aa"), {"b": 1, "a": 2}.keys()], [[0, 1], [1], {"a": 2}, ["b", "a"]]),
    ],
)
def test_value_becomes_json_data(value, expected):
    assert repr(convert_to_json(value)) == repr(expected)


@given(st.fractions() | st.decimals(allow_nan=False, allow_infinity=False))
def test_an_exact_number_keeps_its_value(number):
    assert Fraction(str(json.loads(json.dumps(convert_to_json(number))))) == Fraction(number)


def test_finish_tools_and_children_convert_their_arguments(sandbox):
    tree = run_cells(
        sandbox,
        "import numpy as np; from fractions import Fraction; note(value={2, 1})",
        "await launch_subagent('finish(context)', np.arange(2))",
        "finish(Fraction(9, 6))",
    )
    assert get_root_outputs(tree)[:2] == ["[[1, 2]]", "[0, 1]"]
    assert tree.nodes[0].value == "3/2"


@pytest.mark.parametrize(("digit_count", "expected_type"), [(4299, int), (4300, str), (6000, str)])
def test_an_integer_too_long_for_json_becomes_text(sandbox, digit_count, expected_type):
    assert run_cells(sandbox, f"finish(1 - 10**{digit_count})").nodes[0].value == expected_type("-" + "9" * digit_count)
