"""Defines the interface of a task family.

Environment state and gold answers stay in the host process; a cell reaches them only through tools. `Family` is
composed of four roles, so that each consumer depends on one: `Environment` (rollouts and evaluation), `SftTeacher`
(the warm start), `SkillAuthor` (skill extraction) and `TextAnswerFormat` (latent teams).
"""

import random
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, Protocol

from pydantic import StringConstraints, validate_call

from orchestrator.agent.cells import cell
from orchestrator.errors import UsageError
from orchestrator.tasks.family_calls import attribute_errors_to_task
from orchestrator.types import JsonValue, Script, Task
from skills.cards import Card

if TYPE_CHECKING:
    from skills.extraction import Writer

type Tools = Mapping[str, Callable[..., Any]]
"""Functions that a cell can call, by name. A tool may be async.

A tool's exception is raised in the cell, unless it is an `Outage`, a lost connection or a timeout.
"""
type Score = float | Awaitable[float] | None
"""A success in [0, 1], an awaitable of one, or None for a child that inherits the root's success."""


class Episode(Protocol):
    """One node's goal, and its view of the environment state that its tree shares."""

    goal: str
    tools: Tools
    context: JsonValue = None
    """The initial value of a root node's variable `context`."""

    def delegate(self, goal: JsonValue, context: JsonValue) -> Episode:
        """Return a child's episode for the arguments of `launch_subagent`. An invalid `goal` raises, as in a tool."""

    def score(self, value: JsonValue) -> Score:
        """Return the success of a node that finished with `value`."""

    def close(self) -> None:
        """Release the environment's resources. It is called on the root's episode, after its tree has ended."""
        return


@dataclass
class Question(Episode):
    """An episode that `check` scores. Its children get text goals and the same tools, and inherit its success."""

    goal: str
    check: Callable[[JsonValue], Score] | None = None
    tools: Tools = field(default_factory=dict)
    context: JsonValue = None

    @validate_call
    def delegate(self, goal: Annotated[str, StringConstraints(pattern=r"\S")], context: JsonValue) -> Episode:
        return Question(goal, tools=self.tools)

    def score(self, value: JsonValue) -> Score:
        return self.check(value) if self.check else None


@dataclass(frozen=True)
class Answer:
    """An attempt at a task that needs no model: `calls` are made in order, and the node finishes with `value`."""

    value: JsonValue = None
    calls: Sequence[tuple[str, Sequence[JsonValue]]] = ()
    """Each is a tool's name and its positional arguments."""


class TaskSource(ABC):
    """A named set of tasks and their reference answers, from which the roles derive their defaults."""

    name: str
    train: Sequence[Task] = ()
    heldout: Sequence[Task] = ()

    @abstractmethod
    def reference(self, task: Task) -> Answer | None:
        """Return an answer that scores 1, or None if none is known.

        Its value is the gold answer, which no skill card may reveal.
        """


class Environment(TaskSource):
    """Creates and scores the episodes of rollouts."""

    tool_guide = ""
    """The prompt text that describes the tools."""
    guide_key = ""
    """Identifies the definition that `tool_guide` came from. A stored guide applies while this is unchanged."""
    is_guide_from_data = False
    """Whether `tool_guide` describes the loaded tasks, as a list of labels does. It then replaces a stored guide."""
    possible_replies: Sequence[str] = ()
    """Every valid reply, where the prompt lists a closed set of answers. The search over replies tries only these."""
    unfit: str | None = None
    """The reason why no agent may run with these settings, if there is one. `tasks check` still works."""

    @abstractmethod
    def start(self, task: Task) -> Episode:
        """Return the root node's episode, with fresh environment state."""

    def pose(self, goal: str, context: JsonValue) -> Episode:
        """Return an episode for a user's `goal` in `solve`, which has no gold answer."""
        return Question(goal, context=context)

    def wrong(self, task: Task) -> Answer:
        """Return a nearly correct answer, which `tasks check` expects to fail."""
        return Answer("not this")

    def measures(self, task: Task, value: JsonValue) -> Mapping[str, float]:
        """Return the metrics that an evaluation reports in addition to success."""
        return {}


class SftTeacher(TaskSource):
    """Provides the demonstrations for the warm start, which is supervised fine-tuning (SFT)."""

    def lesson(self, rng: random.Random) -> tuple[Task, Sequence[Card]]:
        """Sample a task to demonstrate, and the skill cards for its prompt. It must not be a held-out task."""
        return rng.choice(self.train), ()

    def teacher(self, task: Task) -> Script:
        """Return the scripted policy that demonstrates `task`. The default replays the reference, one call a step."""
        with attribute_errors_to_task():
            answer = self.reference(task)
        if answer is None:
            raise UsageError(f"{task.id} of {self.name} has no solution to imitate; set warm_start.trees=0")
        calls = [*answer.calls, ("finish", [answer.value])]
        replies = [cell(f"{name}({', '.join(map(repr, arguments))})") for name, arguments in calls]
        return lambda messages, _: replies[len(messages) // 2]


class SkillAuthor:
    """Writes skill cards from failed episodes by rule, where a model would otherwise write them."""

    @property
    def writer(self) -> Writer | None:
        """The family's skill writer, or None. A subclass may override it with a method that takes the failures."""
        return None


class TextAnswerFormat(TaskSource):
    """Converts between answers and the text replies of a latent team, which runs no cells."""

    def solution(self, task: Task) -> str | None:
        """Return the target reply for training on `task`, or None if it has no gold answer."""
        answer = self.reference(task)
        if answer is None or answer.value is None:
            return None
        return f"Answer: {answer.value}"

    def answer_in(self, reply: str) -> JsonValue:
        """Extract the value to score from `reply`."""
        return reply.rpartition("Answer:")[2].strip().partition("\n")[0]


class Family(Environment, SftTeacher, SkillAuthor, TextAnswerFormat):
    """The base class of task families. A subclass must set `name` and implement `start` and `reference`.

    It is constructed as `Subclass(config: SourceConfig, seed: int)`. If `config` names no source of tasks, construction
    must still succeed, so that an exported agent can `pose` a goal. See examples/locks.py.
    """
