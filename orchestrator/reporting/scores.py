"""Aggregates the results of an evaluation into a table of scores.

Success is averaged within each task first, so a task is one sample of the confidence interval whatever its tree count.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from orchestrator.reporting.intervals import compute_wilson_interval
from orchestrator.reporting.tables import print_table
from orchestrator.runtime.files import read_jsonl

ALL = "all"
"""The family or the level of a row of totals."""
_COST_FORMATS = {"steps": ",.1f", "depth": ",.1f", "tokens": ",.1f", "seconds": ",.2f"}

type Result = Mapping[str, Any]
"""A line of `results.jsonl`, which describes one tree."""


class _Scope(NamedTuple):
    """The results that one row covers. A `family` or a `level` of None stands for all of them."""

    agent: str
    skills: str
    is_trained_on: bool
    family: str | None
    level: str | None


def build_score_rows(results: Sequence[Result], trained_levels: Mapping[str, Sequence[str]]) -> list[dict[str, Any]]:
    """Return a row for each level, a total for each family with several levels, and a total over several families.

    `trained_levels` maps each family that the agent was trained on to its levels, where an empty list means all levels.
    The keys of a row are those of `scores.json`.
    """
    results_by_scope: dict[_Scope, list[Result]] = defaultdict(list)
    for result in results:
        family = result["family"]
        level = result["level"]
        is_trained_on = family in trained_levels and (not trained_levels[family] or level in trained_levels[family])
        for scope_family, scope_level in ((family, level), (family, None), (None, None)):
            scope = _Scope(result["agent"], result["skills"], is_trained_on, scope_family, scope_level)
            results_by_scope[scope].append(result)
    return [
        {
            "agent": scope.agent,
            "skills": scope.skills,
            "trained_on": scope.is_trained_on,
            "family": scope.family or ALL,
            "level": scope.level or ALL,
            **_summarize_results(results_by_scope[scope]),
        }
        for scope in sorted(results_by_scope, key=_get_sort_key)
        if not _is_redundant_total(scope, results_by_scope[scope])
    ]


def _get_sort_key(scope: _Scope) -> tuple[Any, ...]:
    """Order totals after their parts, and levels by length first, so that level 10 follows level 9."""
    level = scope.level or ""
    return (
        (scope.agent, scope.skills, not scope.is_trained_on),
        (scope.family is None, scope.family or ""),
        (scope.level is None, len(level), level),
    )


def _is_redundant_total(scope: _Scope, results: Sequence[Result]) -> bool:
    """Return whether `scope` is a total over a single level or a single family."""
    if scope.level is not None:
        return False
    summed_column = "level" if scope.family else "family"
    return len({result[summed_column] for result in results}) == 1


def _summarize_results(results: Sequence[Result]) -> dict[str, Any]:
    """Return the success and its interval, the mean costs, and the mean of each measure that all known results have."""
    known_results = [result for result in results if result["success"] is not None]
    successes_by_task = defaultdict(list)
    for result in known_results:
        successes_by_task[result["task"]].append(result["success"])
    task_means = [fmean(successes) for successes in successes_by_task.values()]
    low, high = compute_wilson_interval(task_means)
    summary = {
        "tasks": len(task_means),
        "unknown": len(results) - len(known_results),
        "success": fmean(task_means) if task_means else None,
        "low": low,
        "high": high,
    }
    if not known_results:
        return summary | dict.fromkeys(_COST_FORMATS)
    for cost_key in _COST_FORMATS:
        summary[cost_key] = fmean(result[cost_key] for result in known_results)
    for measure in results[0]["measures"]:
        if all(measure in result["measures"] for result in known_results):
            summary[measure] = fmean(result["measures"][measure] for result in known_results)
    return summary


def read_score(directory: Path) -> dict[str, Any] | None:
    """Return the overall success, interval and task count of an evaluation that has a single condition."""
    results = read_jsonl(directory / "results.jsonl")
    if not results:
        return None
    summary = _summarize_results(results)
    return {key: summary[key] for key in ("success", "low", "high", "tasks")}


def format_score(score: Mapping[str, Any]) -> str:
    return f"{score['success']:.2f} ({score['low']:.2f} to {score['high']:.2f})"


def print_scores(rows: Sequence[Mapping[str, Any]]) -> None:
    print_table([_format_score_row(row) for row in rows])


def _format_score_row(row: Mapping[str, Any]) -> dict[str, Any]:
    is_scored = row["success"] is not None
    cells = {key: row[key] for key in ("agent", "skills", "family", "level")}
    cells["trained on"] = "yes" if row["trained_on"] else "no"
    cells["tasks"] = f"{row['tasks']} ({row['unknown']} unknown)" if row["unknown"] else str(row["tasks"])
    cells["success"] = format_score(row) if is_scored else "unknown"
    keys = list(row)
    measures = keys[keys.index("seconds") + 1 :]  # A family's measures follow the last cost.
    cells |= {measure: f"{row[measure]:.2f}" for measure in measures}
    if is_scored:
        cells |= {cost_key: format(row[cost_key], spec) for cost_key, spec in _COST_FORMATS.items()}
    return cells
