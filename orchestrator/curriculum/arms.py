"""Randomizes which candidate skills each tree of a group loses. The assignment precedes every outcome.

Skills on trial are hidden independently, in a full factorial design, so every tree is evidence about each of them.
Active skills are hidden one at a time, against a shared control arm. The withdrawal test therefore bounds the loss from
removing one skill from the library as it is, even if that skill is useful only together with another.
"""

import itertools
import random
from collections.abc import Sequence

from skills.cards import State
from skills.settings import SkillsConfig

_MIN_TREES_PER_ARM = 2


def compute_max_candidates(state: State, tree_count: int, config: SkillsConfig) -> int:
    """Return how many skills in `state` a group of `tree_count` trees can test."""
    if state is State.TRIAL:
        design_limit = tree_count.bit_length() - 1  # Every subset of the candidates needs a tree.
    elif state is State.ACTIVE:
        design_limit = tree_count // _MIN_TREES_PER_ARM - 1
    else:
        design_limit = 1
    return max(1, min(config.per_group, config.per_node, design_limit))


def assign_hidden_skills(
    candidates: Sequence[str], are_on_trial: bool, tree_count: int, hidden_share: float, rng: random.Random
) -> list[frozenset[str]]:
    """Return the `candidates` that are hidden from each tree. At least one tree is shown all of them."""
    if len(candidates) <= 1:
        hidden_count = min(max(round(hidden_share * tree_count), 1), tree_count - 1)
        hidden_sets = [frozenset(candidates)] * hidden_count
    elif are_on_trial:
        hidden_sets = _list_factorial_sets(candidates, tree_count)
    else:
        hidden_sets = [frozenset({name}) for name in candidates] * (tree_count // (len(candidates) + 1))
    hidden_by_tree = dict(zip(rng.sample(range(tree_count), len(hidden_sets)), hidden_sets, strict=True))
    return [hidden_by_tree.get(tree_index, frozenset()) for tree_index in range(tree_count)]


def _list_factorial_sets(candidates: Sequence[str], tree_count: int) -> list[frozenset[str]]:
    """Return every subset of `candidates`, each as many times as fits in `tree_count`."""
    subsets = [
        frozenset(subset) for size in range(len(candidates) + 1) for subset in itertools.combinations(candidates, size)
    ]
    return subsets * (tree_count // len(subsets))
