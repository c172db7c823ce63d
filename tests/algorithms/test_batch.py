import pytest

from orchestrator.algorithms.batch import build_batch, has_learning_signal
from orchestrator.config import UpdateConfig
from orchestrator.types import Arm
from tests.support import make_group, make_node, make_tree

CONFIG = UpdateConfig()


def test_dynamic_sampling_rejects_a_group_with_one_known_tree():
    group = make_group(make_tree(1), make_tree(None, outage="sampler: down"))

    assert not has_learning_signal(group, {}, CONFIG)


def test_dynamic_sampling_keeps_a_group_in_which_only_a_child_succeeded():
    assert has_learning_signal(make_group(make_tree(0, make_node(1, (0,))), make_tree(0)), {}, CONFIG)


def test_dynamic_sampling_rejects_a_group_in_which_every_node_failed():
    assert not has_learning_signal(make_group(make_tree(0, make_node(0, (0,))), make_tree(0)), {}, CONFIG)


def test_token_weight_is_depth_weight_times_advantage_over_action_token_count():
    mixed_group = make_group(make_tree(1, make_node(1, (0,))), make_tree(0))
    constant_reward_group = make_group(make_tree(1), make_tree(1))
    action_token_count = 9

    samples = build_batch([mixed_group, constant_reward_group], {}, CONFIG)

    expected_weights = [pytest.approx([weight] * 3) for weight in (0.75, 1.5, -0.75)]
    assert [list(sample.weights * action_token_count) for sample in samples] == expected_weights


def test_step_that_raised_keeps_a_negative_advantage_and_loses_a_positive_one():
    trees = [make_tree(make_node(success, raised=(True, False))) for success in (1, 0)]
    action_token_count = 12

    successful, failed = build_batch([make_group(*trees)], {}, CONFIG)

    assert list(successful.weights * action_token_count) == pytest.approx([0, 0, 0, 1, 1, 1])
    assert list(failed.weights * action_token_count) == pytest.approx([-1] * 6)


def build_distillation_samples(node, benefits, beta=1.0):
    group = make_group(make_tree(node), make_tree(0, arm=Arm.HIDDEN), candidate="a-skill")
    samples = build_batch([group], benefits, UpdateConfig(internalisation=beta))
    return [sample for sample in samples if sample.inference_logprobs is None]


def test_context_distillation_trains_successful_cells_without_the_skills():
    node = make_node(1, skills=("a-skill",), raised=(False, True, False))

    (sample,) = build_distillation_samples(node, {"a-skill": 0.5}, beta=2.0)

    assert list(sample.tokens) == [10, 11, *range(14, 27)]
    assert list(sample.tokens[sample.targets]) == [17, 18, 25, 26]
    assert list(sample.weights) == pytest.approx([2.0 * 0.5 / 9] * 4)


@pytest.mark.parametrize(
    "node",
    [
        pytest.param(make_node(0, skills=("a-skill",)), id="failed"),
        pytest.param(make_node(1), id="read no skill"),
        pytest.param(make_node(1, skills=("a-skill", "on-trial")), id="read a skill on trial"),
        pytest.param(make_node(1, skills=("a-skill",), reply="By A-Skill"), id="names the skill"),
    ],
)
def test_context_distillation_skips_ineligible_nodes(node):
    assert not build_distillation_samples(node, {"a-skill": 1.0})
