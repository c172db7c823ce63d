"""Code that the file formats share. A card field that a format lacks is stored under the key `r2orch`."""

import hashlib
import json
import re
import unicodedata
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from anyascii import anyascii
from pydantic import TypeAdapter, ValidationError

from skills.cards import Card, serialize_card
from skills.errors import LibraryError
from skills.history import SkillRecord
from skills.terms import normalize_text
from skills.validation import format_validation_error

EXTENSION_KEY = "r2orch"
MAX_INPUT_MIB = 64
MAX_INPUT_BYTES = MAX_INPUT_MIB << 20
_MAX_NAME_CHARS = 64
_MAX_TRANSLITERATION_CHARS = 56
_DIGEST_CHARS = 6
_CARD_ADAPTER = TypeAdapter(Card)


@dataclass
class ParsedSkills:
    cards: list[Card] = field(default_factory=list)
    records: list[SkillRecord] = field(default_factory=list)
    """The history of each of `cards`, or empty if the format has none."""
    notes: list[str] = field(default_factory=list)
    """Warnings for the user, such as the input that was ignored."""
    origins: list[str] = field(default_factory=list)
    """The location in the input of each of `cards`, for messages."""

    def add_card(self, card: Card, origin: str) -> None:
        self.cards.append(card)
        self.origins.append(origin)


def read_bytes(path: Path) -> bytes:
    if path.stat().st_size > MAX_INPUT_BYTES:
        raise LibraryError(f"{path} exceeds the limit of {MAX_INPUT_MIB} MiB")
    return path.read_bytes()


def validate_card(fields: Mapping[str, Any], origin: str) -> Card:
    """Return the card that `fields` describe, or raise a `LibraryError` that names `origin`.

    Line endings and surrounding whitespace are normalized, because they depend on the text editor.
    """
    normalized_fields = {"pitfall": ""}
    for key, value in fields.items():
        if isinstance(value, str):
            value = value.replace("\r\n", "\n").strip()
        if value not in (None, ""):
            normalized_fields[key] = value
    try:
        card = _CARD_ADAPTER.validate_python(normalized_fields)
    except ValidationError as error:
        raise LibraryError(f"{origin}, {format_validation_error(error)}") from error
    if card.validation_error:
        raise LibraryError(f"{origin}: {card.validation_error}")
    return card


def get_extension_fields(card: Card, native_keys: Collection[str]) -> dict[str, Any]:
    """Return the fields of `card` to store under `EXTENSION_KEY`: all but the format's `native_keys`."""
    return {key: value for key, value in serialize_card(card).items() if key not in native_keys}


def serialize_extra(extra: Mapping[str, Any]) -> str:
    return json.dumps(extra, default=str) if extra else ""


def create_slug(title: Any) -> str:
    """Return the ASCII letters and digits of `title` in lower case, with hyphens between its words."""
    ascii_title = unicodedata.normalize("NFKD", str(title or "")).encode("ascii", "ignore").decode()
    return "-".join(re.findall(r"[a-z0-9]+", ascii_title.lower()))[:_MAX_NAME_CHARS].rstrip("-")


def create_name(title: Any) -> str:
    """Return a card's name for `title`, in any script. It is empty only if `title` is blank or ASCII punctuation.

    If `create_slug` would drop letters, they are transliterated, and a digest distinguishes homophones.
    """
    text = str(title or "").strip()
    loses_letters = any(char.isalnum() and not char.isascii() for char in unicodedata.normalize("NFKD", text))
    if text.isascii() or (create_slug(text) and not loses_letters):
        return create_slug(text)
    digest = hashlib.sha256(normalize_text(text).encode(errors="replace")).hexdigest()[:_DIGEST_CHARS]
    transliteration = create_slug(anyascii(text))[:_MAX_TRANSLITERATION_CHARS]
    return create_slug(f"{transliteration} {digest}")


def normalize_keys(entry: Mapping[Any, Any]) -> dict[str, Any]:
    return {str(key).strip().lower(): value for key, value in entry.items()}
