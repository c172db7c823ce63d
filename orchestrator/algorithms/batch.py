"""Converts groups to training samples for RAO's policy gradient and for context distillation.

The node counts behind the depth weights and the number of action tokens are taken over the entire batch, so the loss
does not depend on how the trainer splits it. `benefits` maps each skill that may be distilled to its benefit h.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from orchestrator.algorithms.advantages import compute_depth_weights, compute_group_advantages, has_advantage_variance
from orchestrator.algorithms.context_distillation import (
    build_context_distillation_sample,
    compute_context_distillation_weight,
)
from orchestrator.config import UpdateConfig
from orchestrator.trainer.samples import TrainingSample
from orchestrator.types import Group, Node

_KL_PROBE_NODES = 8
"""How many nodes get a zero-weight sample that measures `update/sampler_kl`, if a batch has no on-policy sample."""


def has_learning_signal(group: Group, benefits: Mapping[str, float], config: UpdateConfig) -> bool:
    """Return whether `group` contributes to the policy gradient or to context distillation.

    This is the filter of dynamic sampling: the loop samples a replacement for each group that fails it.
    """
    if _assign_credit(group, config):
        return True
    return any(
        compute_context_distillation_weight(node, benefits, config.internalisation)
        for tree in group.trees
        for node in tree.nodes
    )


def build_batch(groups: Sequence[Group], benefits: Mapping[str, float], config: UpdateConfig) -> list[TrainingSample]:
    """Return the samples of one update.

    A target's weight is its node's advantage or distillation weight, times the node's depth weight, divided by the
    number of action tokens in the batch.
    """
    advantages = {id(node): advantage for group in groups for node, advantage in _assign_credit(group, config)}
    trees = [tree for group in groups for tree in group.trees]
    known_nodes = [node for tree in trees for node in tree.nodes if node.success is not None and node.steps]
    distillation_weights = {
        id(node): compute_context_distillation_weight(node, benefits, config.internalisation) for node in known_nodes
    }
    trained_nodes = [node for node in known_nodes if id(node) in advantages or distillation_weights[id(node)]]

    depth_weights = compute_depth_weights([node.depth for node in trained_nodes])
    action_token_count = sum(len(step.logprobs) for node in trained_nodes for step in node.steps)
    samples = []
    for node in trained_nodes:
        scale = depth_weights[node.depth] / action_token_count
        step_weights = _compute_step_weights(node, scale * advantages.get(id(node), 0.0))
        if any(step_weights):
            samples.append(build_on_policy_sample(node, step_weights))
        distillation_weight = scale * distillation_weights[id(node)]
        if distillation_weight and (sample := build_context_distillation_sample(node, distillation_weight)):
            samples.append(sample)
    if all(sample.inference_logprobs is None for sample in samples):
        samples += [build_on_policy_sample(node, [0.0] * len(node.steps)) for node in known_nodes[:_KL_PROBE_NODES]]
    return samples


def build_on_policy_sample(node: Node, step_weights: Sequence[float]) -> TrainingSample:
    """Return a sample whose targets are the tokens that `node` sampled, each with the weight of its step."""
    return TrainingSample(
        tokens=np.array(node.tokens),
        targets=np.concatenate([np.arange(step.start, step.end) for step in node.steps]),
        weights=np.repeat(np.array(step_weights, np.float32), [len(step.logprobs) for step in node.steps]),
        inference_logprobs=np.concatenate([step.logprobs for step in node.steps], dtype=np.float32),
    )


def select_rehearsal_samples(samples: Sequence[TrainingSample], config: UpdateConfig) -> list[TrainingSample]:
    """Return the samples for the `update.rehearsals` extra steps.

    These are the samples with an SFT loss, which does not depend on the weights that sampled them.
    """
    sft_samples = [sample for sample in samples if sample.inference_logprobs is None or config.credit == "successes"]
    return [replace(sample, inference_logprobs=None) for sample in sft_samples if sample.weights.any()]


def _assign_credit(group: Group, config: UpdateConfig) -> list[tuple[Node, float]]:
    """Return each node with its advantage under `update.credit`, or an empty list if `group` gives no gradient."""
    if config.credit == "successes":
        return [(node, 1.0) for tree in group.trees for node in tree.nodes if node.success == 1]
    if config.credit == "none":
        return []
    node_advantages = compute_group_advantages(group, config.delegation_bonus)
    return node_advantages if has_advantage_variance(node_advantages) else []


def _compute_step_weights(node: Node, weight: float) -> list[float]:
    """Return `weight` for each step of `node`. A step whose cell raised is never given a positive weight."""
    return [min(weight, 0.0) if step.raised else weight for step in node.steps]
