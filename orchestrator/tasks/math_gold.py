"""Extracts the gold answer and the worked solution from a math row's answer cell."""

import itertools
import re
from dataclasses import dataclass
from typing import Any

from orchestrator.agent.boxes import Box, find_boxes
from orchestrator.tasks.columns import AmbiguousNumber, parse_nested
from orchestrator.tasks.layouts import unwrap_target
from orchestrator.tasks.numbers import could_be_negative

MAX_ANSWER_CHARS = 500
_NO_VALUE = re.compile(r"#[A-Z/0]+[!?]|#?N/A|NaN|[-–—?]", re.IGNORECASE)
_LIST_SEPARATOR = re.compile(r"(?:[\s$,;{}]|\\[(),;\[\] ]|\\q?quad|\\text|\b(?:and|or)\b|\b[a-z](?:_\w)? ?=)*")
_CONCLUSION = re.compile(r"\b(so|therefore|thus|hence|final|finally)\b", re.IGNORECASE)
_STATED_ANSWER = re.compile(r"\banswer(?: is:?|:) *(\S.*?)\.?\Z", re.IGNORECASE)


@dataclass(frozen=True)
class Solution:
    answer: str
    rationale: str
    """The worked solution, without GSM8K's calculator annotations."""


def unwrap_answer_cell(cell: Any) -> Any:
    """Return the answer inside verl's struct or a list of one item. Raise `ValueError` if it is ambiguous."""
    if isinstance(cell, AmbiguousNumber):
        if "," in cell:
            raise ValueError(f"{cell} could hold a decimal comma; use a point, or in a list a comma and a space")
        raise ValueError(f"{cell} could hold a thousands separator; remove the point, or keep it in \\boxed{{}}")
    cell = unwrap_target(cell)
    if isinstance(cell, str) and cell.startswith(("['", '["')):
        cell = parse_nested(cell)
    if isinstance(cell, list) and len(cell) != 1:
        raise ValueError(f"expected one answer, and the list has {len(cell)}")
    return cell[0] if isinstance(cell, list) else cell


def extract_solution(text: str) -> Solution:
    """Split `text` into the gold answer and the rationale.

    The answer follows "####", is boxed, or follows a final "The answer is". Otherwise it is all of `text`.
    """
    rationale, _, answer = text.rpartition("####")
    if "box" in answer and (boxes := list(find_boxes(answer))):
        rationale = text
        answer = _join_final_boxes(answer, boxes)
    elif not rationale and (stated := _STATED_ANSWER.search(answer[-MAX_ANSWER_CHARS:])):
        rationale = text
        answer = stated[1]
    answer = answer.strip()
    if not 0 < len(answer) <= MAX_ANSWER_CHARS:
        raise ValueError("the answer must be short, or end in '#### answer', or hold a non-empty \\boxed{answer}")
    if _NO_VALUE.fullmatch(text):
        raise ValueError(f"the answer {answer} stands for a missing value")
    if could_be_negative(text):
        raise ValueError(f"the answer {answer} could be negative; put a minus sign in front, or keep it in \\boxed{{}}")
    return Solution(answer, re.sub("<<.*?>>", "", rationale).strip())


def _join_final_boxes(text: str, boxes: list[Box]) -> str:
    """Return the last box, with the boxes listed beside it, as in "\\boxed{1} or \\boxed{-2}".

    An earlier box is an intermediate result only if a word such as "therefore" follows it.
    """
    answers = [boxes[-1].content]
    for later, earlier in itertools.pairwise(reversed(boxes)):
        between = text[earlier.end : later.start]
        if earlier.content in answers:
            continue
        if _LIST_SEPARATOR.fullmatch(between):
            answers.insert(0, earlier.content)
        elif _CONCLUSION.search(between):
            break
        else:
            raise ValueError("the solution has several different boxes; put the complete answer in one \\boxed{}")
    return ", ".join(answers)
