"""Temporary overrides of process-wide state, for libraries that offer no argument for it."""

import contextlib
import os
from collections.abc import Iterator, Mapping


@contextlib.contextmanager
def override_attribute(owner: object, name: str, value: object) -> Iterator[None]:
    """Set `owner.name` to `value` inside the block, and restore it afterwards."""
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextlib.contextmanager
def override_environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set `variables` in `os.environ` inside the block, and restore the whole environment afterwards."""
    original = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in os.environ.keys() - original.keys():
            del os.environ[name]
        os.environ.update(original)
