"""Parses a Markdown file's front matter. Authors write it as lines of `key: text`, which is not always valid YAML."""

import re
import textwrap
from dataclasses import dataclass, field
from typing import Any

import yaml

from skills.formats.common import normalize_keys

_DOCUMENT = re.compile(r"\s*-{3,}[ \t]*\n(.*?)^(?:-{3,}|\.{3})[ \t]*$(.*)", re.DOTALL | re.MULTILINE)
_KEY_LINE = re.compile(r"(?i:(name|description)[ \t]*[:：]|([\w\"'$][^:]*):(?=\s|$))(.*)")
_BLOCK_HEADER = re.compile(r"[|>][+\-\d]*[ \t]*(#.*)?(\n|$)")
_QUOTES = ("'", '"')


class _AliasError(ValueError):
    """YAML aliases are rejected, because they can expand a small file into a huge value."""


class _Loader(yaml.BaseLoader):
    """A YAML loader that reads every scalar as a string and ignores tags."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent) and self.peek_event().anchor in self.anchors:
            raise _AliasError("its front matter uses a YAML alias, which is not supported")
        return super().compose_node(parent, index)


@dataclass
class Document:
    fields: dict[str, Any]
    """The front matter, with lower-case keys."""
    body: str
    notes: list[str] = field(default_factory=list)
    """Warnings about ambiguous input."""


def parse_document(text: str) -> Document:
    """Split `text` into front matter and body. Raises `ValueError` if it has no usable front matter."""
    parts = _DOCUMENT.match(text)
    if not parts:
        raise ValueError("it does not begin with front matter between two lines of ---")
    source = textwrap.dedent(parts[1])
    entries = _split_entries(source)
    fields = _load_mapping(source) or {key: _parse_value(value, may_nest=True) for key, value in entries}
    if not fields:
        raise ValueError("its front matter has no keys")
    document = Document(normalize_keys(fields), parts[2].strip())
    _restore_description(document, entries)
    return document


def _restore_description(document: Document, entries: list[tuple[str, str]]) -> None:
    """Keep an unquoted description verbatim. YAML would truncate it at " #", and drop a tag such as "!urgent"."""
    indices = [index for index, (key, _) in enumerate(entries) if key.lower() == "description"]
    if len(indices) > 1:
        raise ValueError("its front matter has more than one description")
    for index in indices:
        value = entries[index][1].strip()
        if value.startswith(_QUOTES) or _BLOCK_HEADER.match(value):
            continue
        document.fields["description"] = _fold_lines(value)
        if re.search(r"(^|\s)#(\s|$)", value):
            document.notes.append("the text after # is kept in its description; a comment needs an unindented line")
        next_key = entries[index + 1][0] if index + 1 < len(entries) else ""
        if " " in next_key:
            document.notes.append(f"the line {next_key[:80]!r} is read as a key; indent it to continue the description")


def _load_mapping(source: str) -> dict[Any, Any] | None:
    try:
        loaded = yaml.load(source, _Loader)
    except yaml.YAMLError:
        return None
    return loaded if isinstance(loaded, dict) else None


def _split_entries(source: str) -> list[tuple[str, str]]:
    """Return each unindented key with the source of its value, which runs up to the next key."""
    entries: list[tuple[str, list[str]]] = []
    for line in source.split("\n"):
        if match := _KEY_LINE.match(line):
            entries.append(((match[1] or match[2]).strip().strip("\"'"), [match[3]]))
        elif entries and not line.startswith("#"):
            entries[-1][1].append(line)
    return [(key, "\n".join(lines)) for key, lines in entries]


def _parse_value(source: str, may_nest: bool) -> Any:
    """Parse one entry's value as YAML or, where that fails, as text."""
    loaded = _load_mapping(f"key: {source}\n")
    if loaded and len(loaded) == 1:
        return loaded["key"]
    first_line, _, other_lines = source.partition("\n")
    nested_source = textwrap.dedent(other_lines).lstrip("\n")
    if may_nest and not first_line.strip() and _KEY_LINE.match(nested_source.partition("\n")[0]):
        return {key: _parse_value(value, may_nest=False) for key, value in _split_entries(nested_source)}
    text = source.strip()
    if _BLOCK_HEADER.match(text):
        text = text.partition("\n")[2]
    return _strip_quotes(_fold_lines(text))


def _fold_lines(text: str) -> str:
    """Join wrapped lines as YAML does: a line break is a space, and each empty line is a line break."""
    stripped = "\n".join(line.strip(" \t") for line in text.strip().split("\n"))
    return re.sub(r"\n+", lambda breaks: breaks[0][1:] or " ", stripped)


def _strip_quotes(text: str) -> str:
    """Strip quotes that enclose all of `text`, and not those of a first and a last quoted phrase."""
    quote = text[:1]
    if quote not in _QUOTES or not text[1:].endswith(quote):
        return text
    before, inner_quote, after = text[1:-1].partition(quote)
    closes_first_phrase = inner_quote and not before.endswith(" ") and not after[:1].isalnum()
    return text if closes_first_phrase else text[1:-1]
