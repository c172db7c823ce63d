"""95% confidence intervals for success rates. Every bound is clipped to [0, 1]."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev

_Z_95 = 1.96

type Interval = tuple[float, float] | tuple[None, None]


def compute_wilson_interval(scores: Sequence[float]) -> Interval:
    """Return the Wilson score interval of the mean of independent `scores` in [0, 1], or two Nones without scores.

    The interval is conservative for scores with partial credit.
    """
    if not scores:
        return None, None
    mean = fmean(scores)
    correction = _Z_95**2 / len(scores)
    center = mean + correction / 2
    half_width = math.sqrt(correction * mean * (1 - mean) + correction**2 / 4)
    return max(0.0, (center - half_width) / (1 + correction)), min(1.0, (center + half_width) / (1 + correction))


def compute_t_interval(scores: Sequence[float]) -> Interval:
    """Return Student's t interval of the mean of `scores`, or two Nones for fewer than two scores."""
    from scipy.stats import t

    if len(scores) < 2:
        return None, None
    mean = fmean(scores)
    half_width = float(t.ppf(0.975, len(scores) - 1)) * stdev(scores) / math.sqrt(len(scores))
    return max(0.0, mean - half_width), min(1.0, mean + half_width)
