"""Generates seeded crafting tasks as rows in TextCraft-Synth's format. Each is solvable by construction."""

import random
from collections import Counter
from collections.abc import Sequence
from typing import Any

from orchestrator.tasks.crafting import Recipe, get_item_tier

DEPTH_RANGES = {"easy": (2, 3), "medium": (4, 6), "hard": (7, 9), "extreme": (10, 12)}
"""The inclusive range of the target's tier, by level."""
_ITEMS_PER_TIER = 10
"""A task's recipes share this many items in each tier, so that the number of recipes is linear in its depth."""


def generate_row(level: str, rng: random.Random) -> dict[str, Any]:
    depth = rng.randint(*DEPTH_RANGES[level])
    items_by_tier = [[f"m{index}_ore" for index in range(_ITEMS_PER_TIER)]]
    for tier in range(1, depth + 1):
        items_by_tier.append([f"m{index}_i{tier}_{rng.randrange(100)}" for index in range(_ITEMS_PER_TIER)])
    targets = {rng.choice(items_by_tier[depth]): rng.randint(1, 3)}

    # Higher tiers come first, so that the total demand for an item is known before its step is planned.
    demand = Counter(targets)
    steps = []
    for tier in range(depth, 0, -1):
        demanded_items = [item for item in demand if get_item_tier(item) == tier]
        for item in demanded_items:
            recipe = _sample_recipe(items_by_tier, tier, rng)
            run_count = recipe.count_runs(demand[item])
            ingredients = recipe.scale_ingredients(run_count)
            demand.update(ingredients)
            result_count = run_count * recipe.result_count
            steps.append({"target": [item, run_count], "ingredients": ingredients, "result_count": result_count})
    inventory = {item: count + rng.randint(0, count) for item, count in demand.items() if get_item_tier(item) == 0}
    return {
        "misc": {
            "target_items": targets,
            "initial_inventory": inventory,
            "gold_trajectory": steps[::-1],
            "difficulty": level,
        }
    }


def _sample_recipe(items_by_tier: Sequence[Sequence[str]], tier: int, rng: random.Random) -> Recipe:
    """Sample one ingredient from the tier below `tier` and, above tier 1, up to two more from the two tiers below."""
    extra_ingredients = []
    for _ in range(rng.randint(0, 2)):
        ingredient_tier = rng.randrange(max(0, tier - 2), tier)
        extra_ingredients.append(rng.choice(items_by_tier[ingredient_tier]))
    ingredient_names = [rng.choice(items_by_tier[tier - 1])]
    if tier > 1:
        ingredient_names += extra_ingredients
    ingredients = {name: rng.randint(1, 2) for name in ingredient_names}
    return Recipe(ingredients, result_count=rng.randint(1, 4))
