"""Simulates groups that test three interacting skills at once, for the `withdrawal` benchmark.

Every task retrieves the skills a, b and c. The assignment of arms, the contrasts and the lifecycle are the real ones.
"""

import random
from collections.abc import Callable
from typing import NamedTuple

from orchestrator.config import Config
from orchestrator.curriculum.arms import assign_hidden_skills
from orchestrator.curriculum.contrasts import compute_contrasts
from orchestrator.types import Group
from skills.cards import Decision, Reason, State
from tests.curriculum.simulated_library import create_seeded_lifecycle, create_task, create_tree

_SKILL_NAMES = ("a", "b", "c")
_SEED_COUNT = 500
_CYCLE_COUNT = 100
_GROUPS_PER_CYCLE = 4

type _SuccessModel = Callable[[frozenset[str]], float]
"""Maps the names of the skills that a tree is shown to its probability of success."""
type _OutcomeCheck = Callable[[list[Decision]], bool | None]
"""Maps the decisions so far to whether the case's outcome occurred, or to None while it still can."""


class InteractionCase(NamedTuple):
    state: State
    get_success_rate: _SuccessModel
    check_outcome: _OutcomeCheck


def _create_complementary_model(names: str, benefit: float) -> _SuccessModel:
    return lambda shown: 0.45 + benefit * shown.issuperset(names)


def _get_redundant_success_rate(shown: frozenset[str]) -> float:
    return 0.3 if shown.isdisjoint("ab") else 0.9


def _is_removal_by_test(decision: Decision) -> bool:
    return not decision.state.in_use and decision.reason is not Reason.UNDECIDED


def _check_a_removed(decisions: list[Decision]) -> bool | None:
    return next((_is_removal_by_test(decision) for decision in decisions if decision.card.name == "a"), None)


def _check_a_admitted(decisions: list[Decision]) -> bool | None:
    return next((decision.state is State.ACTIVE for decision in decisions if decision.card.name == "a"), None)


def _check_a_removed_before_b(decisions: list[Decision]) -> bool | None:
    """Without its complement b, a is useless, and its removal is correct."""
    for decision in decisions:
        if decision.card.name == "a":
            return _is_removal_by_test(decision)
        if decision.card.name == "b" and not decision.state.in_use:
            return False
    return None


def _check_a_and_b_removed(decisions: list[Decision]) -> bool | None:
    return {decision.card.name for decision in decisions if not decision.state.in_use} >= {"a", "b"} or None


def _check_a_or_b_removed(decisions: list[Decision]) -> bool | None:
    return any(decision.card.name in "ab" and not decision.state.in_use for decision in decisions) or None


BOUNDED_CASES = {
    "% withdrawn: worth the margin, beside two useless skills": InteractionCase(
        State.ACTIVE, _create_complementary_model("a", 0.1), _check_a_removed
    ),
    "% withdrawn: one of a complementary pair worth the margin": InteractionCase(
        State.ACTIVE, _create_complementary_model("ab", 0.1), _check_a_removed_before_b
    ),
    "% both withdrawn: a redundant pair in the same groups": InteractionCase(
        State.ACTIVE, _get_redundant_success_rate, _check_a_and_b_removed
    ),
    "% admitted: useless, beside a complementary pair": InteractionCase(
        State.TRIAL, _create_complementary_model("bc", 0.4), _check_a_admitted
    ),
    "% rejected: worth the margin, beside two useless skills": InteractionCase(
        State.TRIAL, _create_complementary_model("a", 0.1), _check_a_removed
    ),
    "% rejected: one of a complementary pair worth twice the margin": InteractionCase(
        State.TRIAL, _create_complementary_model("ab", 0.2), _check_a_removed_before_b
    ),
}
"""Each outcome is an error, whose probability must be at most `skills.alpha`."""

UNBOUNDED_CASES = {
    "% rejected: one of a complementary pair worth the margin (no bound)": InteractionCase(
        State.TRIAL, _create_complementary_model("ab", 0.1), _check_a_removed_before_b
    ),
    "% reduced to one skill: a redundant pair (no error)": InteractionCase(
        State.ACTIVE, _get_redundant_success_rate, _check_a_or_b_removed
    ),
}


def compute_outcome_percent(config: Config, case: InteractionCase) -> float:
    return 100 * sum(_simulate_case(config, case, seed) for seed in range(_SEED_COUNT)) / _SEED_COUNT


def _simulate_case(config: Config, case: InteractionCase, seed: int) -> bool:
    """Test all skills that are still in `case.state` in every group, and return whether the outcome occurred."""
    rng = random.Random(seed)
    lifecycle = create_seeded_lifecycle(config, case.state, _SKILL_NAMES)
    task = create_task(0, _SKILL_NAMES)
    for cycle in range(1, _CYCLE_COUNT + 1):
        retrieved = frozenset(card.name for card in lifecycle.cards_in_use)
        candidates = [skill.card.name for skill in lifecycle.get_skills_in_state(case.state)]
        groups = []
        for _ in range(_GROUPS_PER_CYCLE):
            assignment = assign_hidden_skills(
                candidates, case.state is State.TRIAL, config.rollout.trees, config.skills.hidden_share, rng
            )
            trees = tuple(
                create_tree(retrieved, hidden, is_success=rng.random() < case.get_success_rate(retrieved - hidden))
                for hidden in assignment
            )
            groups.append(Group(task, None, trees, cycle))
        lifecycle.add_evidence(cycle, compute_contrasts(groups))
        outcome = case.check_outcome(lifecycle.decisions[len(_SKILL_NAMES) :])
        if outcome is not None:
            return outcome
    return False
