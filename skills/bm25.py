"""Imports bm25s without JAX. bm25s initializes JAX if it is installed, and JAX preallocates 75% of every GPU."""

import logging

from skills.imports import hide_package

__all__ = ["bm25s"]

with hide_package("jax"):
    import bm25s.stopwords

logging.getLogger("bm25s").setLevel(logging.WARNING)  # bm25s sets its logger to DEBUG on import.
