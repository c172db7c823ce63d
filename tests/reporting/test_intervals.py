import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

from orchestrator.reporting.intervals import compute_wilson_interval


@given(st.integers(0, 50), st.integers(1, 50))
def test_wilson_interval_matches_scipy(success_count, failure_count):
    expected = binomtest(success_count, success_count + failure_count).proportion_ci(method="wilson")
    assert compute_wilson_interval([1] * success_count + [0] * failure_count) == pytest.approx(expected, abs=1e-4)
