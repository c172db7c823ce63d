"""Parses a reply into its action: a cell, a stated answer, or neither. Nothing inside reasoning is an action."""

import re
from dataclasses import dataclass

from orchestrator.agent.boxes import find_boxes
from orchestrator.agent.cells import Cell, find_closed_cell, find_malformed_cell, find_opener
from orchestrator.types import JsonValue

_REASONING_BLOCKS = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",
    "<|channel>": "<channel|>",
    "<|channel|>analysis": "<|channel|>final<|message|>",
    "<|channel|>commentary": "<|channel|>final<|message|>",
}
_REASONING_OPENER = re.compile("|".join(map(re.escape, _REASONING_BLOCKS)))
_REASONING_CLOSER = re.compile("|".join(map(re.escape, [*_REASONING_BLOCKS.values(), "assistantfinal"])))
REASONING_TOKENS = frozenset({*_REASONING_BLOCKS, *_REASONING_BLOCKS.values(), "<|channel|>", "<|message|>"})
"""Decoding must keep these where a tokenizer has them as special tokens."""

_ANSWER_LINE = re.compile(r"[#>\s]*+(?P<bold>\**+)(?:(?:the )?final )?answer(?P<end>\**+\s*+:\**+)(?P<value>.*)", re.I)
_EMPHASIS = re.compile(r"(?P<delimiter>\*\*|`)(?P<content>.+)(?P=delimiter)\.?")
_NUMBER = re.compile(r"-?(?:0|[1-9]\d{0,17})(?P<fraction>\.\d{1,17})?\.?")


@dataclass(frozen=True)
class StatedAnswer:
    value: JsonValue
    start: int
    """The offset of the statement in the reply."""


@dataclass(frozen=True)
class ReplyParser:
    tags_only: bool = False
    """Whether `<python>` tags are the only action, so that fenced blocks and stated answers are prose."""
    starts_in_reasoning: bool = False
    """Whether the chat template opens a reasoning block, which the reply then only closes."""

    def find_content_start(self, text: str) -> int | None:
        """Return the offset after the reasoning that precedes the first cell, or None if that never ends."""
        offset = 0
        opener = _REASONING_OPENER.search(text)
        closer = _REASONING_CLOSER.search(text)
        if closer and not (opener and opener.start() < closer.start()):  # The reply closes a block it never opened.
            first_cell = find_closed_cell(text, 0, self.tags_only)
            is_inside_cell = first_cell and first_cell.start < closer.start() < first_cell.end
            if self.starts_in_reasoning or not is_inside_cell:
                offset = closer.end()
        elif self.starts_in_reasoning and not closer:
            return None
        while opener := _REASONING_OPENER.search(text, offset):
            cell_opener = find_opener(text, offset, self.tags_only)
            if cell_opener and cell_opener.start() < opener.start():
                break
            closing_text = _REASONING_BLOCKS[opener[0]]
            end = text.find(closing_text, opener.end())
            if end < 0:
                return None
            offset = end + len(closing_text)
        return offset

    def find_closed_cell(self, text: str) -> Cell | None:
        """Return the cell at whose end sampling stops."""
        offset = self.find_content_start(text)
        return None if offset is None else find_closed_cell(text, offset, self.tags_only)

    def parse_action(self, text: str, truncated: bool = False) -> Cell | StatedAnswer | None:
        """Return the action of `text`. If it is `truncated`, only a closed cell counts: the rest may be incomplete."""
        offset = self.find_content_start(text)
        if offset is None:
            return None
        closed_cell = find_closed_cell(text, offset, self.tags_only)
        if closed_cell or truncated:
            return closed_cell
        malformed_cell = find_malformed_cell(text, offset, self.tags_only)
        if malformed_cell or self.tags_only:
            return malformed_cell
        return _find_stated_answer(text, offset)

    def strip_reasoning(self, text: str) -> str:
        offset = self.find_content_start(text)
        if offset is None:
            return ""
        return text[offset:].lstrip() if offset else text


def has_open_reasoning(text: str) -> bool:
    """Return whether `text` ends inside a reasoning block."""
    return ReplyParser().find_content_start(text) is None


def opens_reasoning(text: str) -> bool:
    return _REASONING_OPENER.search(text) is not None


def _find_stated_answer(text: str, offset: int) -> StatedAnswer | None:
    """Return the answer of a last line `Answer: ...`, or else of the boxes. Conflicting boxes state no answer."""
    content = text[offset:].rstrip()
    line_start = content.rfind("\n") + 1
    line = _ANSWER_LINE.fullmatch(content, line_start)
    if line and (value := line["value"].strip()):
        if line["bold"] and "*" not in line["end"]:  # The entire line is bold.
            value = line["bold"] + value
        candidates = [(line_start, box.content) for box in find_boxes(value)] or [(line_start, value)]
    else:
        candidates = [(box.start, box.content) for box in find_boxes(content)]
    values = {candidate.strip() for _, candidate in candidates}
    if len(values) != 1 or values == {""}:
        return None
    return StatedAnswer(_parse_value(values.pop()), offset + candidates[-1][0])


def _parse_value(text: str) -> JsonValue:
    """Remove one layer of Markdown emphasis, and convert a numeric literal, so that a parent can compute with it.

    Unlike the graders' `strip_wrappers`, this keeps math delimiters and single asterisks: the value may be any text.
    """
    emphasis = _EMPHASIS.fullmatch(text)
    if emphasis and emphasis["delimiter"] not in emphasis["content"]:
        text = emphasis["content"]
    number = _NUMBER.fullmatch(text)
    if not number:
        return text
    digits = text.removesuffix(".")
    value = float(digits) if number["fraction"] else int(digits)
    return value if repr(value) == digits else digits
