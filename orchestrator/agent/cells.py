"""Finds the Python cell in a text: a fenced Python block, or `<python>` tags.

A delimiter inside a Python string literal is part of the code. A delimiter that prose only mentions opens no cell.
"""

import re
import textwrap
from dataclasses import dataclass

OPEN_TAG = "<python>"
CLOSE_TAG = "</python>"
FENCE = "```"

_PYTHON_FENCE = r"(?<!`)`{3,}+[ \t]*+(?i:i?python3?|py3?|repl|tool_code)[ \t\r]*+\n"
_OPENING_TAG = re.compile(OPEN_TAG)
_ANY_OPENER = re.compile(f"{OPEN_TAG}|{_PYTHON_FENCE}")
_BARE_FENCE = re.compile(r"\s*+(`{3,}+)[ \t\r]*+\n")
_CODE_TOKEN = re.compile(
    "|".join(
        [
            r"(?P<string>(?P<triple>'''|\"\"\")(?:\\.|[^\\])*?(?P=triple))",
            r"(?P<open_triple>'''|\"\"\")",
            r"(?P<line_string>(?P<quote>['\"])(?:\\.|[^\\\n])*?(?P=quote))",
            r"(?P<open_quote>['\"][^\n]*+\Z)",
            rf"(?P<comment>\#(?:(?!{CLOSE_TAG})[^\n])*+)",
            rf"(?P<opener>{OPEN_TAG}|{_PYTHON_FENCE})",
            rf"(?P<closer>{CLOSE_TAG}|`{{3,}}+)",
        ]
    ),
    re.DOTALL,
)


@dataclass(frozen=True)
class Cell:
    code: str
    start: int
    """The offset of its opening delimiter."""
    end: int
    """The offset after its closing delimiter."""


def cell(code: str) -> str:
    """Wrap `code` in `<python>` tags, so that a reply runs it."""
    return f"{OPEN_TAG}\n{code}\n{CLOSE_TAG}"


def find_opener(text: str, offset: int, tags_only: bool) -> re.Match[str] | None:
    return (_OPENING_TAG if tags_only else _ANY_OPENER).search(text, offset)


def find_closed_cell(text: str, offset: int = 0, tags_only: bool = False) -> Cell | None:
    """Return the first cell from `offset` on that further text could not extend."""
    while opener := find_opener(text, offset, tags_only):
        if closed_cell := _scan_cell(text, opener, tags_only):
            return closed_cell
        offset = opener.end()
    return None


def find_malformed_cell(text: str, offset: int = 0, tags_only: bool = False) -> Cell | None:
    """Return the cell of a complete `text` in which a string literal, or the fenced block itself, is unterminated."""
    opener = find_opener(text, offset, tags_only)
    if not opener:
        return None
    is_tagged = opener[0] == OPEN_TAG
    code, closer, _ = text[opener.end() :].partition(CLOSE_TAG if is_tagged else FENCE)
    if is_tagged and not closer:
        return None
    return Cell(_normalize_code(code), opener.start(), len(text))


def _scan_cell(text: str, opener: re.Match[str], tags_only: bool) -> Cell | None:
    """Return the cell that `opener` starts, or None if another opener or an open string precedes any closer."""
    code_start = opener.end()
    fence_length = opener[0].count("`")
    if not fence_length and not tags_only and (inner_fence := _BARE_FENCE.match(text, code_start)):
        code_start = inner_fence.end()
        fence_length = len(inner_fence[1])
    for token in _CODE_TOKEN.finditer(text, code_start):
        if token.lastgroup in ("open_triple", "open_quote"):
            return None
        if token.lastgroup == "opener" and (token[0] == OPEN_TAG or not tags_only):
            return None
        if token.lastgroup == "closer" and (token[0] == CLOSE_TAG or 0 < fence_length <= len(token[0])):
            return Cell(_normalize_code(text[code_start : token.start()]), opener.start(), token.end())
    return None


def _normalize_code(code: str) -> str:
    return textwrap.dedent(code.replace("\r\n", "\n")).strip()
