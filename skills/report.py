"""Builds the JSON of `r2orch skills show` and `r2orch skills history`.

The e-values are recomputed from the library's rows by the code that the run uses, so they equal the run's.
"""

from collections.abc import Sequence
from typing import Any

from skills.admin import get_decision
from skills.cards import State, get_latest_decisions, serialize_card
from skills.evidence import BettingTest, Contrast, compute_benefit_interval, compute_e_value_threshold, compute_mean
from skills.history import AdminEntry, SkillRecord, load_records
from skills.library import Library
from skills.lifecycle import RECENT_GROUP_COUNT, Skill, SkillLifecycle
from skills.settings import SkillsConfig


def build_skill_report(library: Library, name: str) -> dict[str, Any]:
    """Return the state, versions, events, evidence and open tests of the skill `name`."""
    recorded_decisions, pending_decisions = library.get_history()
    decisions = recorded_decisions + pending_decisions
    current = get_decision(get_latest_decisions(decisions), name)
    saved_settings = library.load_settings()
    config = SkillsConfig(**(saved_settings or {}))

    contrasts = library.load_contrasts([current.card])
    related_names = {name}.union(*(contrast.other_skill_names for contrast in contrasts))
    related_decisions = [decision for decision in decisions if decision.card.name in related_names]
    skill = SkillLifecycle(config, related_decisions, contrasts).skills[name]
    (record,) = load_records(library, [name], with_evidence=False)

    return current.json_row | {
        "pending": not library.is_shelf and any(decision is current for decision in pending_decisions),
        "versions": [serialize_card(card) for card in record.versions],
        "events": _list_events(record),
        "evidence": _summarize_evidence(skill),
        "tests": _describe_open_tests(skill, config) if saved_settings else [],
    }


def load_events(library: Library, names: Sequence[str]) -> list[dict[str, Any]]:
    """Return the events of the skills in `names`, sorted by cycle and followed by the pending ones, sorted by time."""
    events = [event for record in load_records(library, names, with_evidence=False) for event in _list_events(record)]
    applied_events = [event for event in events if event["cycle"] is not None]
    pending_events = [event for event in events if event["cycle"] is None]
    applied_events.sort(key=lambda event: event["cycle"])
    pending_events.sort(key=lambda event: event["time"])
    return applied_events + pending_events


def _list_events(record: SkillRecord) -> list[dict[str, Any]]:
    """Return the skill's decisions, oldest first, and then its pending admin entries, whose cycle is None."""
    name = record.versions[0].name
    events = []
    applied_indices = set()
    for decision in record.effective_decisions:
        event = {"name": name, "cycle": decision.cycle, "version": decision.version, "state": decision.state}
        if decision.admin_entry_index is None:
            events.append(event | {"what": decision.reason})
        else:
            events.append(event | _describe_admin_entry(record.admin_entries[decision.admin_entry_index]))
            applied_indices.add(decision.admin_entry_index)
    for index, entry in enumerate(record.admin_entries):
        if index not in applied_indices:
            events.append({"name": name, "cycle": None, "version": entry.version} | _describe_admin_entry(entry))
    return events


def _describe_admin_entry(entry: AdminEntry) -> dict[str, Any]:
    time = f"{entry.created_at:%Y-%m-%d %H:%M} UTC"
    return {"what": entry.action, "by": entry.actor, "time": time, "note": entry.note}


def _summarize_evidence(skill: Skill) -> dict[str, dict[str, float]]:
    before_decision = [contrast for contrast in skill.all_contrasts if contrast.launch_cycle <= skill.decision.cycle]
    contrasts_by_window = {
        "recent": skill.recent_contrasts,
        "all": skill.all_contrasts,
        "when decided": before_decision[-RECENT_GROUP_COUNT:],
    }
    return {window: _summarize_contrasts(contrasts) for window, contrasts in contrasts_by_window.items() if contrasts}


def _summarize_contrasts(contrasts: Sequence[Contrast]) -> dict[str, float]:
    return {
        "groups": len(contrasts),
        "shown": compute_mean([contrast.shown_success for contrast in contrasts]),
        "hidden": compute_mean([contrast.hidden_success for contrast in contrasts]),
        **compute_benefit_interval(contrasts),
    }


def _describe_open_tests(skill: Skill, config: SkillsConfig) -> list[dict[str, Any]]:
    """Return each open test with its e-value ("wealth") and its rejection threshold ("needs")."""
    return [
        {
            "to": transition,
            "groups": len(skill.contrasts_since_decision),
            "wealth": test.e_value,
            "needs": compute_e_value_threshold(config.alpha),
        }
        for transition, test in _get_open_tests(skill, config).items()
    ]


def _get_open_tests(skill: Skill, config: SkillsConfig) -> dict[str, BettingTest]:
    """Return the betting tests that can change the state of `skill`, by the transition that each causes."""
    if skill.decision.held or config.test != "betting":
        return {}
    match skill.state:
        case State.TRIAL:
            return {"admit": skill.admission_test, "reject": skill.withdrawal_test}
        case State.ACTIVE if config.withdraw:
            return {"withdraw": skill.withdrawal_test}
        case State.WITHDRAWN:
            return {"restore": skill.admission_test}
    return {}
