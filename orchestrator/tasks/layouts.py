"""Maps published dataset layouts (verl, TRL, ShareGPT, Alpaca) to the columns `question` and `answer`.

Only `tasks.columns` replaces a column. Everything else is added, so a user's class still gets its columns by name.
"""

import functools
from collections.abc import Iterator
from typing import Any

from orchestrator.config import Columns
from orchestrator.tasks.chat_messages import get_completion, is_chat, render_prompt
from orchestrator.tasks.columns import (
    ANSWER_COLUMNS,
    CHOICE_ANSWER_COLUMNS,
    CONTEXT_COLUMNS,
    QUESTION_COLUMNS,
    MalformedRow,
    Row,
    describe_columns,
    normalize_column_name,
    parse_nested,
    reject_spreadsheet_error,
)

type _Messages = list[dict[str, Any]]

_PROMPT_COLUMNS = (*QUESTION_COLUMNS, "messages", "conversations")
_GOLD_COLUMNS = frozenset((*ANSWER_COLUMNS, *CHOICE_ANSWER_COLUMNS))
_SOLUTION_COLUMNS = frozenset(("solution", "canonical_solution", "code"))
_INSTRUCTION_COLUMNS = ("system", "system_prompt", "instruction")
_PASSAGE_COLUMNS = (*CONTEXT_COLUMNS, "article", "story", "paragraph", "body")
_EXTRA_TEXT_COLUMNS = frozenset((*_INSTRUCTION_COLUMNS, *_PASSAGE_COLUMNS, "text", "input"))
_MIN_QUOTED_CHARS = 20
"""Shorter text, such as the input "1", can occur in a question by coincidence."""
_MISSING = object()


class _MappedRow(dict[str, Any]):
    """A row to which `tasks.columns` was applied."""

    non_question_columns: frozenset[str] = frozenset()
    """The columns that `tasks.columns` names as the answer, choices, tests or level."""


def normalize_row(raw_row: Any, columns: Columns) -> Row:
    """Return `raw_row` with lower-case column names, `columns` applied, derived columns added and no empty cell.

    Raises `ValueError` if the row is unusable.
    """
    if isinstance(raw_row, MalformedRow):
        raise ValueError(raw_row.detail)
    if not isinstance(raw_row, dict):
        raise ValueError("expected an object with named fields")
    row = dict(zip(_normalize_header(*raw_row), raw_row.values(), strict=True))
    paths = {name: path for name, path in vars(columns).items() if path}
    row |= {name: _select_column(row, name, path) for name, path in paths.items()}
    row = {name: value for name, value in row.items() if name and value is not None and value != ""}
    if paths:
        row = _MappedRow(row)
        row.non_question_columns = frozenset(
            normalize_column_name(paths[name]) for name in paths.keys() - {"question", "context"}
        )
    prompt_column = next((name for name in _PROMPT_COLUMNS if name in row), "")
    messages = _parse_chat(row.get(prompt_column))
    _derive_question(row, columns, prompt_column, messages)
    _derive_answer(row, columns, messages)
    return row


def build_goal(row: Row, question: str, *, include_passages: bool = False) -> str:
    """Return `question` with the rest of the row's question text: instructions, passages and input."""
    reject_spreadsheet_error(question, "question")
    if _EXTRA_TEXT_COLUMNS.isdisjoint(row):
        return question
    prefixes = list(_get_extra_texts(row, _INSTRUCTION_COLUMNS, question))
    if include_passages:
        for name in _PASSAGE_COLUMNS:
            passage = _get_text(row, name)
            if passage and not _is_quoted_in(passage, question):
                prefixes.append(passage)
        prefixes += _get_extra_texts(row, ("text",), question)
    suffixes = _get_extra_texts(row, ("input",), question)
    return "\n\n".join(dict.fromkeys([*prefixes, question, *suffixes]))


def unwrap_target(answer: Any) -> Any:
    """Return the field `target` if `answer` is a struct with one, as verl's `ground_truth` may be, or else `answer`."""
    struct = parse_nested(answer)
    return struct["target"] if isinstance(struct, dict) and "target" in struct else answer


@functools.lru_cache(64)
def _normalize_header(*names: str) -> list[str]:
    header = [normalize_column_name(str(name)) for name in names]
    seen_names = set()
    for name in filter(None, header):
        if name in seen_names:
            raise ValueError(f"two columns are named {name!r}")
        seen_names.add(name)
    return header


def _select_column(row: Row, name: str, path: str) -> Any:
    value = _resolve_path(row, path)
    if value is _MISSING:
        column = normalize_column_name(path)
        raise ValueError(f"there is no column {column!r} (tasks.columns.{name}); {describe_columns(row)}")
    return value


def _resolve_path(row: Row, path: str) -> Any:
    """Look up a column by its name, or else by a dotted path of keys and list indices."""
    path = normalize_column_name(path)
    if path in row:
        return row[path]
    value: Any = row
    for key in path.split("."):
        value = parse_nested(value)
        if isinstance(value, dict):
            value = next((item for name, item in value.items() if normalize_column_name(str(name)) == key), _MISSING)
        elif isinstance(value, list) and key.isdecimal() and int(key) < len(value):
            value = value[int(key)]
        else:
            return _MISSING
    return value


def _derive_question(row: Row, columns: Columns, prompt_column: str, messages: _Messages | None) -> None:
    """Set `row["question"]` from the chat `messages` in `prompt_column`, or from Alpaca's instruction and input."""
    if messages and (prompt_column != "question" or columns.question or isinstance(row["question"], str)):
        row["question"] = render_prompt(messages)
    elif prompt_column == "instruction" and (alpaca_input := _get_text(row, "input")):
        row["question"] = f"{_get_text(row, 'instruction')}\n\n{alpaca_input}"


def _derive_answer(row: Row, columns: Columns, messages: _Messages | None) -> None:
    """Set `row["answer"]` from verl's ground truth or from a completion, unless `row` has a gold column."""
    if columns.answer or not _GOLD_COLUMNS.isdisjoint(row):
        return
    answer = None
    if "reward_model" in row or "reward_model.ground_truth" in row:
        answer = None if columns.tests else _resolve_path(row, "reward_model.ground_truth")
    elif _SOLUTION_COLUMNS.isdisjoint(row):
        answer = row.get("completion") or messages
        if completion_messages := _parse_chat(answer):
            answer = get_completion(completion_messages)
    if answer not in (None, "", _MISSING):
        row["answer"] = answer


def _parse_chat(value: Any) -> _Messages | None:
    if isinstance(value, str) and value.startswith("["):
        value = parse_nested(value)
    return value if is_chat(value) else None


def _get_text(row: Row, name: str) -> str:
    """Return the question text in column `name`, or "" if there is none."""
    if name not in row or (isinstance(row, _MappedRow) and name in row.non_question_columns):
        return ""
    text = _flatten_text(row[name]) if name in _PASSAGE_COLUMNS else str(row[name]).strip()
    return "" if text.lower() == "<noinput>" else text


def _get_extra_texts(row: Row, names: tuple[str, ...], question: str) -> Iterator[str]:
    """Yield the text of the columns in `names`, except a copy of the question.

    A column that contains the question is a rendered training prompt, which may contain the answer too.
    """
    for name in names:
        text = _get_text(row, name)
        if text and not _is_quoted_in(text, question) and question not in text:
            yield text


def _is_quoted_in(text: str, question: str) -> bool:
    return text in question if len(text) >= _MIN_QUOTED_CHARS else f"\n\n{text}\n\n" in f"\n\n{question}\n\n"


def _flatten_text(value: Any) -> str:
    """Flatten a text, a list of texts, or documents with titles."""
    if isinstance(value, dict):
        return "\n".join(f"{key}: {text}" for key, item in value.items() if (text := _flatten_text(item)))
    if isinstance(value, list):
        return "\n".join(filter(None, map(_flatten_text, value)))
    return "" if value is None else str(value).strip()
