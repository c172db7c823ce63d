"""Formats pydantic's validation errors as one line, for settings, files and tool arguments alike."""

from pydantic import ValidationError


def format_validation_error(error: ValidationError) -> str:
    """Return "location: message" for the first failure in `error`, or only the message if it has no location."""
    first_error = error.errors()[0]
    location = ".".join(map(str, first_error["loc"]))
    return f"{location}: {first_error['msg']}" if location else first_error["msg"]
