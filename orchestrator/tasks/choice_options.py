"""Extracts a multiple-choice row's options, and their labels, from the layouts in which datasets store them."""

import random
import re
import string
from typing import Any

from orchestrator.tasks.columns import QUESTION_COLUMNS, Row, parse_nested

LETTERS = string.ascii_uppercase
_OPTION_COLUMN = re.compile(r"(?:option_?|choice_?|op)?([a-j])|(?:option|choice)_?(\d\d?)")
_LETTER_PREFIX = re.compile(r"\s*\(?([A-Za-z])(?:[):]\s*|\.\s+)(\S.*)", re.DOTALL)


def gather_options(row: Row) -> Row:
    """Return `row` with a list `choices` in display order, and a list `option_labels`, which may be empty."""
    question = row.get("question")
    if isinstance(question, dict) and "stem" in question:  # ARC's original files
        row = row | {"question": question["stem"], "choices": question.get("choices")}
    if not row.keys() & QUESTION_COLUMNS:
        return row
    if incorrect_options := [value for name, value in row.items() if name.startswith("incorrect_answer")]:
        # GPQA's correct answer has a separate column, so its options are shuffled.
        options = [row.get("correct_answer"), *incorrect_options]
        order = random.Random(str(row.get("question"))).sample(range(len(options)), len(options))
        return row | {"choices": [options[index] for index in order], "answer": LETTERS[order.index(0)]}
    if row.keys() & {"choices", "options"}:
        labels, options = _split_labels(parse_nested(row.get("choices", row.get("options"))))
        return row | {"choices": options, "option_labels": labels}
    columns = {match[1] or match[2]: value for name, value in row.items() if (match := _OPTION_COLUMN.fullmatch(name))}
    if not columns:
        return row
    labels, options = _split_labels(columns)
    positions = [int(label) if label.isdecimal() else ord(label) for label in labels]
    if labels[0] not in ("a", "0", "1") or positions[-1] - positions[0] >= len(labels):
        raise ValueError("one of its options is empty")
    return row | {"choices": options}


def strip_letter_prefixes(options: list[str]) -> list[str]:
    """Turn ["A. Liver", "B. Heart"] into ["Liver", "Heart"], if every option begins with its letter."""
    matches = [match for option in options if (match := _LETTER_PREFIX.fullmatch(option))]
    if "".join(match[1].upper() for match in matches) == LETTERS[: len(options)]:
        return [match[2] for match in matches]
    return options


def _split_labels(options: Any) -> tuple[list[str], Any]:
    """Return the labels and the texts of `options`, ordered by label. Unlabelled options are returned unchanged."""
    match options:
        case {"text": list(texts), "label": list(labels)} if len(texts) == len(labels):
            pairs = list(zip(labels, texts, strict=True))
        case {"text": texts}:
            return [], texts
        case dict():
            pairs = [(label, text) for label, text in options.items() if text is not None]
        case [_, *_] if all(isinstance(option, dict) and option.keys() >= {"label", "text"} for option in options):
            pairs = [(option["label"], option["text"]) for option in options]
        case _:
            return [], options
    pairs.sort(key=lambda pair: _build_natural_sort_key(str(pair[0])))
    return [str(label).strip() for label, _ in pairs], [text for _, text in pairs]


def _build_natural_sort_key(label: str) -> str:
    """Pad each number with zeros, so that "2" sorts before "10"."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(9), label)
