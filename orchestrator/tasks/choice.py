"""The `choice` family: MMLU, MedQA, GPQA, ARC and similar files. A node finishes with one option's letter."""

import itertools
import re
import unicodedata
from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from orchestrator.config import SourceConfig
from orchestrator.errors import UsageError
from orchestrator.tasks.answer_text import extract_answer, strip_wrappers
from orchestrator.tasks.choice_options import LETTERS, gather_options, strip_letter_prefixes
from orchestrator.tasks.columns import (
    ANSWER_COLUMNS,
    CHOICE_ANSWER_COLUMNS,
    QUESTION_COLUMNS,
    Level,
    Row,
    Text,
    build_column_field,
)
from orchestrator.tasks.files import load_split
from orchestrator.tasks.layouts import build_goal
from orchestrator.tasks.options import parse_options
from orchestrator.tasks.protocol import Answer, Family, Question
from orchestrator.types import JsonValue, Task

_GOLD_LETTER = re.compile(r"\(?([A-Za-z])[).:]?")
_PREDICTED_LETTER = re.compile(r"[(\[]?([A-Za-z])[)\]]?[.:]?")
_LETTER_THEN_TEXT = re.compile(r"[(\[]?(?P<letter>[A-Za-z])(?:[)\].:]+\s*|\s+(?:[-–—]\s)?)(?P<text>.+)", re.DOTALL)
_TEXT_THEN_LETTER = re.compile(r"(?P<text>.+) \((?P<letter>[A-Za-z])\)\.?", re.DOTALL)
_ANSWER_PREFIX = re.compile(r"^(?:(?:the )?(?:correct |final )?answer(?: is:?|:)\s*)?(?:(?:option|choice) )?", re.I)
_MAX_EXTRA_CHARS = 10_000
_ANSWER_FORMATS = ("label", "letter", "text", "from0", "from1")
"""In order of preference, among formats that fit equally many rows."""
_MAX_MISMATCH_RATIO = 4
"""A format is ruled out if it fails on more than this many times as many rows as the best format does."""


class _Row(BaseModel):
    question: Text = build_column_field(*QUESTION_COLUMNS)
    choices: Annotated[list[Text], Field(min_length=2, max_length=26)] = build_column_field("choices", "options")
    option_labels: list[str] = []
    answer: Text = build_column_field(*ANSWER_COLUMNS, *CHOICE_ANSWER_COLUMNS)
    level: Level = "all"


class _Options(BaseModel):
    answers: Literal["auto", "label", "letter", "text", "from0", "from1"] = "auto"


@dataclass(frozen=True)
class ChoiceData:
    options: list[str]
    index_by_format: dict[str, int]
    """The index of the correct option, under each answer format that fits the row."""


class Choice(Family):
    name = "choice"
    tool_guide = "Finish with the letter of one option."

    def __init__(self, config: SourceConfig, seed: int) -> None:
        """Load the rows, and infer the answer format from all of them.

        An answer of 2 may be a label, a text, or an index from 0 or from 1. The first pass counts the interpretations.
        A second pass is needed only if some row does not fit the inferred format.
        """
        configured_format = parse_options(config, _Options).answers
        self._formats = _ANSWER_FORMATS if configured_format == "auto" else (configured_format,)
        self._format: str | None = None
        # The number of rows with each value of `ChoiceData.index_by_format`, as a tuple of its items.
        self._interpretation_counts = Counter[tuple[tuple[str, int], ...]]()
        self.train, self.heldout = load_split(config, self._parse_row, get_gold=self._get_gold)
        self._format = self._infer_format(config.path or config.heldout_path or config.dataset)
        if any(self._format not in dict(items) for items in self._interpretation_counts):
            self.train, self.heldout = load_split(config, self._parse_row, get_gold=self._get_gold)

    def _parse_row(self, task_id: str, row: Row) -> Task:
        fields = _Row.model_validate(gather_options(row))
        options = strip_letter_prefixes(fields.choices)
        if len(set(options)) < 2:
            raise ValueError("all of its options are the same")
        interpretations = _interpret_answer(fields, options)
        index_by_format = {name: index for name, index in interpretations.items() if name in self._formats}
        if self._format is None:
            if index_by_format:
                self._interpretation_counts[tuple(index_by_format.items())] += 1
        elif self._format not in index_by_format:
            # A letter or a text is unambiguous in a file of another format. A number is not.
            is_unambiguous = len(set(index_by_format.values())) == 1 and not fields.answer.isdecimal()
            index_by_format = {self._format: min(index_by_format.values())} if is_unambiguous else {}
        if not index_by_format:
            formats = self._format or " or ".join(sorted(self._formats))
            raise ValueError(f"the answer {fields.answer[:40]!r} names no option as {formats}")
        lines = [f"{letter}. {text}" for letter, text in zip(LETTERS, options, strict=False)]
        goal = "\n".join([build_goal(row, fields.question, include_passages=True), *lines])
        return Task(task_id, "choice", fields.level, goal, ChoiceData(options, index_by_format))

    def _infer_format(self, source: str | None) -> str:
        """Return the format that fits the most rows. Raise `UsageError` if a plausible one contradicts it."""
        mismatch_counts = {
            name: sum(count for items, count in self._interpretation_counts.items() if name not in dict(items))
            for name in self._formats
        }
        best_format = min(self._formats, key=mismatch_counts.__getitem__)
        max_mismatches = _MAX_MISMATCH_RATIO * mismatch_counts[best_format]
        plausible_formats = [name for name in self._formats if mismatch_counts[name] <= max_mismatches]
        if best_format == "label":  # A row's labels take precedence over letters and indices.
            plausible_formats = [name for name in plausible_formats if name == "text"]
        for other_format, index_by_format in itertools.product(
            plausible_formats, map(dict, self._interpretation_counts)
        ):
            both_fit = best_format in index_by_format and other_format in index_by_format
            if both_fit and index_by_format[other_format] != index_by_format[best_format]:
                settings = " or ".join(f"tasks.options.answers={name}" for name in sorted((best_format, other_format)))
                raise UsageError(f"the answers in {source} can be read in two ways; set {settings}")
        return best_format

    def _get_gold(self, task: Task) -> list[str]:
        if self._format is None:
            return sorted({task.data.options[index] for index in task.data.index_by_format.values()})
        return [task.data.options[self._get_correct_index(task)]]

    def _get_correct_index(self, task: Task) -> int:
        index: int = task.data.index_by_format[self._format]
        return index

    def start(self, task: Task) -> Question:
        return Question(task.goal, partial(score_choice, task.data.options, self._get_correct_index(task)))

    def reference(self, task: Task) -> Answer:
        return Answer(LETTERS[self._get_correct_index(task)])

    def wrong(self, task: Task) -> Answer:
        options = task.data.options
        correct_text = options[self._get_correct_index(task)]
        return Answer(next(LETTERS[index] for index, text in enumerate(options) if text != correct_text))


def _interpret_answer(fields: _Row, options: list[str]) -> dict[str, int]:
    """Return the index of the option that `fields.answer` names, for each answer format under which it names one."""
    answer = fields.answer
    indices = {}
    if answer in fields.option_labels:
        indices["label"] = fields.option_labels.index(answer)
    if letter := _GOLD_LETTER.fullmatch(answer):
        indices["letter"] = LETTERS.index(letter[1].upper())
    for texts in (options, fields.choices):
        if answer in texts:
            indices["text"] = texts.index(answer)
    if answer.isdecimal():
        indices["from0"] = int(answer)
        indices["from1"] = int(answer) - 1
    return {name: index for name, index in indices.items() if 0 <= index < len(options)}


def score_choice(options: list[str], correct_index: int, value: JsonValue) -> float:
    """Return 1 if `value` names the correct option, or another option with the same text."""
    if not isinstance(value, str | int | float) or len(str(value)) > max(map(len, options)) + _MAX_EXTRA_CHARS:
        return 0.0
    text = str(value).strip()
    index = _find_option(options, text)
    if index is None:
        index = _find_option(options, _ANSWER_PREFIX.sub("", extract_answer(text).replace("**", "")))
    return float(index is not None and options[index] == options[correct_index])


def _find_option(options: list[str], answer: str) -> int | None:
    """Return the index of the option that `answer` names by its letter, its text, or both in agreement."""
    letters = LETTERS[: len(options)]
    letter = _PREDICTED_LETTER.fullmatch(answer)
    if letter and letter[1].upper() in letters:
        return letters.index(letter[1].upper())
    index = _find_by_text(options, answer)
    if index is not None:
        return index
    for pattern in (_LETTER_THEN_TEXT, _TEXT_THEN_LETTER):
        match = pattern.fullmatch(answer)
        if match and match["letter"].upper() in letters:
            index = letters.index(match["letter"].upper())
            text_index = _find_by_text(options, match["text"])
            if text_index is not None and options[text_index] == options[index]:
                return index
    return None


def _find_by_text(options: list[str], answer: str) -> int | None:
    """Return the index of the option with this text. Case and spacing count only where they distinguish options."""
    if answer in options:
        return options.index(answer)
    normalized_answer = _normalize_option(answer)
    matches = {text for text in options if _normalize_option(text) == normalized_answer}
    return options.index(matches.pop()) if len(matches) == 1 else None


def _normalize_option(text: str) -> str:
    text = " ".join(unicodedata.normalize("NFC", strip_wrappers(text)).casefold().split()).removesuffix(".")
    return re.sub(r"^(-?\d+)\.0+$", r"\1", text)
