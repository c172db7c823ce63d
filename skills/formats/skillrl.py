"""SkillRL's bank format: a JSON object of general skills, skills by task type, and common mistakes."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from skills.cards import Card, serialize_card
from skills.errors import LibraryError
from skills.formats.common import (
    EXTENSION_KEY,
    ParsedSkills,
    create_name,
    create_slug,
    get_extension_fields,
    normalize_keys,
    serialize_extra,
    validate_card,
)

_GENERAL_SECTION = "general_skills"
_TASK_SPECIFIC_SECTION = "task_specific_skills"
_MISTAKES_SECTION = "common_mistakes"
SECTIONS = {_GENERAL_SECTION, _TASK_SPECIFIC_SECTION, "query_type_skills", _MISTAKES_SECTION}
_MAX_TITLE_CHARS = 48
_MAX_ID_CHARS = 15
"""A title, a hyphen and an id together fill the 64 characters of a name."""


def parse_bank(bank: Mapping[str, Any], source: str, family: str) -> ParsedSkills:
    """Return the cards of `bank`. A task type does not become a level, because no family names its levels that way."""
    parsed = ParsedSkills()
    entries = list(_iterate_entries(bank, source))
    title_counts = Counter(create_name(entry.get("title")) for _, _, entry in entries)
    for number, (section, task_type, entry) in enumerate(entries, 1):
        name = create_name(entry.get("title"))
        if not name or title_counts[name] > 1:
            entry_id = create_slug(entry.get("skill_id") or entry.get("mistake_id")) or str(number)
            name = create_slug(f"{name[:_MAX_TITLE_CHARS]} {entry_id[:_MAX_ID_CHARS]}")
        fields = {card_key: entry.pop(bank_key, None) for card_key, bank_key in _get_key_mapping(section).items()}
        extension_fields = entry.pop(EXTENSION_KEY) if isinstance(entry.get(EXTENSION_KEY), dict) else {}
        extra = serialize_extra({"skillrl": {"section": section, "kind": task_type, "entry": entry}})
        fields |= {"name": name, "family": family, "extra": extra}
        origin = f"{source}, skill {number}"
        parsed.add_card(validate_card(fields | extension_fields, origin), origin)
    if unknown_keys := sorted(bank.keys() - SECTIONS):
        parsed.notes.append(f"ignored keys that are not sections of a bank: {', '.join(unknown_keys)}")
    return parsed


def build_bank(cards: Sequence[Card]) -> dict[str, Any]:
    """Return `cards` as a bank. A card that was imported from a bank keeps its section and its other keys."""
    bank: dict[str, Any] = {_GENERAL_SECTION: [], _TASK_SPECIFIC_SECTION: {}, _MISTAKES_SECTION: []}
    for card in cards:
        default_entry = {"skill_id": card.name, "title": card.name}
        default_origin = {"section": _GENERAL_SECTION, "kind": card.level, "entry": default_entry}
        origin = json.loads(card.extra or "{}").get("skillrl", default_origin)
        key_mapping = _get_key_mapping(origin["section"])
        card_fields = serialize_card(card)
        entry = origin["entry"] | {bank_key: card_fields[card_key] for card_key, bank_key in key_mapping.items()}
        entry[EXTENSION_KEY] = get_extension_fields(card, key_mapping)
        if origin["kind"] and origin["section"] != _MISTAKES_SECTION:
            bank[_TASK_SPECIFIC_SECTION].setdefault(origin["kind"], []).append(entry)
        else:
            bank[origin["section"]].append(entry)
    return bank


def _get_key_mapping(section: str) -> dict[str, str]:
    """Return the bank's key for each card field that an entry of `section` has."""
    if section == _MISTAKES_SECTION:
        return {"when": "description", "do": "how_to_avoid", "pitfall": "why_it_happens"}
    return {"when": "when_to_apply", "do": "principle"}


def _iterate_entries(bank: Mapping[str, Any], source: str) -> Iterator[tuple[str, str | None, dict[str, Any]]]:
    """Yield the section, the task type and the fields of each entry."""
    for section, content in bank.items():
        if section not in SECTIONS:
            continue
        entries_by_task_type = content if isinstance(content, dict) else {None: content}
        for task_type, entries in entries_by_task_type.items():
            if not (isinstance(entries, list) and all(isinstance(entry, dict) for entry in entries)):
                raise LibraryError(f"{source}: {section} must contain lists of objects")
            for entry in entries:
                yield section, task_type, normalize_keys(entry)
