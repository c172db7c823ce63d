"""Builds samplers, workers, agents and curriculum components from a config."""
