"""A skill's complete history as one record: its versions, admin log entries, decisions and evidence.

A record is one line of a .jsonl export. Each field's alias is its stored key, and also its SQL column if it has one.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from itertools import batched
from typing import Annotated, Any, Literal

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, PlainSerializer, model_validator
from sqlalchemy import Connection, Table, select

from skills import schema
from skills.cards import Card, Reason, State, serialize_card
from skills.database import begin_transaction
from skills.library import Library, insert_rows, store_cards
from skills.rows import CARD_COLUMNS, deserialize_card_row, serialize_admin_log_row

_SKILLS_PER_TRANSACTION = 100
NonNegativeInt32 = Annotated[int, Field(ge=0, lt=2**31)]
type _Row = dict[str, Any]


class _HistoryItem(BaseModel):
    model_config = ConfigDict(serialize_by_alias=True)

    version: int = Field(alias="version", ge=1)
    """The position of the item's card in `SkillRecord.versions`, counted from 1."""


class AdminEntry(_HistoryItem):
    action: Literal["add", "edit", "pin", "withdraw", "restore"] = Field(alias="action")
    created_at: AwareDatetime = Field(alias="created_at")
    request_id: str = Field(alias="request")
    actor: str = Field(alias="actor")
    note: str = Field(alias="note")


class DecisionEntry(_HistoryItem):
    cycle: NonNegativeInt32 = Field(alias="cycle")
    state: State = Field(alias="state")
    reason: Reason = Field(alias="reason")
    held: bool = Field(alias="held")
    superseded: bool = Field(alias="superseded")
    admin_entry_index: NonNegativeInt32 | None = Field(default=None, alias="entry")
    """The index in `SkillRecord.admin_entries` of the entry that this decision applies."""


class EvidenceEntry(_HistoryItem):
    cycle: NonNegativeInt32 = Field(alias="cycle")
    launch_cycle: NonNegativeInt32 = Field(alias="launched")
    task_id: str = Field(alias="task_id")
    shown_success: float = Field(alias="shown")
    hidden_success: float = Field(alias="hidden")
    shown_tree_count: NonNegativeInt32 = Field(alias="shown_trees")
    hidden_tree_count: NonNegativeInt32 = Field(alias="hidden_trees")
    other_skill_names: list[str] = Field(alias="others_read")
    superseded: bool = Field(alias="superseded")


class SkillRecord(BaseModel):
    model_config = ConfigDict(serialize_by_alias=True)

    versions: list[Annotated[Card, PlainSerializer(serialize_card)]] = Field(alias="versions", min_length=1)
    """The skill's cards that this run has used, oldest first."""
    admin_entries: list[AdminEntry] = Field(alias="entries")
    decisions: list[DecisionEntry] = Field(alias="decisions")
    evidence: list[EvidenceEntry] = Field(alias="evidence")

    @model_validator(mode="after")
    def _check_references(self) -> SkillRecord:
        if len({card.name for card in self.versions}) > 1:
            raise ValueError("the cards in `versions` must have the same name")
        for item in (*self.admin_entries, *self.decisions, *self.evidence):
            if item.version > len(self.versions):
                raise ValueError(f"version {item.version} is not in `versions`")
        for decision in self.decisions:
            if decision.admin_entry_index is not None and decision.admin_entry_index >= len(self.admin_entries):
                raise ValueError(f"entry {decision.admin_entry_index} is not in `entries`")
        return self

    @property
    def effective_decisions(self) -> list[DecisionEntry]:
        return [decision for decision in self.decisions if not decision.superseded]

    @property
    def current_card(self) -> Card:
        """The card of the last pending admin entry, or else of the last effective decision, or else the newest."""
        decisions = self.effective_decisions
        applied_indices = [item.admin_entry_index for item in decisions if item.admin_entry_index is not None]
        pending_entries = self.admin_entries[max(applied_indices, default=-1) + 1 :]
        items: list[_HistoryItem] = [*decisions, *pending_entries]
        return self.versions[items[-1].version - 1] if items else self.versions[-1]


def serialize_record(record: SkillRecord) -> str:
    return record.model_dump_json()


def deserialize_record(line: str) -> SkillRecord:
    """Invert `serialize_record`. Raises pydantic's `ValidationError` for an invalid `line`."""
    return SkillRecord.model_validate_json(line)


def load_records(library: Library, names: Sequence[str], with_evidence: bool = True) -> Iterator[SkillRecord]:
    """Yield the record of each skill in `names`. Each transaction is short, so that a live run is not blocked."""
    for batch in batched(names, _SKILLS_PER_TRANSACTION, strict=False):
        yield from _load_batch(library, batch, with_evidence)


def _load_batch(library: Library, names: Sequence[str], with_evidence: bool) -> Iterator[SkillRecord]:
    run_id = library.run_id
    queued_requests = library.inbox.read_requests() if library.inbox else []
    with begin_transaction(library.engine) as connection:
        cards = schema.cards
        query = select(cards.c.id, *CARD_COLUMNS).where(cards.c.name.in_(names)).order_by(cards.c.version)
        cards_by_id = {row[0]: deserialize_card_row(row[1:]) for row in connection.execute(query)}
        admin_rows = _select_rows_by_name(connection, schema.admin_log, run_id, cards_by_id)
        decision_rows = _select_rows_by_name(connection, schema.decisions, run_id, cards_by_id)
        evidence_rows = _select_rows_by_name(connection, schema.evidence, run_id, cards_by_id) if with_evidence else {}

    logged_request_ids = {row["request"] for rows in admin_rows.values() for row in rows}
    for request in queued_requests:
        if request.id in logged_request_ids:
            continue
        for action, card in request.changes:
            if card.name in names:
                cards_by_id.setdefault(card.id, card)
                admin_rows[card.name].append(serialize_admin_log_row(request, action, card, run_id) | {"id": None})

    for name in names:
        yield _build_record(cards_by_id, admin_rows[name], decision_rows[name], evidence_rows.get(name, []))


def _select_rows_by_name(
    connection: Connection, table: Table, run_id: str, cards_by_id: Mapping[str, Card]
) -> dict[str, list[_Row]]:
    rows_by_name = defaultdict(list)
    query = select(table).where(table.c.run_id == run_id, table.c.card_id.in_(cards_by_id)).order_by(table.c.id)
    for row in connection.execute(query).mappings():
        rows_by_name[cards_by_id[row["card_id"]].name].append(dict(row))
    return rows_by_name


def _build_record(
    cards_by_id: Mapping[str, Card], admin_rows: list[_Row], decision_rows: list[_Row], evidence_rows: list[_Row]
) -> SkillRecord:
    """Replace the database ids in one skill's rows with positions in its record, which are valid in any database."""
    all_rows = [*admin_rows, *decision_rows, *evidence_rows]
    used_card_ids = {row["card_id"] for row in all_rows}
    card_ids = [card_id for card_id in cards_by_id if card_id in used_card_ids]
    versions_by_id = {card_id: version for version, card_id in enumerate(card_ids, 1)}
    for row in all_rows:
        row["version"] = versions_by_id[row["card_id"]]
    entry_indices = {row["id"]: index for index, row in enumerate(admin_rows)}
    for row in decision_rows:
        if row["admin_id"]:
            row["entry"] = entry_indices[row["admin_id"]]
    for row in admin_rows:
        row["created_at"] = _convert_to_utc(row["created_at"])
    return SkillRecord.model_validate(
        {
            "versions": [cards_by_id[card_id] for card_id in card_ids],
            "entries": admin_rows,
            "decisions": decision_rows,
            "evidence": evidence_rows,
        }
    )


def _convert_to_utc(time: datetime) -> datetime:
    """Return `time` in UTC. SQLite drops the time zone, and the library always writes UTC."""
    return time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)


def restore_records(connection: Connection, run_id: str, records: Sequence[SkillRecord]) -> None:
    """Insert all cards and rows of `records` under `run_id`."""
    store_cards(connection, (card for record in records for card in record.versions))
    insert_admin_row = schema.admin_log.insert().returning(schema.admin_log.c.id)
    for record in records:
        card_ids = [card.id for card in record.versions]
        admin_ids = []
        for row in _convert_to_rows(record.admin_entries, run_id, card_ids):
            row["created_at"] = _convert_to_utc(row["created_at"])
            admin_ids.append(connection.scalar(insert_admin_row, row))
        decision_rows = _convert_to_rows(record.decisions, run_id, card_ids)
        for row in decision_rows:
            entry_index = row.pop("entry")
            row["admin_id"] = None if entry_index is None else admin_ids[entry_index]
        insert_rows(connection, schema.decisions, decision_rows)
        insert_rows(connection, schema.evidence, _convert_to_rows(record.evidence, run_id, card_ids))


def _convert_to_rows(items: Sequence[_HistoryItem], run_id: str, card_ids: Sequence[str]) -> list[_Row]:
    rows = [item.model_dump() for item in items]
    for row in rows:
        row["run_id"] = run_id
        row["card_id"] = card_ids[row.pop("version") - 1]
    return rows
