"""Finds the `\\boxed{}` answers in a text, matching nested and escaped braces."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

_BOX_TOKEN = re.compile(r"(?P<opener>\\(?:boxed|fbox)\s*\{)|\\boxed +(?P<unbraced>\w)|\\.|[{}]")


@dataclass(frozen=True)
class Box:
    content: str
    start: int
    end: int


def find_boxes(text: str) -> Iterator[Box]:
    """Yield each outermost \\boxed{} in `text`."""
    depth = start = content_start = 0
    for token in _BOX_TOKEN.finditer(text):
        if token["unbraced"]:
            if not depth:
                yield Box(token["unbraced"], token.start(), token.end())
        elif token[0] == "}" and depth:
            depth -= 1
            if not depth:
                yield Box(text[content_start : token.start()], start, token.end())
        elif token["opener"] or (token[0] == "{" and depth):
            if not depth:
                start, content_start = token.span()
            depth += 1
