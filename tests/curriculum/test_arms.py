"""The assignment of hidden skills to the trees of a group."""

import random
from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from orchestrator.curriculum.arms import assign_hidden_skills, compute_max_candidates
from skills.cards import State
from skills.settings import SkillsConfig


def count_hidden_sets(candidates, state, tree_count=8):
    assignment = assign_hidden_skills(candidates, state is State.TRIAL, tree_count, 0.5, random.Random(0))
    return Counter("".join(sorted(names)) for names in assignment)


def test_skills_on_trial_are_hidden_independently():
    assert count_hidden_sets("ab", State.TRIAL) == {"": 2, "a": 2, "b": 2, "ab": 2}


def test_active_skills_are_hidden_one_at_a_time():
    assert count_hidden_sets("ab", State.ACTIVE) == {"": 4, "a": 2, "b": 2}


@given(st.sampled_from(State), st.integers(2, 40), st.integers(1, 8))
def test_largest_design_has_a_shown_arm_and_an_arm_without_each_candidate(state, tree_count, limit):
    candidates = "abcdefgh"[: compute_max_candidates(state, tree_count, SkillsConfig(per_group=limit, per_node=8))]
    counts = count_hidden_sets(candidates, state, tree_count)
    assert len(candidates) <= limit
    assert counts.total() == tree_count
    assert counts.keys() >= {"", *candidates}
