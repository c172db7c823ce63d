"""Alembic's entry point. `skills.database.upgrade_schema` passes in a connection with an open transaction."""

from alembic import context

context.configure(connection=context.config.attributes["connection"], render_as_batch=True)
with context.begin_transaction():
    context.run_migrations()
