"""Computes a run's metrics and summary, and sends them to the terminal and to wandb."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from orchestrator.config import Config
from orchestrator.reporting import metrics
from orchestrator.reporting.failures import explain_failures
from orchestrator.reporting.metrics import CycleResult, MetricsRow
from orchestrator.reporting.scores import read_score
from orchestrator.reporting.terminal import Terminal
from orchestrator.reporting.tracking import WandbTracker
from orchestrator.run.progress import Progress
from orchestrator.storage.run_directory import RunDirectory
from skills.cards import Decision
from skills.lifecycle import SkillLifecycle

if TYPE_CHECKING:
    from orchestrator.trainer.learner import Learner


@dataclass(frozen=True)
class RunReporter:
    config: Config
    progress: Progress
    run_directory: RunDirectory
    lifecycle: SkillLifecycle
    learner: Learner | None
    terminal: Terminal
    tracker: WandbTracker
    metric_rows: list[MetricsRow]
    """One row for each recorded cycle, including those before a resume."""

    def compute_metrics(self, result: CycleResult) -> MetricsRow:
        cycle_metrics = metrics.compute_cycle_metrics(
            result, self.lifecycle, self.progress.weight_version, self.config.update.delegation_bonus
        )
        return cycle_metrics | metrics.compute_speed_metrics(result, self.learner)

    def log_cycle_start(self, cycle: int) -> None:
        self.terminal.set_status(f"cycle {cycle} of {self.config.cycles}")

    def log_cycle(self, result: CycleResult, metrics_row: MetricsRow, decisions: Sequence[Decision]) -> None:
        self.tracker.log_metrics(metrics_row)
        if result.heldout_groups:
            self.tracker.log_tables(result.number, self.lifecycle, result.groups)
        self.terminal.log_cycle(metrics_row, decisions)

    def warn_if_no_success(self) -> None:
        """Explain the failures of a pretrained model if none of its trees has succeeded so far."""
        if self.config.model.name and not metrics.has_success(self.metric_rows):
            self.terminal.log_message(explain_failures(self.run_directory.path) or "", "yellow")

    def write_summary(self) -> MetricsRow:
        """Write summary.json, and return its contents."""
        summary = metrics.summarize_run(self.metric_rows, self.lifecycle)
        scores = {"base": read_score(self.run_directory.base_eval_path), "warm_start": None, "final": None}
        if evaluations := metrics.list_scores(self.metric_rows):
            initial_stage = "warm_start" if self.learner and self.config.warm_start.is_enabled else "base"
            scores[initial_stage] = evaluations[0]
            scores["final"] = evaluations[-1]
        summary["scores"] = scores
        if self.config.score_section == "with_skills":
            summary["best"] = metrics.find_best_evaluation(self.metric_rows, "with_skills")
            summary["with_skills"] = _get_last_score_with_skills(self.metric_rows)
        self.run_directory.write_text("summary.json", json.dumps(summary, indent=2) + "\n")
        return summary


def get_summary_score(summary: MetricsRow) -> float | None:
    """Return the last held-out success in `summary`: with skills for a run without weights, and otherwise without."""
    score = summary.get("with_skills")
    success: float | None = score["success"] if score else summary["zero_skill_success"]["last"]
    return success


def _get_last_score_with_skills(metric_rows: Sequence[MetricsRow]) -> MetricsRow | None:
    row = next((row for row in reversed(metric_rows) if "with_skills/success" in row), None)
    return {key: row[f"with_skills/{key}"] for key in ("success", "low", "high")} if row else None
