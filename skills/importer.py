"""Imports parsed skills into a library. An import is atomic and idempotent."""

from dataclasses import dataclass, field

from skills.admin import build_edit_changes
from skills.cards import get_latest_decisions
from skills.database import begin_transaction
from skills.formats.common import ParsedSkills
from skills.history import restore_records
from skills.inbox import AdminRequest, Change
from skills.library import SHELF_RUN_ID, Library, register_run


@dataclass
class ImportResult:
    """The names of the imported skills, by outcome."""

    added: list[str] = field(default_factory=list)
    edited: list[str] = field(default_factory=list)
    unchanged: list[str] = field(default_factory=list)


def serialize_import_result(result: ImportResult) -> dict[str, list[str]]:
    """Return `result` with the keys of `r2orch skills import --json`."""
    return {"added": result.added, "edited": result.edited, "unchanged": result.unchanged}


def import_skills(library: Library, parsed: ParsedSkills, dry_run: bool, note: str = "") -> ImportResult:
    """Add each new skill of `parsed`, and edit each existing skill whose card differs.

    A card that the skill has ever had is skipped, so repeating an import does not revert a later edit. Only the shelf
    imports a skill's history, because evidence is valid only for the weights of the run that produced it.
    """
    recorded_decisions, pending_decisions = library.get_history()
    decisions = recorded_decisions + pending_decisions
    current_state = get_latest_decisions(decisions)
    known_cards = {decision.card for decision in decisions}
    records_by_name = {record.current_card.name: record for record in parsed.records} if library.is_shelf else {}

    result = ImportResult()
    changes: list[Change] = []
    records = []
    for card in parsed.cards:
        if card in known_cards:
            result.unchanged.append(card.name)
        elif card.name in current_state:
            result.edited.append(card.name)
            changes += build_edit_changes(current_state[card.name], card)
        else:
            result.added.append(card.name)
            if card.name in records_by_name:
                records.append(records_by_name[card.name])
            else:
                changes.append(("add", card))

    if dry_run:
        return result
    if records:
        with begin_transaction(library.engine, write=True) as connection:
            register_run(connection, SHELF_RUN_ID, SHELF_RUN_ID)
            restore_records(connection, SHELF_RUN_ID, records)
            library.log_request(connection, AdminRequest(changes, note))
    elif changes:
        library.submit_request(AdminRequest(changes, note))
    return result


def describe_omissions(library: Library, parsed: ParsedSkills, result: ImportResult) -> list[str]:
    """Return a note for each part of `parsed` that `library` did not import."""
    current_state = library.get_current_state()
    cards_by_name = {card.name: card for card in parsed.cards}
    notes = [
        f"{name}: this text is an earlier version, so the current one is kept; change it with `r2orch skills edit`"
        for name in result.unchanged
        if current_state[name].card != cards_by_name[name]
    ]
    if parsed.records and not library.is_shelf:
        notes.append("a run imports only the cards, without their history or state")
    return notes
