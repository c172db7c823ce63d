"""Saves and loads checkpoints, and commits cycles.

A cycle's files are written first, and then one SQL transaction records the cycle and names its checkpoint. Only that
transaction commits the cycle: a resumed run discards whatever is newer than the last named checkpoint.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from orchestrator.config import Config
from orchestrator.reporting.metrics import CycleResult, MetricsRow, find_best_evaluation
from orchestrator.run.outer_loop import OuterLoop
from orchestrator.run.progress import Progress, deserialize_progress, serialize_progress
from orchestrator.run.self_imitation import SelfImitation
from orchestrator.runtime.files import append_jsonl, write_atomically
from orchestrator.storage import trees
from orchestrator.storage.run_directory import RunDirectory
from orchestrator.types import Group
from skills.library import Commit

if TYPE_CHECKING:
    from orchestrator.trainer.learner import Learner

_STATE_FILE = "state.json"


def read_progress(checkpoint_path: Path) -> Progress:
    return deserialize_progress(_read_state(checkpoint_path)["progress"])


def restore_outer_loop(outer_loop: OuterLoop, checkpoint_path: Path) -> None:
    """Load the state of the planner and the Proposer. The skills are restored from the library instead."""
    outer_loop.planner.load_state_dict(_read_state(checkpoint_path)["planner"])
    if outer_loop.proposer_model:
        outer_loop.proposer_model.load_checkpoint(checkpoint_path)


def _read_state(checkpoint_path: Path) -> Any:
    return json.loads((checkpoint_path / _STATE_FILE).read_bytes())


def _remove_tokens(group: Group) -> Group:
    """An endpoint's tokens are approximations, and not ids of a vocabulary."""
    node_lists = [tuple(replace(node, tokens=()) for node in tree.nodes) for tree in group.trees]
    stripped_trees = (replace(tree, nodes=nodes) for tree, nodes in zip(group.trees, node_lists, strict=True))
    return replace(group, trees=tuple(stripped_trees))


@dataclass(frozen=True)
class Checkpointer:
    config: Config
    progress: Progress
    run_directory: RunDirectory
    learner: Learner | None
    outer_loop: OuterLoop
    self_imitation: SelfImitation

    def save_trees(self, result: CycleResult) -> None:
        for split, groups in (("train", result.trained_groups), ("test", result.heldout_groups)):
            path = self.run_directory.get_trees_path(split, result.number)
            stored_groups = groups if self.learner else [_remove_tokens(group) for group in groups]
            trees.save_groups(path, result.number, stored_groups, self.config.update.delegation_bonus)

    def save_checkpoint(self) -> Commit:
        """Write the weights, the optimizer, the Proposer and the counters, and return the commit that names them."""
        checkpoint_path = self.run_directory.get_checkpoint_path(self.progress.cycle)
        with write_atomically(checkpoint_path) as partial_path:
            if self.learner:
                self.learner.save_checkpoint(partial_path)
            else:
                partial_path.mkdir(parents=True)
            self.self_imitation.save_checkpoint(partial_path)
            if self.outer_loop.proposer_model:
                self.outer_loop.proposer_model.save_checkpoint(partial_path)
            state = {"progress": serialize_progress(self.progress), "planner": self.outer_loop.planner.state_dict()}
            (partial_path / _STATE_FILE).write_text(json.dumps(state))
        return Commit(self.progress.cycle, str(checkpoint_path.relative_to(self.run_directory.path)))

    def record_cycle(self, result: CycleResult, metrics_row: MetricsRow, commit: Commit | None) -> None:
        """Append the cycle's metrics and trained tasks, and then run the SQL transaction that commits the cycle."""
        self.run_directory.append_metrics(metrics_row)
        task_digests = [group.task.digest() for group in result.trained_groups]
        append_jsonl(self.run_directory.trained_tasks_path, [{"cycle": result.number, "tasks": task_digests}])
        self.outer_loop.record_cycle(result, commit)

    def prune_old_files(self, metric_rows: Sequence[MetricsRow]) -> None:
        """Delete what `keep` does not cover, except the checkpoint of the best evaluation in `metric_rows`."""
        best_evaluation = find_best_evaluation(metric_rows, self.config.score_section)
        self.run_directory.prune_old_files(self.config.keep, best_evaluation["cycle"] if best_evaluation else None)
