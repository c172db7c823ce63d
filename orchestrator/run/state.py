"""The components of a training run, and the order in which they begin and commit a cycle."""

from dataclasses import dataclass

from orchestrator.config import Config
from orchestrator.reporting.metrics import CycleResult, find_best_evaluation
from orchestrator.run.checkpoint import Checkpointer
from orchestrator.run.heldout_evaluation import HeldoutEvaluator
from orchestrator.run.inner_loop import InnerLoop
from orchestrator.run.outer_loop import OuterLoop
from orchestrator.run.progress import Progress
from orchestrator.run.reporter import RunReporter
from orchestrator.run.stop_conditions import StopConditions


@dataclass(frozen=True)
class Run:
    config: Config
    progress: Progress
    """The counters, which all components share."""
    inner_loop: InnerLoop
    outer_loop: OuterLoop
    evaluator: HeldoutEvaluator
    checkpointer: Checkpointer
    reporter: RunReporter
    stop_conditions: StopConditions

    def begin_cycle(self) -> int:
        """Advance to the next cycle, apply pending admin requests, and return the cycle's number."""
        self.progress.cycle += 1
        self.reporter.log_cycle_start(self.progress.cycle)
        self.outer_loop.apply_admin_requests(self.progress.cycle)
        return self.progress.cycle

    def commit_cycle(self, result: CycleResult) -> None:
        """Store `result`, with a checkpoint if one is due, and then report it."""
        self.stop_conditions.check_outages(result.groups)
        if result.number == 1:  # Cycle 0 has not checked the prompts of a run without held-out tasks.
            self.inner_loop.agent.check_prompts_fit([tree for group in result.groups for tree in group.trees])

        with result.timer("save"):
            self.checkpointer.save_trees(result)
            self.stop_conditions.accept_stop_request()
            commit = self.checkpointer.save_checkpoint() if self._is_checkpoint_due(result) else None
        decisions = self.outer_loop.unrecorded_decisions
        metrics_row = self.reporter.compute_metrics(result)
        self.checkpointer.record_cycle(result, metrics_row, commit)

        self.reporter.metric_rows.append(metrics_row)
        if commit:
            self.reporter.write_summary()
            self.checkpointer.prune_old_files(self.reporter.metric_rows)
        self.reporter.log_cycle(result, metrics_row, decisions)
        if result.number == 1 and not self.stop_conditions.is_finished:
            self.reporter.warn_if_no_success()

    def _is_checkpoint_due(self, result: CycleResult) -> bool:
        """Return whether the cycle is on the `commit_every` interval, is the last, or has the best score so far."""
        if result.number % self.config.commit_every == 0 or self.stop_conditions.should_stop:
            return True
        if not result.heldout_groups:
            return False
        best_evaluation = find_best_evaluation(self.reporter.metric_rows, self.config.score_section)
        return best_evaluation is None or self.progress.heldout_success > best_evaluation["success"]
