"""Derives each random choice's seed from its position in the run, so that no generator's state is ever saved."""

import hashlib


def derive_seed(*labels: object) -> int:
    """Return a 63-bit seed for `labels`, such as (seed, cycle, group, tree, node path, step).

    Stored runs and agents depend on the `repr` of the labels that their callers pass.
    """
    digest = hashlib.blake2b(repr(labels).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1
