"""The library's SQL tables. Cards are shared between runs, and every other row belongs to one run.

The tables are append-only. Resuming marks the decisions and evidence after the last commit as superseded, and leaves
the admin log unchanged.
"""

from typing import Any

from sqlalchemy import (
    JSON,
    Boolean,
    Column,
    DateTime,
    Double,
    ForeignKey,
    Index,
    Integer,
    MetaData,
    String,
    Table,
    Text,
    UniqueConstraint,
    false,
    func,
)

REVISION = "0002"

metadata = MetaData(
    naming_convention={
        "pk": "pk_%(table_name)s",
        "fk": "fk_%(table_name)s_%(column_0_name)s",
        "uq": "uq_%(table_name)s_%(column_0_name)s",
    }
)


def _create_timestamp_column() -> Column[Any]:
    return Column("created_at", DateTime(timezone=True), nullable=False, server_default=func.now())


def _create_cycle_columns() -> list[Column[Any]]:
    return [
        Column("id", Integer, primary_key=True),
        Column("run_id", ForeignKey("runs.id"), nullable=False),
        Column("cycle", Integer, nullable=False),
        Column("card_id", ForeignKey("cards.id"), nullable=False),
        Column("superseded", Boolean, nullable=False, server_default=false()),
    ]


runs = Table(
    "runs",
    metadata,
    Column("id", String(32), primary_key=True),
    Column("name", Text, nullable=False),
    _create_timestamp_column(),
    Column("settings", JSON),
)

cards = Table(
    "cards",
    metadata,
    Column("id", String(32), primary_key=True),
    Column("name", String(64), nullable=False),
    Column("version", Integer, nullable=False),
    Column("applies_when", Text, nullable=False),
    Column("advice", Text, nullable=False),
    Column("pitfall", Text, nullable=False),
    Column("family", Text, nullable=False),
    Column("level", Text),
    Column("sources", JSON, nullable=False),
    _create_timestamp_column(),
    Column("extra", Text, nullable=False, server_default=""),
    UniqueConstraint("name", "version"),
)

admin_log = Table(
    "admin_log",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("run_id", ForeignKey("runs.id"), nullable=False),
    Column("card_id", ForeignKey("cards.id"), nullable=False),
    Column("action", String(16), nullable=False),
    _create_timestamp_column(),
    *(Column(name, Text, nullable=False, server_default="") for name in ("request", "actor", "note")),
    Index("ix_admin_log_run_request", "run_id", "request"),
)

decisions = Table(
    "decisions",
    metadata,
    *_create_cycle_columns(),
    Column("state", String(16), nullable=False),
    Column("reason", String(32), nullable=False),
    Column("held", Boolean, nullable=False),
    Column("admin_id", ForeignKey("admin_log.id")),
    Index("ix_decisions_run_cycle", "run_id", "cycle"),
)

evidence = Table(
    "evidence",
    metadata,
    *_create_cycle_columns(),
    Column("launched", Integer, nullable=False),
    Column("task_id", Text, nullable=False),
    Column("shown", Double, nullable=False),
    Column("hidden", Double, nullable=False),
    Column("shown_trees", Integer, nullable=False),
    Column("hidden_trees", Integer, nullable=False),
    Column("others_read", JSON, nullable=False),
    Index("ix_evidence_run_card", "run_id", "card_id"),
)

commits = Table(
    "commits",
    metadata,
    Column("run_id", ForeignKey("runs.id"), primary_key=True),
    Column("cycle", Integer, primary_key=True),
    Column("checkpoint", Text, nullable=False),
    _create_timestamp_column(),
)
