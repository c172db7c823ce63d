"""Converts between the library's objects and its SQL rows. Column names are literal, so they outlive any rename.

A deserializer takes the values of the matching `*_COLUMNS` by position, which is faster than access by name.
"""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

from skills import schema
from skills.cards import Card, Decision, Reason, State
from skills.evidence import Contrast
from skills.inbox import AdminRequest

CARD_COLUMNS = schema.cards.c["name", "applies_when", "advice", "pitfall", "family", "level", "sources", "extra"]
DECISION_COLUMNS = schema.decisions.c["state", "reason", "cycle", "held", "admin_id"]
CONTRAST_COLUMNS = schema.evidence.c[
    "launched", "task_id", "shown", "hidden", "shown_trees", "hidden_trees", "others_read"
]
# A dictionary lookup is faster than calling the enum, and a library can have a million rows.
_STATE_BY_VALUE = {state.value: state for state in State}
_REASON_BY_VALUE = {reason.value: reason for reason in Reason}


def serialize_card_row(card: Card, card_id: str, version: int) -> dict[str, Any]:
    return {
        "id": card_id,
        "version": version,
        "name": card.name,
        "applies_when": card.when,
        "advice": card.do,
        "pitfall": card.pitfall,
        "family": card.family,
        "level": card.level,
        "sources": card.sources,
        "extra": card.extra,
    }


def deserialize_card_row(values: Sequence[Any]) -> Card:
    name, when, do, pitfall, family, level, sources, extra = values
    return Card(name, when, do, pitfall, family, level, tuple(sources), extra)


def serialize_decision_row(decision: Decision, run_id: str) -> dict[str, Any]:
    return {
        "run_id": run_id,
        "card_id": decision.card.id,
        "state": decision.state,
        "reason": decision.reason,
        "cycle": decision.cycle,
        "held": decision.held,
        "admin_id": decision.admin_id,
    }


def deserialize_decision_row(card: Card, values: Sequence[Any]) -> Decision:
    state, reason, cycle, held, admin_id = values
    return Decision(card, _STATE_BY_VALUE[state], _REASON_BY_VALUE[reason], cycle, held, admin_id)


def serialize_contrast_row(contrast: Contrast, card: Card, run_id: str, cycle: int) -> dict[str, Any]:
    return {
        "run_id": run_id,
        "cycle": cycle,
        "card_id": card.id,
        "launched": contrast.launch_cycle,
        "task_id": contrast.task_id,
        "shown": contrast.shown_success,
        "hidden": contrast.hidden_success,
        "shown_trees": contrast.shown_tree_count,
        "hidden_trees": contrast.hidden_tree_count,
        "others_read": sorted(contrast.other_skill_names),
    }


def deserialize_contrast_row(skill_name: str, values: Sequence[Any]) -> Contrast:
    launch_cycle, task_id, shown, hidden, shown_count, hidden_count, other_names = values
    return Contrast(skill_name, launch_cycle, task_id, shown, hidden, shown_count, hidden_count, frozenset(other_names))


def serialize_admin_log_row(request: AdminRequest, action: str, card: Card, run_id: str) -> dict[str, Any]:
    """Return the row for one change of `request`."""
    return {
        "run_id": run_id,
        "card_id": card.id,
        "action": action,
        "created_at": datetime.fromisoformat(request.time),
        "request": request.id,
        "actor": request.actor,
        "note": request.note,
    }
