"""The table of `r2orch compare`."""

import pytest

from orchestrator.reporting.comparison import EvaluationPoint, build_comparison_rows


def make_curve(*successes, rollouts_per_evaluation=100):
    return [
        EvaluationPoint(rollouts=index * rollouts_per_evaluation, tokens=index, seconds=index, success=success)
        for index, success in enumerate(successes)
    ]


@pytest.fixture(scope="module")
def rows_by_setting():
    curves_by_setting = {
        "short": [make_curve(0, 0.4), make_curve(0, 0.5), make_curve(0, 0.9)],
        "long": [make_curve(0, 0.8, 1, rollouts_per_evaluation=200)],
    }
    return {row["setting"]: row for row in build_comparison_rows(curves_by_setting, target_success=0.8)}


def test_success_is_interpolated_at_the_rollout_count_of_the_shortest_run(rows_by_setting):
    assert rows_by_setting["short"]["at_rollouts"] == 100
    assert rows_by_setting["short"]["success"] == pytest.approx(0.6)
    assert rows_by_setting["long"]["success"] == pytest.approx(0.4)


def test_interval_over_seeds_is_clipped_to_the_unit_range(rows_by_setting):
    assert (rows_by_setting["short"]["low"], rows_by_setting["short"]["high"]) == (0, 1)


def test_single_run_has_no_interval(rows_by_setting):
    assert rows_by_setting["long"]["low"] is None


def test_cost_is_undefined_when_most_runs_miss_the_target(rows_by_setting):
    assert rows_by_setting["short"]["reached"] == 1
    assert rows_by_setting["short"]["rollouts"] is None


def test_cost_is_that_of_the_first_evaluation_at_the_target(rows_by_setting):
    assert rows_by_setting["long"]["rollouts"] == 200
