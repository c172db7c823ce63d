"""Who asked for each change and why, what an imported card came with, and a run's settings for its tests."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("runs", sa.Column("settings", sa.JSON(), nullable=True))
    op.add_column("cards", sa.Column("extra", sa.Text(), nullable=False, server_default=""))
    for name in ("request", "actor", "note"):
        op.add_column("admin_log", sa.Column(name, sa.Text(), nullable=False, server_default=""))
    op.create_index("ix_admin_log_run_request", "admin_log", ["run_id", "request"])
