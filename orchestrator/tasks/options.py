"""Validates `tasks.options`, whose keys each task family defines."""

from pydantic import BaseModel, ValidationError

from orchestrator.config import SourceConfig
from orchestrator.errors import UsageError
from skills.validation import format_validation_error


def parse_options[Options: BaseModel](config: SourceConfig, model: type[Options]) -> Options:
    """Return `config.options` as a `model`. Raise `UsageError` for an unknown key or an invalid value."""
    try:
        return model.model_validate(config.options, extra="forbid")
    except ValidationError as error:
        raise UsageError(f"tasks.options.{format_validation_error(error)}") from error
