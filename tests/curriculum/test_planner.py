"""The planner's choice of tasks, candidate skills and arms."""

import copy
import functools
import itertools
import json
from collections import Counter
from dataclasses import replace

import pytest

from orchestrator.curriculum.planner import Planner
from orchestrator.overrides.composition import compose_config
from orchestrator.types import Group, Task
from proposer.uniform import UniformProposer
from skills.cards import Card, Decision, Reason, State
from skills.evidence import Contrast
from skills.lifecycle import SkillLifecycle
from skills.retrieval import SkillSnapshot
from tests.curriculum import simulated_library
from tests.support import make_task_pool, make_tree

TASKS = [Task(str(index), "family", "all", "rare" if index % 50 == 0 else "common") for index in range(1000)]
GROUP_WITH_CHILD_SKILL = Group(
    TASKS[7], None, (make_tree(0, retrieved_skills=["deep"]),) * 2, launch_cycle=1, task_index=7
)


@functools.cache
def get_recipe_config(recipe):
    return compose_config([f"recipe={recipe}"])


def make_planner(recipe="default", contrasts=(), **states_by_name):
    """Return a planner with one skill for each keyword. A task retrieves the skill whose name is its goal."""
    config = get_recipe_config(recipe)
    decisions = [
        Decision(Card(name, name, "Do.", "", "family"), state, Reason.HELPS, 0)
        for name, state in states_by_name.items()
    ]
    pool = make_task_pool(TASKS)
    lifecycle = SkillLifecycle(config.skills, decisions, contrasts)
    return Planner(pool, UniformProposer(pool), lifecycle, config, SkillSnapshot)


def get_hidden_skills(spec):
    return tuple(min(request.hidden_skills, default=None) for request in spec.requests)


def plan_library_groups(goals, states_by_name, overrides=(), contrasts=(), count=200):
    """Return groups on tasks that retrieve up to three skills: those whose names are in their goal."""
    config = copy.deepcopy(get_recipe_config("default"))
    config.skills = replace(config.skills, **{"per_node": 3, **dict(overrides)})
    decisions = [
        Decision(Card(name, name, "Do.", "", "family"), state, Reason.HELPS, 0)
        for name, state in states_by_name.items()
    ]
    pool = make_task_pool([Task(str(index), "family", "all", goal) for index, goal in enumerate(goals)])
    lifecycle = SkillLifecycle(config.skills, decisions, contrasts)
    planner = Planner(pool, UniformProposer(pool), lifecycle, config, functools.partial(SkillSnapshot, max_cards=3))
    return planner.plan_groups(2, 0, count)


def count_candidate_sets(specs):
    return Counter(
        " ".join(sorted({name for request in spec.requests for name in request.hidden_skills})) for spec in specs
    )


@pytest.fixture(scope="module")
def paper_recipe_specs():
    contrasts = [Contrast("strong", 1, "t", 1, 0, 2, 3), Contrast("weak", 1, "t", 1, 0.8, 2, 3)]
    planner = make_planner("paper", contrasts, strong=State.ACTIVE, weak=State.ACTIVE, withdrawn=State.WITHDRAWN)
    return planner.plan_groups(2, 0, 400)


def test_random_half_of_each_group_is_in_the_hidden_arm():
    assignments = [get_hidden_skills(spec) for spec in make_planner(common=State.TRIAL).plan_groups(1, 0, 20)]
    assert all(Counter(assignment) == {None: 4, "common": 4} for assignment in assignments)
    assert len(set(assignments)) > 10


def test_every_tree_has_a_distinct_seed():
    planner = make_planner(common=State.TRIAL)
    specs = planner.plan_groups(1, 0, 20) + planner.plan_groups(1, 20, 20) + planner.plan_groups(2, 0, 20)
    assert len({request.seed for spec in specs for request in spec.requests}) == 60 * 8


def test_empty_library_gives_no_candidate_and_no_hidden_arm():
    for spec in make_planner().plan_groups(1, 0, 40):
        assert spec.candidate is None
        assert not any(get_hidden_skills(spec))


def test_quarter_of_the_groups_target_tasks_that_retrieve_the_skill():
    goals = [spec.task.goal for spec in make_planner(rare=State.ACTIVE).plan_groups(1, 0, 400)]
    assert 80 < goals.count("rare") < 130


def test_skill_that_only_child_nodes_retrieve_is_targeted_after_one_rollout():
    planner = make_planner(deep=State.ACTIVE)
    planner.update_proposer([GROUP_WITH_CHILD_SKILL], [])
    assert sum(spec.task is TASKS[7] for spec in planner.plan_groups(2, 0, 40)) > 4


def test_state_dict_has_the_stored_keys():
    planner = make_planner("paper")
    planner.update_proposer([GROUP_WITH_CHILD_SKILL], [])
    expected = {"proposer": None, "retrieved": [[7, ["deep"]]], "priors": {"family all": pytest.approx(0.45)}}
    assert json.loads(json.dumps(planner.state_dict())) == expected


def test_withdrawn_skill_is_shown_only_in_audit_groups():
    specs = make_planner(rare=State.WITHDRAWN, common=State.REJECTED).plan_groups(1, 0, 400)
    for spec in specs:
        card_names = [card.name for card in spec.requests[0].snapshot.cards]
        assert card_names == (["rare"] if spec.candidate else [])
    assert 25 < sum(spec.candidate == "rare" for spec in specs) < 60


def test_paper_recipe_tests_the_weakest_skill_and_audits_thirty_percent(paper_recipe_specs):
    candidate_counts = Counter(spec.candidate for spec in paper_recipe_specs)
    assert set(candidate_counts) == {"weak", "withdrawn"}
    assert 95 < candidate_counts["withdrawn"] < 145


def test_paper_recipe_hides_the_candidate_from_three_of_five_trees(paper_recipe_specs):
    assert all(Counter(get_hidden_skills(spec)) == {None: 2, spec.candidate: 3} for spec in paper_recipe_specs)


def test_group_tests_the_retrieved_skills_of_one_state():
    states = {"red": State.TRIAL, "green": State.TRIAL, "blue": State.ACTIVE, "pink": State.TRIAL}
    specs = plan_library_groups(["red green blue"], states, {"aimed_share": 0})
    assert count_candidate_sets(specs).keys() == {"green red", "blue"}


@pytest.mark.parametrize("setting", ["per_node", "per_group"])
def test_limit_of_one_gives_one_candidate_in_each_group(setting):
    specs = plan_library_groups(["red green"], {"red": State.TRIAL, "green": State.TRIAL}, {setting: 1})
    assert count_candidate_sets(specs).keys() == {"green", "red"}


def test_audit_tests_only_the_withdrawn_skill():
    states = {"red": State.WITHDRAWN, "green": State.WITHDRAWN, "blue": State.ACTIVE}
    assert count_candidate_sets(plan_library_groups(["red green blue"], states)).keys() == {"red", "green", "blue"}


def test_skill_that_clearly_helps_is_tested_less_often_than_one_on_trial():
    contrasts = [Contrast("blue", 1, "t", 1, 0, 4, 4)]
    specs = plan_library_groups(["red blue"], {"red": State.TRIAL, "blue": State.ACTIVE}, {"aimed_share": 0}, contrasts)
    assert 10 < count_candidate_sets(specs)["blue"] < 45


def test_aimed_groups_of_a_batch_target_different_skills():
    names = [f"s{index}" for index in range(8)]
    specs = plan_library_groups(names, dict.fromkeys(names, State.TRIAL), {"aimed_share": 1}, count=8)
    assert sorted(spec.task.goal for spec in specs) == names


@pytest.mark.parametrize(("trial_count", "expected_share"), [(4, 0.25), (8, 0.5), (30, 0.75)])
def test_aimed_share_grows_with_the_number_of_trials(trial_count, expected_share):
    names = [f"s{index}" for index in range(trial_count)]
    specs = plan_library_groups(names + ["other"] * 220, dict.fromkeys(names, State.TRIAL), count=400)
    assert sum(spec.task.goal != "other" for spec in specs) / len(specs) == pytest.approx(expected_share, abs=0.1)


def test_simulated_run_admits_useful_skills_and_removes_useless_ones():
    config = compose_config(["skills.per_node=3"])
    lifecycle = simulated_library.create_seeded_lifecycle(config, State.TRIAL, simulated_library.SKILL_NAMES)
    tasks = simulated_library.create_library_tasks(skills_per_task=1)
    cycles = simulated_library.simulate_cycles(config, lifecycle, tasks, simulated_library.get_trial_success_rate, 0)
    list(itertools.islice(cycles, 50))
    active_names = {skill.card.name for skill in lifecycle.get_skills_in_state(State.ACTIVE)}
    assert len(active_names.intersection(simulated_library.USEFUL_SKILL_NAMES)) >= 14
    assert not all(lifecycle.skills[name].state.in_use for name in simulated_library.USELESS_SKILL_NAMES)
