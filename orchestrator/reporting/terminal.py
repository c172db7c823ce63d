"""Prints the progress of a run: a status line, a line per cycle and per skill decision, and a final summary."""

import contextlib
import shlex
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from orchestrator.config import Config, SourceConfig
from orchestrator.reporting.failures import explain_failures
from orchestrator.reporting.scores import format_score
from orchestrator.runtime.terminal_text import sanitize_text
from orchestrator.tasks.pool import TaskPool
from skills.cards import Decision, State
from skills.evidence import compute_min_withdrawal_groups
from skills.library import Commit
from skills.lifecycle import SkillLifecycle

_TYPICAL_DECISION_FACTOR = 2
"""A decision about a skill typically takes this multiple of the minimum number of groups for a withdrawal."""
_STATE_STYLES = {State.TRIAL: "yellow", State.ACTIVE: "cyan", State.WITHDRAWN: "green", State.REJECTED: "red"}
_STAGE_LABELS = {"base": "base model", "warm_start": "warm start", "final": "final"}
_DETAIL_INDENT = " " * len("cycle 000  ")


class Terminal:
    """The console output of one job.

    A job with a `label` shares the screen with other jobs, so it prefixes its lines and draws no status line.
    """

    def __init__(self, stderr: bool = False, label: str = "") -> None:
        self._label = label
        # Markup is disabled because messages contain text from models, such as cards.
        self._console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=stderr)
        self._has_status_line = self._console.is_terminal and not label
        self._progress = Progress(
            SpinnerColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.description}", markup=False),
            console=self._console,
            transient=True,
            refresh_per_second=4,
            disable=not self._has_status_line,
        )
        self._status_task_id = self._progress.add_task("starting")
        self._start_time = time.monotonic()

    @contextlib.contextmanager
    def live_display(self) -> Iterator[Terminal]:
        """Draw the status line inside the block."""
        with self._progress:
            yield self

    def log_message(self, text: str, style: str | None = None) -> None:
        if self._label:
            text = self._label + text.strip("\n")
        self._console.print(text, style=style)

    def set_status(self, text: str) -> None:
        """Show `text` in the status line. It is not written to a log file."""
        self._progress.update(self._status_task_id, description=text)

    def report_progress(self, text: str) -> None:
        """Show `text` in the status line, or log it if there is none, for long phases that print nothing else."""
        if self._has_status_line:
            self.set_status(text)
        else:
            self.log_message(text)

    def log_run_start(self, run_dir: Path, sandbox_name: str, pool: TaskPool, commit: Commit | None) -> None:
        headline = f"Resuming {run_dir} after cycle {commit.cycle}." if commit else f"Starting {run_dir}."
        self.log_message(headline, "bold")
        train_count = "Unlimited" if pool.size >= SourceConfig.generated else pool.size
        self.log_message(
            f"{train_count} training tasks and {len(pool.heldout)} held out. Cells are confined by {sandbox_name}."
        )

    def warn_if_run_too_short(self, lifecycle: SkillLifecycle, config: Config, commit: Commit | None) -> None:
        """Warn if the remaining groups are too few for the betting test to decide the skills in use."""
        skills_in_use = lifecycle.get_skills_in_state(State.TRIAL, State.ACTIVE)
        undecided_count = sum(not skill.decision.held for skill in skills_in_use)
        remaining_cycles = config.cycles - (commit.cycle if commit else 0)
        max_groups = (config.rollouts or sys.maxsize) // config.rollout.trees
        remaining_groups = min(remaining_cycles * config.rollout.groups, max_groups)
        min_groups_per_skill = compute_min_withdrawal_groups(config.skills.margin, config.skills.alpha)
        groups_per_skill = _TYPICAL_DECISION_FACTOR * min_groups_per_skill
        if config.skills.test == "betting" and 0 < remaining_groups < undecided_count * groups_per_skill:
            self.log_message(
                f"This run is too short for its library. Deciding a skill takes about {groups_per_skill} groups, so "
                f"the remaining {remaining_groups} groups can decide about {remaining_groups // groups_per_skill} of "
                f"{undecided_count} skills. Raise cycles or skills.margin.",
                "yellow",
            )

    def log_cycle(self, row: Mapping[str, Any], decisions: Sequence[Decision]) -> None:
        """Log a cycle's training metrics, its skill decisions and its evaluation."""
        training_fields = _format_training_fields(row) if "train/trees" in row else []
        self.log_message("  ".join([f"cycle {row['cycle']:>3}", *training_fields]))
        for decision in decisions:
            self.log_message(_DETAIL_INDENT + _format_decision(decision), _STATE_STYLES[decision.state])
        if "zero_skill/success" in row:
            self.log_message(_DETAIL_INDENT + _format_evaluation(row), "bold")

    def log_run_summary(self, summary: Mapping[str, Any], run_dir: Path, config: Config, is_idle: bool) -> None:
        """Log `summary`, which has the keys of `summary.json`. `is_idle` says that `rollout.max_idle` ended the run."""
        elapsed = timedelta(seconds=round(time.monotonic() - self._start_time))
        self.log_message(
            f"\nDone: {summary['cycles']} cycles and {summary['rollouts']:,} rollouts. This invocation took {elapsed}.",
            "bold",
        )
        if is_idle:
            self.log_message(
                f"The run stopped early, after {config.rollout.max_idle} cycles in a row without signal "
                "(rollout.max_idle)."
            )
        self._log_success_summary(summary, run_dir)
        if summary["skipped_updates"]:
            self.log_message(
                f"{summary['skipped_updates']} of {summary['cycles']} updates were skipped; "
                "update/skipped in metrics.jsonl has the reasons."
            )
        skill_counts = summary["skills"]
        if skill_counts["distilled"]:
            self.log_message(
                f"Skills: {skill_counts['distilled']} distilled from failures, {skill_counts['admitted']} admitted, "
                f"{skill_counts['absorbed']} withdrawn once absorbed, {skill_counts['in_use']} still in use."
            )
        if not self._label:
            self.log_message("\nWhat to try next:", "bold")
            for suggestion in _list_next_commands(summary, run_dir, config):
                self.log_message(f"  {suggestion}")

    def _log_success_summary(self, summary: Mapping[str, Any], run_dir: Path) -> None:
        success = summary["zero_skill_success"]
        was_evaluated = success["first"] is not None
        if summary.get("with_skills"):  # A run without weights has one zero-skill score.
            self.log_message(
                f"Success on held-out tasks is {format_score(summary['with_skills'])} with the skills in use, "
                f"and {format_score(summary['scores']['final'])} without."
            )
        elif was_evaluated:
            self.log_message(
                f"Success on held-out tasks, with no skills, went from {success['first']:.2f} to {success['last']:.2f}."
            )
        if all(summary["scores"].values()):
            for stage, label in _STAGE_LABELS.items():
                score = summary["scores"][stage]
                self.log_message(f"  {label:<12}{format_score(score)} on {score['tasks']} tasks")
        if summary["max_successful_depth"] is not None:
            self.log_message(f"The deepest successful tree had depth {summary['max_successful_depth']}.")
        elif summary["rollouts"] or was_evaluated:
            self.log_message(explain_failures(run_dir) or "No tree succeeded.", "yellow")


def _format_training_fields(row: Mapping[str, Any]) -> list[str]:
    fields = [f"success {row['train/success']:.2f}" if "train/success" in row else "no known tree"]
    if unknown_count := row["train/trees"] - row["train/known"]:
        fields.append(f"{unknown_count} trees unknown")
    if overflow_count := row.get("train/ending/out_of_context"):
        fields.append(f"{overflow_count} nodes out of context")
    if "search/tasks" in row:
        fields.append(f"search solved {row['search/solved']} of {row['search/tasks']} in {row['search/trees']} trees")
    fields.append(f"skills {row['skills/trial']} on trial, {row['skills/active']} active")
    if skip_reason := row.get("update/skipped"):
        fields.append(f"update skipped: {skip_reason}")
    elif "update/grad_norm" in row:
        fields.append(f"gradient {row['update/grad_norm']:.3f}")
    if "update/sampler_kl" in row:
        fields.append(f"KL {row['update/sampler_kl']:.0e}")
    total_seconds = sum(value for key, value in row.items() if key.startswith("seconds/"))
    fields.append(f"{total_seconds:.1f} s")
    return fields


def _format_decision(decision: Decision) -> str:
    detail = decision.card.do if decision.state is State.TRIAL else decision.reason.value
    return f"{decision.card.name} -> {decision.state.value}: {sanitize_text(detail)}"


def _format_evaluation(row: Mapping[str, Any]) -> str:
    score = {key: row[f"zero_skill/{key}"] for key in ("success", "low", "high")}
    text = f"zero-skill success {format_score(score)} on {row['zero_skill/known']} held-out tasks"
    if "with_skills/success" in row and row["skills/trial"] + row["skills/active"] > 0:
        text += f"; with skills {row['with_skills/success']:.2f}"
    return text


def _list_next_commands(summary: Mapping[str, Any], run_dir: Path, config: Config) -> list[str]:
    quoted_run_dir = shlex.quote(str(run_dir))
    commands = [
        f"r2orch show {quoted_run_dir}, and r2orch report {quoted_run_dir}",
        f"r2orch eval run_dir={quoted_run_dir}, and r2orch export {quoted_run_dir} agent",
        f"r2orch skills list --db {quoted_run_dir}",
        f"the same command with cycles={max(2 * summary['cycles'], 1)}, to continue this run",
    ]
    if config.model.api.url:
        return commands
    if summary["skills"]["distilled"]:
        commands.append("r2orch train experiment=ablation, then r2orch compare runs/ablation, to see what skills add")
    if not config.tasks.path:
        commands.append("r2orch train model=smollm2 tasks=math tasks.path=FILE, for a pretrained model on your tasks")
    return commands
