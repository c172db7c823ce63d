import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.algorithms.advantages import compute_depth_weights, compute_group_advantages, compute_rewards
from orchestrator.types import Arm
from tests.support import make_group, make_node, make_tree


def compute_advantage_values(*trees):
    return [advantage for _, advantage in compute_group_advantages(make_group(*trees), delegation_bonus=0.0)]


def test_delegation_bonus_uses_the_mean_success_of_known_direct_children():
    tree = make_tree(1, make_node(1, (0,)), make_node(0, (0, 0)), make_node(0, (1,)), make_node(None, (2,)))

    assert [reward for _, reward in compute_rewards(tree, delegation_bonus=0.4)] == [1.2, 1, 0, 0]


def test_leave_one_out_baseline_uses_the_other_roots_of_the_same_arm():
    shown_trees = [make_tree(1, make_node(0, (0,))), make_tree(0), make_tree(1)]
    hidden_trees = [make_tree(0, arm=Arm.HIDDEN), make_tree(0, arm=Arm.HIDDEN)]

    assert compute_advantage_values(*shown_trees, *hidden_trees) == [0.5, -0.5, -1, 0.5, 0, 0]


def test_baseline_of_several_candidates_discounts_each_difference_in_the_hidden_skills():
    trees = [make_tree(1), make_tree(1, hidden_skills="a"), make_tree(0, hidden_skills="ab")]

    assert compute_advantage_values(*trees) == pytest.approx([0.2, 0.5, -1])


@given(st.lists(st.tuples(st.floats(0, 1), st.sets(st.sampled_from("abc"))), min_size=1, max_size=7))
def test_baseline_is_independent_of_the_trees_own_reward(other_outcomes):
    other_trees = [make_tree(reward, hidden_skills=names) for reward, names in other_outcomes]

    failure, success = (
        compute_advantage_values(make_tree(reward, hidden_skills="ab"), *other_trees)[0] for reward in (0, 1)
    )

    assert success - failure == pytest.approx(1)


@given(st.just(0.2) | st.floats(0, 1), st.integers(2, 16))
def test_equal_rewards_give_an_advantage_of_exactly_zero(reward, tree_count):
    assert compute_advantage_values(*[make_tree(reward)] * tree_count) == [0] * tree_count


@given(st.lists(st.floats(0, 1), min_size=2, max_size=12))
def test_root_advantages_sum_to_zero(rewards):
    assert sum(compute_advantage_values(*map(make_tree, rewards))) == pytest.approx(0, abs=1e-9)


def test_unknown_tree_is_excluded_from_the_baseline():
    unknown_tree = make_tree(None, outage="sampler: down")

    assert compute_advantage_values(make_tree(1), unknown_tree, make_tree(1)) == [0, 0]


def test_tree_that_is_alone_in_its_arm_has_no_advantage():
    assert compute_advantage_values(make_tree(1), make_tree(1), make_tree(0, arm=Arm.HIDDEN)) == [0, 0]


@given(st.lists(st.integers(0, 5), min_size=1))
def test_depth_weights_give_every_depth_the_same_total_with_a_mean_of_one(depths):
    weights = compute_depth_weights(depths)

    totals = [weight * depths.count(depth) for depth, weight in weights.items()]
    assert totals == pytest.approx([len(depths) / len(weights)] * len(weights))
