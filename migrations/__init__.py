"""Alembic migrations of the skill library, installed as `r2orch_migrations`."""
