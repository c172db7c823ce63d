"""`r2orch tasks`: validates task families and task files without a model."""

import json
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from orchestrator.cli.team_commands import HYDRA_CONTEXT_SETTINGS
from orchestrator.errors import UsageError
from orchestrator.overrides.applicable import require_applicable
from orchestrator.runtime.terminal_text import sanitize_text

if TYPE_CHECKING:
    from orchestrator.tasks.check import TaskCheck

_MAX_LISTED_TASKS = 10

app = typer.Typer(help="Work with task families and files.", no_args_is_help=True)


@app.command("check", context_settings=HYDRA_CONTEXT_SETTINGS, options_metavar="tasks=NAME [tasks.path=FILE]")
def check_tasks(context: typer.Context) -> None:
    """Try reference, empty and wrong answers on every task, with no model. The last line is JSON."""
    from orchestrator.overrides.composition import compose_config
    from orchestrator.tasks.check import check_family
    from orchestrator.tasks.files import has_rows
    from orchestrator.tasks.pool import load_task_pool
    from orchestrator.tasks.skipped import report_skipped_rows

    config = compose_config(context.args)
    require_applicable("tasks check", context.args)
    for source in (config.tasks, *config.tasks.mix):
        if has_rows(source):
            source.heldout = sys.maxsize  # Load every row of a held-out source.
    pool = load_task_pool(config.tasks, config.seed, config.sandbox.packages)
    if pool.skipped_rows:
        print(report_skipped_rows(pool, Path(tempfile.mkdtemp(prefix="r2orch-check-"))))
    invalid_count = _print_checks(check for family in pool.families.values() for check in check_family(family))
    raise typer.Exit(1 if invalid_count else 0)


def _print_checks(checks: Iterable[TaskCheck]) -> int:
    """Print the first invalid tasks as they are found and then the totals. Return the number of invalid tasks."""
    counts = {"tasks": 0, "reference_passed": 0, "empty_passed": 0, "wrong_passed": 0}
    invalid_count = 0
    no_reference_count = 0
    for check in checks:
        counts["tasks"] += 1
        if check.reference_passed is None:
            no_reference_count += 1
        if check.reference_passed:
            counts["reference_passed"] += 1
        if check.empty_passed:
            counts["empty_passed"] += 1
        if check.wrong_passed:
            counts["wrong_passed"] += 1
        if not check.is_valid:
            invalid_count += 1
            if invalid_count <= _MAX_LISTED_TASKS:
                cause = "the reference fails" if check.reference_passed is False else "a bad answer passes"
                print(sanitize_text(f"{check.task_id}: {cause}"))
    if not counts["tasks"]:
        raise UsageError("there are no tasks: set tasks.path")
    print(f"{counts['tasks'] - invalid_count} of {counts['tasks']} tasks are valid.")
    if no_reference_count:
        print(f"{no_reference_count} have no reference, so nothing shows that they can be solved.")
    print(json.dumps(counts))
    return invalid_count
