"""Normalizes the typography of a LaTeX answer, and splits it into items. Neither changes its value."""

import re
from dataclasses import dataclass
from typing import Literal

from orchestrator.tasks.answer_text import strip_wrappers
from orchestrator.tasks.numbers import replace_unicode_math

_ARGUMENT = r"\s*(\\[a-zA-Z]+|[0-9a-zA-Z])"
_GROUP = r"\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*\}"
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"(?<=\d)(?:,\\!\s*|\{,\}|\\,)(?=\d{3}(?!\d))", ""),
        (r"\\(?:left|right|[bB]igg?[lr]?|displaystyle)(?![a-zA-Z])|\\!", ""),
        (r"(?<!\\)\\[,;: ]|\\q?quad|~", " "),
        (r"\\[dtc]frac", r"\\frac"),
        (r"\\[dt]binom", r"\\binom"),
        (r"\\(?:text[a-z]{0,6}|mathrm|mbox)\s*\{", r"\\text{"),
        (r"\\text\{\s*(and|or)\s*\}", r" \1 "),
        (r"\\text\{([ei])\}", r" \1"),
        (r"\\text\{\s*\}", " "),
        (r"\\operatorname\{([a-z]+)\}", r"\\\1 "),
        (r"\\([$%])", r"\1"),
        (r"\^\s*\{\s*\\circ\s*\}|\\degree", r"^\\circ"),
        (r"\\varnothing|^\\\{\s*\\\}$", r"\\emptyset"),
        (r"<=|\\leq(?:slant)?(?![a-z])", r"\\le "),
        (r">=|\\geq(?:slant)?(?![a-z])", r"\\ge "),
        (r"^(.*(?:\\frac|\\sqrt|\\pi|/).*?)\s*(?:\\approx|≈)\s*-?\d*\.\d+$", r"\1"),
        (r"^(\d+)(?:st|nd|rd|th|\^\{?\\text\{(?:st|nd|rd|th)\}\}?)$", r"\1"),
        (r"\\mathbb\s*\{R\}", r"(-\\infty, \\infty)"),
        (r"\\neq", r"\\ne "),
        (rf"\\(frac|sqrt|binom)(?![a-zA-Z]){_ARGUMENT}", r"\\\1{\2}"),
        (rf"(\\(?:frac|binom)\s*{_GROUP}){_ARGUMENT}", r"\1{\2}"),
        (r"\s+", " "),
    ]
]
_MATRIX = re.compile(r"[(\[]?\s*\\begin\{([pb]?matrix|array)\}(?:\{[clr]+\}(?=.*array))?(.*)\\end\{\1\}\s*[)\]]?")
_OPENING = r"\\langle|\\\{|[(\[{]"
_CLOSING = r"\\rangle|\\\}|[)\]}]"
_BRACKETED = re.compile(rf"({_OPENING})(.*?)({_CLOSING})")
_LIST_SEPARATORS = (r"\\cup|(?<=[)\]]) ?U ?(?=[(\[])", r",? (?:and|or) |;|, |,(?!\d{3}(?!\d))", ",")

type CollectionKind = Literal["list", "set", "vector", "matrix", "()", "[]", "(]", "[)"]
_KINDS_BY_BRACKETS: dict[str, CollectionKind] = {
    "()": "()",
    "[]": "[]",
    "(]": "(]",
    "[)": "[)",
    r"\langle\rangle": "vector",
}


@dataclass(frozen=True)
class Collection:
    kind: CollectionKind
    """A `list` has no brackets. A `vector` has angle brackets, and stands for a Python list too."""
    items: list[str]
    """The rows of a matrix with several rows and columns are vectors."""


def normalize_latex(text: str) -> str:
    text = strip_wrappers(replace_unicode_math(text))
    if "matrix}" in text or "{array}" in text:  # A non-raw Python string halves each row separator.
        text = re.sub(r"(?<!\\)\\(?=[\s\d-])", r"\\\\", text)
    else:
        text = re.sub(r"\\\\(?=[a-zA-Z])", r"\\", text)
    text = re.sub(r"(?<![\\\d])\$([^$]*[^$\s\\])\$(?!\d)", r"\1", text)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return strip_wrappers(re.sub(r"(?<!\.)\.$", "", text.strip()))


def parse_collection(text: str) -> Collection | None:
    """Split a matrix, tuple, interval, set, union or list. "a \\pm b" is a list of two items."""
    if (matrix := _MATRIX.fullmatch(text)) and "\\end" not in matrix[2]:
        rows = [[cell.strip() for cell in row.split("&")] for row in matrix[2].split("\\\\") if row.strip()]
        if len(rows) == 1 or all(len(row) == 1 for row in rows):
            return Collection("matrix", [cell for row in rows for cell in row])
        return Collection("matrix", [format_vector(row) for row in rows])
    for separator in _LIST_SEPARATORS:
        items = _split_top_level(text, separator)
        if len(items) > 1:
            return Collection("list", _expand_plus_minus(items))
    if (bracketed := _BRACKETED.fullmatch(text)) and _is_balanced(bracketed[2]):
        opening, content, closing = bracketed.groups()
        items = _split_top_level(content, ",")
        if opening.endswith("{") and closing.endswith("}"):
            return Collection("set", _expand_plus_minus(items))
        if "\\pm" not in content and len(items) > 1 and opening + closing in _KINDS_BY_BRACKETS:
            return Collection(_KINDS_BY_BRACKETS[opening + closing], items)
    items = _expand_plus_minus([text])
    return Collection("list", items) if len(items) > 1 else None


def format_vector(items: list[str]) -> str:
    return rf"\langle {', '.join(items)} \rangle"


def _split_top_level(text: str, separator: str) -> list[str]:
    items = []
    depth = 0
    start = 0
    for token in re.finditer(rf"(?P<opening>{_OPENING})|(?P<closing>{_CLOSING})|{separator}", text):
        if token.lastgroup:
            depth += 1 if token.lastgroup == "opening" else -1
        elif not depth:
            items.append(text[start : token.start()].strip())
            start = token.end()
    return [*items, text[start:].strip()]


def _is_balanced(text: str) -> bool:
    depth = 0
    for token in re.finditer(rf"({_OPENING})|{_CLOSING}", text):
        depth += 1 if token[1] else -1
        if depth < 0:
            return False
    return depth == 0


def _expand_plus_minus(items: list[str]) -> list[str]:
    expanded = []
    for item in items:
        if "\\pm" in item.replace("\\pmod", ""):
            expanded += [item.replace("\\pm", "+").replace("\\mp", "-"), item.replace("\\pm", "-").replace("\\mp", "+")]
        else:
            expanded.append(item)
    return expanded
