"""The `safes` family: hidden rules as in `demo`, in one-step tasks that a pretrained model can train on with a CPU.

Each colour of safe opens with a code of up to three words. Only the first attempt counts, and a wrong attempt's output
reveals the code.
"""

# ruff: noqa: SIM905

import itertools
import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated

from pydantic import BaseModel, Field

from orchestrator.agent.cells import CLOSE_TAG, OPEN_TAG
from orchestrator.config import SourceConfig
from orchestrator.errors import ToolError, UsageError
from orchestrator.seeds import derive_seed
from orchestrator.tasks.files import has_rows
from orchestrator.tasks.options import parse_options
from orchestrator.tasks.protocol import Answer, Episode, Family
from orchestrator.types import JsonValue, Script, Task
from skills.cards import Card
from skills.extraction import Failure

_COLOURS = "red green blue black white pink grey brown gold silver orange purple yellow amber ivory teal".split()
_CODE_VOCABULARIES = (
    "cat dog fish bird horse cow pig fox bear wolf duck frog lion mouse sheep goat".split(),
    "rain snow wind sun moon star fire ice cloud storm river lake sea hill rock sand".split(),
    "door book cup hat ball box bed map pen ring rope ship shoe bell coin drum".split(),
)
"""The vocabulary for each position of a code."""
_RULE_PATTERN = re.compile(r"(\w+) opens with (\w+(?: \w+)*)")
_SAFES_PER_COLOUR = 100
_HELDOUT_SAFES_PER_COLOUR = 20
_LESSON_CARD_PROBABILITY = 0.85


class _Options(BaseModel):
    colours: Annotated[int, Field(ge=1, le=16)] = 12
    words: Annotated[int, Field(ge=1, le=3)] = 3
    """The length of a code."""
    choices: Annotated[int, Field(ge=2, le=16)] = 16
    """The size of the vocabulary for each position of a code."""


@dataclass
class Safe(Episode):
    goal: str
    code: str
    is_open: bool | None = None
    """The result of the first attempt, or None before it."""

    def __post_init__(self) -> None:
        self.tools = {"dial": self.dial}

    def dial(self, *arguments: JsonValue, **_: JsonValue) -> str:
        """Accept any arguments, so that a malformed call also reveals the code."""
        colour = self.goal.split()[0]
        if self.is_open is None:
            self.is_open = arguments == (f"{colour} {self.code}",)
        return "open" if self.is_open else _format_rule(colour, self.code)

    def delegate(self, goal: JsonValue, context: JsonValue) -> Episode:
        raise ToolError("there is nothing to delegate")

    def score(self, value: JsonValue) -> float:
        return 1.0 if self.is_open else 0.0


class Safes(Family):
    name = "safes"
    tool_guide = 'Call dial("colour code").'

    def __init__(self, config: SourceConfig, seed: int) -> None:
        if has_rows(config) or config.levels:
            raise UsageError(
                "safes generates its tasks, at one level; unset tasks.path, tasks.heldout_path, tasks.dataset "
                "and tasks.levels"
            )
        options = parse_options(config, _Options)
        rng = random.Random(derive_seed(seed, "world"))
        self._vocabularies = [vocabulary[: options.choices] for vocabulary in _CODE_VOCABULARIES[: options.words]]
        all_codes = list(map(" ".join, itertools.product(*self._vocabularies)))
        # Two colours share a code only if there are more colours than codes.
        shuffled_codes = itertools.cycle(rng.sample(all_codes, len(all_codes)))
        self.codes = {colour: next(shuffled_codes) for colour in _COLOURS[: options.colours]}

        safe_numbers = rng.sample(range(_SAFES_PER_COLOUR), _SAFES_PER_COLOUR)
        tasks = [_build_task(colour, number, code) for number in safe_numbers for colour, code in self.codes.items()]
        reserved_count = _HELDOUT_SAFES_PER_COLOUR * len(self.codes)
        self.train = tasks[reserved_count:]
        self.heldout = tasks[: min(reserved_count, config.heldout)]

    def start(self, task: Task) -> Safe:
        return Safe(task.goal, task.data)

    def reference(self, task: Task) -> Answer:
        colour = task.goal.split()[0]
        return Answer(calls=[("dial", [f"{colour} {task.data}"])])

    def wrong(self, task: Task) -> Answer:
        """Dial the code without the colour."""
        return Answer(calls=[("dial", [task.data])])

    def pose(self, goal: str, context: JsonValue) -> Episode:
        colour = goal.partition(" ")[0]
        if colour not in self.codes:
            raise UsageError(f"a goal of this agent is like {self.train[0].goal!r}")
        return Safe(goal, self.codes[colour])

    def writer(self, failures: Sequence[Failure]) -> Iterator[Card]:
        """Yield a card for each failure whose first output revealed a code."""
        for failure in failures:
            _, first_output = failure.steps[0]
            if match := _RULE_PATTERN.search(first_output):
                yield _build_card(colour=match[1], code=match[2], sources=(failure.task_id,))

    def lesson(self, rng: random.Random) -> tuple[Task, Sequence[Card]]:
        """Sample a new code for each lesson, so that SFT cannot memorize it. A few lessons get no card."""
        colour = rng.choice(_COLOURS)
        code = self._sample_code(rng)
        task = _build_task(colour, rng.randrange(_SAFES_PER_COLOUR), code)
        cards = [_build_card(colour, code)] if rng.random() < _LESSON_CARD_PROBABILITY else []
        return task, cards

    def teacher(self, task: Task) -> Script:
        return self.script

    def script(self, messages: Sequence[str], rng: random.Random) -> str:
        """Dial the code on the skill card, or else a random one."""
        colour = messages[0].split()[-3]  # The prompt ends with the goal, "COLOUR safe NUMBER".
        rule = _RULE_PATTERN.search(messages[0])
        code = rule[2] if rule else self._sample_code(rng)
        return f'{OPEN_TAG}finish(print(dial("{colour} {code}"))){CLOSE_TAG}'

    def _sample_code(self, rng: random.Random) -> str:
        return " ".join(rng.choice(vocabulary) for vocabulary in self._vocabularies)


def _format_rule(colour: str, code: str) -> str:
    return f"{colour} opens with {code}"


def _build_task(colour: str, safe_number: int, code: str) -> Task:
    return Task(f"{colour}:{safe_number}", "safes", "all", f"{colour} safe {safe_number}", code)


def _build_card(colour: str, code: str, sources: tuple[str, ...] = ()) -> Card:
    return Card(
        name=f"{colour}-code",
        when=f"{colour}.",
        do=f"{_format_rule(colour, code)}.",
        pitfall="",
        family="safes",
        sources=sources,
    )
