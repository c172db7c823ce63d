"""One run's view of the skill library. A cycle's rows and the name of its checkpoint are written in one transaction."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, Engine, Table, func, select

from skills import rows, schema
from skills.cards import Card, Decision, Reason, get_latest_decisions
from skills.database import begin_transaction, get_sqlite_path, retry_on_lock
from skills.evidence import Contrast
from skills.inbox import ACTION_EFFECTS, AdminRequest, Inbox

SHELF_RUN_ID = "shelf"
"""The run id under which a database stores skills that belong to no training run."""
_MAX_QUERY_PARAMETERS = 500


@dataclass(frozen=True)
class Commit:
    """A cycle from which the run can resume."""

    cycle: int
    checkpoint: str


@dataclass(frozen=True)
class Library:
    engine: Engine
    run_id: str

    @property
    def is_shelf(self) -> bool:
        return self.run_id == SHELF_RUN_ID

    @property
    def inbox(self) -> Inbox | None:
        """The queue of admin requests. Only a training run in a SQLite file has one."""
        sqlite_path = get_sqlite_path(self.engine.url)
        if not sqlite_path or self.is_shelf:
            return None
        return Inbox(Path(f"{sqlite_path.resolve()}.inbox", self.run_id))

    @retry_on_lock
    def resume_run(self, run_name: str, settings: Mapping[str, Any] | None = None) -> Commit | None:
        """Mark the rows after the last commit as superseded, and return that commit. A new run has none."""
        runs = schema.runs
        commits = schema.commits
        with begin_transaction(self.engine, write=True) as connection:
            register_run(connection, self.run_id, run_name)
            connection.execute(runs.update().where(runs.c.id == self.run_id).values(settings=settings))
            query = select(commits.c.cycle, commits.c.checkpoint).where(commits.c.run_id == self.run_id)
            row = connection.execute(query.order_by(commits.c.cycle.desc()).limit(1)).first()
            last_commit = Commit(*row) if row else None
            last_cycle = last_commit.cycle if last_commit else -1
            for table in (schema.decisions, schema.evidence):
                uncommitted_rows = table.update().where(table.c.run_id == self.run_id, table.c.cycle > last_cycle)
                connection.execute(uncommitted_rows.values(superseded=True))
        return last_commit

    @retry_on_lock
    def record_cycle(
        self,
        cycle: int,
        decisions: Sequence[Decision],
        evidence: Sequence[tuple[Card, Contrast]],
        commit: Commit | None,
    ) -> None:
        """Write a cycle's rows atomically. `evidence` pairs each contrast with the card that it tested."""
        decision_rows = [rows.serialize_decision_row(decision, self.run_id) for decision in decisions]
        contrast_rows = [rows.serialize_contrast_row(contrast, card, self.run_id, cycle) for card, contrast in evidence]
        with begin_transaction(self.engine, write=True) as connection:
            store_cards(connection, (decision.card for decision in decisions))
            insert_rows(connection, schema.decisions, decision_rows)
            insert_rows(connection, schema.evidence, contrast_rows)
            if commit:
                commit_row = {"run_id": self.run_id, "cycle": commit.cycle, "checkpoint": commit.checkpoint}
                connection.execute(schema.commits.insert(), commit_row)

    @retry_on_lock
    def load_decisions(self) -> list[Decision]:
        """Return the run's decisions, oldest first."""
        with begin_transaction(self.engine) as connection:
            return self._select_decisions(connection)

    @retry_on_lock
    def load_contrasts(self, cards: Sequence[Card]) -> list[Contrast]:
        """Return the contrasts that tested `cards`, in the order in which they were recorded."""
        evidence = schema.evidence
        names_by_id = {card.id: card.name for card in cards}
        query = (
            select(evidence.c.card_id, *rows.CONTRAST_COLUMNS)
            .where(evidence.c.run_id == self.run_id, ~evidence.c.superseded)
            .order_by(evidence.c.id)
        )
        if len(names_by_id) < _MAX_QUERY_PARAMETERS:
            query = query.where(evidence.c.card_id.in_(names_by_id))
        with begin_transaction(self.engine) as connection:
            return [
                rows.deserialize_contrast_row(names_by_id[row[0]], row[1:])
                for row in connection.execute(query)
                if row[0] in names_by_id
            ]

    def load_settings(self) -> dict[str, Any] | None:
        """Return the settings of the skill tests that the run passed to `resume_run`."""
        with begin_transaction(self.engine) as connection:
            return connection.scalar(select(schema.runs.c.settings).where(schema.runs.c.id == self.run_id))

    def submit_request(self, request: AdminRequest) -> None:
        """Queue `request`. The run applies it in its next cycle, and again if that cycle is never committed."""
        if self.inbox:
            self.inbox.write_request(request)
        else:
            with begin_transaction(self.engine, write=True) as connection:
                self.log_request(connection, request)

    @retry_on_lock
    def apply_requests(self, cycle: int) -> list[Decision]:
        """Move the inbox to the admin log, and return a decision in `cycle` for each entry that has none yet.

        Only the run calls this, because it writes to the database.
        """
        if self.inbox and (requests := self.inbox.read_requests()):
            with begin_transaction(self.engine, write=True) as connection:
                for request in self._filter_unlogged(connection, requests):
                    self.log_request(connection, request)
            for request in requests:
                self.inbox.remove_request(request)
        with begin_transaction(self.engine) as connection:
            return self._select_pending_decisions(connection, cycle)

    def get_history(self) -> tuple[list[Decision], list[Decision]]:
        """Return the recorded decisions, and the pending decisions that admins have requested. Nothing is written."""
        # The inbox is read first, or a request that the run moves to the admin log in between would be missed.
        queued_requests = self.inbox.read_requests() if self.inbox else []
        with begin_transaction(self.engine) as connection:
            decisions = self._select_decisions(connection)
            query = select(func.max(schema.commits.c.cycle)).where(schema.commits.c.run_id == self.run_id)
            cycle = connection.scalar(query) or 0
            if decisions:
                cycle = max(cycle, decisions[-1].cycle)
            pending_decisions = self._select_pending_decisions(connection, cycle)
            for request in self._filter_unlogged(connection, queued_requests):
                pending_decisions += [_create_manual_decision(action, card, cycle) for action, card in request.changes]
        return decisions, pending_decisions

    def get_current_state(self) -> dict[str, Decision]:
        """Return each skill's latest decision by name, including the pending ones."""
        decisions, pending_decisions = self.get_history()
        return get_latest_decisions(decisions + pending_decisions)

    def log_request(self, connection: Connection, request: AdminRequest) -> None:
        """Append the changes of `request` to the admin log. The first request to the shelf creates it."""
        register_run(connection, self.run_id, SHELF_RUN_ID)
        store_cards(connection, (card for _, card in request.changes))
        log_rows = [
            rows.serialize_admin_log_row(request, action, card, self.run_id) for action, card in request.changes
        ]
        insert_rows(connection, schema.admin_log, log_rows)

    def _filter_unlogged(self, connection: Connection, requests: Sequence[AdminRequest]) -> list[AdminRequest]:
        log = schema.admin_log
        query = select(log.c.id).where(log.c.run_id == self.run_id).limit(1)
        return [request for request in requests if not connection.scalar(query.where(log.c.request == request.id))]

    def _select_decisions(self, connection: Connection) -> list[Decision]:
        table = schema.decisions
        conditions = (table.c.run_id == self.run_id, ~table.c.superseded)
        card_ids = select(table.c.card_id).where(*conditions)
        card_query = select(schema.cards.c.id, *rows.CARD_COLUMNS).where(schema.cards.c.id.in_(card_ids))
        cards_by_id = {row[0]: rows.deserialize_card_row(row[1:]) for row in connection.execute(card_query)}
        query = select(table.c.card_id, *rows.DECISION_COLUMNS).where(*conditions).order_by(table.c.id)
        return [rows.deserialize_decision_row(cards_by_id[row[0]], row[1:]) for row in connection.execute(query)]

    def _select_pending_decisions(self, connection: Connection, cycle: int) -> list[Decision]:
        """Return a decision for each admin log entry that no decision applies, ignoring superseded decisions."""
        log = schema.admin_log
        decisions = schema.decisions
        applied_ids = select(decisions.c.admin_id).where(
            decisions.c.run_id == self.run_id, ~decisions.c.superseded, decisions.c.admin_id.is_not(None)
        )
        query = (
            select(log.c.action, log.c.id, *rows.CARD_COLUMNS)
            .join_from(log, schema.cards)
            .where(log.c.run_id == self.run_id, log.c.id.not_in(applied_ids))
            .order_by(log.c.id)
        )
        return [
            _create_manual_decision(row[0], rows.deserialize_card_row(row[2:]), cycle, admin_id=row[1])
            for row in connection.execute(query)
        ]


def _create_manual_decision(action: str, card: Card, cycle: int, admin_id: int | None = None) -> Decision:
    effect = ACTION_EFFECTS[action]
    return Decision(card, effect.state, Reason.MANUAL, cycle, effect.held, admin_id)


def get_run_names(engine: Engine) -> dict[str, str]:
    """Return the name of each run by its id, oldest first."""
    with begin_transaction(engine) as connection:
        return {row.id: row.name for row in connection.execute(select(schema.runs).order_by(schema.runs.c.created_at))}


def register_run(connection: Connection, run_id: str, name: str) -> None:
    """Insert the run's row unless it exists."""
    if connection.scalar(select(schema.runs.c.id).where(schema.runs.c.id == run_id)) is None:
        connection.execute(schema.runs.insert().values(id=run_id, name=name))


def store_cards(connection: Connection, cards: Iterable[Card]) -> None:
    """Insert each card that the database lacks, as the next version of its name."""
    table = schema.cards
    new_cards = {card.id: card for card in cards}
    latest_versions: dict[str, int] = {}
    names = sorted({card.name for card in new_cards.values()})
    for batch in batched(names, _MAX_QUERY_PARAMETERS, strict=False):
        query = select(table.c.id, table.c.name, table.c.version).where(table.c.name.in_(batch))
        for card_id, name, version in connection.execute(query.order_by(table.c.version)):
            new_cards.pop(card_id, None)
            latest_versions[name] = version
    card_rows = []
    for card_id, card in new_cards.items():
        latest_versions[card.name] = latest_versions.get(card.name, 0) + 1
        card_rows.append(rows.serialize_card_row(card, card_id, latest_versions[card.name]))
    insert_rows(connection, table, card_rows)


def insert_rows(connection: Connection, table: Table, new_rows: Sequence[Mapping[str, Any]]) -> None:
    if new_rows:  # SQLAlchemy would insert one row of defaults for an empty list.
        connection.execute(table.insert(), new_rows)
