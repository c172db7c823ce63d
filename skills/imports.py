"""Prevents a dependency from importing an optional package merely because it is installed."""

import contextlib
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def hide_package(package: str) -> Iterator[None]:
    """Make importing `package` raise `ImportError` inside the context, unless it is already imported."""
    sys.modules.setdefault(package, None)  # type: ignore[arg-type]
    try:
        yield
    finally:
        if sys.modules[package] is None:
            del sys.modules[package]
