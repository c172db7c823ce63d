"""The contrasts that the curriculum extracts from training groups."""

from dataclasses import replace

from orchestrator.curriculum.contrasts import compute_contrasts
from skills.evidence import Contrast
from tests.support import make_group, make_tree

SHOWN_TREES = [make_tree(1, retrieved_skills=["a", "b"]), make_tree(0)]


def test_contrast_covers_only_the_scored_trees_that_retrieved_the_candidate():
    hidden_trees = [
        make_tree(0, hidden_skills="a", retrieved_skills=["a"]),
        make_tree(1, hidden_skills="a", retrieved_skills=["a"]),
        make_tree(None, hidden_skills="a", retrieved_skills=["a"], outage="task: x"),
    ]
    group = replace(make_group(*SHOWN_TREES, *hidden_trees, candidate="a"), launch_cycle=3)
    assert list(compute_contrasts([group])) == [Contrast("a", 3, "task", 1, 0.5, 1, 2, frozenset({"b"}))]


def test_group_with_one_arm_has_no_contrast():
    assert list(compute_contrasts([make_group(*SHOWN_TREES, candidate="a")])) == []


def get_differences(hidden_sets, get_success):
    """Return each skill's contrast in a group with one tree for each of `hidden_sets`."""
    trees = [make_tree(get_success(set(names)), retrieved_skills="abc", hidden_skills=names) for names in hidden_sets]
    return {contrast.skill_name: contrast.success_difference for contrast in compute_contrasts([make_group(*trees)])}


def test_shared_control_measures_each_complementary_skill_at_its_full_effect():
    differences = get_differences(["", "a", "b", "c"] * 2, lambda hidden: float(hidden.isdisjoint("ab")))
    assert differences == {"a": 1, "b": 1, "c": 0}


def test_factorial_contrast_averages_over_the_other_skills():
    hidden_sets = ["", "a", "b", "c", "ab", "ac", "bc", "abc"]
    assert get_differences(hidden_sets, lambda hidden: float(hidden.isdisjoint("ab"))) == {"a": 0.5, "b": 0.5, "c": 0}


def test_unknown_tree_does_not_attribute_one_skills_effect_to_another():
    differences = get_differences(["", "a", "b", "ab"], lambda hidden: None if hidden == {"b"} else 1 - ("a" in hidden))
    assert differences == {"a": 1, "b": 0}
