"""The `demo` family: a workshop with hidden rules, which a model trained from scratch can learn in minutes.

Each material needs one station, one tool and one heat. A wrong setting ruins the item permanently, and the output
states the rule. There are 4,096 settings, so a rule is easy to read from a failure and hard to guess.
"""

# ruff: noqa: SIM905

import ast
import random
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from pydantic import validate_call

from orchestrator.agent.cells import cell
from orchestrator.config import SourceConfig
from orchestrator.errors import ToolError, UsageError
from orchestrator.seeds import derive_seed
from orchestrator.tasks.files import has_rows
from orchestrator.tasks.generated import GeneratedTasks
from orchestrator.tasks.protocol import Answer, Episode, Family
from orchestrator.types import JsonValue, Script, Task
from skills.cards import Card
from skills.extraction import Failure

type Setting = tuple[str, ...]
"""A station, a tool and a heat."""
type Rules = Mapping[str, Setting]
"""The setting that each material needs."""

_MATERIALS = "amber bone brass clay copper flint glass iron jade oak silk wool".split()
_SHAPES = "axle bead bell bolt bowl cog disc hinge hook key lens nail peg pin plate ring rod tile tube wheel".split()
_STATIONS = "anvil basin bench crucible forge furnace hearth kiln lathe loom mill oven press rack vat vice".split()
_TOOLS = "adze awl brush chisel clamp drill file gouge hammer knife ladle mallet needle rasp saw tongs".split()
_HEATS = "arctic balmy blazing boiling chilly cold cool fiery frozen hot icy mild molten searing tepid warm".split()
_RULE_PATTERN = re.compile(r"(\w+) needs (\w+), (\w+), (\w+)")
_LEVELS = ("depth 1", "depth 2")
_MATERIAL_COUNT_RANGE = (6, 8)
_HELDOUT_SHAPES_PER_MATERIAL = 3
_CANDIDATE_PART_COUNT = 8
_LESSON_CARD_PROBABILITY = 0.85


@dataclass(frozen=True)
class DemoData:
    target: str
    parts: Mapping[str, Sequence[str]]
    """The parts of each item, in topological order: a part precedes the item that needs it."""
    rules: Rules


@dataclass
class _Workshop:
    """The state that the nodes of one tree share."""

    data: DemoData
    crafted_items: set[str] = field(default_factory=set)
    ruined_items: set[str] = field(default_factory=set)


class DemoEpisode(Episode):
    """A node succeeds if its item is in its ledger, the set of items that it and its descendants crafted."""

    def __init__(self, workshop: _Workshop, item: str, ancestor_ledgers: tuple[set[str], ...] = ()) -> None:
        self.goal = item
        self.tools = {"parts": self.parts, "craft": self.craft}
        self._workshop = workshop
        self._ledgers = (*ancestor_ledgers, set[str]())

    @validate_call
    def delegate(self, goal: str, context: JsonValue) -> Episode:
        self.parts(goal)  # raises `ToolError` for an unknown item
        return DemoEpisode(self._workshop, goal, self._ledgers)

    def score(self, value: JsonValue) -> float:
        return float(self.goal in self._ledgers[-1])

    @validate_call
    def parts(self, item: str) -> list[str]:
        if item not in self._workshop.data.parts:
            raise ToolError("no such item")
        return list(self._workshop.data.parts[item])

    @validate_call
    def craft(self, item: str, station: str, tool: str, heat: str) -> str:
        workshop = self._workshop
        has_all_parts = workshop.crafted_items.issuperset(self.parts(item))
        if not has_all_parts or item in workshop.ruined_items or item in workshop.crafted_items:
            return "lacking"
        material = _get_material(item)
        required_setting = workshop.data.rules[material]
        if (station, tool, heat) != required_setting:
            workshop.ruined_items.add(item)
            return f"ruined: {_format_rule(material, required_setting)}"
        for ledger in (workshop.crafted_items, *self._ledgers):
            ledger.add(item)
        return "made"


class Demo(Family):
    name = "demo"
    tool_guide = "Tools: parts, craft."

    def __init__(self, config: SourceConfig, seed: int) -> None:
        if has_rows(config) or config.levels:
            raise UsageError(
                "the demo generates its tasks, and takes no tasks.path or tasks.levels; "
                "for a file, add tasks=textcraft or tasks=math"
            )
        rng = random.Random(derive_seed(seed, "world"))
        self.rules = _sample_rules(rng)
        # The held-out targets occur in no training task, not even as parts.
        heldout_items = [
            f"{material} {shape}"
            for material in self.rules
            for shape in rng.sample(_SHAPES, _HELDOUT_SHAPES_PER_MATERIAL)
        ]
        train_items = [item for item in _list_items(self.rules) if item not in heldout_items]
        generate_train_task = partial(_generate_task, train_items, train_items, self.rules)
        generate_heldout_task = partial(_generate_task, heldout_items, train_items, self.rules)
        self.train = GeneratedTasks(generate_train_task, _LEVELS, config.generated, seed)
        self.heldout = list(GeneratedTasks(generate_heldout_task, _LEVELS, config.heldout, seed, "heldout"))

    def start(self, task: Task) -> DemoEpisode:
        return DemoEpisode(_Workshop(task.data), task.data.target)

    def reference(self, task: Task) -> Answer:
        return Answer(calls=[("craft", (item, *task.data.rules[_get_material(item)])) for item in task.data.parts])

    def wrong(self, task: Task) -> Answer:
        """Return the reference calls, preceded by a guess that ruins the first part."""
        first_part = next(iter(task.data.parts))
        return Answer(calls=[("craft", (first_part, "", "", "")), *self.reference(task).calls])

    def pose(self, goal: str, context: JsonValue) -> Episode:
        """Start a task of the hardest level for the item `goal`, which also seeds the choice of its parts."""
        items = _list_items(self.rules)
        if goal not in items:
            raise UsageError(f"the demo's goal is a material and a shape, such as {items[0]!r} or {items[-1]!r}")
        return self.start(_generate_task([goal], items, self.rules, "posed", _LEVELS[-1], random.Random(goal)))

    def writer(self, failures: Sequence[Failure]) -> Iterator[Card]:
        """Yield a card for each rule that a tool output stated, starting with the rule that failed the most tasks."""
        task_ids_by_rule: dict[tuple[str, ...], dict[str, None]] = {}  # each inner dict is an ordered set
        for failure in failures:
            for _, output in failure.steps:
                if output.startswith("ruined: ") and (match := _RULE_PATTERN.search(output)):
                    task_ids_by_rule.setdefault(match.groups(), {})[failure.task_id] = None
        for (material, *setting), task_ids in sorted(task_ids_by_rule.items(), key=lambda entry: -len(entry[1])):
            yield _build_card(material, tuple(setting), tuple(task_ids))

    def lesson(self, rng: random.Random) -> tuple[Task, Sequence[Card]]:
        """Sample new rules for each lesson, so that SFT cannot memorize them. A few rules get no card."""
        rules = _sample_rules(rng)
        cards = [
            _build_card(material, setting)
            for material, setting in rules.items()
            if rng.random() < _LESSON_CARD_PROBABILITY
        ]
        items = _list_items(rules)
        return _generate_task(items, items, rules, "lesson", rng.choice(_LEVELS), rng), cards

    def teacher(self, task: Task) -> Script:
        return self.script

    def script(self, messages: Sequence[str], rng: random.Random) -> str:
        """Look up the parts, delegate them, and craft with the skill card's setting, or else with a random one."""
        item = messages[0].rpartition("\n")[2]
        if len(messages) == 1:
            return cell(f"parts('{item}')")
        if len(messages) == 3 and messages[-1] != "[]":
            launches = ", ".join(f"launch_subagent('{part}')" for part in ast.literal_eval(messages[-1]))
            return cell(f"await asyncio.gather({launches})")
        if "craft(" in messages[-2]:
            return cell("finish()")
        rule = _RULE_PATTERN.search(messages[0])
        setting = rule.groups()[1:] if rule else _sample_setting(rng)
        return cell(f"craft{(item, *setting)}")


def _get_material(item: str) -> str:
    return item.partition(" ")[0]


def _format_rule(material: str, setting: Setting) -> str:
    return f"{material} needs {', '.join(setting)}"


def _build_card(material: str, setting: Setting, sources: tuple[str, ...] = ()) -> Card:
    return Card(
        name=f"{material}-rule",
        when=f"{material}.",
        do=f"{_format_rule(material, setting)}.",
        pitfall="",
        family="demo",
        sources=sources,
    )


def _sample_setting(rng: random.Random) -> Setting:
    return rng.choice(_STATIONS), rng.choice(_TOOLS), rng.choice(_HEATS)


def _sample_rules(rng: random.Random) -> Rules:
    materials = rng.sample(_MATERIALS, rng.randint(*_MATERIAL_COUNT_RANGE))
    return {material: _sample_setting(rng) for material in materials}


def _list_items(rules: Rules) -> list[str]:
    return [f"{material} {shape}" for material in rules for shape in _SHAPES]


def _generate_task(
    target_items: Sequence[str],
    part_items: Sequence[str],
    rules: Rules,
    task_id: str,
    level: str,
    rng: random.Random,
) -> Task:
    """Sample a target and its tree of parts. An item has one or two parts, of which only one has parts itself."""
    target = rng.choice(target_items)
    unused_items = [item for item in rng.sample(part_items, _CANDIDATE_PART_COUNT) if item != target]
    parts_by_item: dict[str, Sequence[str]] = {}

    def assign_parts(item: str, depth: int) -> None:
        part_count = rng.randint(1, 2) if depth else 0
        parts = [unused_items.pop() for _ in range(part_count)]
        for index, part in enumerate(parts):
            assign_parts(part, depth - 1 if index == 0 else 0)
        parts_by_item[item] = rng.sample(parts, len(parts))

    assign_parts(target, depth=1 + _LEVELS.index(level))
    return Task(task_id, "demo", level, target, DemoData(target, parts_by_item, rules))
