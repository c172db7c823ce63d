"""The task selection of the Bayesian and the uniform Proposer, on simulated observations."""

import json
import random
from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.tasks.generated import GeneratedTasks
from orchestrator.types import Task
from proposer.bayes import BayesProposer
from proposer.protocol import Observation
from proposer.settings import ProposerConfig
from proposer.uniform import UniformProposer
from tests.support import make_task_pool

LEVELS = ("trivial", "learnable", "unsolvable", "unsolvable")
TASKS = [Task("", "family", level, "") for level in LEVELS for _ in range(2500)]
POOL = make_task_pool(TASKS)


def get_no_skills(task_index):
    return ()


def has_learnable_level(task_index):
    return TASKS[task_index].level == "learnable"


def simulate_curriculum(proposer, is_learnable, get_skill_names=get_no_skills):
    """Run 12 cycles of 16 tasks, and return the fraction of learnable tasks in the last five cycles."""
    rng = random.Random(0)
    all_picks = []
    for cycle in range(12):
        picks = proposer.propose_tasks(16, cycle, get_skill_names, rng)
        proposer.add_observations(
            [Observation(index, cycle, get_skill_names(index), float(is_learnable(index)), 0.5) for index in picks]
        )
        all_picks += picks
    return fmean(map(is_learnable, all_picks[-5 * 16 :]))


@pytest.fixture
def observed_proposer():
    """Return a Proposer that has seen task 0, with the skill "a", as unlearnable, and task 1 as learnable."""
    proposer = BayesProposer(POOL, ProposerConfig())
    proposer.add_observations([Observation(0, 0, ["a"], learnability=0, success=0.5)] * 10)
    proposer.add_observations([Observation(1, 0, [], learnability=1, success=0.5)] * 10)
    return proposer


def test_bayes_generalizes_to_unseen_tasks_of_the_learnable_level():
    assert simulate_curriculum(BayesProposer(POOL, ProposerConfig()), has_learnable_level) > 0.75


def test_uniform_does_not_prefer_the_learnable_level():
    assert simulate_curriculum(UniformProposer(POOL), has_learnable_level) < 0.4


def test_bayes_generalizes_across_tasks_that_retrieve_the_same_skill():
    learnable_fraction = simulate_curriculum(
        BayesProposer(POOL, ProposerConfig()),
        is_learnable=lambda task_index: task_index % 5 == 0,
        get_skill_names=lambda task_index: [f"skill-{task_index % 5}"],
    )
    assert learnable_fraction > 0.5  # Uniform sampling gives 0.2.


def test_floor_of_one_makes_bayes_uniform():
    assert simulate_curriculum(BayesProposer(POOL, ProposerConfig(floor=1)), has_learnable_level) < 0.4


def test_posterior_mean_decays_to_the_prior(observed_proposer):
    assert observed_proposer.compute_posterior_mean(0, cycle=0, skill_names=["a"]) < 0.05
    assert observed_proposer.compute_posterior_mean(0, cycle=200, skill_names=["a"]) == pytest.approx(0.5)


def test_resetting_a_skill_restores_the_prior_of_its_tasks(observed_proposer):
    observed_proposer.reset_skill_statistics("a", [0])
    assert observed_proposer.compute_posterior_mean(0, cycle=0, skill_names=["a"]) == pytest.approx(0.5)


def test_state_dict_has_the_stored_keys():
    proposer = BayesProposer(POOL, ProposerConfig(unlock=0.25))
    proposer.add_observations([Observation(7, 2, ["a"], learnability=0.75, success=1)])
    assert json.loads(json.dumps(proposer.state_dict())) == {
        "tasks": [[7, [0.75, 1, 2]]],
        "pools": {
            "family family": [0.75, 1, 2],
            "level family trivial": [0.75, 1, 2],
            "skill a": [0.75, 1, 2],
            "success family trivial": [1, 1, 2],
        },
        "reached": [["family", "trivial"]],
    }


def test_restored_proposer_proposes_the_same_tasks():
    original = BayesProposer(POOL, ProposerConfig())
    simulate_curriculum(original, has_learnable_level)
    restored = BayesProposer(POOL, ProposerConfig())
    restored.load_state_dict(json.loads(json.dumps(original.state_dict())))
    expected = original.propose_tasks(16, 12, get_no_skills, random.Random(1))
    assert restored.propose_tasks(16, 12, get_no_skills, random.Random(1)) == expected


@given(st.integers(1, 40), st.integers(1, 40))
def test_task_repeats_only_if_the_pool_is_smaller_than_the_batch(pool_size, count):
    pool = make_task_pool(TASKS[:pool_size])
    for proposer in (UniformProposer(pool), BayesProposer(pool, ProposerConfig())):
        picks = proposer.propose_tasks(count, 0, get_no_skills, random.Random(0))
        assert len(picks) == count
        assert len(set(picks)) == min(pool_size, count)


def test_batch_stays_diverse_among_similarly_learnable_tasks():
    def get_skill_names(task_index):
        return [str(task_index % 8)]

    proposer = BayesProposer(POOL, ProposerConfig())
    rng = random.Random(0)
    distinct_skill_counts = []
    for cycle in range(30):
        picks = proposer.propose_tasks(16, cycle, get_skill_names, rng)
        proposer.add_observations(
            [Observation(index, cycle, get_skill_names(index), 0.8 + index % 8 / 40, 0.5) for index in picks]
        )
        distinct_skill_counts.append(len({index % 8 for index in picks}))
    assert fmean(distinct_skill_counts[-10:]) > 6


def test_generated_level_unlocks_once_the_level_below_is_solved():
    pool = make_task_pool(GeneratedTasks(lambda name, level, rng: Task(name, "family", level, name), "abc", 10**9, 0))
    proposer = BayesProposer(pool, ProposerConfig())
    rng = random.Random(0)
    highest_levels = []
    for cycle, solved_levels in enumerate([""] * 2 + ["a"] * 4 + ["ab"] * 6):
        levels = {index: pool.get_task(index).level for index in proposer.propose_tasks(16, cycle, get_no_skills, rng)}
        proposer.add_observations(
            [Observation(index, cycle, [], 0.5, float(level in solved_levels)) for index, level in levels.items()]
        )
        highest_levels.append(max(levels.values()))
    assert (highest_levels[2], highest_levels[6], highest_levels[-1]) == ("a", "b", "c")


def test_families_are_sampled_by_weight_regardless_of_their_size():
    small_family = [Task(str(index), "other", "all", "") for index in range(5)]
    pool = make_task_pool(TASKS, small_family, weights=[1, 3])
    families = [pool.get_task(index).family for index in pool.sample_tasks(1000, random.Random(0))]
    assert 700 < families.count("other") < 800


def test_tasks_with_randomly_high_learnability_do_not_dominate_a_homogeneous_pool():
    proposer = BayesProposer(make_task_pool(TASKS[:1000]), ProposerConfig())
    rng = random.Random(0)
    all_picks = []
    for cycle in range(40):
        picks = proposer.propose_tasks(8, cycle, get_no_skills, rng)
        proposer.add_observations([Observation(index, cycle, [], float(rng.random() < 0.3), 0.1) for index in picks])
        all_picks += picks
    assert len(set(all_picks)) > 0.75 * len(all_picks)
