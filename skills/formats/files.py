"""Reads and writes skills in the format that a path's suffix and content select."""

import io
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from skills import history
from skills.cards import ANY_FAMILY, CARD_KEYS, Card
from skills.errors import LibraryError
from skills.escaping import escape_control_characters
from skills.formats import agent_skills, skillrl
from skills.formats.common import (
    MAX_INPUT_BYTES,
    MAX_INPUT_MIB,
    ParsedSkills,
    normalize_keys,
    read_bytes,
    validate_card,
)
from skills.library import Library
from skills.validation import format_validation_error

_KNOWN_KEYS = {*CARD_KEYS, "state", "reason", "cycle", "held", "pending"}
"""The keys that `r2orch skills list --json` prints."""
_MAX_NOTES_IN_ERROR = 3
_MAX_LISTED_KEYS = 10


def read_skills(path: Path, family: str = ANY_FAMILY) -> ParsedSkills:
    """Read the skills at `path`, without executing anything. `family` is the default for cards that have none.

    Errors and notes quote files and their names, so control characters in them are escaped.
    """
    try:
        parsed = _remove_duplicates(_read_any_format(path, family))
    except OSError as error:
        message = f"cannot read {error.filename or path}: {error.strerror}"
        raise LibraryError(escape_control_characters(message)) from error
    except LibraryError as error:
        raise LibraryError(escape_control_characters(str(error))) from None
    return replace(parsed, notes=[escape_control_characters(note) for note in parsed.notes])


def write_skills(library: Library, cards: Sequence[Card], target: Path, suffix: str) -> None:
    """Write `cards` to `target`: with history if `suffix` is .jsonl, as a bank if .json, and else as Agent Skills."""
    if suffix == ".jsonl":
        with target.open("w", encoding="utf-8") as file:
            records = history.load_records(library, [card.name for card in cards])
            file.writelines(history.serialize_record(record) + "\n" for record in records)
    elif suffix == ".json":
        target.write_text(json.dumps(skillrl.build_bank(cards), indent=2) + "\n")
    else:
        agent_skills.write_agent_skills(cards, target)


def _read_any_format(path: Path, family: str) -> ParsedSkills:
    if not path.exists():
        raise LibraryError(f"there is no file or directory {path}")
    if path.is_dir() or path.suffix.lower() == ".md":
        parsed = agent_skills.read_agent_skills(path, family)
    elif path.suffix.lower() == ".jsonl":
        parsed = _read_history(path)
    else:
        parsed = _read_json(path, family)
    if not parsed.cards:
        raise LibraryError("; ".join([f"{path} contains no skills", *parsed.notes[:_MAX_NOTES_IN_ERROR]]))
    return parsed


def _remove_duplicates(parsed: ParsedSkills) -> ParsedSkills:
    """Keep the first of the cards that share a name. They may differ only in `extra`, which no node reads."""
    unique = ParsedSkills(notes=list(parsed.notes))
    first_indices: dict[str, int] = {}
    for index, (card, origin) in enumerate(zip(parsed.cards, parsed.origins, strict=True)):
        first_index = first_indices.setdefault(card.name, index)
        first_origin = parsed.origins[first_index]
        has_same_history = not parsed.records or parsed.records[index] == parsed.records[first_index]
        if first_index == index:
            unique.add_card(card, origin)
            if parsed.records:
                unique.records.append(parsed.records[index])
        elif has_same_history and replace(card, extra="") == replace(parsed.cards[first_index], extra=""):
            unique.notes.append(f"{card.name}: {origin} is a copy of {first_origin}, and was skipped")
        else:
            raise LibraryError(
                f"there are two skills named {card.name}, which differ: {first_origin} and {origin}; rename one"
            )
    return unique


def _read_json(path: Path, family: str) -> ParsedSkills:
    """Read a SkillRL bank or an array of cards."""
    try:
        data = json.loads(read_bytes(path))
    except (ValueError, RecursionError) as error:
        raise LibraryError(f"{path} is not JSON: {error}") from error
    if isinstance(data, dict) and normalize_keys(data).keys() & skillrl.SECTIONS:
        return skillrl.parse_bank(normalize_keys(data), str(path), family)
    if not (isinstance(data, list) and all(isinstance(entry, dict) for entry in data)):
        raise LibraryError(f"{path} is neither an array of cards nor a SkillRL bank")
    parsed = ParsedSkills()
    entries = [_normalize_entry(entry) for entry in data]
    for number, entry in enumerate(entries, 1):
        origin = f"{path}, card {number}"
        parsed.add_card(validate_card(entry | {"family": entry.get("family") or family}, origin), origin)
    if unknown_keys := sorted({key for entry in entries for key in entry} - _KNOWN_KEYS):
        parsed.notes.append(f"ignored keys that are not fields of a card: {', '.join(unknown_keys[:_MAX_LISTED_KEYS])}")
    return parsed


def _normalize_entry(entry: dict[str, Any]) -> dict[str, Any]:
    """Normalize the keys, and accept "avoid" for `pitfall`, because that is the field's label in a card's text."""
    normalized = normalize_keys(entry)
    if "avoid" in normalized and not normalized.get("pitfall"):
        normalized["pitfall"] = normalized.pop("avoid")
    return normalized


def _read_history(path: Path) -> ParsedSkills:
    parsed = ParsedSkills()
    try:
        with path.open("rb") as raw_file, io.TextIOWrapper(raw_file, json.detect_encoding(raw_file.peek(4))) as file:
            lines = iter(lambda: file.readline(MAX_INPUT_BYTES + 1), "")
            for line_number, line in enumerate(lines, 1):
                origin = f"{path}, line {line_number}"
                if len(line) > MAX_INPUT_BYTES:
                    raise LibraryError(f"{origin} exceeds the limit of {MAX_INPUT_MIB} MiB")
                if not line.isspace():
                    record = _parse_record(line, origin)
                    parsed.records.append(record)
                    parsed.add_card(record.current_card, origin)
    except UnicodeError as error:
        raise LibraryError(f"{path} is not UTF-8 text; save it as UTF-8") from error
    return parsed


def _parse_record(line: str, origin: str) -> history.SkillRecord:
    try:
        record = history.deserialize_record(line)
    except ValidationError as error:
        raise LibraryError(f"{origin}: {format_validation_error(error)}") from error
    for card in record.versions:
        if card.validation_error:
            raise LibraryError(f"{origin}: {card.validation_error}")
    return record
