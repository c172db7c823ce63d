"""The comparison of math answers, in this process. tests/tasks/test_math.py covers the checker's process."""

import ast
import json
import warnings
from fractions import Fraction
from pathlib import Path

import pytest
import sympy
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.config import SourceConfig
from orchestrator.tasks import math
from orchestrator.tasks.symbolic import make_check
from tests.support import get_shared_data_path

FAMILY = math.Math(SourceConfig(), 0)
FAMILY._checker = make_check()
MATRIX = r"\begin{pmatrix} -1/3 \\ 2 \end{pmatrix}"


def is_correct(gold, value, question=""):
    return FAMILY.score(gold, value, question) == 1


def read_as_non_raw_string(latex):
    with warnings.catch_warnings(action="ignore"):
        return ast.literal_eval(f'"""{latex} """')


SPELLINGS = [
    # Each is a gold answer, its correct answers and its incorrect answers.
    (
        r"2.5 \times 10^{-21}",
        [2.5e-21, "2.5E-21", r"25\cdot10^{-22}", "2.5 × 10⁻²¹", "2.5*10**-21", r"\frac{1}{4 \cdot 10^{20}}"],
        [0.0, 2.5e-22, r"7 \times 10^{-30}", -2.5e-21, r"\frac{1}{2^{70}}"],
    ),
    (r"\frac{1}{3^{50}}", ["3^{-50}", "3**-50", 3.0**-50], [r"\frac{1}{3^{51}}", 0, 0.0]),
    ("2^{200}", [2**200, "4^{100}"], [2**200 + 1, "2^{200}+1"]),
    (r"6.02\times10^{23}", [6.02e23, 6.02 * 10**23, 602 * 10**21], [6.03e23]),
    ("0", [0.0, "-0", r"\sin(\pi)"], [1e-19, "0 maybe", r"0 \text{ or 1}", "0x", False]),
    (
        "27",
        [
            "27 dollars",
            "$27.",
            r"\$27.00",
            "**27**",
            "$27$",
            "27 apples",
            r"27 \text{ ft}",
            "x = 27",
            "27cm",
            "27_{10}",
        ],
        [
            *(r"27 \text{ or 28}", "27 or 28", "27 or more", r"27\text{ million}", "27 thousand", "27 millions"),
            *("26 = 27", "27x", "27 m", "27m", "27 thirds", "at least 27", "27 at least", "x > 27", r"\pm 27", "27_8"),
            *("27!", "27 squared", "3 9", "20(7)", r"\int_0^{27} 1 dx", "27 pm", "-27", "27i", r"27\pi", "27 pi"),
        ],
    ),
    ("3000000", ["3 million", r"\$3 \text{ million}", "3,000,000 people", "3e6", "3_000_000"], ["3 billion", 3]),
    (r"7:45 \text{ p.m.}", ["7:45 PM", "7:45pm", "19:45"], ["7:45 a.m.", r"7:45 \text{ a.m.}", "7:45", "14:90", 7]),
    ("4:20", ["04:20", "4:20 pm"], ["2:10", 0.2]),
    ("2021-03-04", ["$2021-03-04$"], ["2021-04-03", 2014]),
    ("6 ft 2 in", [], ["2 ft 6 in", 12]),
    ("odd", ["Odd"], ["dod"]),
    (
        "12",
        ["3(4)", "(2)(6)", r"(24)\frac{1}{2}", r"2\binom{4}{2}"],
        ["8(4)", "(5)(7)", r"6\binom{4}{2}", r"12\text{k}"],
    ),
    ("6", ["6th", "6 years old", "6 times"], [r"6 \approx 7", "6 times two"]),
    (r"\sqrt{5}", [r"\sqrt{5} \approx 2.24"], [2.24]),
    ("60", [r"\binom{4}{2}\binom{5}{2}"], [r"\binom{11}{2}\binom{5}{1}"]),
    ("1:2:3", ["1 : 2 : 3"], ["1:3:2"]),
    (r"8\text{ cm}", [8, "8 cm", "8 centimeters", r"8\,\mathrm{cm}"], ["8 km", r"8\text{ m}", "8 cm^2", "8 cm/s"]),
    (r"8\text{ m}^2", ["8 m^2", "8 square meters", "8 m²"], ["8 m^3", "8 meters"]),
    (r"\$5", [5, "5 dollars"], ["€5", "5 cents", "5%"]),
    ("3t", ["3*t", "t 3", "3 t"], [3, "3s", "3T"]),
    ("9 h", ["9h"], [9]),
    ("61_7", ["61_{7}", "61₇", "61 base 7"], ["61_8", 61, 43]),
    ("0.25", ["25%", r"25\%", "1/4", "25 percent"], ["0.25%", 25]),
    (
        r"\frac{17}{3}",
        ["17/3", 17 / 3, r"5\frac23", "5 2/3", 5.666667, r"5.\overline{6}", "Fraction(17, 3)", r"\dfrac{17}3"],
        [5.67, 5.666666, "3/17"],
    ),
    (r"\frac{\pi}{6}", ["pi/6", "π/6", "math.pi / 6", 0.5235987755982988, r"\frac\pi6"], ["pi/3", 0.52, "6/pi"]),
    (r"3\sqrt2", ["3*sqrt(2)", "3sqrt(2)", "sqrt(18)", "3*2**0.5", 4.242641], ["3*sqrt(3)", "-3*sqrt(2)"]),
    ("x^2-4x+4", ["x**2 - 4*x + 4", "(x-2)^2", "(x - 2)**2"], ["x**2 + 4*x + 4", "y**2 - 4*y + 4", "X^2-4X+4"]),
    ("|x|", [r"\sqrt{x^2}", "Abs(x)"], ["x", "-x"]),
    ("p - q", ["-q + p", "p-q"], ["q - p", "q-p", "pq"]),
    ("4 - 3i", ["4 - 3*I", "(4-3j)", "-3i+4"], ["4 + 3*I", 4]),
    (r"\ln 3 + e^2", ["log(3) + exp(2)"], ["log(3) + 2"]),
    (
        "(5,12,-2)",
        [[5, 12, -2], "(5, 12, -2)", "[5, 12, -2]", "5, 12, -2", "x=5, y=12, z=-2"],
        [[12, 5, -2], [5, 12], 5],
    ),
    ("(20,100)", [[20, 100], "(20, 100)"], [20100, "[20, 100]", "(20, 100]"]),
    (
        "(1,3]",
        [r"\left(1, 3\right]", r"1 < x \le 3", "Interval.Lopen(1, 3)", r"x \in (1,3]"],
        ["(1,3)", [1, 3], "1<x<3"],
    ),
    (
        r"(-\infty,0) \cup (2,\infty)",
        ["x < 0 or x > 2", "(-oo, 0) U (2, oo)"],
        [r"(2,\infty)", r"(-\infty,0] \cup (2,\infty)"],
    ),
    (r"x \ge 4", ["x >= 4", "4 ≤ x", r"[4, \infty)"], ["x > 4", 4, r"y \ge 4", "x = 4"]),
    ("2,-5", [[-5, 2], "x = 2 or x = -5", r"\{-5, 2\}", "-5 and 2"], [2, [2, 5], [2, -5, 0], "2, 2"]),
    (r"2 \pm \sqrt{7}", [["2 - sqrt(7)", "2 + sqrt(7)"]], [r"2 + \sqrt{7}"]),
    ("x=1, y=2", ["y = 2, x = 1", [1, 2]], ["x=2, y=1", [2, 1]]),
    ("x=6", [6, "x = 6.0", "Eq(x, 6)"], ["y=6"]),
    ("2x - y + 4 = 0", ["y = 2x + 4", "Eq(2*x - y, -4)", "4x-2y=-8", "2*x - y + 4 = 0"], [0, "2x + y + 4 = 0", "0=0"]),
    (MATRIX, [["-1/3", 2], [["-1/3"], [2]], "Matrix([[-1/3], [2]])", read_as_non_raw_string(MATRIX)], [[2, "-1/3"]]),
    (r"\begin{pmatrix} 1 & 2 \\ 3 & 4 \end{pmatrix}", [[[1, 2], [3, 4]]], [[[1, 3], [2, 4]], [1, 2, 3, 4]]),
    ("CAB", ["cab", r"\text{CAB}"], ["ABC"]),
    (r"\text{west}", ["West", "west."], ["stew", "west or east"]),
    (r"\text{(C)}", ["C", "(c)"], ["B"]),
    ("ab", ["ba", "a*b"], ["a"]),
    (r"45^\circ", [45, "45°", "45 degrees"], ["45 radians", "45%"]),
]
GOLDS = [gold for gold, _, _ in SPELLINGS]


@pytest.mark.parametrize(("gold", "correct_answers"), [(gold, correct) for gold, correct, _ in SPELLINGS], ids=GOLDS)
def test_equivalent_notation_passes(gold, correct_answers):
    assert [value for value in correct_answers if not is_correct(gold, value)] == []


@pytest.mark.parametrize(
    ("gold", "incorrect_answers"), [(gold, incorrect) for gold, _, incorrect in SPELLINGS], ids=GOLDS
)
def test_answer_with_different_meaning_fails(gold, incorrect_answers):
    assert [value for value in incorrect_answers if is_correct(gold, value)] == []


@pytest.mark.parametrize(
    ("gold", "value", "question"),
    [
        ("61_7", 61, "Express it in base 7."),
        ("3:10", "3/10", "Find the ratio."),
        ("0.5", "0.5%", "What percent is lost?"),
        ("12", "12 m", "How many meters are left?"),
        ("12", "12 deer", "How many deer are left?"),
    ],
)
def test_the_question_resolves_an_ambiguous_answer(gold, value, question):
    assert is_correct(gold, value, question)
    assert not is_correct(gold, value)


def test_a_list_is_ordered_if_the_question_asks_for_an_order():
    assert is_correct("1, 4, 9", [9, 4, 1])
    assert not is_correct("1, 4, 9", [9, 4, 1], "List them in increasing order.")


@given(st.integers(1, 9999), st.integers(-40, 40), st.sampled_from([0, -1, 2, 10, Fraction(10001, 10000)]))
def test_numbers_of_any_magnitude_are_compared_by_relative_error(mantissa, exponent, factor):
    gold = rf"{mantissa} \times 10^{{{exponent}}}"
    value = mantissa * Fraction(10) ** exponent
    assert is_correct(gold, mantissa * 10.0**exponent)
    assert is_correct(gold, str(value))
    assert not is_correct(gold, float(value * factor))


@given(st.fractions(-100, 100, max_denominator=50).filter(bool), st.sampled_from(["cm", "kg", "hours", "dollars"]))
def test_a_unit_may_be_omitted_but_not_replaced_or_hedged(value, unit):
    gold = rf"{sympy.latex(sympy.Rational(value))} \text{{ {unit}}}"
    assert all(is_correct(gold, text) for text in (str(value), f"{value} {unit}", read_as_non_raw_string(gold)))
    assert not any(is_correct(gold, f"{value} {suffix}") for suffix in ("miles", f"{unit} or more", f"million {unit}"))


ATOMS = st.sampled_from([sympy.Symbol("x"), sympy.Symbol("t"), sympy.pi, sympy.sqrt(3), sympy.Rational(2, 5), sympy.I])
TERMS = st.builds(lambda factor, atom, power: factor * atom**power, st.integers(-9, 9), ATOMS, st.integers(1, 3))


@settings(max_examples=25)
@given(st.lists(TERMS, min_size=1, max_size=3).map(sum))
def test_an_expression_passes_as_sympy_prints_it_and_fails_once_changed(expression):
    gold = sympy.latex(expression)
    assert is_correct(gold, str(expression))
    assert is_correct(gold, read_as_non_raw_string(gold))
    assert not is_correct(gold, str(expression + sympy.Rational(1, 10**12)))


@given(st.lists(st.sampled_from([*"01.,-(){}[]$%^_:=/ ex", r"\text{", r"\frac", r"\pm", " or ", "²"])).map("".join))
def test_comparison_in_the_host_never_raises(text):
    family = math.Math(SourceConfig(), 0)
    family._checker = lambda *arguments: 0.0
    assert {family.score(gold, text) for gold in ("7", "(7, 8)", "7:30", r"7\text{ cm}")} == {0}


def test_every_public_gold_passes_from_a_non_raw_string():
    golds = [
        json.loads(line)["answer"]
        for line in Path(get_shared_data_path("tasks/math500.jsonl")).read_text().splitlines()
    ]
    assert [gold for gold in golds if not is_correct(gold, read_as_non_raw_string(gold))] == []
