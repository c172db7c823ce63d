"""The library's exceptions. This module has no imports, so catching one of them loads no dependency."""


class LibraryError(Exception):
    """A library operation failed. The message never contains a password."""


class LibraryLockedError(LibraryError):
    """Another process held the lock on the SQLite file for longer than the busy timeout."""


class SkillNotFoundError(LibraryError):
    """No skill has the requested name."""


class WriterError(Exception):
    """The skill writer's model did not respond. The cycle gets no new cards, and training continues."""
