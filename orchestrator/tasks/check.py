"""Checks a family's scoring without a model: reference answers must pass, and empty and wrong answers must fail."""

import asyncio
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from orchestrator.errors import ToolError
from orchestrator.tasks.family_calls import attribute_errors_to_policy, attribute_errors_to_task, maybe_await
from orchestrator.tasks.generated import GeneratedTasks
from orchestrator.tasks.protocol import Answer, Environment
from orchestrator.types import Task

_MAX_GENERATED_TASKS = 400
"""The number of training tasks that are checked if the family generates them."""
_BATCH_SIZE = 64
"""The number of tasks that are checked concurrently."""


@dataclass(frozen=True)
class TaskCheck:
    """Which of three answers to one task scored 1."""

    task_id: str
    reference_passed: bool | None
    """None if the task has no reference answer."""
    empty_passed: bool
    wrong_passed: bool

    @property
    def is_valid(self) -> bool:
        return self.reference_passed is not False and not self.empty_passed and not self.wrong_passed


def check_family(family: Environment) -> Iterator[TaskCheck]:
    """Yield the result for each training task, and then for each held-out task."""
    train_limit = _MAX_GENERATED_TASKS if isinstance(family.train, GeneratedTasks) else None
    tasks = itertools.chain(itertools.islice(family.train, train_limit), family.heldout)
    with asyncio.Runner() as runner:
        for batch in itertools.batched(tasks, _BATCH_SIZE, strict=False):
            yield from runner.run(_check_batch(family, batch))


async def _check_batch(family: Environment, tasks: Sequence[Task]) -> list[TaskCheck]:
    return await asyncio.gather(*(_check_task(family, task) for task in tasks))


async def _check_task(family: Environment, task: Task) -> TaskCheck:
    reference = family.reference(task)
    return TaskCheck(
        task.id,
        reference_passed=None if reference is None else await _is_accepted(family, task, reference),
        empty_passed=await _is_accepted(family, task, Answer(None)) or await _is_accepted(family, task, Answer("")),
        wrong_passed=await _is_accepted(family, task, family.wrong(task)),
    )


async def _is_accepted(family: Environment, task: Task, answer: Answer) -> bool:
    """Replay `answer` in a new episode, and return whether it scores 1."""
    with attribute_errors_to_task():
        episode = family.start(task)
    try:
        with attribute_errors_to_policy():
            for tool_name, arguments in answer.calls:
                await maybe_await(episode.tools[tool_name](*arguments))
            return bool(await maybe_await(episode.score(answer.value)) == 1)
    except ToolError:
        return False
    finally:
        episode.close()
