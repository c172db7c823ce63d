"""Finds the gold answers that a skill writer must not see and a card must not contain.

An answer that many training tasks share is a label, which reveals nothing about one task. Labels are counted in a
fixed sample of the training split, so a resumed run finds the same ones.
"""

import functools
import random
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from orchestrator.tasks.family_calls import attribute_errors_to_task
from orchestrator.tasks.protocol import TaskSource
from orchestrator.types import Task
from skills.terms import normalize_text

_MIN_LABEL_TASKS = 3
_MIN_LABEL_SHARE = 0.01
_MAX_SINGLETON_SHARE = 0.05
"""The share of answers that occur once estimates the probability of an unseen answer (Good-Turing)."""
_PILOT_SAMPLE_SIZE = 256
_MAX_SAMPLE_SIZE = 8192


class GoldAnswers:
    def __init__(self, families: Mapping[str, TaskSource]) -> None:
        self._families = families
        self._get_labels = functools.cache(self._find_labels)

    def collect_secret_answers(self, tasks: Iterable[Task]) -> dict[str, str]:
        """Return the gold answers of `tasks` by task id, except for labels."""
        return {
            task.id: answer
            for task in tasks
            if (answer := self._get_answer(task)) and normalize_text(answer) not in self._get_labels(task.family)
        }

    def _get_answer(self, task: Task) -> str | None:
        """Return None for a single non-digit character too, such as the letter of a multiple-choice option."""
        with attribute_errors_to_task():
            reference = self._families[task.family].reference(task)
        if reference is None or reference.value is None:
            return None
        answer = str(reference.value).strip()
        return answer if len(answer) > 1 or answer.isdigit() else None

    def _find_labels(self, family_name: str) -> set[str]:
        tasks = self._families[family_name].train
        indices = random.Random(0).sample(range(len(tasks)), min(len(tasks), _MAX_SAMPLE_SIZE))

        def get_answers(task_indices: Sequence[int]) -> list[str]:
            return [normalize_text(answer) for index in task_indices if (answer := self._get_answer(tasks[index]))]

        answers = get_answers(indices[:_PILOT_SAMPLE_SIZE])
        if select_labels(answers):  # Otherwise the rest is skipped, since a task or its reference may be expensive.
            answers += get_answers(indices[_PILOT_SAMPLE_SIZE:])
        return select_labels(answers)


def select_labels(answers: Sequence[str]) -> set[str]:
    """Return the frequent values of `answers`. In a closed set, where few values occur once, rare ones count too."""
    counts = Counter(answers)
    singleton_count = sum(count == 1 for count in counts.values())
    is_closed_set = singleton_count <= _MAX_SINGLETON_SHARE * len(answers)
    min_count = _MIN_LABEL_TASKS if is_closed_set else max(_MIN_LABEL_TASKS, _MIN_LABEL_SHARE * len(answers))
    return {answer for answer, count in counts.items() if count >= min_count}
