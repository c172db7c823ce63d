"""The Agent Skills format: one directory with a SKILL.md for each skill.

Reading is lenient, and writing follows every rule of the specification.
"""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from skills.cards import Card
from skills.errors import LibraryError
from skills.formats.common import (
    EXTENSION_KEY,
    ParsedSkills,
    create_name,
    create_slug,
    get_extension_fields,
    read_bytes,
    serialize_extra,
    validate_card,
)
from skills.formats.discovery import SKILL_FILE, find_skill_files, is_skill_file
from skills.formats.front_matter import Document, parse_document

_MAX_DESCRIPTION_CHARS = 1024
_MAX_COMPATIBILITY_CHARS = 500
_MAX_LISTED_FILES = 5
_PITFALL_PREFIX = "\n\nAvoid: "


def read_agent_skills(path: Path, family: str) -> ParsedSkills:
    """Read one Markdown file, or every SKILL.md under a directory."""
    files, notes = find_skill_files(path) if path.is_dir() else ([path], [])
    parsed = ParsedSkills(notes=notes)
    for file in files:
        document = _read_document(file)
        card = _create_card(document, file, family)
        parsed.add_card(card, str(file))
        parsed.notes += [f"{card.name}: {note}" for note in document.notes]
        if is_skill_file(file) and (sibling_names := _list_sibling_names(file)):
            ignored_names = ", ".join(sibling_names[:_MAX_LISTED_FILES])
            parsed.notes.append(f"{card.name}: only {file.name} is read, and not {ignored_names}")
    return parsed


def _list_sibling_names(file: Path) -> list[str]:
    return sorted(path.name for path in file.parent.iterdir() if path != file and not path.name.startswith("."))


def _read_document(file: Path) -> Document:
    data = read_bytes(file)
    try:
        text = data.decode(json.detect_encoding(data))
        return parse_document(text.replace("\r\n" if "\n" in text else "\r", "\n"))
    except UnicodeError as error:
        raise LibraryError(f"{file} is not UTF-8 text; save it as UTF-8") from error
    except ValueError as error:
        raise LibraryError(f"{file}: {error}") from error
    except RecursionError as error:
        raise LibraryError(f"{file}: its front matter is nested too deeply") from error


def _create_card(document: Document, file: Path, family: str) -> Card:
    front_matter = dict(document.fields)
    extension_fields = _parse_extension_fields(front_matter.get("metadata"), file)
    description = front_matter.pop("description", None)
    if not description:
        raise LibraryError(f"{file}, when: Field required; add a line `description: TEXT` to its front matter")
    if _shorten_description(str(extension_fields.get("when"))) != description:  # It was edited after the export.
        extension_fields.pop("when", None)
    name = _choose_name(front_matter.get("name"), file)
    if front_matter.get("name") == name:
        del front_matter["name"]
    body = document.body.removesuffix(f"{_PITFALL_PREFIX}{extension_fields.get('pitfall')}")
    fields = {
        "name": name,
        "when": description,
        "do": body or description,
        "family": family,
        "extra": serialize_extra(front_matter),
    }
    return validate_card(fields | extension_fields, str(file))


def _parse_extension_fields(metadata: Any, file: Path) -> dict[str, Any]:
    """Return the card's fields that an export stored under `metadata.r2orch`."""
    try:
        return dict(json.loads(metadata.get(EXTENSION_KEY, "{}"))) if isinstance(metadata, dict) else {}
    except (ValueError, TypeError, RecursionError) as error:
        raise LibraryError(f"{file}: metadata.{EXTENSION_KEY} must be a string that contains a JSON object") from error


def _choose_name(declared_name: Any, file: Path) -> str:
    """Prefer the declared name, unless only the path has a name in Latin letters."""
    path_name = Path(os.path.abspath(file)).parent.name if is_skill_file(file) else file.stem
    path_slug = create_slug(path_name)
    if not create_slug(declared_name) and path_slug and path_slug == create_name(path_name):
        return path_slug
    return create_name(declared_name) or create_name(path_name)


def _shorten_description(when: str) -> str:
    return when if len(when) <= _MAX_DESCRIPTION_CHARS else f"{when[: _MAX_DESCRIPTION_CHARS - 1]}…"


def write_agent_skills(cards: Sequence[Card], directory: Path) -> None:
    """Create `directory`, with one subdirectory for each of `cards`."""
    directory.mkdir()
    for card in cards:
        front_matter = yaml.safe_dump(_build_front_matter(card), sort_keys=False, width=10**9)
        body = card.do
        if card.pitfall:
            body += _PITFALL_PREFIX + card.pitfall
        (directory / card.name).mkdir()
        (directory / card.name / SKILL_FILE).write_bytes(f"---\n{front_matter}---\n\n{body}\n".encode())


def _build_front_matter(card: Card) -> dict[str, Any]:
    extra = json.loads(card.extra or "{}")
    front_matter: dict[str, Any] = {"name": card.name, "description": _shorten_description(card.when)}
    for key in ("license", "compatibility", "allowed-tools"):
        if extra.get(key):
            front_matter[key] = _format_value(extra[key])
    if len(front_matter.get("compatibility", "")) > _MAX_COMPATIBILITY_CHARS:
        del front_matter["compatibility"]

    native_keys = ["name", "do"]
    if len(card.when) <= _MAX_DESCRIPTION_CHARS:
        native_keys.append("when")
    imported_metadata = extra["metadata"] if isinstance(extra.get("metadata"), dict) else {}
    metadata = {key: _format_value(value) for key, value in imported_metadata.items()}
    # Some parsers split the file at every "---", even inside a value.
    metadata[EXTENSION_KEY] = json.dumps(get_extension_fields(card, native_keys)).replace("--", "-\\u002d")
    return front_matter | {"metadata": metadata}


def _format_value(value: Any) -> str:
    return " ".join(map(_format_value, value)) if isinstance(value, list) else str(value)
