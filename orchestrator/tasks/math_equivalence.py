"""Decides whether two math answers have the same meaning. No variable, unit, base or hedge is dropped to match.

Collections, clock times, numerals, words and numbers are compared as text, and expressions by a callback.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction

from orchestrator.tasks.answer_text import strip_wrappers
from orchestrator.tasks.latex import Collection, normalize_latex, parse_collection
from orchestrator.tasks.numbers import has_float, is_close, is_rounding_of, parse_number
from orchestrator.tasks.python_math import convert_to_latex, rewrite_container
from orchestrator.tasks.quantities import Quantity, are_compatible, parse_quantity

_NAME = r"(?:[a-zA-Z]|\\(?!frac|sqrt|pi)[a-z]+)(?:_\{?\w+\}?)?(?:\([a-z]\))?"
_ASSIGNMENT = re.compile(rf"({_NAME}|\([a-z](?:, ?[a-z])+\)|[A-Z]{{2}}) ?(?:=|\\in(?![a-z])) ?([^=]+)")
_INEQUALITY = re.compile(r"[<>]|\\(?:le|ge|ne)(?![a-z])")
_CLOCK = re.compile(
    r"(?P<hour>\d{1,2})(?::(?P<minute>[0-5]\d))? ?(?:\\text\{ ?)?(?:(?P<meridiem>[ap])\.? ?m\.?)?\}?", re.IGNORECASE
)
_DATE_OR_LONG_RATIO = re.compile(r"\d{4}-\d\d-\d\d|\d\d?/\d\d?/\d{2,4}|[^:]*:[^:]*:.*")
_NUMERAL = re.compile(r"\(?(-?\d[\dA-F]*(?:\.\d+)?|[A-F]+\d[\dA-F]*)\)?(?: ?_ ?\{?| \(?base )(\d{1,2})[})]?")
_PYTHON_NUMERAL = re.compile(r"0([box])([\da-f]+)")
_BASE_NAMES = dict(enumerate(["two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"], start=2))
_BASE_ADJECTIVES = {2: "binary", 8: "octal"}
_WORDS = re.compile(r"[^\W\d_]+(?:[ .'-]+[^\W\d_]+)*")
_OPTION_LETTER = re.compile(r"\(([A-Ea-e])\)|([A-E])")
_SYMBOL_WORDS = frozenset(("pi", "oo", "inf", "infinity", "theta", "alpha", "beta", "I", "E"))
_ASKS_FOR_ORDER = re.compile(r"(?:ascend|descend|increas|decreas)ing order|(?:least|smallest|greatest|largest) to ")
_ASKS_FOR_PERCENTAGE = re.compile(r"(?:what|how many|as a|nearest(?: \w+)*|in) percent|percentage")


@dataclass(frozen=True)
class AnswerComparison:
    question: str
    """It resolves what an answer alone leaves open, such as whether "3:10" is a time or a ratio."""
    compare_expressions: Callable[[str, str], bool]
    """It takes the gold and the given answer, both as LaTeX."""

    def are_equivalent(self, gold: str, given: str) -> bool:
        gold, given = (rewrite_container(normalize_latex(text)) for text in (gold, given))
        if not given or not gold:
            return False
        if gold == given:
            return True
        gold_items, given_items = self._parse_items(gold), self._parse_items(given)
        if not (_is_list(gold_items) and _is_list(given_items)):
            gold_name, gold_value = _split_assignment(gold)
            given_name, given_value = _split_assignment(given)
            if gold_name and gold_name == given_name:
                return self.are_equivalent(gold_value, given_value)
            if gold_name and not _is_relation(given, is_list=_is_list(given_items)):
                return self.are_equivalent(gold_value, given)
            if given_name and not _is_relation(gold, is_list=_is_list(gold_items)):
                return self.are_equivalent(gold, given_value)
            if _INEQUALITY.search(gold + " " + given) and not (_is_list(gold_items) or _is_list(given_items)):
                return self._compare_symbolically(gold, given)
        if gold_items or given_items:
            gold_items = gold_items or Collection("list", [gold])
            given_items = given_items or Collection("list", [given])
            return self._match_collections(gold_items, given_items)
        for compare in (self._match_clock_times, self._match_numerals, _match_words):
            verdict = compare(gold, given)  # None means that the comparison does not apply.
            if verdict is not None:
                return verdict
        return self._match_quantities(gold, given)

    def _parse_items(self, text: str) -> Collection | None:
        """Return the collection that `text` is, or None. The commas of "1,200" and "x = 1,200 cm" separate no items."""
        value = parse_quantity(_split_assignment(text)[1], self.question).value
        return None if parse_number(value) is not None else parse_collection(text)

    def _match_collections(self, gold: Collection, given: Collection) -> bool:
        if len(gold.items) != len(given.items):
            return False
        gold_names, given_names = _get_distinct_names(gold), _get_distinct_names(given)
        if given_names and not gold_names:  # As in "y = 2, x = 1" for the gold "(1, 2)".
            given_items = sorted(given.items) if set(given_names) <= set("xyz") else given.items
            return gold.kind in ("()", "list", "vector") and self._match_ordered(gold.items, given_items)
        if gold.kind in ("list", "set") and given.kind in ("list", "set", "vector", "[]"):
            if given.kind == "[]" and gold.kind == "set":
                return False
            is_permutation = all(item.isalpha() and item.isupper() for item in gold.items)
            is_ordered = gold.kind == "list" and (
                (gold_names and not given_names)
                or (is_permutation and gold.items != sorted(gold.items))
                or _ASKS_FOR_ORDER.search(self.question)
            )
            if not is_ordered:
                return self._match_unordered(gold.items, given.items)
        elif not self._have_compatible_brackets(gold, given):
            return False
        return self._match_ordered(gold.items, given.items)

    def _have_compatible_brackets(self, gold: Collection, given: Collection) -> bool:
        kinds = {gold.kind, given.kind}
        if len(kinds) == 1:
            return True
        if kinds & {"set", "(]", "[)"}:
            return False
        if len(gold.items) == 2 and kinds == {"()", "[]"}:
            return False
        # A Python list or a bare pair does not say whether an interval is open, so it reads as closed.
        return "interval" not in self.question.lower() or "()" not in kinds or "infty" in "".join(gold.items)

    def _match_ordered(self, gold_items: list[str], given_items: list[str]) -> bool:
        return all(map(self.are_equivalent, gold_items, given_items, strict=True))

    def _match_unordered(self, gold_items: list[str], given_items: list[str]) -> bool:
        remaining = list(given_items)
        for gold in gold_items:
            index = next((index for index, given in enumerate(remaining) if self.are_equivalent(gold, given)), None)
            if index is None:
                return False
            del remaining[index]
        return True

    def _match_clock_times(self, gold: str, given: str) -> bool | None:
        """Compare clock times, dates and ratios of three or more terms, whose parts would commute as arithmetic."""
        if _DATE_OR_LONG_RATIO.fullmatch(gold) or _DATE_OR_LONG_RATIO.fullmatch(given):
            return gold.replace(" ", "") == given.replace(" ", "")
        gold_time, given_time = _CLOCK.fullmatch(gold), _CLOCK.fullmatch(given)
        times = [time for time in (gold_time, given_time) if time and (time["minute"] or time["meridiem"])]
        if not times or ("ratio" in self.question.lower() and not any(time["meridiem"] for time in times)):
            return None
        if not (gold_time and given_time) or len(times) < 2:
            return False
        if not gold_time["meridiem"] and int(gold_time["hour"]) <= 12:
            has_same_hour = int(gold_time["hour"]) == int(given_time["hour"])
            return has_same_hour and gold_time["minute"] == (given_time["minute"] or "00")
        is_24_hour_time = given_time["hour"].startswith("0") or int(given_time["hour"]) > 12
        is_unambiguous = bool(given_time["meridiem"]) or is_24_hour_time
        return is_unambiguous and _count_minutes(gold_time) == _count_minutes(given_time)

    def _match_numerals(self, gold: str, given: str) -> bool | None:
        """Compare numerals with a base, such as "61_7". One without a base matches only if the question implies it."""
        gold_digits, gold_base = _split_numeral(gold)
        given_digits, given_base = _split_numeral(given)
        base = gold_base or given_base
        if not base:
            return None
        if gold_base != given_base and ((gold_base and given_base) or not self._implies_base(base)):
            return False
        return gold_digits.upper().lstrip("0") == given_digits.upper().lstrip("0")

    def _implies_base(self, base: int) -> bool:
        if base == 10:
            return True
        patterns = [rf"base[ $-]*(?:{base}|{_BASE_NAMES.get(base, base)})\b", rf"_\{{?{base}\b"]
        if base in _BASE_ADJECTIVES:
            patterns.append(_BASE_ADJECTIVES[base])
        return re.search("|".join(patterns), self.question) is not None

    def _match_quantities(self, gold_text: str, given_text: str) -> bool:
        gold = parse_quantity(gold_text)
        given = parse_quantity(given_text, self.question, gold.unit)
        if given.unit and not gold.unit:
            gold = parse_quantity(gold_text, self.question, given.unit)
        if not are_compatible(gold.unit, given.unit):
            return False
        return any(self._match_values(gold.value, given.value, factor) for factor in self._list_factors(gold, given))

    def _list_factors(self, gold: Quantity, given: Quantity) -> list[Fraction]:
        """Return the factors by which the given value may be multiplied to equal the gold value."""
        factor = Fraction(given.scale, gold.scale)
        if gold.unit == "percent" and not given.unit:
            return [factor, factor * 100]
        if given.unit == "percent" and not gold.unit:
            # The gold 25 may be a percentage without its sign. The gold 0.5 is a proportion.
            is_proportion = abs(parse_number(gold.value) or Fraction()) <= 1
            if is_proportion and not _ASKS_FOR_PERCENTAGE.search(self.question.lower()):
                return [factor / 100]
            return [factor] if is_proportion else [factor, factor / 100]
        return [factor]

    def _match_values(self, gold: str, given: str, factor: Fraction) -> bool:
        expected, actual = parse_number(gold), parse_number(given)
        if expected is None or actual is None:
            return self._compare_symbolically(gold, given, factor)
        if expected == actual * factor:
            return True
        if not has_float(gold) and expected.denominator != 1 and is_rounding_of(expected / factor, given):
            return True
        return (has_float(gold) or has_float(given)) and is_close(expected, actual * factor)

    def _compare_symbolically(self, gold: str, given: str, factor: Fraction = Fraction(1)) -> bool:
        log_command = r"\log" if re.search(r"\\log(?!_)", gold) else r"\ln"
        gold, given = (_convert_operand(text, log_command) for text in (gold, given))
        if factor != 1:
            given = rf"({given}) \cdot \frac{{{factor.numerator}}}{{{factor.denominator}}}"
        return self.compare_expressions(gold, given)


def _convert_operand(text: str, log_command: str) -> str:
    """Return LaTeX that the expression parser reads correctly: it knows no digit groups and no mixed numbers."""
    if re.fullmatch(r"-?\d*\.\d+", text):
        return text
    if (value := parse_number(text)) is not None:
        fraction = rf"\frac{{{value.numerator}}}{{{value.denominator}}}"
        return rf"1.0 \cdot {fraction}" if has_float(text) else fraction
    text = re.sub(r"(?<![\w.^_])(\d+) ?(\\frac\{\d+\}\{\d+\})", r"(\1 + \2)", text)
    text = re.sub(r"(\d*)\.(\d*)\\overline\{(\d+)\}", _convert_repeating_decimal, text)
    return convert_to_latex(text, log_command)


def _convert_repeating_decimal(match: re.Match[str]) -> str:
    integer_digits, fixed_digits, repetend = match.groups()
    repeating_part = Fraction(int(repetend), 10 ** len(repetend) - 1)
    value = (int(f"0{integer_digits}{fixed_digits}") + repeating_part) / 10 ** len(fixed_digits)
    return rf"\frac{{{value.numerator}}}{{{value.denominator}}}"


def _is_list(items: Collection | None) -> bool:
    return items is not None and items.kind == "list"


def _is_relation(text: str, is_list: bool) -> bool:
    return not is_list and ("=" in text or text.startswith("Eq(") or _INEQUALITY.search(text) is not None)


def _split_assignment(text: str) -> tuple[str, str]:
    """Split "x = 5" into its name and its value. The name is "" if `text` is not an assignment."""
    match = _ASSIGNMENT.fullmatch(text) or re.fullmatch(rf"Eq\(({_NAME}), (.+)\)", text)
    if match is None or (len(match[1]) == 1 and re.search(rf"(?<![a-zA-Z\\]){match[1]}(?![a-zA-Z])", match[2])):
        return "", text
    return match[1].replace(" ", ""), match[2]


def _get_distinct_names(collection: Collection) -> list[str]:
    """Return the names in "x = 1, y = 2", and nothing for "x = 1, x = 2" or "x_1 = 1, x_2 = 2"."""
    names = [_split_assignment(item)[0].partition("_")[0] for item in collection.items]
    return names if all(names) and len(set(names)) == len(names) > 1 else []


def _count_minutes(time: re.Match[str]) -> int:
    """Return the minutes since midnight."""
    hour = int(time["hour"])
    if time["meridiem"]:
        hour %= 12
        if time["meridiem"].lower() == "p":
            hour += 12
    return 60 * hour + int(time["minute"] or 0)


def _split_numeral(text: str) -> tuple[str, int | None]:
    if numeral := _NUMERAL.fullmatch(text):
        return numeral[1], int(numeral[2])
    if numeral := _PYTHON_NUMERAL.fullmatch(text):
        return numeral[2], {"b": 2, "o": 8, "x": 16}[numeral[1]]
    return text, None


def _match_words(gold: str, given: str) -> bool | None:
    """Compare words and strings of letters in order, where an expression parser would see a commutative product."""
    gold, given = strip_wrappers(gold), strip_wrappers(given)
    if (gold_option := _OPTION_LETTER.fullmatch(gold)) and (given_option := re.fullmatch(r"\(?([A-Ea-e])\)?", given)):
        return (gold_option[1] or gold_option[2]).upper() == given_option[1].upper()
    if not (_WORDS.fullmatch(gold) and _WORDS.fullmatch(given)) or {gold, given} & _SYMBOL_WORDS:
        return None
    gold_letters, given_letters = (re.sub(r"[ .']", "", text) for text in (gold, given))
    has_short_names = all(len(name) <= 3 for name in re.split("[ -]+", gold))
    is_alphabetical = list(gold_letters) == sorted(set(gold_letters))
    is_product = len(gold_letters) <= 2 or "-" in gold or is_alphabetical or not set(gold_letters) & set("aeiouy")
    if gold.islower() and has_short_names and is_product and gold != "no":
        return None
    if len(gold_letters) == 1:
        return gold == given
    return gold_letters.casefold() == given_letters.casefold()
