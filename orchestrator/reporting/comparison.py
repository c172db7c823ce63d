"""Compares the learning curves of runs, for `r2orch compare`.

Runs that differ only in their seed belong to one setting, and confidence intervals are computed over seeds.
"""

import math
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median
from typing import Any

import numpy as np

from orchestrator.errors import UsageError
from orchestrator.reporting.intervals import compute_t_interval
from orchestrator.reporting.tables import print_table
from orchestrator.storage.run_directory import RunDirectory, count_rollouts
from orchestrator.storage.saved_config import read_settings

_LEGEND_LINE_CHARS = 80


@dataclass(frozen=True)
class EvaluationPoint:
    """The zero-skill success of one evaluation, with the cumulative training cost before it."""

    rollouts: int
    tokens: int
    seconds: float
    success: float


type Curve = Sequence[EvaluationPoint]


@dataclass(frozen=True)
class _EvaluatedRun:
    label: str
    settings: Mapping[str, Any]
    """The settings that identify the run, except for its seed."""
    curve: Curve


def build_curve(metric_rows: Sequence[Mapping[str, Any]]) -> Curve:
    """Return a point for each evaluation in `metric_rows`. The time of evaluations is not counted as a cost."""
    curve = []
    rollouts = 0
    tokens = 0
    seconds = 0.0
    for row in metric_rows:
        rollouts += count_rollouts(row)
        tokens += row.get("train/sampled_tokens", 0)
        seconds += sum(value for key, value in row.items() if key.startswith("seconds/") and "evaluation" not in key)
        if "zero_skill/success" in row:
            curve.append(EvaluationPoint(rollouts, tokens, seconds, row["zero_skill/success"]))
    return curve


def find_first_reaching(curve: Curve, target_success: float) -> EvaluationPoint | None:
    return next((point for point in curve if point.success >= target_success), None)


def read_curves(directories: Sequence[Path]) -> dict[str, list[Curve]]:
    """Return the curves of all runs under `directories`, by the name of their setting.

    A name consists of the run's label and of each `key=value` that varies among the runs with that label.
    """
    runs = list(_read_evaluated_runs(directories))
    if not runs:
        raise UsageError(f"there is no evaluated run in {', '.join(map(str, directories))}")
    curves_by_setting: dict[str, list[Curve]] = {}
    for run in runs:
        same_label_settings = [other.settings for other in runs if other.label == run.label]
        varied_settings = [
            f"{key}={value}"
            for key, value in run.settings.items()
            if any(settings.get(key) != value for settings in same_label_settings)
        ]
        curves_by_setting.setdefault(" ".join([run.label, *varied_settings]), []).append(run.curve)
    return dict(sorted(curves_by_setting.items()))


def _read_evaluated_runs(directories: Sequence[Path]) -> Iterator[_EvaluatedRun]:
    run_paths = {file.parent.resolve() for directory in directories for file in directory.rglob("run.json")}
    for run_path in sorted(run_paths):
        run_directory = RunDirectory(run_path)
        identity = run_directory.read_identity()
        curve = build_curve(run_directory.read_metrics())
        if identity and curve:
            settings = {key: value for key, value in identity["settings"].items() if key != "seed"}
            yield _EvaluatedRun(read_settings(run_path)["label"], settings, curve)


def build_comparison_rows(
    curves_by_setting: Mapping[str, Sequence[Curve]], target_success: float
) -> list[dict[str, Any]]:
    """Return a row for each setting, with the keys that `--json` prints.

    Success is compared at the largest rollout count that every run has reached. Each cost of reaching `target_success`
    is a median over all of the setting's runs, and is None unless more than half of them reach it.
    """
    common_rollouts = min(curve[-1].rollouts for curves in curves_by_setting.values() for curve in curves)
    rows = []
    for setting, curves in curves_by_setting.items():
        successes = [_interpolate_success(curve, [common_rollouts])[0] for curve in curves]
        low, high = compute_t_interval(successes)
        first_points = [find_first_reaching(curve, target_success) for curve in curves]
        reached_points = [point for point in first_points if point is not None]
        rows.append(
            {
                "setting": setting,
                "runs": len(curves),
                "at_rollouts": common_rollouts,
                "success": fmean(successes),
                "low": low,
                "high": high,
                "reached": len(reached_points),
                "rollouts": _compute_median_cost([point.rollouts for point in reached_points], len(curves)),
                "tokens": _compute_median_cost([point.tokens for point in reached_points], len(curves)),
                "seconds": _compute_median_cost([point.seconds for point in reached_points], len(curves)),
            }
        )
    return rows


def _interpolate_success(curve: Curve, rollout_counts: Sequence[int]) -> list[float]:
    """Return the success at each of `rollout_counts`, interpolated linearly between evaluations."""
    successes = np.interp(rollout_counts, [point.rollouts for point in curve], [point.success for point in curve])
    return list(map(float, successes))


def _compute_median_cost(costs: Sequence[float], run_count: int) -> float | None:
    """Return the median over `run_count` runs, or None if it is infinite. A run without a cost has an infinite one."""
    median_cost = median([*costs, *[math.inf] * (run_count - len(costs))])
    return median_cost if math.isfinite(median_cost) else None


def print_comparison(rows: Iterable[Mapping[str, Any]], target_success: float) -> None:
    print_table([_format_comparison_row(row, target_success) for row in rows])


def _format_comparison_row(row: Mapping[str, Any], target_success: float) -> dict[str, str]:
    cells = {
        "setting": row["setting"],
        f"success at {row['at_rollouts']:,}": f"{row['success']:.2f}",
        "95% interval": "one run" if row["low"] is None else f"{row['low']:.2f} to {row['high']:.2f}",
        f"reach {target_success:g}": f"{row['reached']} of {row['runs']}",
    }
    for cost_key in ("rollouts", "tokens", "seconds"):
        cells[cost_key] = "-" if row[cost_key] is None else f"{row[cost_key]:,.0f}"
    return cells


def plot_curves(curves_by_setting: Mapping[str, Sequence[Curve]], output_path: Path) -> None:
    """Plot each setting's mean success against its rollouts, with a 95% band if it has several runs."""
    from matplotlib.figure import Figure

    labels = {
        setting: textwrap.fill(f"{setting} (n = {len(curves)})", _LEGEND_LINE_CHARS)
        for setting, curves in curves_by_setting.items()
    }
    legend_line_count = sum(label.count("\n") + 1 for label in labels.values())
    figure = Figure(figsize=(7, 4 + 0.2 * legend_line_count), layout="constrained")
    axes = figure.add_subplot(xlabel="training rollouts", ylabel="zero-skill success", ylim=(-0.02, 1.02))
    for setting, curves in curves_by_setting.items():
        rollout_counts = _list_common_rollout_counts(curves)
        successes_by_run = [_interpolate_success(curve, rollout_counts) for curve in curves]
        successes_by_count = list(zip(*successes_by_run, strict=True))
        label = labels[setting].replace("$", r"\$")  # matplotlib would parse text between dollar signs as math.
        (line,) = axes.plot(rollout_counts, list(map(fmean, successes_by_count)), label=label)
        if len(curves) > 1:
            lows, highs = zip(*map(compute_t_interval, successes_by_count), strict=True)
            axes.fill_between(rollout_counts, lows, highs, color=line.get_color(), alpha=0.15, linewidth=0)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside lower left")
    try:
        figure.savefig(output_path, dpi=150)
    except ValueError as error:
        raise UsageError(f"--plot: {error}") from error


def _list_common_rollout_counts(curves: Sequence[Curve]) -> list[int]:
    """Return the rollout counts at which any of `curves` was evaluated, up to the end of the shortest curve."""
    max_rollouts = min(curve[-1].rollouts for curve in curves)
    return sorted({point.rollouts for curve in curves for point in curve if point.rollouts <= max_rollouts})
