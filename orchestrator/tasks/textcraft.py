"""The `textcraft` family: the published TextCraft-Synth files, or generated tasks in the same format."""

import ast
import random
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, Field, NonNegativeInt, PositiveInt, StringConstraints

from orchestrator.agent.cells import cell
from orchestrator.config import SourceConfig
from orchestrator.errors import UsageError
from orchestrator.tasks.columns import Row, format_row_error, parse_nested
from orchestrator.tasks.crafting import CraftingEpisode, Recipe, format_crafting_goal
from orchestrator.tasks.crafting_generator import DEPTH_RANGES, generate_row
from orchestrator.tasks.files import has_rows, load_split
from orchestrator.tasks.generated import GeneratedTasks
from orchestrator.tasks.protocol import Answer, Episode, Family
from orchestrator.types import JsonValue, Script, Task
from skills.cards import Card

_MAX_GENERATED_HELDOUT = 2000
_SHALLOW_LEVELS = ("easy", "medium")
_LESSON_CANDIDATE_COUNT = 8
_TARGET_PATTERN = re.compile(r"(\d+)x ([^\s,]+)")


class _GoldStep(BaseModel):
    target: tuple[str, PositiveInt]
    """The item, and the number of runs of its recipe."""
    ingredients: dict[str, PositiveInt]
    result_count: PositiveInt


class _Misc(BaseModel):
    """The column `misc`, which holds the entire task."""

    target_items: Annotated[dict[str, PositiveInt], Field(min_length=1)]
    initial_inventory: dict[str, NonNegativeInt]
    gold_trajectory: list[_GoldStep]
    difficulty: Annotated[str, StringConstraints(strip_whitespace=True, to_lower=True, min_length=1)] = "all"


class _Row(BaseModel):
    misc: Annotated[_Misc, BeforeValidator(parse_nested)]


@dataclass(frozen=True)
class CraftingData:
    targets: Mapping[str, int]
    inventory: Mapping[str, int]
    recipes: Mapping[str, Recipe]
    gold_steps: Sequence[tuple[Mapping[str, int], tuple[str, int]]]
    """The arguments of each `craft` call in the reference solution."""


def parse_textcraft_row(task_id: str, row: Row) -> Task:
    misc = _Row.model_validate(row).misc
    data = CraftingData(
        targets=misc.target_items,
        inventory=misc.initial_inventory,
        recipes=_derive_recipes(misc.gold_trajectory),
        gold_steps=[(step.ingredients, (step.target[0], step.result_count)) for step in misc.gold_trajectory],
    )
    return Task(task_id, "textcraft", misc.difficulty, format_crafting_goal(misc.target_items), data)


def _derive_recipes(gold_steps: Sequence[_GoldStep]) -> dict[str, Recipe]:
    """Divide each gold step by its number of runs, because the files have no table of recipes."""
    recipes: dict[str, Recipe] = {}
    for step in gold_steps:
        item, run_count = step.target
        if any(amount % run_count for amount in (*step.ingredients.values(), step.result_count)):
            raise ValueError(f"the amounts for {item} are not multiples of its {run_count} runs")
        ingredients = {name: amount // run_count for name, amount in step.ingredients.items()}
        recipe = Recipe(ingredients, step.result_count // run_count)
        if recipes.setdefault(item, recipe) != recipe:
            raise ValueError(f"{item} has two different recipes")
    return recipes


def _generate_split(config: SourceConfig, seed: int) -> tuple[Sequence[Task], Sequence[Task]]:
    """Return the training and the held-out tasks. No training task has a held-out goal."""
    if unknown_levels := set(config.levels) - set(DEPTH_RANGES):
        raise UsageError(
            f"tasks.levels: there is no level {min(unknown_levels)!r}; there are {', '.join(DEPTH_RANGES)}"
        )
    if config.heldout > _MAX_GENERATED_HELDOUT:
        raise UsageError(
            f"tasks.heldout={config.heldout}: at most {_MAX_GENERATED_HELDOUT} generated tasks can be held out, "
            "or no goal would be left to train on"
        )
    levels = [level for level in DEPTH_RANGES if not config.levels or level in config.levels]
    heldout_levels = levels if config.levels else _SHALLOW_LEVELS
    heldout_goals: set[str] = set()

    def generate_task(task_id: str, level: str, rng: random.Random) -> Task:
        while True:
            task = parse_textcraft_row(task_id, generate_row(level, rng))
            if task.goal not in heldout_goals:
                return task

    heldout = list(GeneratedTasks(generate_task, heldout_levels, config.heldout, config.split_seed, "heldout"))
    heldout_goals.update(task.goal for task in heldout)
    return GeneratedTasks(generate_task, levels, config.generated, seed), heldout


class TextCraft(Family):
    name = "textcraft"
    tool_guide = (
        "Tools: get_info([item, ...]) gives recipes; view_inventory(); craft({ingredient: amount}, (item, amount)) "
        "takes exact amounts. Make the targets on top of any in stock. A subagent's goal is {item: amount}."
    )

    def __init__(self, config: SourceConfig, seed: int) -> None:
        if has_rows(config):
            self.train, self.heldout = load_split(config, parse_textcraft_row)
        else:
            self.train, self.heldout = _generate_split(config, seed)

    def start(self, task: Task) -> CraftingEpisode:
        return CraftingEpisode(task.data.recipes, Counter(task.data.inventory), task.data.targets)

    def reference(self, task: Task) -> Answer:
        return Answer(calls=[("craft", arguments) for arguments in task.data.gold_steps])

    def wrong(self, task: Task) -> Answer:
        return Answer(calls=self.reference(task).calls[:-1])

    def pose(self, goal: str, context: JsonValue) -> Episode:
        """Start from the TextCraft-Synth row in `context`. Targets in `goal`, such as "2x item", replace the row's."""
        row = parse_nested(context)
        try:
            data = parse_textcraft_row("posed", row).data
            targets = {item: int(count) for count, item in _TARGET_PATTERN.findall(goal)}
        except ValueError as error:
            cause = format_row_error(error, row) if isinstance(row, dict) else "there is none"
            raise UsageError(f"this agent's context must be one TextCraft-Synth row: {cause}") from error
        return CraftingEpisode(data.recipes, Counter(data.inventory), targets or data.targets)

    def lesson(self, rng: random.Random) -> tuple[Task, Sequence[Card]]:
        """Prefer a shallow task, because the scripted policy's tree for a deep one has thousands of nodes."""
        candidates = rng.choices(self.train, k=_LESSON_CANDIDATE_COUNT)
        return next((task for task in candidates if task.level in _SHALLOW_LEVELS), candidates[0]), ()

    def teacher(self, task: Task) -> Script:
        return self.script

    def script(self, messages: Sequence[str], rng: random.Random) -> str:
        """Read the recipe, try it, and delegate the first missing ingredient until it succeeds.

        The amounts are literals, so the model must do the arithmetic, which RL can improve. Children run sequentially,
        because one may consume what an earlier one crafted.
        """
        targets = _TARGET_PATTERN.findall(messages[0].rpartition("items: ")[2])
        if len(targets) > 1:
            launches = "".join(f"await launch_subagent({ {item: int(count)} })\n" for count, item in targets)
            return cell(f"{launches}finish()")
        count, item = targets[0]
        if len(messages) == 1:
            return cell(f"get_info([{item!r}])[0]['recipes']")
        missing_text = messages[-1].partition("lacks ")[2]
        if len(messages) > 3 and not missing_text:
            return cell("finish()")
        (recipe_info,) = ast.literal_eval(messages[2])
        recipe = Recipe(recipe_info["ingredients"], recipe_info["result_count"])
        run_count = recipe.count_runs(int(count))
        craft_call = f"craft({recipe.scale_ingredients(run_count)}, {(item, run_count * recipe.result_count)})"
        if not missing_text:
            return cell(craft_call)
        ingredient, amount = next(iter(ast.literal_eval(missing_text).items()))
        return cell(f"await launch_subagent({ {ingredient: amount} })\n{craft_call}")
