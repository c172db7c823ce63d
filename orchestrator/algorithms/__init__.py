"""Converts rollouts to advantages and weighted training samples."""
