"""Stored formats: the run directory, its identity, its prompts and its trees."""
