"""Guards evaluations against contamination: a model is never scored on a task that it was trained on."""

from collections.abc import Container, Iterable

from orchestrator.errors import UsageError
from orchestrator.types import Task


def require_unseen_tasks(tasks: Iterable[Task], trained_digests: Container[int], model_name: str) -> None:
    """Raise `UsageError` if the digest of any of `tasks` is in `trained_digests`."""
    trained_tasks = [task for task in tasks if task.digest() in trained_digests]
    if trained_tasks:
        raise UsageError(
            f"{model_name} was trained on {len(trained_tasks)} of these tasks, such as {trained_tasks[0].id}: "
            "it cannot be scored on them"
        )
