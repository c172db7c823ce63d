"""Manual changes to a library. Each becomes an entry of the admin log, which is append-only and is never rewound."""

import difflib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from skills.cards import Card, Decision, State
from skills.errors import LibraryError, SkillNotFoundError
from skills.inbox import AdminRequest, Change
from skills.library import Library


def get_decision(decisions_by_name: Mapping[str, Decision], name: str) -> Decision:
    """Return the decision for `name`, or raise `SkillNotFoundError` with the closest existing name."""
    if name in decisions_by_name:
        return decisions_by_name[name]
    message = f"there is no skill named {name!r}"
    if close_names := difflib.get_close_matches(name, decisions_by_name, n=1):
        message += f"; did you mean {close_names[0]}?"
    raise SkillNotFoundError(message)


def override_state(library: Library, action: str, names: Sequence[str], note: str = "") -> None:
    """Request `action`, which is "pin", "withdraw" or "restore", for all skills in `names` or for none."""
    current_state = library.get_current_state()
    changes = [(action, get_decision(current_state, name).card) for name in names]
    library.submit_request(AdminRequest(changes, note))


def add_skill(library: Library, card: Card, pin: bool = False, note: str = "") -> None:
    if card.name in library.get_current_state():
        raise LibraryError(f"a skill named {card.name} already exists; change it with `r2orch skills edit`")
    _require_valid(card)
    changes = [("add", card)]
    if pin:
        changes.append(("pin", card))
    library.submit_request(AdminRequest(changes, note))


def edit_skill(library: Library, name: str, fields: Mapping[str, Any], note: str = "") -> Card:
    """Request a new version of the skill `name` with `fields` replaced, and return its card."""
    current = get_decision(library.get_current_state(), name)
    card = replace(current.card, **fields)
    _require_valid(card)
    if card == current.card:
        raise LibraryError(f"the edit changes nothing in {name}")
    library.submit_request(AdminRequest(build_edit_changes(current, card), note))
    return card


def build_edit_changes(current: Decision, card: Card) -> list[Change]:
    """Return the changes that make `card` the current version. It starts a trial, unless the skill is held."""
    changes = [("edit", card)]
    if current.held:
        changes.append(("pin" if current.state is State.ACTIVE else "withdraw", card))
    return changes


def _require_valid(card: Card) -> None:
    if card.validation_error:
        raise LibraryError(card.validation_error)
