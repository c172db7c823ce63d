"""Wraps calls into a task family's code, and attributes their exceptions to the policy or to the task.

A `ToolError` is the policy's fault, and is raised in its cell. An `Outage` is not, and makes the tree's result unknown.
"""

import contextlib
import inspect
import re
from collections.abc import Iterator
from typing import Any

from pydantic import ValidationError

from orchestrator.errors import FatalError, Outage, ToolError
from skills.validation import format_validation_error

_SERVICE_FAILURE_NAME = re.compile(r"Connect(ion|or)?(Error|Closed|Failure)|Disconnect|Timeout|NetworkError|^gaierror$")


async def maybe_await(result: Any) -> Any:
    """Return the value of `result`, which a sync or an async function returned."""
    return await result if inspect.isawaitable(result) else result


@contextlib.contextmanager
def attribute_errors_to_policy() -> Iterator[None]:
    """Wrap family code that runs on a policy's input. Its exception becomes a `ToolError`, unless a service failed.

    If every exception were an outage, a policy could avoid any penalty by making a tool raise.
    """
    try:
        yield
    except ToolError, Outage, FatalError:
        raise
    except Exception as error:
        if _is_service_failure(error):
            raise Outage("task", _format_exception(error)) from error
        if isinstance(error, ValidationError):
            raise ToolError(_format_invalid_argument(error)) from error
        raise ToolError(_format_exception(error)) from error


@contextlib.contextmanager
def attribute_errors_to_task() -> Iterator[None]:
    """Wrap family code that no policy's input reaches. Any exception but a validation error becomes an `Outage`."""
    try:
        yield
    except ToolError, Outage, FatalError:
        raise
    except ValidationError as error:
        raise ToolError(_format_invalid_argument(error)) from error
    except Exception as error:
        raise Outage("task", _format_exception(error)) from error


def _is_service_failure(error: BaseException) -> bool:
    """Return whether `error` or one of its causes is a lost connection or a timeout.

    Each client library defines different exception classes, so they are recognized by name.
    """
    chain: list[BaseException] = []
    cause: BaseException | None = error
    while cause is not None and cause not in chain:
        chain.append(cause)
        cause = cause.__cause__ or cause.__context__
    return any(
        getattr(cause, "connection_invalidated", False)  # SQLAlchemy sets this attribute.
        or any(_SERVICE_FAILURE_NAME.search(base.__name__) for base in type(cause).__mro__)
        for cause in chain
    )


def _format_exception(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


def _format_invalid_argument(error: ValidationError) -> str:
    """Return "bad argument LOCATION: MESSAGE". Policies are trained on it, so an empty location keeps its colon."""
    prefix = "bad argument " if error.errors()[0]["loc"] else "bad argument : "
    return prefix + format_validation_error(error)
