"""Splits a math answer into its value and its unit. A variable, a hedge or a scale word is never taken for a unit."""

import re
from dataclasses import dataclass

from orchestrator.tasks.numbers import CURRENCY_SIGNS

_UNIT_SPELLINGS = """
    dollar $ usd; euro € eur; pound £ gbp lb lbs; yen ¥; rupee ₹ rs; cent ¢; percent % pct; degree deg; radian rad;
    meter metre m; centimeter centimetre cm; millimeter millimetre mm; kilometer kilometre km; nanometer nm;
    inch inches in; foot feet ft; yard yd; mile mi; acre; hectare ha; unit; mph; kph kmh;
    gram g; kilogram kilo kg; milligram mg; ounce oz; ton tonne; liter litre l; milliliter millilitre ml; gallon gal;
    second sec s; minute min; hour hr h; day; week; month; year yr; millisecond ms; celsius; fahrenheit; kelvin;
    joule; newton; watt; volt; hertz hz; mole mol; person people; child children; man men; woman women; fish; sheep
"""
_UNITS = {spelling: group.split()[0] for group in _UNIT_SPELLINGS.split(";") for spelling in group.split()}
_UNIT_SYNONYMS = {"mph": "mile / hour", "kph": "kilometer / hour"}
_SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_NOT_UNITS = re.compile(
    r"(?:or|and|not|no|nor|but|if|unless|perhaps|maybe|possibly|probably|about|around|approx\w*|roughly|ish|at|to|than"
    r"|more|less|fewer|least|most|over|under|above|below|max\w*|minimum|plus|minus|negative|mod\w*|base|pi|sqrt"
    r"|squared|cubed|factorial|root|double|twice|half|halves|third|zero|one|two|three|four|five|six|seven|eight|nine|ten"
    r"|(?:four|fif|six|seven|eigh|nin|ten|twelf|hundred|thousand|million)th|dozen|hundred|thousand|\w+illion|lakh|crore"
    r"|bn|mn|mil|grand|[ap]\.?m|bce?|is|wrong|guess|sin|cos|tan|log)s?"
)
_QUALIFIERS = frozenset(
    ("per", "square", "sq", "cubic", "squared", "cubed", "each", "of", "old", "long", "left", "total")
)
_POWER = r"(?: ?\^ ?\{?[23]\}?)?"
_TEXT_SUFFIX = re.compile(rf"(.*?\S) ?((?:\\text\{{[^{{}}]*\}}{_POWER}[ /]*)+)")
_UNMARKED_SUFFIX = re.compile(rf"(.*?[\d)}}]|.*?\\?pi(?= ))( ?)((?:[a-zA-Z]+\.?{_POWER}(?:[ /]+|$)){{1,4}})")
_SIGN_SUFFIX = re.compile(rf"(.*?\S) ?([%¢{CURRENCY_SIGNS}]|\^ ?\\circ(?: ?(?:\\text\{{ ?[CF]\}}|[CF]))?)")
_CURRENCY_PREFIX = re.compile(rf"([-+]?) ?([{CURRENCY_SIGNS}]) ?(.+)")
_UNAMBIGUOUS_SYMBOLS = frozenset(("cm", "km", "kg", "ft", "mm", "ml", "oz", "lb"))
"""Unlike "mg" in "2mg", these are not products of variables even without a space before them."""


@dataclass(frozen=True)
class Quantity:
    value: str
    unit: str = ""
    """The unit in its canonical spelling, or "" if there is none."""
    scale: int = 1
    """The factor that a word such as "million" stands for."""


def parse_quantity(text: str, question: str = "", expected_unit: str = "") -> Quantity:
    """Split `text`. A single letter is a variable, unless it is in \\text{}, or spells `expected_unit`.

    `question` shows which other words are units or counted things.
    """
    if prefix := _CURRENCY_PREFIX.fullmatch(text):
        rest = parse_quantity(prefix[1] + prefix[3], question)
        currency = _UNITS[prefix[2]]
        if not rest.unit or rest.unit.startswith(("/", currency)):
            return Quantity(rest.value, f"{currency} {rest.unit.removeprefix(currency).strip()}".strip(), rest.scale)
        return Quantity(text)
    if suffix := _SIGN_SUFFIX.fullmatch(text):
        temperature = {"C": " celsius", "F": " fahrenheit"}.get(suffix[2].rstrip("}")[-1], "")
        return Quantity(suffix[1], _UNITS.get(suffix[2], "degree" + temperature))
    if suffix := _TEXT_SUFFIX.fullmatch(text):
        return _build_quantity(suffix[1], suffix[2].replace("\\text", " ")) or Quantity(text)
    if suffix := _UNMARKED_SUFFIX.fullmatch(text):
        value, space, unit_text = suffix.groups()
        quantity = _build_quantity(value, unit_text)
        if quantity is None:
            return Quantity(text)
        is_expected_unit = bool(expected_unit) and quantity.unit == expected_unit
        if is_expected_unit or _is_unit_text(unit_text, question, follows_space=bool(space)):
            return quantity
    return Quantity(text)


def are_compatible(first_unit: str, second_unit: str) -> bool:
    """Return whether the units are equal, or one is omitted or less specific ("degree" for "degree celsius")."""
    shorter, longer = sorted((first_unit.split(), second_unit.split()), key=len)
    if longer[: len(shorter)] == shorter:
        extra_words = longer[len(shorter) :]
        return not shorter or not extra_words or (extra_words[0].isalpha() and shorter != ["percent"])
    return False


def _build_quantity(value: str, suffix: str) -> Quantity | None:
    """Return `value` with the scale and the unit that `suffix` spells, or None if `suffix` contains anything else."""
    words = re.findall(r"[ap]\.m|[^\W\d]+|\^ ?\{?\d|[^\s.{}]", suffix.lower())
    if any(letter not in _UNITS for letter in re.findall(r"\b[a-z]\b", suffix)):
        return None
    scale = 1
    while words and words[0] in _SCALES:
        scale *= _SCALES[words.pop(0)]
    unit: list[str] = []
    power = ""
    for word in words:
        if word in ("square", "sq", "cubic") and word != words[-1]:
            power = "^3" if word == "cubic" else "^2"
        elif unit and (word[0] == "^" or word in ("squared", "cubed")):
            unit[-1] += "^" + {"squared": "2", "cubed": "3"}.get(word, word[-1])
        elif word in ("per", "/"):
            unit.append("/")
        elif word in _UNITS or (word.isalpha() and not _NOT_UNITS.fullmatch(word)):
            name = _UNITS.get(word) or _UNITS.get(word.removesuffix("s")) or word.removesuffix("s")
            unit.append(_UNIT_SYNONYMS.get(name, name) + power)
            power = ""
        else:
            return None
    return Quantity(value, " ".join(unit), scale)


def _is_unit_text(text: str, question: str, follows_space: bool) -> bool:
    words = re.findall("[a-z]+", text.lower())
    is_compound = len(words) > 1 and any(len(word) > 1 and word in _UNITS for word in words)
    return all(_is_unit_word(word, question, follows_space) or (is_compound and word in _UNITS) for word in words)


def _is_unit_word(word: str, question: str, follows_space: bool) -> bool:
    if len(word) == 1:
        return follows_space and word in _UNITS and bool(re.search(rf"\b{_UNITS[word][:3]}\w+s\b", question.lower()))
    if word in _UNITS:
        return follows_space or len(word) > 2 or word in _UNAMBIGUOUS_SYMBOLS
    if word in _SCALES or word in _QUALIFIERS:
        return True
    is_plural = len(word) > 3 and word.endswith("s")
    return follows_space and (is_plural or (len(word) > 2 and bool(re.search(rf"\b{word}s?\b", question.lower()))))
