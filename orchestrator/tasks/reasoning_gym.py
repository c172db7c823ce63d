"""The `reasoning_gym` family: its generators, at the levels of their curricula. Only a score of 1.0 is success."""

import functools
import importlib.util
import json
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BaseModel, Field

from orchestrator.config import PositiveFloat, SourceConfig
from orchestrator.errors import UsageError
from orchestrator.sandbox.checker import Checker
from orchestrator.tasks.files import has_rows
from orchestrator.tasks.generated import GeneratedTasks
from orchestrator.tasks.options import parse_options
from orchestrator.tasks.protocol import Answer, Family, Question, Score
from orchestrator.types import JsonValue, Task

_MAX_GENERATION_ATTEMPTS = 100
_MAX_ANSWER_CHARS = 20_000


class _Options(BaseModel):
    generators: Annotated[list[str], Field(min_length=1)] = ["basic_arithmetic"]
    levels: Annotated[int, Field(ge=1, le=10)] = 4
    seconds: PositiveFloat = 5.0


@dataclass(frozen=True)
class _Problem:
    generator: str
    level_index: int
    entry: dict[str, Any]
    """The library's record, with the keys `question`, `answer` and `metadata`."""


class ReasoningGym(Family):
    name = "reasoning_gym"
    tool_guide = "Finish with the answer alone, in the form that the question asks for."

    def __init__(self, config: SourceConfig, seed: int) -> None:
        if has_rows(config) or config.levels:
            raise UsageError(
                "tasks.family=reasoning_gym generates its tasks, so it takes no file, dataset or tasks.levels; "
                "set tasks.options.generators and tasks.options.levels"
            )
        if importlib.util.find_spec("reasoning_gym") is None:
            raise UsageError("these tasks need the `reasoning-gym` extra")
        from reasoning_gym.factory import CURRICULA

        options = parse_options(config, _Options)
        if unknown := [name for name in options.generators if name not in CURRICULA]:
            raise UsageError(f"tasks.options.generators: reasoning-gym has no generator {unknown[0]!r} with levels")

        heldout_goals: set[str] = set()

        def generate_task(task_id: str, level: str, rng: random.Random) -> Task:
            level_index = int(level.removeprefix("level "))
            for _ in range(_MAX_GENERATION_ATTEMPTS):
                generator = rng.choice(options.generators)
                entry = _create_dataset(generator, level_index, seed=rng.randrange(2**31))[0]
                if entry["question"] not in heldout_goals:
                    return Task(task_id, self.name, level, entry["question"], _Problem(generator, level_index, entry))
            raise UsageError(f"tasks.heldout={config.heldout} holds out every question of {level}; lower it")

        levels = [f"level {index}" for index in range(options.levels)]
        self.heldout = GeneratedTasks(generate_task, levels, config.heldout, config.split_seed, "heldout")[:]
        heldout_goals.update(task.goal for task in self.heldout)
        self.train = GeneratedTasks(generate_task, levels, config.generated, seed)
        # Some of its checks pass the answer to `eval`.
        self._checker = Checker(f"{__name__}:make_check", cpu_seconds=options.seconds, evaluates_answers=True)

    def start(self, task: Task) -> Question:
        return Question(task.goal, functools.partial(self._score_answer, task.data))

    def _score_answer(self, problem: _Problem, value: JsonValue) -> Score:
        answer = value.strip() if isinstance(value, str) else json.dumps(value)
        if value is None or not 0 < len(answer) <= _MAX_ANSWER_CHARS:
            return 0.0
        return self._checker(problem.generator, problem.level_index, problem.entry, answer)

    def reference(self, task: Task) -> Answer | None:
        answer = task.data.entry["answer"]
        return None if answer is None else Answer(str(answer))


def _create_dataset(generator: str, level_index: int, seed: int) -> Any:
    """Return a dataset of one entry."""
    from reasoning_gym.factory import DATASETS, create_curriculum

    curriculum = create_curriculum(generator)
    curriculum.set_global_level(level_index)
    dataset_class = DATASETS[generator][0]
    return dataset_class(curriculum.generate_configuration({"seed": seed, "size": 1}))


def make_check() -> Callable[..., bool]:
    """Return the check that runs in a checker's worker process. The library is imported before it is confined."""
    import reasoning_gym  # noqa: F401

    get_dataset = functools.cache(_create_dataset)

    def check_answer(generator: str, level_index: int, entry: dict[str, Any], answer: str) -> bool:
        return bool(get_dataset(generator, level_index, seed=0).score_answer(answer, entry) == 1)

    return check_answer
