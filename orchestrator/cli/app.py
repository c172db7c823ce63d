"""The `r2orch` command. Each subcommand imports its own dependencies, so that the light ones start quickly."""

import atexit
import gc
import json
import os
import shlex
import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from orchestrator.cli import skill_commands, task_commands, team_commands
from orchestrator.cli.plot_path import resolve_plot_path
from orchestrator.cli.skill_commands import JsonOption
from orchestrator.cli.team_commands import HYDRA_CONTEXT_SETTINGS
from orchestrator.errors import UsageError
from orchestrator.launcher.exit_codes import exit_on_error
from orchestrator.overrides.applicable import require_applicable
from orchestrator.runtime.terminal_text import sanitize_lines

_GC_THRESHOLDS = (2000, 10, 100)
"""Full collections are rare. Scanning torch's objects during import and at exit would take a quarter of startup."""
_STDERR_DESCRIPTOR = 2

app = typer.Typer(
    help="Train a model to delegate to copies of itself.", no_args_is_help=True, pretty_exceptions_enable=False
)
db_app = typer.Typer(help="Maintain a library's database.", no_args_is_help=True)
app.add_typer(task_commands.app, name="tasks")
app.add_typer(skill_commands.app, name="skills")
app.add_typer(team_commands.app, name="team")
app.add_typer(db_app, name="db")


@app.command("train", context_settings=HYDRA_CONTEXT_SETTINGS, options_metavar="[OVERRIDES] [-m]")
def train_policy(context: typer.Context) -> None:
    """Run the training loop; with no arguments, the demo. The same command again resumes.

    OVERRIDES are Hydra's, such as seed=1 cycles=20 model=smollm2 tasks=math tasks.path=FILE run_dir=DIRECTORY.
    -m runs a sweep, and --cfg job prints every setting.
    """
    from orchestrator.launcher.hydra_app import launch_training

    require_applicable("train", context.args)
    launch_training(context.args)


@app.command("eval", context_settings=HYDRA_CONTEXT_SETTINGS, options_metavar="[OVERRIDES] [--json]")
def evaluate_agent(context: typer.Context, as_json: JsonOption = False) -> None:
    """Score a run, a checkpoint, an exported agent or any model. The same command again resumes.

    OVERRIDES are such as run_dir=DIRECTORY, or model=smollm2 tasks=math tasks.path=FILE. eval.agents=both adds the
    single agent; eval.api.url=URL eval.api.model=NAME scores an endpoint's model.
    """
    from orchestrator.reporting.failures import explain_failures
    from orchestrator.reporting.scores import print_scores
    from orchestrator.reporting.terminal import Terminal
    from orchestrator.serving.evaluation import IncompleteEvaluation, evaluate

    incomplete_error = None
    with Terminal(stderr=True).live_display() as terminal:
        try:
            summary = evaluate(context.args, terminal.report_progress, terminal.log_message)
        except IncompleteEvaluation as error:  # The scores of the known trees are printed before the error.
            summary = error.summary
            incomplete_error = error
    if as_json:
        print(json.dumps(summary["scores"]))
    else:
        print_scores(summary["scores"])
        print("\nIntervals are 95%, and costs are means for one known tree.")
        print(f"To read the trees: r2orch show {shlex.quote(summary['folder'])}")
    if incomplete_error:
        raise incomplete_error
    if not any(row["success"] for row in summary["scores"]):
        print(explain_failures(Path(summary["folder"])) or "", file=sys.stderr)


@app.command("show")
def show_trees(
    directory: Annotated[Path, typer.Argument(metavar="directory", help="The directory of a run or an evaluation.")],
    cycle: Annotated[
        int | None, typer.Option("--cycle", min=0, help="The default is every cycle, latest first.")
    ] = None,
    task: Annotated[str | None, typer.Option("--task", help="A task's id, or part of its goal.")] = None,
    outcome: Annotated[Literal["success", "failure", "unknown"] | None, typer.Option("--outcome")] = None,
    count: Annotated[int, typer.Option("--count", "-n", min=1, help="The number of trees to print.")] = 1,
    skip: Annotated[int, typer.Option("--skip", min=0, help="The number of matching trees to skip.")] = 0,
) -> None:
    """Print trees of a run or an evaluation: each node's goal, replies, outputs and score."""
    from orchestrator.reporting.tree_view import TreeFilter, print_trees

    print_trees(directory.expanduser(), TreeFilter(cycle, task, outcome), count, skip)


@app.command("export")
def export_agent(
    run_dir: Annotated[Path, typer.Argument(metavar="run_dir", help="A run's directory, or one of its checkpoints.")],
    output_directory: Annotated[Path, typer.Argument(metavar="out", help="A new or empty directory.")],
    best: Annotated[bool, typer.Option("--best", help="The checkpoint with the best zero-skill success.")] = False,
) -> None:
    """Write a self-contained agent: merged weights, tokenizer, prompts, limits, tools and remaining skills."""
    from orchestrator.serving.export import export

    export(run_dir, output_directory, best, print)
    print(f"Try: r2orch solve GOAL --agent {shlex.quote(str(output_directory))}")


@app.command("solve")
def solve_goal(
    goal: Annotated[str, typer.Argument(metavar="goal")],
    agent_path: Annotated[Path, typer.Option("--agent", help="An exported agent, a run's directory or a checkpoint.")],
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="overrides", help="Such as limits.max_depth=12.")
    ] = None,
    context_path: Annotated[
        Path | None,
        typer.Option("--context", exists=True, dir_okay=False, help="A text file, or JSON if it is named .json."),
    ] = None,
    family: Annotated[
        str | None, typer.Option("--family", help="The family whose tools to use, if it was trained on several.")
    ] = None,
) -> None:
    """Solve one goal and print the answer on standard output. The tree is shown on standard error as it grows."""
    from orchestrator.reporting.live_tree import display_live_tree
    from orchestrator.serving.solver import Solver, read_context

    context = read_context(context_path) if context_path else None
    with Solver(agent_path, overrides or ()) as solver, display_live_tree() as on_progress:
        solution = solver.solve(goal, context, family, on_progress)
    if not solution.finished:
        print(f"No answer: the root ran {solution.tree.nodes[0].stop_reason}.", file=sys.stderr)
        raise typer.Exit(1)
    text = solution.value if isinstance(solution.value, str) else json.dumps(solution.value)
    print(sanitize_lines(text) if sys.stdout.isatty() else text)


@app.command("report")
def write_html_report(
    run_dir: Annotated[Path, typer.Argument(metavar="run_dir")],
    output_path: Annotated[
        Path | None, typer.Option("--out", help="The default is report.html in the run's directory.")
    ] = None,
    cycles: Annotated[
        list[int] | None, typer.Option("--cycle", help="Include all trees of this cycle instead of a sample.")
    ] = None,
) -> None:
    """Write one offline HTML file for a live or finished run: curves, each skill's history, and trees."""
    from orchestrator.reporting.report import write_report

    output_path = output_path or run_dir / "report.html"
    write_report(run_dir, output_path, cycles or ())
    print(output_path)


@app.command("workspace")
def save_workspace(
    entity: Annotated[str, typer.Argument(metavar="entity")],
    project: Annotated[str, typer.Argument(metavar="project")] = "r2orch",
) -> None:
    """Save a workspace with r2orch's panels to a wandb project. It needs `wandb login`."""
    import wandb

    from orchestrator.reporting.workspace import build_workspace

    try:
        print(build_workspace(entity, project).save().url)
    except wandb.Error as error:
        raise UsageError(f"wandb: {str(error).splitlines()[0]}") from error


@app.command("compare")
def compare_runs(
    directories: Annotated[
        list[Path], typer.Argument(metavar="directories", help="Runs, or directories that contain runs.")
    ],
    target: Annotated[float, typer.Option("--target", min=0, max=1, help="The zero-skill success to reach.")] = 0.8,
    plot_path: Annotated[
        Path | None, typer.Option("--plot", help="The image file. The default is in the first directory.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Compare the runs of a sweep in a table and a plot, at equal rollouts, with 95% intervals over seeds."""
    from orchestrator.reporting import comparison

    curves_by_setting = comparison.read_curves(directories)
    rows = comparison.build_comparison_rows(curves_by_setting, target)
    plot_path = resolve_plot_path(plot_path or directories[0] / "comparison.png")
    comparison.plot_curves(curves_by_setting, plot_path)
    if as_json:
        print(json.dumps(rows))
    else:
        comparison.print_comparison(rows, target)
        print(f"The curves are in {plot_path}.")


@db_app.command("upgrade")
def upgrade_database(
    location: Annotated[str, typer.Option("--db", help="A SQLAlchemy URL, or a run's directory.")],
) -> None:
    """Create a library, or migrate one to this version's schema."""
    from orchestrator.storage.library_access import locate_library
    from skills import database, schema

    url, _ = locate_library(location)
    engine = database.open_engine(url)
    database.upgrade_schema(engine)
    print(f"{database.redact_url(engine.url)} is at schema {schema.REVISION}.")


def _skip_final_collection() -> None:
    """Skip garbage collection at exit, and close stderr, on which Triton would list the uncollected objects."""
    gc.freeze()
    sys.stderr.flush()
    os.dup2(os.open(os.devnull, os.O_WRONLY), _STDERR_DESCRIPTOR)


def main() -> None:
    gc.set_threshold(*_GC_THRESHOLDS)
    atexit.register(_skip_final_collection)
    with exit_on_error():
        app(prog_name="r2orch")
