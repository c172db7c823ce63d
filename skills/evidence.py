"""The statistics of the admission test and the withdrawal test: contrasts, and the e-value that they accumulate.

Each group yields one contrast about each skill that it tests. Δ is the expected success difference between the trees
that are shown the skill and those from which it is hidden. The admission test rejects "Δ ≤ 0", and the withdrawal test
rejects "Δ ≥ skills.margin". Both are anytime-valid, so skills/lifecycle.py evaluates them after every group.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

_BET_FRACTIONS = (0.15, 0.35, 0.65, 0.95)
"""Fractions of the largest bet that keeps the wealth non-negative."""
_RESERVE_HALF_LIFE = 60
"""Half of the capital bets from the first observation. The reserve has halved after this many observations."""
_MAX_WEALTH = 1e100
"""Prevents overflow in a test whose result is never acted on, such as that of a pinned skill."""
_NORMAL_QUANTILE_95 = 1.96


@dataclass(frozen=True)
class Contrast:
    """One group's mean success with and without a skill, over the scored trees that retrieved it."""

    skill_name: str
    launch_cycle: int
    """The cycle in which the group took its snapshot of the library."""
    task_id: str
    shown_success: float
    hidden_success: float
    shown_tree_count: int
    hidden_tree_count: int
    other_skill_names: frozenset[str] = frozenset()
    """The other skills that those trees retrieved."""

    @property
    def success_difference(self) -> float:
        """The paper's z, an unbiased estimate of Δ."""
        return self.shown_success - self.hidden_success

    @property
    def has_success(self) -> bool:
        return self.shown_success > 0 or self.hidden_success > 0


class BettingTest:
    """An anytime-valid test by betting of the null hypothesis E[x] ≤ 0, for observations x ≥ `lower_bound`.

    The e-value is the wealth Π(1 + bet · x), averaged over bet sizes and start times. Under the null hypothesis it is
    a non-negative supermartingale, so by Ville's inequality it ever reaches 1/α with probability at most α. The late
    start times let the test detect a change after many lost bets. Resetting the wealth instead would not be valid.
    """

    def __init__(self, lower_bound: float) -> None:
        self._bets = [fraction / -lower_bound for fraction in _BET_FRACTIONS]
        self._wealth_by_bet = [0.0] * len(_BET_FRACTIONS)
        self._reserve = 1.0
        """The capital whose start time has not come yet."""
        self._observation_count = 0
        self.e_value = 1.0

    def add_observation(self, x: float) -> None:
        """Release part of the reserve, settle every bet on `x`, and update `e_value`."""
        reserve = 0.5 * _RESERVE_HALF_LIFE / (_RESERVE_HALF_LIFE + self._observation_count)
        released = self._reserve - reserve
        self._wealth_by_bet = [
            min((wealth + released) * (1 + bet * x), _MAX_WEALTH)
            for wealth, bet in zip(self._wealth_by_bet, self._bets, strict=True)
        ]
        self._reserve = reserve
        self._observation_count += 1
        self.e_value = compute_e_value(self._wealth_by_bet, reserve)

    def rejects_null(self, alpha: float) -> bool:
        return self.e_value >= compute_e_value_threshold(alpha)


def compute_e_value(wealth_by_bet: Sequence[float], reserve: float) -> float:
    """Return the mixture e-value: the mean wealth over the bet sizes, plus the capital that has not bet yet."""
    return math.fsum(wealth_by_bet) / len(wealth_by_bet) + reserve


def compute_e_value_threshold(alpha: float) -> float:
    """Return the e-value at which a test of level `alpha` rejects its null hypothesis, by Ville's inequality."""
    return 1 / alpha


def create_admission_test() -> BettingTest:
    """Return a test of the null hypothesis Δ ≤ 0. Its observations are success differences, which are at least -1."""
    return BettingTest(lower_bound=-1)


def create_withdrawal_test(margin: float) -> BettingTest:
    """Return a test of the null hypothesis Δ ≥ `margin`. Its observations are `margin` minus a success difference."""
    return BettingTest(lower_bound=margin - 1)


def compute_min_withdrawal_groups(margin: float, alpha: float) -> int:
    """Return how many groups the withdrawal test needs if every success difference is exactly 0."""
    test = create_withdrawal_test(margin)
    group_count = 0
    while not test.rejects_null(alpha):
        test.add_observation(margin)
        group_count += 1
    return group_count


def compute_benefit_interval(contrasts: Sequence[Contrast]) -> dict[str, float]:
    """Return the mean success difference with a normal 95% confidence interval, for reports only.

    The sum of squares is increased by 1, so that a few equal contrasts do not give an interval of zero width.
    """
    differences = [contrast.success_difference for contrast in contrasts]
    mean = compute_mean(differences)
    sum_of_squares = math.fsum((difference - mean) ** 2 for difference in differences)
    half_width = _NORMAL_QUANTILE_95 * math.sqrt(1 + sum_of_squares) / len(differences)
    return {"benefit": mean, "low": max(-1.0, mean - half_width), "high": min(1.0, mean + half_width)}


def compute_mean(values: Sequence[float]) -> float:
    """Return the mean of `values`, or 0 if there are none."""
    return math.fsum(values) / len(values) if values else 0.0
