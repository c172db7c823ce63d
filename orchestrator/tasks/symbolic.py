"""Compares LaTeX expressions, equations and inequalities with SymPy. This runs in a checker's process.

latex2sympy parses with a grammar, so no part of an answer is evaluated as Python.
"""

import random
import re
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import sympy
from latex2sympy2_extended.latex2sympy2 import ConversionConfig, latex2sympy

from orchestrator.tasks.math_equivalence import AnswerComparison
from orchestrator.tasks.numbers import is_close, is_rounding_of

_CONVERSION = ConversionConfig(interpret_as_mixed_fractions=False, lowercase_symbols=False)
_CONSTANTS = {sympy.Symbol("i"): sympy.I, sympy.Symbol("e"): sympy.E}
_UNEVALUATED_OPERATIONS = (sympy.Integral, sympy.Sum, sympy.Product, sympy.Limit, sympy.Derivative)
_PROSE = re.compile(r"(?<![_^])(?<![_^]\{)\\text|\d [a-zA-Z]{2,} \d|\\approx")
_PRECISION_DIGITS = 60
_EXACT_TOLERANCE = sympy.Rational(1, 10**45)
_SAMPLE_POINT_COUNT = 8


def make_check() -> Callable[[str, str, str], bool]:
    """Return the comparison that `Math` runs in a checker's worker process."""

    def check_answer(gold: str, given: str, question: str) -> bool:
        return AnswerComparison(question, compare_expressions).are_equivalent(gold, given)

    compare_expressions(r"\frac{1}{\sqrt{2}} + x", "x + 1")  # This loads the grammar before any timer runs.
    return check_answer


def compare_expressions(gold: str, given: str) -> bool:
    if re.sub(r"(?<!\d) | (?!\d)", "", gold) == re.sub(r"(?<!\d) | (?!\d)", "", given):
        return True
    if re.search(r"(?<![\^_])\d +\d", given) or gold.count("'") != given.count("'"):
        return False  # The parser would multiply the numbers, and drop the primes.
    if _PROSE.search(gold) or _PROSE.search(given):
        return False  # The parser would read "5 ft 3 in" as a product, and ignore what follows \approx.
    try:
        expected, actual = _parse_latex(gold), _parse_latex(given)
    except Exception:  # The parser raises the base class.
        return False
    if isinstance(expected, sympy.Equality) and isinstance(actual, sympy.Equality):
        return _are_proportional(expected.lhs - expected.rhs, actual.lhs - actual.rhs)
    if not (isinstance(expected, sympy.Expr) and isinstance(actual, sympy.Expr)):
        return _have_same_solutions(expected, actual)
    if _find_letters(given) - _find_letters(gold) - {"e", "i"}:
        return False  # For example, "0 maybe" is a product that equals zero.
    if actual.has(*_UNEVALUATED_OPERATIONS) and not expected.has(*_UNEVALUATED_OPERATIONS):
        return False  # The answer restates the problem.
    is_approximate = expected.has(sympy.Float) or actual.has(sympy.Float)
    if not expected.free_symbols and not expected.has(sympy.Float) and is_approximate:
        value = expected.doit().evalf(_PRECISION_DIGITS)
        if value.is_Float and not expected.doit().is_Integer and is_rounding_of(_to_fraction(value), given):
            return True
    return _are_equal(expected.doit(), actual.doit(), is_approximate)


def _parse_latex(text: str) -> Any:
    text = re.sub(r"\^\{?T\}?(?![a-zA-Z])", "^{(T)}", text)  # The parser would drop it as a transpose.
    if "\\int" not in text:  # Outside an integral, "dx" is a product.
        text = re.sub(r"(?<![a-zA-Z\\])d(?= ?[a-z])", r"d \\cdot ", text)
    # The parser adds adjacent numbers, as in "2(3)", whatever its setting for mixed numbers.
    text = re.sub(r"(?<![\w.^_])([\d.]+|\([^()]*\)) ?(?=\(|\\frac|\\binom|\{)", r"\1 \\cdot ", text)
    text = re.sub(r"(\\binom\{\d+\}\{\d+\}) ?(?=[\d(]|\\frac|\\binom)", r"\1 \\cdot ", text)
    expression = latex2sympy(text, normalization_config=None, conversion_config=_CONVERSION)
    with sympy.evaluate(False):
        return expression.xreplace(_CONSTANTS)


def _find_letters(text: str) -> set[str]:
    return set(re.findall(r"[^\W\d_]", re.sub(r"\\[a-zA-Z]+", "", text)))


def _to_fraction(value: Any) -> Fraction:
    return Fraction(*sympy.Rational(value).as_numer_denom()) if value else Fraction()


def _are_equal(expected: Any, actual: Any, is_approximate: bool) -> bool:
    """Compare two expressions. Any variables take seeded sample values, which may be negative at every second point."""
    if expected == actual:
        return True
    symbols = sorted(expected.free_symbols | actual.free_symbols, key=str)
    if not symbols:
        return _are_equal_constants(expected, actual, is_approximate)
    rng = random.Random(0)
    for index in range(_SAMPLE_POINT_COUNT):
        signs = [_sample_sign(index, rng) for _ in symbols]
        magnitudes = [sympy.Rational(rng.randrange(100, 3000 * (index + 1)), 1009) for _ in symbols]
        point = {symbol: sign * magnitude for symbol, sign, magnitude in zip(symbols, signs, magnitudes, strict=True)}
        values = expected.subs(point), actual.subs(point)
        may_leave_domain = index % 2 == 1 and not expected.has(sympy.I)
        is_outside_domain = may_leave_domain and not all(value.evalf().is_real for value in values)
        if not is_outside_domain and not _are_equal_constants(*values, is_approximate):
            return False
    return True


def _sample_sign(point_index: int, rng: random.Random) -> int:
    if point_index % 2 == 0:
        return 1
    return -1 if point_index == 1 else rng.choice((1, -1))


def _are_equal_constants(expected: Any, actual: Any, is_approximate: bool) -> bool:
    if expected == actual:
        return True
    if expected.is_Rational and actual.is_Rational and not is_approximate:
        return False
    magnitude = abs(expected.evalf(_PRECISION_DIGITS))
    error = abs((expected - actual).evalf(_PRECISION_DIGITS, maxn=1000))
    if not (magnitude.is_Number and error.is_Number and magnitude.is_finite and error.is_finite):
        return False
    if is_approximate:
        return is_close(_to_fraction(magnitude), _to_fraction(magnitude) + _to_fraction(error))
    if expected == 0:
        return sympy.simplify(actual) == 0
    return bool(error <= _EXACT_TOLERANCE * min(magnitude, 1))


def _are_proportional(expected: Any, actual: Any, require_positive: bool = False) -> bool:
    """Return whether `actual` is a non-zero constant multiple of `expected`, and optionally a positive one."""
    ratio = sympy.simplify(
        sympy.nsimplify(actual.doit(), rational=True) / sympy.nsimplify(expected.doit(), rational=True)
    )
    is_constant = bool(expected.free_symbols) and not ratio.free_symbols and ratio.is_finite and ratio != 0
    return bool(is_constant and (not require_positive or ratio.is_positive))


def _have_same_solutions(expected: Any, actual: Any) -> bool:
    """Compare inequalities with each other, or with intervals."""
    if all(hasattr(side, "gts") and len(side.free_symbols) > 1 for side in (expected, actual)):
        is_strict = [side.rel_op in "<>" for side in (expected, actual)]
        differences = [side.gts - side.lts for side in (expected, actual)]
        return is_strict[0] == is_strict[1] and _are_proportional(differences[0], differences[1], require_positive=True)
    if len(expected.free_symbols | actual.free_symbols) > 1:
        return bool(expected == actual)
    solutions = [_to_set(side) for side in (expected, actual)]
    return solutions[0] is not None and solutions[0] == solutions[1]


def _to_set(value: Any) -> Any:
    if isinstance(value, sympy.Expr | sympy.Equality) or not hasattr(value, "doit"):
        return None
    value = value.xreplace({number: sympy.Rational(str(number)) for number in value.atoms(sympy.Float)}).doit()
    if isinstance(value, sympy.Set):
        return value
    conditions = value.args if isinstance(value, sympy.And) else [value]
    return sympy.Intersection(*(condition.as_set() for condition in conditions)) if value.free_symbols else None
