"""The formulas of Recursive Agent Optimization (RAO): node rewards, leave-one-out advantages and depth weights.

A node or a tree whose outcome is unknown enters none of them.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean

from orchestrator.types import Group, Node, NodePath, Tree

_BASELINE_WEIGHT_PER_DIFFERENCE = 0.25
"""With 8 trees and 3 skills that have no effect, this keeps an advantage's variance near that in an arm of 4 trees."""


def compute_rewards(tree: Tree, delegation_bonus: float) -> list[tuple[Node, float]]:
    """Return each node with a known outcome and its reward, the root first.

    R(v) = s(v) + λ · mean(s(c) for the direct children c of v) − cost(v), where s is success, λ is `delegation_bonus`
    and cost(v) is the worker cost of the subtree of v, so that delegating does not hide a cost.
    """
    subtree_costs = _sum_subtree_costs(tree)
    known_nodes = [(node, node.success) for node in tree.nodes if node.success is not None]
    child_successes: dict[NodePath, list[float]] = defaultdict(list)
    for node, success in known_nodes:
        if node.path:
            child_successes[node.path[:-1]].append(success)

    rewards = []
    for node, success in known_nodes:
        mean_child_success = fmean(child_successes[node.path] or [0.0])
        rewards.append((node, success + delegation_bonus * mean_child_success - subtree_costs[node.path]))
    return rewards


def compute_leave_one_out_advantage(
    reward: float, other_root_rewards: Sequence[float], weights: Sequence[float]
) -> float:
    """Return A(v) = R(v) − b, where the leave-one-out baseline b is the weighted mean of `other_root_rewards`.

    It is computed as a mean of differences, so that it is exactly zero when all rewards are equal.
    """
    return fmean([reward - other_reward for other_reward in other_root_rewards], weights)


def compute_group_advantages(group: Group, delegation_bonus: float) -> list[tuple[Node, float]]:
    """Return each node with its advantage over the roots of the other trees, weighted by `_compute_baseline_weight`.

    The nodes of a tree without a baseline are omitted.
    """
    known_trees = [tree for tree in group.trees if tree.success is not None]
    tree_rewards = [compute_rewards(tree, delegation_bonus) for tree in known_trees]
    root_rewards = [node_rewards[0][1] for node_rewards in tree_rewards]
    candidate_count = len(group.candidates)
    node_advantages = []
    for index, tree in enumerate(known_trees):
        weights = [_compute_baseline_weight(tree, other_tree, candidate_count) for other_tree in known_trees]
        weights[index] = 0.0
        if any(weights):
            for node, reward in tree_rewards[index]:
                node_advantages.append((node, compute_leave_one_out_advantage(reward, root_rewards, weights)))
    return node_advantages


def _compute_baseline_weight(tree: Tree, other_tree: Tree, candidate_count: int) -> float:
    """Return the weight of `other_tree` in the baseline of `tree`.

    With at most one candidate, only the same arm counts. With several, few trees share a prompt, so every tree counts,
    discounted for each candidate that only one of the two was shown. No weight depends on an outcome, so the policy
    gradient is unbiased.
    """
    if candidate_count <= 1:
        return float(tree.arm is other_tree.arm)
    return _BASELINE_WEIGHT_PER_DIFFERENCE ** len(tree.hidden_skills ^ other_tree.hidden_skills)


def has_advantage_variance(node_advantages: Iterable[tuple[Node, float]]) -> bool:
    """Return whether `node_advantages` holds at least two distinct values.

    Child nodes count, so a group whose roots all failed can still produce a gradient.
    """
    return len({advantage for _, advantage in node_advantages}) > 1


def compute_depth_weights(depths: Sequence[int]) -> dict[int, float]:
    """Return w_d = N / (K · N_d) for each depth d, where N_d of the N nodes have depth d and there are K depths.

    Every depth then has the same total weight, however many nodes it has.
    """
    node_counts = Counter(depths)
    return {depth: len(depths) / (len(node_counts) * count) for depth, count in node_counts.items()}


def _sum_subtree_costs(tree: Tree) -> defaultdict[NodePath, float]:
    subtree_costs: defaultdict[NodePath, float] = defaultdict(float)
    for node in tree.nodes:
        if node.cost:
            for depth in range(node.depth + 1):
                subtree_costs[node.path[:depth]] += node.cost
    return subtree_costs
