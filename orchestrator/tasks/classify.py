"""The `classify` family: a file of texts and labels, as a bandit problem.

The prompt lists the labels, and the only feedback is the reward. The warm start teaches the answer format, and how to
follow a card, on random labels. No gold label reaches the weights except through a successful rollout.
"""

import random
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated

from pydantic import BaseModel, StringConstraints

from orchestrator.config import SourceConfig
from orchestrator.errors import UsageError
from orchestrator.tasks.answer_text import extract_answer
from orchestrator.tasks.columns import (
    ANSWER_COLUMNS,
    QUESTION_COLUMNS,
    Level,
    Row,
    Text,
    build_column_field,
    reject_spreadsheet_error,
)
from orchestrator.tasks.files import load_split
from orchestrator.tasks.options import parse_options
from orchestrator.tasks.protocol import Answer, Family, Question
from orchestrator.types import JsonValue, Script, Task
from skills.cards import Card
from skills.reply_cards import build_reply_card
from skills.retrieval import extract_keywords
from skills.terms import normalize_text

_TEXT_COLUMNS = (*QUESTION_COLUMNS, "message", "sentence", "utterance", "review")
_LABEL_COLUMNS = ("answer", "label_text", "label_name", "intent", *ANSWER_COLUMNS, "category", "class", "labels")
"""In order of preference. Hub datasets often have a numeric `label` and its name in `label_text`."""
_LESSON_CARD_PROBABILITY = 0.3
_MAX_LABELS = 1000
_MAX_LABEL_CHARS = 200
_MAX_ANSWER_CHARS = 10_000


class _Row(BaseModel):
    question: Text = build_column_field(*_TEXT_COLUMNS)
    answer: Annotated[Text, StringConstraints(max_length=_MAX_LABEL_CHARS)] = build_column_field(*_LABEL_COLUMNS)
    level: Level = "all"


class _Options(BaseModel):
    """The family has no options."""


class Classify(Family):
    name = "classify"

    def __init__(self, config: SourceConfig, seed: int) -> None:
        parse_options(config, _Options)
        self._spellings: dict[str, Counter[str]] = defaultdict(Counter)  # by normalized label
        self.train, self.heldout = load_split(config, self._parse_row, get_gold=lambda task: normalize_label(task.data))
        self._labels = sorted(counts.most_common(1)[0][0] for counts in self._spellings.values())
        if len(self._labels) == 1:
            raise UsageError(f"every row has the label {self._labels[0]!r}; check tasks.columns.answer")
        self.possible_replies = [_format_reply(label) for label in self._labels]
        self.is_guide_from_data = bool(self._labels)
        self.tool_guide = (
            f'Labels: {", ".join(self._labels)}\nEnd with a line that has "Answer:" and the label that fits best.'
        )

    def _parse_row(self, task_id: str, row: Row) -> Task:
        fields = _Row.model_validate(row)
        reject_spreadsheet_error(fields.answer, "label")
        label = " ".join(fields.answer.split())
        self._spellings[normalize_label(label)][label] += 1
        if len(self._spellings) > _MAX_LABELS:
            raise UsageError(f"{task_id}: there are more than {_MAX_LABELS} labels; check tasks.columns.answer")
        return Task(task_id, self.name, fields.level, fields.question, label)

    def start(self, task: Task) -> Question:
        return Question(task.goal, partial(score_label, task.data))

    def reference(self, task: Task) -> Answer:
        return Answer(task.data)

    def wrong(self, task: Task) -> Answer:
        return Answer(next(label for label in self._labels if not score_label(task.data, label)))

    def lesson(self, rng: random.Random) -> tuple[Task, Sequence[Card]]:
        """Return a training text with a uniformly random label, and sometimes a card that recommends that label.

        The card's keywords come from this text and another, as those of a written card come from several.
        """
        task = replace(rng.choice(self.train), data=rng.choice(self._labels))
        if rng.random() >= _LESSON_CARD_PROBABILITY:
            return task, ()
        keywords = list(dict.fromkeys(extract_keywords(f"{task.goal} {rng.choice(self.train).goal}")))
        rng.shuffle(keywords)
        return task, [build_reply_card(_format_reply(task.data), keywords, self.name)]

    def teacher(self, task: Task) -> Script:
        return lambda messages, rng: _format_reply(task.data)


def _format_reply(label: str) -> str:
    return f"Answer: {label}"


def normalize_label(label: str) -> str:
    """Return `label` without case, character width or a final period, and with underscores as spaces."""
    text = re.sub(r"[\s_]+", " ", normalize_text(label)).strip()
    return text.removesuffix(".") or text


def score_label(gold_label: str, value: JsonValue) -> float:
    """Return 1 if `value` equals `gold_label` after `normalize_label`, with or without Markdown or a box."""
    if not isinstance(value, str | int | float) or len(text := str(value)) > _MAX_ANSWER_CHARS:
        return 0.0
    return float(normalize_label(gold_label) in (normalize_label(text), normalize_label(extract_answer(text))))
