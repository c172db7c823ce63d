"""Removes the markup around a model's answer: boxes, Markdown emphasis and math delimiters. It changes no content."""

import re

from orchestrator.agent.boxes import find_boxes

_ESCAPE_LETTERS = {"\a": "a", "\b": "b", "\f": "f", "\v": "v", "\t": "t", "\n": "n", "\r": "r"}
_INTERPRETED_ESCAPE = re.compile(
    r"[\a\b\f\v](?=[a-z])"
    r"|\t(?=(?:ext[a-z]*|imes|heta|anh?|au|frac|riangle|ilde|o)(?![a-z]))"
    r"|\n(?=(?:eq?|u|otin|eg)(?![a-z]))"
    r"|\r(?=(?:ight[a-z]*|angle|ho|floor|ceil|vert|m)(?![a-z]))"
)
_WRAPPER = re.compile(
    r"\*\*((?:(?!\*\*).)+)\*\*\.?|\*([^*]+)\*\.?|`+([^`]+)`+\.?|\${1,2}([^$]*[^$\\])\${1,2}\.?"
    r"|\\\(((?:(?!\\\)).)+)\\\)\.?|\\\[(.+)\\\]\.?|\\(?:text[a-z]{0,6}|mathrm|mathbf|mbox)\s*\{([^{}]*)\}\.?",
    re.DOTALL,
)


def extract_box_contents(text: str) -> list[str]:
    """Return the content of each outermost \\boxed{} in `text`."""
    return [box.content for box in find_boxes(text)]


def restore_backslashes(text: str) -> str:
    """Undo Python's escapes in LaTeX that was written in a non-raw string, where "\\frac" starts with a form feed."""
    return _INTERPRETED_ESCAPE.sub(lambda match: "\\" + _ESCAPE_LETTERS[match[0]], text)


def strip_wrappers(text: str) -> str:
    """Remove emphasis, code marks, math delimiters and \\text{} that enclose all of `text`."""
    text = text.strip()
    while wrapper := _WRAPPER.fullmatch(text):
        text = next(filter(None, wrapper.groups()), "").strip()
    return text


def unwrap_box(text: str) -> str:
    """Return the content of the box in `text`, `text` itself if it has no box, or "" if its boxes differ."""
    text = restore_backslashes(text)
    contents = set(extract_box_contents(text)) or {text}
    return contents.pop().strip() if len(contents) == 1 else ""


def extract_answer(text: str) -> str:
    return strip_wrappers(unwrap_box(text))
