"""The R²Orch paper's admission and withdrawal test (`skills.test=bootstrap`): a Bayesian bootstrap of recent contrasts.

Δ is a skill's mean success difference. The test is evaluated after every group with no correction for repeated
testing, so its error rate is not controlled. The default, e-value test is in skills/evidence.py.
"""

import functools
import random
from collections.abc import Sequence

import numpy as np

from skills.evidence import Contrast

_POSTERIOR_SAMPLE_COUNT = 2000
_WINDOW_CYCLES = 30
_MIN_GROUPS = 12
_NEGLIGIBLE_BENEFIT = 0.02
_ADMISSION_QUANTILE = 0.05


def get_window_differences(contrasts: Sequence[Contrast], cycle: int) -> list[float]:
    """Return the success differences of the last `_WINDOW_CYCLES` cycles. `contrasts` must be in launch order."""
    start = len(contrasts)
    while start and contrasts[start - 1].launch_cycle > cycle - _WINDOW_CYCLES:
        start -= 1
    return [contrast.success_difference for contrast in contrasts[start:]]


def passes_admission_test(differences: Sequence[float]) -> bool:
    """Return whether the 5% posterior quantile of Δ is above 0."""
    if len(differences) < _MIN_GROUPS:
        return False
    non_positive_count = int(np.count_nonzero(_sample_posterior(differences) <= 0))
    return non_positive_count < _ADMISSION_QUANTILE * _POSTERIOR_SAMPLE_COUNT


def passes_withdrawal_test(differences: Sequence[float]) -> bool:
    """Return whether the posterior expectation E[max(Δ, 0)] is at most `_NEGLIGIBLE_BENEFIT`."""
    if len(differences) < _MIN_GROUPS:
        return False
    return bool(_sample_posterior(differences).clip(min=0).mean() <= _NEGLIGIBLE_BENEFIT)


def draw_thompson_sample(differences: Sequence[float], rng: random.Random) -> float:
    """Return one posterior sample of Δ. Without evidence, the sample is uniform on [-1, 1]."""
    if not differences:
        return rng.uniform(-1, 1)
    return float(_sample_posterior(differences)[rng.randrange(_POSTERIOR_SAMPLE_COUNT)])


def _sample_posterior(differences: Sequence[float]) -> np.ndarray:
    return _get_dirichlet_weights(len(differences)) @ np.array(differences, dtype=np.float32)


@functools.lru_cache(128)
def _get_dirichlet_weights(group_count: int) -> np.ndarray:
    """Return bootstrap weights seeded by `group_count`, so that a decision depends only on the evidence."""
    rng = np.random.default_rng(group_count)
    return rng.dirichlet(np.ones(group_count), _POSTERIOR_SAMPLE_COUNT).astype(np.float32)
