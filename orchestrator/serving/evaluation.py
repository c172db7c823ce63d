"""Scores a run, a checkpoint, an exported agent or any model on tasks that it was not trained on."""

import json
import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from orchestrator.config import Config
from orchestrator.errors import Outage, UsageError
from orchestrator.overrides.composition import override_saved_config
from orchestrator.reporting.scores import build_score_rows
from orchestrator.runtime.files import write_atomically
from orchestrator.serving.evaluation_rollouts import Evaluation, Result
from orchestrator.serving.evaluation_target import resolve_evaluation_target
from orchestrator.serving.stored_agent import StoredAgent
from orchestrator.storage.heldout_split import restore_heldout_split
from orchestrator.storage.saved_config import list_task_sources
from orchestrator.tasks.factory import get_family_name
from orchestrator.tasks.pool import TaskPool, load_task_pool
from orchestrator.tasks.skipped import report_skipped_rows

_logger = logging.getLogger(__name__)
_MAX_UNKNOWN_SHARE = 0.005
"""A smaller fraction of unknown trees cannot change a score by as much as its last printed digit."""
_MAX_LISTED_CAUSES = 3
_MAX_CAUSE_CHARS = 300


class IncompleteEvaluation(Outage):
    """Unknown trees could change a score. `summary` has the scores of the known ones."""

    summary: dict[str, Any]


def evaluate(
    overrides: Sequence[str],
    report_status: Callable[[str], None] = lambda text: None,
    log_warning: Callable[[str], None] = _logger.warning,
) -> dict[str, Any]:
    """Run `r2orch eval` with `overrides`, and return `{"folder": output directory, "scores": the table's rows}`."""
    config, stored_agent = resolve_evaluation_target(overrides)
    pool = _load_unseen_tasks(config, stored_agent)
    evaluation = Evaluation(config, stored_agent, pool.families, pool.heldout)
    evaluation_id = evaluation.compute_id()
    directory = _get_output_directory(config, stored_agent, evaluation_id)
    with evaluation.claim_directory(directory, evaluation_id):
        if skipped_summary := report_skipped_rows(pool, directory):
            log_warning(skipped_summary)
        results = evaluation.collect_results(directory, report_status)
        score_rows = build_score_rows(results, _get_trained_levels(config, pool, stored_agent))
        with write_atomically(directory / "scores.json") as partial_path:
            partial_path.write_text(json.dumps(score_rows, indent=2) + "\n")

    summary = {"folder": str(directory), "scores": score_rows}
    if causes := _describe_unknown_trees(results):
        if any(_is_incomplete(row, config.eval.samples) for row in score_rows):
            error = IncompleteEvaluation("eval", f"{causes} They could change a score; the same command retries them.")
            error.summary = summary
            raise error
        log_warning(causes)
    return summary


def _load_unseen_tasks(config: Config, stored_agent: StoredAgent) -> TaskPool:
    """Return the pool whose held-out tasks are scored, after checking that the agent was trained on none of them."""
    pool = load_task_pool(config.tasks, config.seed, config.sandbox.packages)
    pool.require_runnable()
    run_directory = stored_agent.run_directory
    # A run of format 1 keeps its original split of its own tasks, whose rows may now be parsed differently.
    if (
        run_directory
        and run_directory.format_version == 1
        and config.tasks == override_saved_config(stored_agent.settings, []).tasks
    ):
        restore_heldout_split(pool, run_directory)
    if not pool.heldout:
        raise UsageError("there are no tasks to score: set tasks.path")
    stored_agent.require_unseen(pool.heldout, "this agent")
    return pool


def _get_output_directory(config: Config, stored_agent: StoredAgent, evaluation_id: str) -> Path:
    if config.eval.out:
        return Path(config.eval.out).expanduser()
    if stored_agent.run_directory:
        return stored_agent.run_directory.path / "evals" / evaluation_id
    return Path("runs", f"eval-{evaluation_id}")


def _is_incomplete(score_row: Mapping[str, Any], samples_per_task: int) -> bool:
    unknown_count: int = score_row["unknown"]
    return unknown_count > 0 and unknown_count >= _MAX_UNKNOWN_SHARE * score_row["tasks"] * samples_per_task


def _describe_unknown_trees(results: Sequence[Result]) -> str | None:
    cause_counts = Counter(result["outage"] for result in results if result["outage"])
    if not cause_counts:
        return None
    causes = "; ".join(
        f"{count} from {cause[:_MAX_CAUSE_CHARS]}" for cause, count in cause_counts.most_common(_MAX_LISTED_CAUSES)
    )
    return f"{cause_counts.total()} of {len(results)} trees are unknown ({causes})."


def _get_trained_levels(config: Config, pool: TaskPool, stored_agent: StoredAgent) -> dict[str, list[str]]:
    """Return the trained levels of each family in `pool` that the agent was trained on. An empty list means all."""
    trained_sources = list_task_sources(stored_agent.settings) if stored_agent.settings else []
    levels_by_family = {get_family_name(source["family"]): source["levels"] for source in trained_sources}
    scored_families = [get_family_name(source.family) for source in (config.tasks, *config.tasks.mix)]
    return {
        pool_name: levels_by_family[family]
        for pool_name, family in zip(pool.families, scored_families, strict=True)
        if family in levels_by_family
    }
