"""Implements the TextCraft environment: recipes, and one inventory that all nodes of a tree share."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field, StrictInt, validate_call

from orchestrator.errors import ToolError
from orchestrator.tasks.protocol import Episode
from orchestrator.types import JsonValue

_Quantity = Annotated[StrictInt, Field(gt=0, lt=10**12)]
_ItemCounts = Annotated[dict[str, _Quantity], Field(min_length=1)]


@dataclass(frozen=True)
class Recipe:
    """One run of a recipe consumes `ingredients` and produces `result_count` items."""

    ingredients: Mapping[str, int]
    result_count: int

    def count_runs(self, item_count: int) -> int:
        """Return the fewest runs that produce at least `item_count` items."""
        return (item_count + self.result_count - 1) // self.result_count

    def scale_ingredients(self, run_count: int) -> dict[str, int]:
        return {name: amount * run_count for name, amount in self.ingredients.items()}


def format_crafting_goal(targets: Mapping[str, int]) -> str:
    return "Craft the following items: " + ", ".join(f"{count}x {item}" for item, count in targets.items())


def get_item_tier(item: str) -> int:
    """Return the crafting depth that an item's name encodes, such as 5 for "m3_i5_13". A base item has tier 0."""
    match = re.search(r"(?:_i|^x)(\d{1,3})", item)
    return int(match[1]) if match else 0


class CraftingEpisode(Episode):
    """A node is scored on its ledger: the items that it and its descendants crafted, minus those they consumed.

    The shared inventory would give a wrong score, because a sibling may craft or consume the same item concurrently.
    """

    def __init__(
        self,
        recipes: Mapping[str, Recipe],
        inventory: Counter[str],
        targets: Mapping[str, int],
        ancestor_ledgers: tuple[Counter[str], ...] = (),
    ) -> None:
        self.goal = format_crafting_goal(targets)
        self.tools = {"craft": self.craft, "get_info": self.get_info, "view_inventory": self.view_inventory}
        self._recipes = recipes
        self._inventory = inventory
        self._targets = targets
        self._ledgers = (*ancestor_ledgers, Counter[str]())

    @validate_call
    def delegate(self, goal: _ItemCounts, context: JsonValue) -> Episode:
        for item in goal:
            if item not in self._recipes:
                raise ToolError(f"{item} cannot be crafted")
        return CraftingEpisode(self._recipes, self._inventory, goal, self._ledgers)

    def score(self, value: JsonValue) -> float:
        ledger = self._ledgers[-1]
        return float(all(ledger[item] >= count for item, count in self._targets.items()))

    @validate_call
    def craft(self, ingredients: _ItemCounts, target: tuple[str, _Quantity]) -> str:
        item, count = target
        recipe = self._recipes.get(item)
        if recipe is None:
            return f"Error: there is no recipe for {item}"
        run_count, remainder = divmod(count, recipe.result_count)
        if remainder:
            return f"Error: {item} is made in multiples of {recipe.result_count}"
        required_ingredients = recipe.scale_ingredients(run_count)
        if ingredients != required_ingredients:
            return f"Error: {count}x {item} takes exactly {required_ingredients}"
        if missing_ingredients := Counter(required_ingredients) - self._inventory:
            return f"Error: the inventory lacks {dict(missing_ingredients)}"
        for item_counts in (self._inventory, *self._ledgers):
            item_counts.subtract(required_ingredients)
            item_counts[item] += count
        return f"Crafted {count}x {item}"

    @validate_call
    def get_info(self, items: Annotated[list[str], Field(max_length=1000)]) -> list[dict[str, JsonValue]]:
        return [self._describe_item(item) for item in items]

    @validate_call
    def view_inventory(self) -> dict[str, int]:
        return {item: count for item, count in self._inventory.items() if count > 0}

    def _describe_item(self, item: str) -> dict[str, JsonValue]:
        recipe = self._recipes.get(item)
        recipes = [{"ingredients": dict(recipe.ingredients), "result_count": recipe.result_count}] if recipe else []
        return {
            "item": item,
            "can_craft": recipe is not None,
            "is_base": recipe is None and item in self._inventory,
            "in_inventory": self._inventory[item],
            "crafting_depth": get_item_tier(item),
            "recipes": recipes,
        }
