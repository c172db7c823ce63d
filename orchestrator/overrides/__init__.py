"""Composes Hydra overrides into a config, and rejects those that a command would ignore."""
