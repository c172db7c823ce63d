"""The `math` family: GSM8K, MATH, AIME and files like them. Only expressions need the checker's process."""

import re
from functools import partial
from typing import Annotated

from pydantic import BaseModel, BeforeValidator

from orchestrator.agent.cells import cell
from orchestrator.config import PositiveFloat, SourceConfig
from orchestrator.sandbox.checker import Checker
from orchestrator.tasks.answer_text import extract_box_contents, unwrap_box
from orchestrator.tasks.columns import ANSWER_COLUMNS, QUESTION_COLUMNS, Level, Row, Text, build_column_field
from orchestrator.tasks.files import load_split
from orchestrator.tasks.latex import format_vector
from orchestrator.tasks.layouts import build_goal
from orchestrator.tasks.math_equivalence import AnswerComparison
from orchestrator.tasks.math_gold import MAX_ANSWER_CHARS, extract_solution, unwrap_answer_cell
from orchestrator.tasks.numbers import parse_number
from orchestrator.tasks.options import parse_options
from orchestrator.tasks.protocol import Answer, Family, Question, Score
from orchestrator.types import JsonValue, Script, Task

_MAX_LIST_DEPTH = 3
_PROSE = re.compile("[A-Za-z]{3} ")
_DECIMAL_NUMBER = re.compile(r"-?\d+(?:,\d{3})*(?:\.\d+)?")


class _Row(BaseModel):
    question: Text = build_column_field(*QUESTION_COLUMNS)
    answer: Annotated[Text, BeforeValidator(unwrap_answer_cell)] = build_column_field(
        *ANSWER_COLUMNS, "solution", "response"
    )
    level: Level = "all"


class _Options(BaseModel):
    seconds: PositiveFloat = 5.0


def parse_math_row(task_id: str, row: Row) -> Task:
    fields = _Row.model_validate(row)
    goal = build_goal(row, fields.question, include_passages=True)
    return Task(task_id, "math", fields.level, goal, extract_solution(fields.answer))


def _normalize_gold(task: Task) -> str:
    """Return the gold answer in a canonical form, which ignores a number's notation and the spacing of LaTeX."""
    answer: str = task.data.answer
    if answer.isascii() and answer.isdigit():
        return answer.lstrip("0") or "0"
    value = parse_number(answer)
    return re.sub(r"\s|(?<=\\)[dt](?=frac)", "", answer) if value is None else str(value)


class _NeedsCheckerError(Exception):
    """The comparison reached an expression, whose evaluation may take any time and memory."""


def _defer_to_checker(gold: str, given: str) -> bool:
    raise _NeedsCheckerError


def _format_value(value: JsonValue, depth: int = 0) -> str:
    """Return the text of a value that a node finished with, or "" if it cannot be an answer."""
    if isinstance(value, list) and depth < _MAX_LIST_DEPTH and 0 < len(value) <= MAX_ANSWER_CHARS:
        items = [_format_value(item, depth + 1) for item in value]
        if len(items) == 1:  # This is a row of a column vector. At the top level, a list of one item is not an answer.
            return items[0] if depth else ""
        return format_vector(items) if all(items) else ""
    if isinstance(value, int) and value.bit_length() > 4 * MAX_ANSWER_CHARS:
        return ""
    return unwrap_box(str(value)) if isinstance(value, int | float | str) else ""


class Math(Family):
    name = "math"
    tool_guide = "Finish with the answer alone: a number, or LaTeX."

    def __init__(self, config: SourceConfig, seed: int) -> None:
        options = parse_options(config, _Options)
        self._checker = Checker(
            "orchestrator.tasks.symbolic:make_check", cpu_seconds=options.seconds, evaluates_answers=False
        )
        self.train, self.heldout = load_split(config, parse_math_row, get_gold=_normalize_gold)

    def start(self, task: Task) -> Question:
        return Question(task.goal, partial(self.score, task.data.answer, question=task.goal))

    def score(self, gold: str, value: JsonValue, question: str = "") -> Score:
        given = _format_value(value)
        if not 0 < len(given) <= MAX_ANSWER_CHARS:
            return 0.0
        try:
            return float(AnswerComparison(question, _defer_to_checker).are_equivalent(gold, given))
        except _NeedsCheckerError:
            return self._checker(gold, given, question)
        except RecursionError:
            return 0.0

    def reference(self, task: Task) -> Answer:
        return Answer(task.data.answer)

    def wrong(self, task: Task) -> Answer:
        """Return the gold answer with its first digit changed, or "1" if it has no digit."""
        changed = re.sub(r"\d", lambda digit: str(int(digit[0]) % 9 + 1), task.data.answer, count=1)
        return Answer(changed if changed != task.data.answer else "1")

    def solution(self, task: Task) -> str:
        return f"{task.data.rationale}\nAnswer: {task.data.answer}".lstrip()

    def answer_in(self, reply: str) -> JsonValue:
        """Return the text after "Answer:" unless it is prose, or else the last box, or else the last number.

        The fallbacks serve a model that has not been trained on the format.
        """
        if "Answer:" in reply:
            stated_answer = super().answer_in(reply)
            if not _PROSE.search(stated_answer):
                return stated_answer.removesuffix(".")
        candidates = extract_box_contents(reply) or _DECIMAL_NUMBER.findall(reply)
        return candidates[-1] if candidates else ""

    def teacher(self, task: Task) -> Script:
        """Return the SFT demonstration: the row's rationale, and then a cell that finishes with its answer."""
        solution = task.data
        value = solution.answer if re.fullmatch(r"0|-?[1-9]\d*", solution.answer) else repr(solution.answer)
        return lambda *_: f"{solution.rationale}\n{cell(f'finish({value})')}".lstrip()
