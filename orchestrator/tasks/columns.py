"""Defines the column names that are recognized by default, converts cells to text, and describes invalid rows."""

import ast
import json
import math
import re
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import AliasChoices, BeforeValidator, Field, StringConstraints, ValidationError

from orchestrator.config import Columns
from orchestrator.tasks.chat_messages import is_chat, render_prompt
from skills.validation import format_validation_error

type Row = dict[str, Any]
type Rows = Iterator[tuple[int, Any]]
"""Rows with their numbers. In a text file, a row's number is its line number."""

QUESTION_COLUMNS = ("question", "problem", "prompt", "query", "instruction", "input", "goal", "text")
ANSWER_COLUMNS = ("answer", "final_answer", "answers", "golden_answers", "ground_truth", "target", "output", "label")
CHOICE_ANSWER_COLUMNS = ("answer_idx", "answer_index", "answerkey", "correct")
CONTEXT_COLUMNS = ("context", "context_window_text", "paragraphs", "passages", "ctxs", "document", "passage")

_SPREADSHEET_ERROR = re.compile(r"#(N/A|DIV/0!|NAME\?|NULL!|NUM!|REF!|VALUE!|SPILL!|CALC!|ERROR!)", re.IGNORECASE)
_DATA_CELL = re.compile(r"[-+]?\d[\d.,]*|.*[?？.]|.{60,}", re.DOTALL)
"""Matches a number, a sentence or a long text, none of which is likely to be a column name."""
_MAX_COLUMN_LIST_CHARS = 200


@dataclass(frozen=True)
class MalformedRow:
    """What a reader yields for a row that it cannot parse."""

    detail: str


class AmbiguousNumber(str):
    """A spreadsheet cell whose numeric value depends on the locale, such as "2,5", or "1.200" between semicolons."""


class CommaNumber(AmbiguousNumber):
    """A cell such as "1,200" between semicolons. It is ambiguous as text too, since scorers drop digit separators."""


def _convert_to_text(value: Any) -> Any:
    """Render numbers and chat messages as text. A spreadsheet or a data frame saves 18 as 18.0."""
    if isinstance(value, CommaNumber):
        raise ValueError(f"{value} could hold a decimal comma; write it with a point, or without the comma")
    if isinstance(value, float) and math.isfinite(value):
        return str(int(value) if value.is_integer() else value)
    if is_chat(value):
        return render_prompt(value)
    return str(value) if isinstance(value, int) else value


def build_column_field(*column_names: str, **field_options: Any) -> Any:
    """Return a pydantic field that reads the first of `column_names` that a row has.

    The first name is also the field's key in `tasks.columns`.
    """
    return Field(validation_alias=AliasChoices(*column_names), **field_options)


Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1), BeforeValidator(_convert_to_text)]
Level = Annotated[Text, build_column_field("level", "difficulty"), StringConstraints(to_lower=True)]


def get_row_level(row: Row) -> str:
    """Return the level of a row that no pydantic model validates."""
    return str(row.get("level", "all")).lower()


def parse_nested(value: Any) -> Any:
    """Parse a CSV cell that holds a list or a dict, as JSON or as a Python literal. Return other values unchanged."""
    if not isinstance(value, str):
        return value
    text = value.strip()
    if text[:1] + text[-1:] in ("[]", "{}"):
        for parse_literal in (json.loads, ast.literal_eval):
            try:
                with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
                    return parse_literal(text)
            except ValueError, SyntaxError, TypeError, RecursionError, MemoryError:
                continue
    return value


def normalize_column_name(name: str) -> str:
    return "_".join(name.lower().split())


def reject_spreadsheet_error(text: str, column: str) -> None:
    """Raise `ValueError` if `text` is a formula's error value, such as "#N/A"."""
    if _SPREADSHEET_ERROR.fullmatch(text):
        raise ValueError(f"the {column} {text} stands for a missing value")


def format_row_error(error: Exception, column_names: Iterable[str]) -> str:
    """Describe in one line why a row with `column_names` is invalid."""
    if not isinstance(error, ValidationError):
        return str(error)
    first_error = error.errors()[0]
    is_missing_column = first_error["type"] in ("missing", "missing_argument") and len(first_error["loc"]) == 1
    if not is_missing_column:
        return format_validation_error(error).replace(": Value error, ", ": ", 1)
    column = str(first_error["loc"][0])
    hint = f" (tasks.columns.{column} names its column)" if hasattr(Columns, column) else ""
    return f"it has no {column}{hint}; {describe_columns(column_names)}"


def describe_columns(names: Iterable[str]) -> str:
    """List a row's columns for an error message, with a hint if they look like a data row."""
    names = list(names)
    description = f"it has {', '.join(names)[:_MAX_COLUMN_LIST_CHARS]}"
    if set(names).isdisjoint(QUESTION_COLUMNS) and any(map(_DATA_CELL.fullmatch, names)):
        description += ". These look like data: if the file has no header, add a first row of column names"
    return description
