"""Learnability scores, which estimate a task's learning signal from the outcomes of one group."""

import math
from collections.abc import Sequence
from statistics import fmean, pvariance

CHILD_WEIGHT = 0.5
INITIAL_SUCCESS_PRIOR = 0.5
_CONSTANT_OUTCOME_SCORE = -0.2
_SUCCESS_PRIOR_DECAY = 0.9
_PRIOR_TREE_COUNT = 2


def compute_normalized_variance(successes: Sequence[float]) -> float:
    """Return the variance of `successes`, scaled to [0, 1]. For binary outcomes with mean q it is 4q(1 − q)."""
    return 4 * pvariance(successes) if len(successes) > 1 else 0.0


def compute_variance_learnability(root_successes: Sequence[float], child_successes: Sequence[float]) -> float:
    """Return the default learnability, in [0, 1], from the nodes of both arms.

    Variance within an arm drives the policy gradient, and variance between the arms drives context distillation.
    Child nodes whose outcomes differ produce a gradient even if all roots have the same outcome.
    """
    root_variance = compute_normalized_variance(root_successes)
    child_variance = compute_normalized_variance(child_successes)
    return max(root_variance, CHILD_WEIGHT * child_variance)


def compute_recursive_learnability(
    hidden_successes: Sequence[float], shown_successes: Sequence[float], prior: float, cost: float = 1.0
) -> float:
    """Return the R²Orch paper's learnability ℓ. `prior` is p₀, and `cost` is the task's tokens over the mean task's."""
    all_successes = [*hidden_successes, *shown_successes]
    if len(set(all_successes)) == 1:
        return _CONSTANT_OUTCOME_SCORE
    if not (hidden_successes and shown_successes):
        return _compute_smoothed_learnability(all_successes, prior, cost)
    if any(hidden_successes):
        return _compute_smoothed_learnability(hidden_successes, prior, cost)
    return _compute_smoothed_learnability(shown_successes, prior, cost) / 2


def update_success_prior(prior: float, hidden_successes: Sequence[float]) -> float:
    """Return the next p₀: the exponential moving average of a scope's success without the candidate skill."""
    return _SUCCESS_PRIOR_DECAY * prior + (1 - _SUCCESS_PRIOR_DECAY) * fmean(hidden_successes)


def _compute_smoothed_learnability(successes: Sequence[float], prior: float, cost: float) -> float:
    """Return 4q(1 − q) / √cost, where q is the success rate smoothed toward `prior`."""
    q = (sum(successes) + _PRIOR_TREE_COUNT * prior) / (len(successes) + _PRIOR_TREE_COUNT)
    return 4 * q * (1 - q) / math.sqrt(cost)
