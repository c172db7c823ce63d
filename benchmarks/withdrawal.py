"""Measures the error rates and the decision times of each recipe's skill test, on simulated groups.

The skill lifecycle is the real one. A group has four trees in each arm, and the test is evaluated after every group.
The `previous` column is the default recipe with one candidate in a group and one target in a batch.
"""

from argparse import Namespace
from collections.abc import Callable, Sequence
from statistics import fmean, median
from typing import NamedTuple

import numpy as np

from benchmarks import BenchmarkResult, skill_interactions
from benchmarks.processes import map_in_processes
from orchestrator.config import Config
from orchestrator.overrides.composition import compose_config
from skills.cards import Reason, State, get_latest_decisions
from skills.evidence import Contrast
from skills.lifecycle import SkillLifecycle
from tests.curriculum import simulated_library
from tests.curriculum.simulated_library import GROUPS_PER_CYCLE, SKILL_NAMES, create_seeded_lifecycle

_SEED_COUNT = 2000
_LIBRARY_SEED_COUNT = 10
_GROUP_COUNT = 400
_TREES_PER_ARM = 4
_GROUPS_PER_CYCLE = 4
"""One skill's groups in a cycle, as when four skills share 16 groups. The paper's window then holds 120 groups."""
_GROUP_INDEXES = np.arange(_GROUP_COUNT)
_FALSE_ADMISSION_CASE = "% admitted: useless"
_EARLY_GROUP_COUNT = 1600
_MAX_LIBRARY_GROUP_COUNT = 16_000
_OVERRIDES_BY_COLUMN = {
    "default": [],
    "previous": ["skills.per_group=1", "skills.max_targets=1"],
    "paper": ["recipe=paper"],
}
_DECISION_TIME_CASES = {
    "three_per_task": "groups to decide 30 trials, 3 skills per task",
    "one_per_task": "groups to decide 30 trials, 1 skill per task",
    "absorbed": "groups to withdraw 30 absorbed skills, 3 per task",
}


class _SuccessRates(NamedTuple):
    """The probability of success of each group's arms."""

    shown: np.ndarray
    hidden: np.ndarray
    absorption_index: int = 0
    """The index of the group from which the policy no longer needs the skill."""


type _Scenario = Callable[[np.random.Generator], _SuccessRates]


def _create_constant_scenario(shown_rate: float, hidden_rate: float) -> _Scenario:
    return lambda rng: _SuccessRates(np.full(_GROUP_COUNT, shown_rate), np.full(_GROUP_COUNT, hidden_rate))


def _sample_rarely_needed_rates(rng: np.random.Generator) -> _SuccessRates:
    is_needed = rng.random(_GROUP_COUNT) < 0.1
    return _SuccessRates(np.where(is_needed, 1.0, 0.7), np.where(is_needed, 0.0, 0.7))


def _get_late_benefit_rates(rng: np.random.Generator) -> _SuccessRates:
    is_early = _GROUP_INDEXES < 100
    return _SuccessRates(np.where(is_early, 0.0, 0.6), np.where(is_early, 0.0, 0.3))


def _sample_late_absorption_rates(rng: np.random.Generator) -> _SuccessRates:
    absorption_index = int(rng.integers(80, 121))
    hidden_rates = np.where(absorption_index > _GROUP_INDEXES, 0.45, 0.95)
    return _SuccessRates(np.full(_GROUP_COUNT, 0.95), hidden_rates, absorption_index)


_USEFUL_SKILL_SCENARIOS = {
    "worth the margin, from 0.10": _create_constant_scenario(0.2, 0.1),
    "worth the margin, from 0.45": _create_constant_scenario(0.55, 0.45),
    "worth the margin, from 0.85": _create_constant_scenario(0.95, 0.85),
    "decisive on a task in ten": _sample_rarely_needed_rates,
    "useful after 100 failed groups": _get_late_benefit_rates,
}
_ABSORBED_SKILL_SCENARIOS = {
    "absorbed": _create_constant_scenario(0.95, 0.95),
    "absorbed at group 80 to 120": _sample_late_absorption_rates,
}


def _make_contrast(
    skill_name: str, cycle: int, shown_success: float, hidden_success: float, other_skills: frozenset[str] = frozenset()
) -> Contrast:
    return Contrast(
        skill_name=skill_name,
        launch_cycle=cycle,
        task_id="",
        shown_success=shown_success,
        hidden_success=hidden_success,
        shown_tree_count=_TREES_PER_ARM,
        hidden_tree_count=_TREES_PER_ARM,
        other_skill_names=other_skills,
    )


def _simulate_first_decision(config: Config, state: State, scenario: _Scenario, seed: int) -> tuple[State, float]:
    """Return the skill's next state after `state`, and the number of groups from its absorption to that decision.

    Without a decision, return `state` and infinity.
    """
    rng = np.random.default_rng(seed)
    lifecycle = create_seeded_lifecycle(config, state, ["a"])
    rates = scenario(rng)
    arm_means = rng.binomial(_TREES_PER_ARM, [rates.shown, rates.hidden]).T / _TREES_PER_ARM
    for group_index, (shown_success, hidden_success) in enumerate(arm_means.tolist()):
        cycle = 1 + group_index // _GROUPS_PER_CYCLE
        lifecycle.add_evidence(cycle, [_make_contrast("a", cycle, shown_success, hidden_success)])
        new_state = lifecycle.skills["a"].state
        if new_state is not state:
            return new_state, group_index + 1 - rates.absorption_index
    return state, np.inf


def _compute_transition_percent(config: Config, scenario: _Scenario, from_state: State, to_state: State) -> float:
    next_states = [_simulate_first_decision(config, from_state, scenario, seed)[0] for seed in range(_SEED_COUNT)]
    return 100 * next_states.count(to_state) / _SEED_COUNT


def _withdraws_both_redundant_skills(config: Config, seed: int) -> bool:
    """Simulate two skills, with a success rate of 0.9 given either one and of 0.3 given neither.

    Their groups come in pairs, under one snapshot of the library.
    """
    rng = np.random.default_rng(seed)
    lifecycle = create_seeded_lifecycle(config, State.ACTIVE, ["a", "b"])
    shape = (_GROUP_COUNT, 2, 2)  # The axes are the group, the skill and the arm.
    means_with_skill = rng.binomial(_TREES_PER_ARM, 0.9, shape) / _TREES_PER_ARM
    means_without_skill = rng.binomial(_TREES_PER_ARM, 0.3, shape) / _TREES_PER_ARM
    for pair_index in range(_GROUP_COUNT // 2):
        cycle = 1 + pair_index // _GROUPS_PER_CYCLE
        active_names = frozenset(skill.card.name for skill in lifecycle.get_skills_in_state(State.ACTIVE))
        hidden_means = means_with_skill if len(active_names) == 2 else means_without_skill
        contrasts = [
            _make_contrast(
                name,
                cycle,
                shown_success=means_with_skill[pair_index, skill_index, 0],
                hidden_success=hidden_means[pair_index, skill_index, 1],
                other_skills=active_names - {name},
            )
            for skill_index, name in enumerate(sorted(active_names))
        ]
        lifecycle.add_evidence(cycle, contrasts)
    return not lifecycle.get_skills_in_state(State.ACTIVE)


def _measure_single_skill_cases(config: Config) -> dict[str, float]:
    seeds = range(_SEED_COUNT)
    results = {}
    for name, scenario in _USEFUL_SKILL_SCENARIOS.items():
        results[f"% withdrawn: {name}"] = _compute_transition_percent(config, scenario, State.ACTIVE, State.WITHDRAWN)
    useless_scenario = _create_constant_scenario(0.45, 0.45)
    results[_FALSE_ADMISSION_CASE] = _compute_transition_percent(config, useless_scenario, State.TRIAL, State.ACTIVE)
    both_withdrawn_fraction = fmean(_withdraws_both_redundant_skills(config, seed) for seed in seeds)
    results["% both withdrawn: two redundant skills"] = 100 * both_withdrawn_fraction
    for name, scenario in _ABSORBED_SKILL_SCENARIOS.items():
        group_counts = [_simulate_first_decision(config, State.ACTIVE, scenario, seed)[1] for seed in seeds]
        results[f"median groups: {name}"] = float(median(group_counts))
    return results


def _simulate_library(config: Config, state: State, skills_per_task: int, seed: int) -> tuple[int, SkillLifecycle]:
    """Return the number of groups after which none of 30 skills is in `state`, and the final lifecycle.

    The simulation runs for at least `_EARLY_GROUP_COUNT` groups, because an admitted skill can still be withdrawn.
    """
    lifecycle = create_seeded_lifecycle(config, state, SKILL_NAMES)
    is_trial = state is State.TRIAL
    model = simulated_library.get_trial_success_rate if is_trial else simulated_library.get_absorbed_success_rate
    tasks = simulated_library.create_library_tasks(skills_per_task)
    cycles = simulated_library.simulate_cycles(config, lifecycle, tasks, model, seed)
    group_count = 0
    while lifecycle.count_skills(state) and group_count < _MAX_LIBRARY_GROUP_COUNT:
        group_count += len(next(cycles))
    for _ in range(group_count, _EARLY_GROUP_COUNT, GROUPS_PER_CYCLE):
        next(cycles)
    return group_count, lifecycle


def _compute_state_percent(
    lifecycles: Sequence[SkillLifecycle], names: Sequence[str], states: set[State], group_count: int
) -> float:
    """Return the percentage of the skills in `names` that were in one of `states` after `group_count` groups."""
    matches = []
    for lifecycle in lifecycles:
        decisions = [decision for decision in lifecycle.decisions if decision.cycle * GROUPS_PER_CYCLE <= group_count]
        latest_decisions = get_latest_decisions(decisions)
        matches += [latest_decisions[name].state in states for name in names]
    return 100 * fmean(matches)


def _measure_library_cases(config: Config) -> dict[str, float]:
    """Return the decision times of a library of 30 skills, and the accuracy of its decisions."""
    seeds = range(_LIBRARY_SEED_COUNT)
    useful_names = simulated_library.USEFUL_SKILL_NAMES
    results = {}
    for key, skills_per_task in (("one_per_task", 1), ("three_per_task", 3)):
        runs = [_simulate_library(config, State.TRIAL, skills_per_task, seed) for seed in seeds]
        group_counts, lifecycles = zip(*runs, strict=True)
        skills = [skill for lifecycle in lifecycles for skill in lifecycle.skills.values()]
        results[_DECISION_TIME_CASES[key]] = fmean(group_counts)
        suffix = f"{skills_per_task} per task"
        results[f"% decided correctly, {suffix}"] = 100 * fmean(
            skill.state.in_use == (skill.card.name in useful_names) for skill in skills
        )
        results[f"% rejected as undecided, {suffix}"] = 100 * fmean(
            skill.decision.reason is Reason.UNDECIDED for skill in skills
        )
        results[f"% of 15 useful skills admitted in 1,600 groups, {suffix}"] = _compute_state_percent(
            lifecycles, useful_names, {State.ACTIVE}, _EARLY_GROUP_COUNT
        )
        results[f"% of 15 useless skills out of use by then, {suffix}"] = _compute_state_percent(
            lifecycles, simulated_library.USELESS_SKILL_NAMES, {State.REJECTED, State.WITHDRAWN}, _EARLY_GROUP_COUNT
        )
    results[_DECISION_TIME_CASES["absorbed"]] = fmean(
        _simulate_library(config, State.ACTIVE, skills_per_task=3, seed=seed)[0] for seed in seeds
    )
    return results


def _measure_column(column: str) -> dict[str, float]:
    """Return the results of `column`. Only `default` tests several skills, and `previous` shares its tests."""
    config = compose_config(["skills.margin=0.1", "skills.per_node=3", *_OVERRIDES_BY_COLUMN[column]])
    results = {} if column == "previous" else _measure_single_skill_cases(config)
    if column == "default":
        cases = skill_interactions.BOUNDED_CASES | skill_interactions.UNBOUNDED_CASES
        results |= {name: skill_interactions.compute_outcome_percent(config, case) for name, case in cases.items()}
    return results | _measure_library_cases(config)


def _get_worst_error_percent(results: dict[str, float]) -> float:
    error_cases = {_FALSE_ADMISSION_CASE, *skill_interactions.BOUNDED_CASES}
    return max(percent for case, percent in results.items() if "withdrawn" in case or case in error_cases)


def run_benchmark(options: Namespace) -> BenchmarkResult:
    columns = list(_OVERRIDES_BY_COLUMN)
    results = dict(zip(columns, map_in_processes(_measure_column, columns), strict=True))
    default_results = results["default"]
    default_worst_error = _get_worst_error_percent(default_results)
    paper_worst_error = _get_worst_error_percent(results["paper"])
    rows = [{"case": case} | {column: results[column].get(case, "") for column in columns} for case in default_results]
    return rows, {
        "ratio": paper_worst_error / default_worst_error,
        "worst_error_percent": default_worst_error,
        "paper_worst_error_percent": paper_worst_error,
        "decision_speedup": {
            key: results["previous"][case] / default_results[case] for key, case in _DECISION_TIME_CASES.items()
        },
    }
