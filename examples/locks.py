"""A task family with hidden rules, a skill writer and an SFT teacher: `tasks.family=examples/locks.py:Locks`.

Each colour of lock has a secret key, and only the first attempt counts. A wrong attempt reveals the key, so a failure
can be turned into a skill card. This is the smallest family on which the entire training loop learns.

Subclass `Family` for exact scores of children, typed goals or a skill writer. For anything else, an ordinary class such
as examples/stockroom.py is enough.
"""

import ast
import random
import re
from collections.abc import Iterator, Sequence

from orchestrator.agent.cells import cell
from orchestrator.config import SourceConfig
from orchestrator.tasks.protocol import Answer, Episode, Family, Question
from orchestrator.types import JsonValue, Script, Task
from skills.cards import Card
from skills.extraction import Failure

type Key = tuple[str, ...]

COLOURS = ["red", "green", "blue"]
LOCKS_PER_COLOUR = 10
TRAIN_TASK_COUNT = 24
LESSON_CARD_PROBABILITY = 0.85


class Lock(Question):
    """The episode of one tree. It stays in the host process, so a cell can reach the key only through `tools`."""

    def __init__(self, task: Task) -> None:
        super().__init__(task.goal, tools={"turn": self.turn})
        self._key: Key = task.data
        self._attempts: list[tuple[JsonValue, ...]] = []

    def turn(self, colour: str, *key: JsonValue) -> str:
        """Try `key`. The policy reads the result as its cell's output."""
        self._attempts.append(key)
        return "open" if key == self._key else format_rule(get_colour(self.goal), self._key)

    def score(self, value: JsonValue) -> float:
        """Return 1 if the first attempt was right. The `value` that the node finished with is ignored."""
        return float(self._attempts[:1] == [self._key])


class Locks(Family):
    """A key is one letter of each alphabet. There are 676 keys, too many to find by exploration."""

    name = "locks"
    alphabets = ("abcdefghijklmnopqrstuvwxyz", "ABCDEFGHIJKLMNOPQRSTUVWXYZ")

    def __init__(self, config: SourceConfig, seed: int) -> None:
        # A resumed run and an exported agent construct the family again, so it must depend only on these arguments.
        rng = random.Random(seed)
        keys = {colour: self.sample_key(rng) for colour in COLOURS}
        tasks = [
            Task(id=f"{colour}{number}", family="locks", level="all", goal=f"{colour} {number}", data=keys[colour])
            for number in range(LOCKS_PER_COLOUR)
            for colour in COLOURS
        ]
        self.train = tasks[:TRAIN_TASK_COUNT]
        self.heldout = tasks[TRAIN_TASK_COUNT:]

    def sample_key(self, rng: random.Random) -> Key:
        return tuple(rng.choice(alphabet) for alphabet in self.alphabets)

    # The `Environment` role. Only `start` and `reference` are required.

    def start(self, task: Task) -> Episode:
        return Lock(task)

    def reference(self, task: Task) -> Answer:
        """Return tool calls that solve `task`, which `r2orch tasks check` replays."""
        return Answer(calls=[("turn", [task.goal, *task.data])])

    def pose(self, goal: str, context: JsonValue) -> Episode:
        """Start the episode for `r2orch solve "red 3"`."""
        return self.start(next(task for task in self.train if task.goal == goal))

    # The `SkillAuthor` role. By default, a model writes the skill cards.

    def writer(self, failures: Sequence[Failure]) -> Iterator[Card]:
        """Yield a card for each failure whose first output revealed a key. A `Failure` holds no gold answer."""
        for failure in failures:
            colour = get_colour(failure.goal)
            _, first_output = failure.steps[0]
            if first_output.startswith(colour):
                yield build_card(colour, first_output, sources=(failure.task_id,))

    # The `SftTeacher` role. By default, the warm start imitates `reference` on the training tasks.

    def lesson(self, rng: random.Random) -> tuple[Task, Sequence[Card]]:
        """Sample a new key for each lesson, so that SFT teaches reading a card, and not the real keys."""
        colour = rng.choice(COLOURS)
        key = self.sample_key(rng)
        cards = [build_card(colour, format_rule(colour, key))] if rng.random() < LESSON_CARD_PROBABILITY else []
        goal = f"{colour} {rng.randrange(LOCKS_PER_COLOUR)}"
        return Task(id="lesson", family="locks", level="all", goal=goal, data=key), cards

    def teacher(self, task: Task) -> Script:
        return self.script

    def script(self, messages: Sequence[str], rng: random.Random) -> str:
        """Return the next reply: try the key on the card, or else a random one, and then finish.

        `messages` holds the prompt, which ends with the goal, and then each reply and its output.
        """
        if len(messages) > 1:
            return cell("finish()")
        colour = messages[0].split()[-2]
        key_on_card = re.search(r"\(.*\)", messages[0])
        key = ast.literal_eval(key_on_card[0]) if key_on_card else self.sample_key(rng)
        return cell(f"turn{(colour, *key)}")


def get_colour(goal: str) -> str:
    return goal.split()[0]


def format_rule(colour: str, key: Key) -> str:
    return f"{colour} takes {key}"


def build_card(colour: str, rule: str, sources: tuple[str, ...] = ()) -> Card:
    """Return a skill card. `sources` holds the ids of the failed tasks that it came from."""
    return Card(name=f"{colour}-key", when=colour, do=rule, pitfall="", family="locks", sources=sources)
