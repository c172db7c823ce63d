"""The `longdoc` family: questions about a document in the variable `context` that exceeds the model's context window.

Its tasks are Oolong's rows, or generated documents whose lines must be classified by meaning and counted.
"""

import hashlib
import random
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated

from pydantic import BaseModel, Field

from orchestrator.agent.cells import cell
from orchestrator.config import PositiveInt, SourceConfig
from orchestrator.errors import UsageError
from orchestrator.tasks.answer_text import extract_answer
from orchestrator.tasks.columns import (
    ANSWER_COLUMNS,
    CONTEXT_COLUMNS,
    QUESTION_COLUMNS,
    Level,
    Row,
    Text,
    build_column_field,
    parse_nested,
    reject_spreadsheet_error,
)
from orchestrator.tasks.files import has_rows, load_split
from orchestrator.tasks.generated import GeneratedTasks
from orchestrator.tasks.layouts import build_goal
from orchestrator.tasks.options import parse_options
from orchestrator.tasks.protocol import Answer, Episode, Family, Question
from orchestrator.types import JsonValue, Script, Task
from skills.cards import Card

_MAX_EXTRA_ANSWER_CHARS = 10_000
"""A prediction that is longer than the gold answer by more than this scores 0."""
_SCORE_DECAY_PER_UNIT_ERROR = 0.75
_PEOPLE = ("Ann", "Ben", "Cleo", "Dan", "Eva", "Finn", "Gus", "Hana")
_VERBS = ("saw", "drew", "found", "bought")
_NOUNS_BY_CATEGORY = {
    "animals": ("foxes", "owls", "goats", "frogs", "bees", "whales"),
    "plants": ("ferns", "oaks", "roses", "reeds", "tulips", "vines"),
    "tools": ("saws", "drills", "hammers", "spades", "chisels", "files"),
    "clothes": ("coats", "hats", "socks", "shirts", "gloves", "scarves"),
}
_CATEGORY_BY_QUESTION = {f"How many lines mention {category}?": category for category in _NOUNS_BY_CATEGORY}
_CATEGORY_BY_NOUN = {noun: category for category, nouns in _NOUNS_BY_CATEGORY.items() for noun in nouns}


class _Row(BaseModel):
    question: Text = build_column_field(*QUESTION_COLUMNS)
    context: Text = build_column_field(*CONTEXT_COLUMNS)
    answer: Text | Annotated[list[Text], Field(min_length=1)] = build_column_field(*ANSWER_COLUMNS)
    level: Level = "all"


class _Options(BaseModel):
    lines: Annotated[list[Annotated[PositiveInt, Field(le=200_000)]], Field(min_length=1)] = [16, 128, 1024]
    """The length of a generated document at each level."""
    readable: PositiveInt = 4
    """The maximum number of lines that the scripted policy reads without delegating."""


@dataclass(frozen=True)
class LongDocData:
    context: str | list[str]
    """A row's text, or the lines of a generated document."""
    answer: JsonValue


class CountingEpisode(Question):
    """An episode of a generated document. A child has an exact score if it counts a subset of its parent's lines."""

    def __init__(self, goal: str, lines: list[str]) -> None:
        super().__init__(goal, partial(_score_count, goal, lines), context=lines)
        self._lines = frozenset(lines)

    def delegate(self, goal: JsonValue, context: JsonValue) -> Episode:
        unscored_child = super().delegate(goal, context)  # validates `goal`
        lines = context.splitlines() if isinstance(context, str) else context
        is_counting_goal = goal in _CATEGORY_BY_QUESTION
        if is_counting_goal and isinstance(lines, list) and lines and self._lines.issuperset(map(str, lines)):
            return CountingEpisode(goal, lines)
        return unscored_child


class LongDoc(Family):
    name = "longdoc"
    tool_guide = "The text is in `context`. Finish with the answer alone."

    def __init__(self, config: SourceConfig, seed: int) -> None:
        self._options = parse_options(config, _Options)
        if has_rows(config):
            self.train, self.heldout = load_split(
                config, parse_longdoc_row, get_gold=lambda task: sorted(_split_answer_items(task.data.answer))
            )
            return
        if config.levels:
            raise UsageError("tasks.levels: generated documents take their levels from tasks.options.lines")
        levels = [f"{line_count} lines" for line_count in sorted(set(self._options.lines))]
        self.train = GeneratedTasks(_generate_task, levels, config.generated, seed)
        self.heldout = GeneratedTasks(_generate_task, levels, config.heldout, config.split_seed, "heldout")

    def start(self, task: Task) -> Episode:
        if isinstance(task.data.context, list):
            return CountingEpisode(task.goal, task.data.context)
        return Question(task.goal, partial(compute_oolong_score, task.data.answer), context=task.data.context)

    def reference(self, task: Task) -> Answer:
        return Answer(task.data.answer)

    def wrong(self, task: Task) -> Answer:
        return Answer([*sorted(_split_answer_items(task.data.answer)), "and everything else"])

    def pose(self, goal: str, context: JsonValue) -> Episode:
        """Split `context` into lines for a counting question, because the agent was trained on lists of lines."""
        if isinstance(context, str) and goal in _CATEGORY_BY_QUESTION:
            context = context.splitlines()
        return Question(goal, context=context)

    def lesson(self, rng: random.Random) -> tuple[Task, Sequence[Card]]:
        """Generate a document whose length is log-uniform, up to that of the easiest level."""
        if not isinstance(self.train, GeneratedTasks):
            return super().lesson(rng)
        line_count = round(min(self._options.lines) ** rng.random())
        return _generate_task("lesson", f"{line_count} lines", rng), ()

    def teacher(self, task: Task) -> Script:
        return self.script if isinstance(self.train, GeneratedTasks) else super().teacher(task)

    def script(self, messages: Sequence[str], rng: random.Random) -> str:
        """Split a long document between two children. Print a short one, then classify its lines and count them."""
        question = messages[0].partition("\n")[0]
        if len(messages) > 1:
            categories = _classify_lines(messages[-1].splitlines())
            return cell(f"finish({categories}.count({_CATEGORY_BY_QUESTION[question]!r}))")
        return cell(
            f"if len(context) > {self._options.readable}:\n"
            f"    asks = [launch_subagent({question!r}, context[n::2]) for n in (0, 1)]\n"
            "    finish(sum(await asyncio.gather(*asks)))\n"
            "print(*context, sep='\\n')"
        )


def parse_longdoc_row(task_id: str, row: Row) -> Task:
    fields = _Row.model_validate(row)
    if isinstance(fields.answer, str):
        reject_spreadsheet_error(fields.answer, "answer")
    goal = build_goal(row, fields.question)
    key = hashlib.sha256(fields.context.encode()).hexdigest()
    return Task(task_id, "longdoc", fields.level, goal, LongDocData(fields.context, fields.answer), key)


def compute_oolong_score(gold: JsonValue, prediction: JsonValue) -> float:
    """Return 0.75^|error| for two integers, and otherwise the case-insensitive overlap of two lists.

    Oolong divides the overlap by the gold list's length, which gives 1 to a list of everything. This divides it by the
    longer list's length.
    """
    if len(str(prediction)) > len(str(gold)) + _MAX_EXTRA_ANSWER_CHARS:
        return 0.0
    gold_items = _split_answer_items(gold)
    predicted_items = _split_answer_items(prediction)
    are_single_items = len(gold_items) == len(predicted_items) == 1
    if are_single_items and all(re.fullmatch(r"-?\d{1,18}", item) for item in gold_items | predicted_items):
        error = int(gold_items.pop()) - int(predicted_items.pop())
        return float(_SCORE_DECAY_PER_UNIT_ERROR ** abs(error))
    return len(gold_items & predicted_items) / max(len(gold_items), len(predicted_items), 1)


def _split_answer_items(answer: JsonValue) -> set[str]:
    """Return the normalized items of a list, or of a text split at each comma that is not a thousands separator."""
    if isinstance(answer, str):
        answer = parse_nested(extract_answer(answer))
    if answer is None:
        return set()
    items = answer if isinstance(answer, list) else re.split(r",(?!\d{3}\b)", str(answer))
    return {_normalize_item(str(item)) for item in items} - {""}


def _normalize_item(text: str) -> str:
    text = " ".join(extract_answer(text).casefold().replace("−", "-").split()).removesuffix(".").strip("\"'")
    return re.sub(r"(?<=\d)(,|\.0+$)", "", text)


def _score_count(question: str, lines: Sequence[str], value: JsonValue) -> float:
    return float(compute_oolong_score(_count_matching_lines(question, lines), value) == 1)


def _count_matching_lines(question: str, lines: Sequence[str]) -> int:
    return _classify_lines(lines).count(_CATEGORY_BY_QUESTION[question])


def _classify_lines(lines: Sequence[str]) -> list[str]:
    return [_CATEGORY_BY_NOUN[line.rpartition(" ")[2]] for line in lines]


def _generate_task(task_id: str, level: str, rng: random.Random) -> Task:
    """Generate a document with random category weights, so that no count can be guessed from its length."""
    line_count = int(level.split()[0])
    weights = [rng.expovariate(1) for _ in _NOUNS_BY_CATEGORY]
    nouns_by_line = rng.choices(list(_NOUNS_BY_CATEGORY.values()), weights, k=line_count)
    lines = [f"{rng.choice(_PEOPLE)} {rng.choice(_VERBS)} {rng.choice(nouns)}" for nouns in nouns_by_line]
    question = rng.choice(list(_CATEGORY_BY_QUESTION))
    data = LongDocData(lines, _count_matching_lines(question, lines))
    return Task(task_id, "longdoc", level, question, data, key=task_id)
