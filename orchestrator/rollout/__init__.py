"""Generates trees of agents, and scores their nodes."""
