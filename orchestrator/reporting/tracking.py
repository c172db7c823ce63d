"""Logs a run to wandb, offline unless `wandb.mode=online`. A wandb error never stops training."""

import contextlib
import logging
import shlex
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from orchestrator.config import Config
from orchestrator.reporting.node_names import format_node_name
from orchestrator.runtime.patching import override_environment
from orchestrator.storage.saved_config import serialize_config
from orchestrator.types import Group
from skills.cards import Decision
from skills.evidence import compute_benefit_interval
from skills.formats.files import write_skills
from skills.library import Library
from skills.lifecycle import Skill, SkillLifecycle

_MAX_TABLE_ROWS = 2000
_MAX_NODES_PER_TREE = 50
_logger = logging.getLogger(__name__)

type _TableRow = dict[str, Any]


class WandbTracker:
    """Wraps a wandb run. `wandb_run` is None if wandb is disabled or has failed, and nothing is logged then."""

    def __init__(self) -> None:
        self.wandb_run: Any = None

    def log_metrics(self, row: dict[str, Any]) -> None:
        if self.wandb_run:
            with self.disable_on_error():
                self.wandb_run.log(row)

    def log_tables(self, cycle: int, lifecycle: SkillLifecycle, groups: Sequence[Group]) -> None:
        """Log tables of the skills, of the latest decisions, and of one tree from each arm of one group."""
        if not self.wandb_run:
            return
        skills = sorted(lifecycle.skills.values(), key=lambda skill: not skill.state.in_use)
        rows_by_key = {
            "tables/skills": [_build_skill_row(skill) for skill in skills[:_MAX_TABLE_ROWS]],
            "tables/decisions": [_build_decision_row(decision) for decision in lifecycle.decisions[-_MAX_TABLE_ROWS:]],
            "tables/trees": _build_node_rows(groups),
        }
        with self.disable_on_error():
            tables = {key: _build_wandb_table(rows) for key, rows in rows_by_key.items() if rows}
            self.log_metrics(tables | {"cycle": cycle})

    def log_library(self, library: Library) -> None:
        """Log the skills as an artifact in the format of `r2orch skills export`, which holds no rows of other runs."""
        if not self.wandb_run:
            return
        import wandb

        with self.disable_on_error(), tempfile.TemporaryDirectory() as temporary_directory:
            cards = [decision.card for decision in library.get_current_state().values()]
            if not cards:
                return
            export_path = Path(temporary_directory, "skills.jsonl")
            write_skills(library, cards, export_path, export_path.suffix)
            artifact = wandb.Artifact(f"library-{library.run_id}", "skill-library")
            artifact.add_file(str(export_path))
            self.wandb_run.log_artifact(artifact)

    @contextlib.contextmanager
    def disable_on_error(self) -> Iterator[None]:
        """Turn an exception in the block into a warning, and stop logging to wandb."""
        try:
            yield
        except Exception as error:
            _logger.warning("wandb failed, so metrics are now written only to metrics.jsonl: %s", error)
            failed_run = self.wandb_run
            self.wandb_run = None
            # wandb.init would return an unfinished run to the next job in this process.
            with contextlib.suppress(Exception):
                failed_run.finish()


def _build_skill_row(skill: Skill) -> _TableRow:
    decision = skill.decision
    row: _TableRow = {
        "name": decision.card.name,
        "when": decision.card.when,
        "do": decision.card.do,
        "pitfall": decision.card.pitfall,
        "family": decision.card.family,
        "level": decision.card.level,
        "state": decision.state.value,
        "reason": decision.reason.value,
        "cycle": decision.cycle,
        "held": decision.held,
    }
    if skill.recent_contrasts:
        return row | compute_benefit_interval(skill.recent_contrasts)
    return row | {"benefit": None, "low": None, "high": None}


def _build_decision_row(decision: Decision) -> _TableRow:
    return {
        "cycle": decision.cycle,
        "name": decision.card.name,
        "state": decision.state.value,
        "reason": decision.reason.value,
    }


def _build_node_rows(groups: Sequence[Group]) -> list[_TableRow]:
    """Return the nodes of one tree from each arm of the first group that tests a skill, or else of the first group."""
    if not groups:
        return []
    group = next((group for group in groups if group.candidate is not None), groups[0])
    last_tree_by_arm = {tree.arm: tree for tree in group.trees}
    return [
        {
            "task": group.task.id,
            "arm": arm.value,
            "hidden_skills": " ".join(sorted(tree.hidden_skills)),
            "node": format_node_name(node.path),
            "goal": node.goal,
            "skills": " ".join(node.skills),
            "success": node.success,
            "steps": "\n".join(f"{step.reply}\n{step.output}" for step in node.steps),
        }
        for arm, tree in last_tree_by_arm.items()
        for node in tree.nodes[:_MAX_NODES_PER_TREE]
    ]


def _build_wandb_table(rows: Sequence[_TableRow]) -> Any:
    import wandb

    # wandb infers a column's type from the exact class of its values, so a subclass of str is converted to str.
    data = [[str(value) if isinstance(value, str) else value for value in row.values()] for row in rows]
    return wandb.Table(columns=list(rows[0]), data=data)


@contextlib.contextmanager
def open_tracker(
    config: Config,
    run_dir: Path,
    run_id: str,
    earlier_rows: Sequence[dict[str, Any]],
    log_message: Callable[[str], None],
) -> Iterator[WandbTracker]:
    """Yield a tracker, and finish its wandb run afterwards, with exit code 1 if the block raises.

    `earlier_rows` are the metrics from before the run was resumed. Those that wandb lacks are logged again.
    """
    tracker = WandbTracker()
    if config.wandb.mode == "disabled":
        yield tracker
        return
    # Artifacts are staged for `wandb sync` in the run directory, and not in the home directory of one host.
    with override_environment({"WANDB_DATA_DIR": str(run_dir.absolute() / "wandb")}):
        with tracker.disable_on_error():
            tracker.wandb_run = _init_wandb_run(config, run_dir, run_id)
            _log_missing_rows(tracker.wandb_run, earlier_rows)
            log_message(f"wandb: {_describe_destination(tracker.wandb_run, run_dir)}")
        exit_code = 1
        try:
            yield tracker
            exit_code = 0
        finally:
            if tracker.wandb_run:
                with tracker.disable_on_error():
                    tracker.wandb_run.finish(exit_code=exit_code)


def _init_wandb_run(config: Config, run_dir: Path, run_id: str) -> Any:
    import wandb

    _rename_earlier_offline_runs(run_dir)
    is_online = config.wandb.mode == "online"
    wandb_run = wandb.init(
        project=config.wandb.project,
        entity=config.wandb.entity,
        group=config.wandb.group,
        name=run_dir.name,
        id=run_id,
        resume="allow" if is_online else None,
        dir=run_dir,
        mode="online" if is_online else "offline",
        config=serialize_config(config),
        # Metadata is disabled because it includes the command line, which may contain a password.
        settings=wandb.Settings(silent=True, console="off", x_disable_meta=True, save_code=False),
    )
    wandb_run.define_metric("*", step_metric="cycle")
    return wandb_run


def _rename_earlier_offline_runs(run_dir: Path) -> None:
    """Rename the offline runs in `run_dir`, so that `wandb sync offline-*` skips them.

    wandb cannot resume an offline run, and syncing two offline runs with one id loses rows. The latest offline run
    therefore holds all rows.
    """
    for path in list(run_dir.glob("wandb/offline-run-*")):
        entry_count = len(list(path.parent.iterdir()))
        path.rename(path.with_name(f"earlier-{path.name}-{entry_count}"))


def _log_missing_rows(wandb_run: Any, rows: Sequence[dict[str, Any]]) -> None:
    last_logged_cycle = wandb_run.summary.get("cycle", -1) if wandb_run.resumed else -1
    for row in rows:
        if row["cycle"] > last_logged_cycle:
            wandb_run.log(row)


def _describe_destination(wandb_run: Any, run_dir: Path) -> str:
    if wandb_run.offline:
        return f"offline. Add wandb.mode=online, or later: wandb sync {shlex.quote(str(run_dir))}/wandb/offline-*"
    return str(wandb_run.url)
