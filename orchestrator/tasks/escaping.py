"""Escapes control characters in error messages that quote a user's file, so that they cannot alter the terminal."""

import contextlib
from collections.abc import Iterator

from orchestrator.errors import UsageError
from skills.escaping import escape_control_characters


@contextlib.contextmanager
def escape_usage_errors() -> Iterator[None]:
    """Escape the message of a `UsageError`, which may quote a file's name or content."""
    try:
        yield
    except UsageError as error:
        error.args = (escape_control_characters(str(error)),)
        raise
