"""Parses numbers as people, spreadsheets, Python and LaTeX write them, and compares them by relative error."""

import re
import unicodedata
from fractions import Fraction

_DECIMAL = r"(?:(?:[1-9]\d{0,2}(?:(?:,\d{3})+|(?: \d{3})+)|\d+)(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d{1,3})?"
_NUMBER = re.compile(rf"([-+]?) ?(?:({_DECIMAL})|(?:(\d+) )?(\d+/0*[1-9]\d*))")
_LATEX_FRACTION = re.compile(r"(?:(?<=\d) ?)?\\frac\{(\d+)\}\{(\d+)\}$")
_POWER_OF_TEN = re.compile(r" ?(?:\\times|\\cdot|\*|x) ?10(?:\^|\*\*)[{(]?([-+]?\d{1,3})[})]?$")
CURRENCY_SIGNS = "$€£¥₹"
_CURRENCY = re.compile(rf"^([-+]?)[{CURRENCY_SIGNS}] ?| ?[{CURRENCY_SIGNS}]$")
_ACCOUNTING_NEGATIVE = re.compile(rf"[{CURRENCY_SIGNS} ]*\((.+)\)|(.+)-")
_FLOAT_MARK = re.compile(r"\.\d|\d[eE][-+]?\d")
_SYMBOLS = str.maketrans(
    {"−": "-", "–": "-", "⁄": "/", "°": r"^\circ ", "×": r"\times ", "·": r"\cdot ", "⋅": r"\cdot ", "÷": "/"}
    | {"π": r"\pi ", "∞": r"\infty ", "≤": r"\le ", "≥": r"\ge ", "≠": r"\ne ", "±": r"\pm ", "∪": r"\cup "}
    | {"θ": r"\theta ", "α": r"\alpha ", "β": r"\beta ", "∈": r"\in ", "∅": r"\emptyset "}
)
_MAX_NUMBER_CHARS = 500
_RELATIVE_TOLERANCE = Fraction(1, 10**9)
_MAX_ABSOLUTE_TOLERANCE = Fraction(1, 1000)
_FLOAT_RESOLUTION = Fraction(1, 2**51)
_MIN_ROUNDED_DIGITS = 6


def replace_unicode_math(text: str) -> str:
    """Replace Unicode math characters with LaTeX. NFKC alone would turn 10² into 102, and 1½ into 11⁄2."""
    if text.isascii():
        return text.strip()
    text = re.sub("[⁰¹²³⁴-⁹⁺⁻ⁿ]+", r"^{\g<0>}", text)
    text = re.sub("[₀-₉]+", r"_{\g<0>}", text)
    text = unicodedata.normalize("NFKC", re.sub(r"(?<=\d)(?=[¼-¾⅐-⅞])", " ", text))
    return re.sub(r"√(\d+(?:\.\d+)?|\w|\([^()]*\))", r"\\sqrt{\1}", text).translate(_SYMBOLS).strip()


def parse_number(text: str) -> Fraction | None:
    """Return the one number that `text` is, such as "$1,200", "1½", "\\frac{3}{4}" or "2 \\times 10^{-9}"."""
    if len(text) > _MAX_NUMBER_CHARS:
        return None
    text = _CURRENCY.sub(r"\1", replace_unicode_math(text))
    text = _POWER_OF_TEN.sub(r"e\1", _LATEX_FRACTION.sub(r" \1/\2", text)).strip()
    match = _NUMBER.fullmatch(text)
    if match is None:
        return None
    sign, *parts = match.groups()
    return sum((Fraction(sign + re.sub("[, ]", "", part)) for part in parts if part), Fraction())


def has_float(text: str) -> bool:
    return _FLOAT_MARK.search(text) is not None


def is_close(expected: Fraction, actual: Fraction) -> bool:
    """Return whether the two differ only by floating-point error.

    The tolerance is relative. It is capped so that neighbouring integers differ wherever a float can tell them apart.
    """
    tolerance = min(_RELATIVE_TOLERANCE * abs(expected), _MAX_ABSOLUTE_TOLERANCE)
    return abs(actual - expected) <= max(tolerance, _FLOAT_RESOLUTION * abs(expected))


def is_rounding_of(expected: Fraction, text: str) -> bool:
    """Return whether `text` is `expected`, correctly rounded to a decimal of at least six significant digits."""
    match = re.fullmatch(r"-?(\d*)\.(\d{3,})", text)
    if not match or len((match[1] + match[2]).lstrip("0")) < _MIN_ROUNDED_DIGITS:
        return False
    return 2 * abs(Fraction(text) - expected) * 10 ** len(match[2]) <= 1


def could_be_negative(text: str) -> bool:
    """Return whether `text` is in accounting notation, which writes -2 as "(2)" or "2-"."""
    match = _ACCOUNTING_NEGATIVE.fullmatch(text)
    return match is not None and "\\" not in text and parse_number(match[1] or match[2]) is not None
