"""The learnability scores, and the advantages of the `llm` Proposer."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from proposer.learnability import compute_recursive_learnability, compute_variance_learnability
from proposer.llm import compute_pairwise_advantages

REWARD_PAIRS = st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9)), min_size=1)


@pytest.mark.parametrize(
    ("root_successes", "child_successes", "expected"),
    [([1, 1, 0, 0], [], 1), ([1, 1, 1], [1], 0), ([0, 0], [0, 0], 0), ([0, 0], [1, 0], 0.5)],
)
def test_variance_learnability_counts_roots_and_children(root_successes, child_successes, expected):
    assert compute_variance_learnability(root_successes, child_successes) == expected


@given(st.lists(st.floats(0, 1)), st.lists(st.floats(0, 1)))
def test_variance_learnability_is_between_zero_and_one(root_successes, child_successes):
    assert 0 <= compute_variance_learnability(root_successes, child_successes) <= 1


@pytest.mark.parametrize(
    ("hidden_successes", "shown_successes", "cost", "expected"),
    [
        ([1, 0, 0], [1, 1], 1, 0.96),
        ([0, 0, 0], [1, 1], 1, 0.375),
        ([1, 1, 1], [1, 1], 4, -0.2),
        ([1, 0, 0], [], 4, 0.48),
    ],
)
def test_recursive_learnability_matches_the_paper(hidden_successes, shown_successes, cost, expected):
    score = compute_recursive_learnability(hidden_successes, shown_successes, prior=0.5, cost=cost)
    assert score == pytest.approx(expected)


@given(REWARD_PAIRS)
def test_pairwise_advantages_have_unit_rms_unless_all_pairs_tie(reward_pairs):
    sum_of_squares = sum(advantage**2 for advantage in compute_pairwise_advantages(reward_pairs))
    all_tied = all(first == second for first, second in reward_pairs)
    assert sum_of_squares == pytest.approx(0 if all_tied else len(reward_pairs))


@given(REWARD_PAIRS)
def test_pairwise_advantage_is_positive_if_the_first_reward_is_higher(reward_pairs):
    is_positive = [advantage > 0 for advantage in compute_pairwise_advantages(reward_pairs)]
    assert is_positive == [first > second for first, second in reward_pairs]
