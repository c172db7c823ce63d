"""Skill cards, and the decisions that change a skill's state.

A card is immutable: an edit creates another card with the same name.
"""

import contextlib
import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

ANY_FAMILY = "*"
NAME_PATTERN = re.compile(r"(?=.{1,64}$)[a-z0-9]+(-[a-z0-9]+)*")
CARD_KEYS = ("name", "when", "do", "pitfall", "family", "level", "sources", "extra")
"""The keys of a serialized card."""
_NUL_OR_SURROGATE = re.compile(r"[\0\ud800-\udfff]")


@dataclass(frozen=True)
class Card:
    """One version of a skill. The names and the order of its fields are public."""

    name: str
    when: str
    do: str
    pitfall: str
    family: str
    level: str | None = None
    """None means that the card applies to every level."""
    sources: tuple[str, ...] = ()
    """The ids of the failed tasks from which the card was extracted."""
    extra: str = ""
    """The other fields of an imported file, as JSON. No node reads them, and an export writes them back."""

    @property
    def text(self) -> str:
        """The text that a node reads in its prompt."""
        pitfall = f" Avoid: {self.pitfall}" if self.pitfall else ""
        return f"Skill {self.name}. When: {self.when} Do: {self.do}{pitfall}\n"

    @property
    def id(self) -> str:
        """A content hash, equal in every run and database. Changing a key or their order changes every stored id."""
        hashed_fields = {
            "name": self.name,
            "when": self.when,
            "do": self.do,
            "pitfall": self.pitfall,
            "family": self.family,
            "level": self.level,
            "sources": self.sources,
        }
        if self.extra:  # Schema 0001 had no such field, and its ids must not change.
            hashed_fields["extra"] = self.extra
        return hashlib.sha256(json.dumps(hashed_fields).encode()).hexdigest()[:32]

    @property
    def validation_error(self) -> str | None:
        """The reason why a library cannot store the card, or None if it is valid."""
        if not NAME_PATTERN.fullmatch(self.name):
            return f"`name` must have 1 to 64 characters of a-z, 0-9 and single hyphens, not {self.name[:80]!r}"
        if not (self.when.strip() and self.do.strip()):
            return "`when` and `do` must not be empty"
        if _NUL_OR_SURROGATE.search(f"{self.text}{self.family}{self.level}"):
            return "the card contains a NUL character or a lone surrogate"
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(json.loads(self.extra or "{}"), dict):
                return None
        return "`extra` must be a string that contains a JSON object"

    def applies_to(self, family: str, level: str) -> bool:
        """Return whether the card is in scope for a task. An empty `level` matches the cards of every level."""
        return self.family in (family, ANY_FAMILY) and (self.level in (None, level) or not level)


def serialize_card(card: Card) -> dict[str, Any]:
    """Return `card` as the JSON object that agent.json, the inbox and exports store."""
    return {
        "name": card.name,
        "when": card.when,
        "do": card.do,
        "pitfall": card.pitfall,
        "family": card.family,
        "level": card.level,
        "sources": list(card.sources),
        "extra": card.extra,
    }


def deserialize_card(data: Mapping[str, Any]) -> Card:
    """Invert `serialize_card`. The keys `level`, `sources` and `extra` are optional.

    Raises `TypeError` for a missing or unknown key, as the constructor does.
    """
    if unknown_keys := [key for key in data if key not in CARD_KEYS]:
        raise TypeError(f"a card has no key {unknown_keys[0]!r}")
    try:
        return Card(
            name=data["name"],
            when=data["when"],
            do=data["do"],
            pitfall=data["pitfall"],
            family=data["family"],
            level=data.get("level"),
            sources=tuple(data.get("sources", ())),
            extra=data.get("extra", ""),
        )
    except KeyError as error:
        raise TypeError(f"a card requires the key {error}") from None


class State(StrEnum):
    """A skill's state in one run. skills/lifecycle.py defines the transitions."""

    TRIAL = "trial"
    ACTIVE = "active"
    WITHDRAWN = "withdrawn"
    REJECTED = "rejected"

    @property
    def in_use(self) -> bool:
        """Whether nodes can retrieve a skill in this state."""
        return self in (State.TRIAL, State.ACTIVE)


class Reason(StrEnum):
    """The cause of a state transition."""

    DISTILLED = "distilled"
    SEEDED = "seeded"
    REWRITTEN = "rewritten"
    HELPS = "helps"
    NEEDED_AGAIN = "needed again"
    ABSORBED = "absorbed"
    NEVER_HELPED = "never helped"
    HARMFUL = "harmful"
    UNDECIDED = "undecided"
    MANUAL = "by hand"


@dataclass(frozen=True)
class Decision:
    """A state transition of a skill. It is valid only for one run's weights, and it restarts the skill's tests."""

    card: Card
    state: State
    reason: Reason
    cycle: int
    held: bool = False
    """Whether an admin pinned or withdrew the skill. No test changes the state of a held skill."""
    admin_id: int | None = None
    """The id of the admin log entry that this decision applies."""

    @property
    def json_row(self) -> dict[str, Any]:
        """The card and its status, with the keys of `r2orch skills list --json`."""
        status = {"state": self.state, "reason": self.reason, "cycle": self.cycle, "held": self.held}
        return serialize_card(self.card) | status


def get_latest_decisions(decisions: Iterable[Decision]) -> dict[str, Decision]:
    """Return each skill's latest decision, sorted by skill name. `decisions` must be in chronological order."""
    return dict(sorted({decision.card.name: decision for decision in decisions}.items()))
