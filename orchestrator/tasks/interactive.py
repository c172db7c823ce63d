"""The `interactive` family: any text environment with Gym's or Gymnasium's `reset` and `step`.

The nodes of a tree share one environment, through the tool `act`.
"""

import json
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import BaseModel, Field, validate_call

from orchestrator.config import SourceConfig
from orchestrator.errors import UsageError
from orchestrator.tasks.columns import QUESTION_COLUMNS, Row, get_row_level, parse_nested
from orchestrator.tasks.factory import import_object
from orchestrator.tasks.files import load_split
from orchestrator.tasks.options import parse_options
from orchestrator.tasks.protocol import Answer, Episode, Family, Question
from orchestrator.types import JsonValue, Task

_REWARD_TOLERANCE = 1e-9
_GAME_OVER_TEXT = "It is over."


class _Options(BaseModel):
    make: str
    """The import path of a function that creates an environment from a row."""
    target: float = 1.0
    """The total reward that counts as a win."""


class GameEpisode(Question):
    """It succeeds if `info["won"]` is true or, without that key, if the rewards add up to `target_reward`.

    The prompt is the first observation, preceded by `goal` unless it already contains that.
    """

    def __init__(self, environment: Any, target_reward: float, goal: str = "") -> None:
        reset_result = environment.reset()  # Gymnasium returns an observation and an info dict.
        observation = str(reset_result[0] if isinstance(reset_result, tuple) else reset_result).strip()
        prompt = observation if goal in observation else f"{goal}\n{observation}"
        super().__init__(prompt, lambda _: float(self._is_won), {"act": self.act})
        self._environment = environment
        self._remaining_reward = target_reward
        self._is_done = False
        self._is_won = False

    @validate_call
    def act(self, command: Annotated[str, Field(max_length=1000)]) -> str:
        if self._is_done:
            return _GAME_OVER_TEXT
        observation, reward, *done_flags, info = self._environment.step(command)  # Gym has one flag, Gymnasium two.
        self._remaining_reward -= reward
        self._is_won = bool(info.get("won", self._remaining_reward <= _REWARD_TOLERANCE))
        self._is_done = any(done_flags)
        output = str(observation).strip()
        return f"{output}\n{_GAME_OVER_TEXT}" if self._is_done else output

    def close(self) -> None:
        if hasattr(self._environment, "close"):
            self._environment.close()


class Interactive(Family):
    name = "interactive"
    tool_guide = "Tool: act(command) does one thing and returns what you see. Finish once the goal is met."

    def __init__(self, config: SourceConfig, seed: int) -> None:
        options = parse_options(config, _Options)
        self._create_environment: Callable[[Row], Any] = import_object(options.make)
        self._target_reward = options.target
        self.train, self.heldout = load_split(config, self._parse_row)

    def start(self, task: Task) -> Episode:
        return self._start_game(task.data, task.goal)

    def reference(self, task: Task) -> Answer | None:
        commands = parse_nested(task.data.get("walkthrough"))
        return Answer(calls=[("act", [command]) for command in commands]) if commands else None

    def wrong(self, task: Task) -> Answer:
        reference = self.reference(task)
        return Answer(calls=reference.calls[:-1] if reference else ())

    def pose(self, goal: str, context: JsonValue) -> Episode:
        row = parse_nested(context)
        if not isinstance(row, dict):
            raise UsageError("this agent's context must be one row of its tasks, as a JSON object")
        return self._start_game(row, goal)

    def _parse_row(self, task_id: str, row: Row) -> Task:
        """Take the goal from a question column, or else from the environment's first observation."""
        goal = next((str(row[name]) for name in QUESTION_COLUMNS if name in row), None)
        if goal is None:
            episode = self._start_game(row)
            episode.close()
            goal = episode.goal
        key = json.dumps(row, sort_keys=True, default=str)
        return Task(task_id, self.name, get_row_level(row), goal, row, key)

    def _start_game(self, row: Row, goal: str = "") -> GameEpisode:
        return GameEpisode(self._create_environment(row), self._target_reward, goal)
