"""`r2orch team`: train and score latent teams. Each command imports torch only after it has checked its arguments."""

import json
import shlex
from typing import Any

import typer

from orchestrator.cli.skill_commands import JsonOption
from orchestrator.errors import UsageError
from orchestrator.overrides.applicable import require_applicable
from orchestrator.reporting.tables import print_table

HYDRA_CONTEXT_SETTINGS = {"allow_extra_args": True, "ignore_unknown_options": True}
"""Makes Typer pass the arguments that it does not know, which are Hydra's overrides, in `context.args`."""

app = typer.Typer(help="Train and score frozen models that exchange hidden states.", no_args_is_help=True)


@app.command(
    "train",
    context_settings=HYDRA_CONTEXT_SETTINGS,
    options_metavar="team=PATTERN team.model=NAME tasks=NAME [OVERRIDES]",
)
def run_team_training(context: typer.Context) -> None:
    """Train a team's links. Running the same command again resumes."""
    from orchestrator.overrides.composition import compose_config
    from orchestrator.reporting.terminal import Terminal

    config = compose_config(context.args, "team_training")
    require_applicable("team train", context.args)
    from orchestrator.latent.training import train_team

    with Terminal().live_display() as terminal:
        run_directory = train_team(config, terminal)
    print(f"Next: r2orch team eval run_dir={shlex.quote(str(run_directory.path))}")


@app.command("eval", context_settings=HYDRA_CONTEXT_SETTINGS, options_metavar="run_dir=DIRECTORY [OVERRIDES] [--json]")
def run_team_evaluation(context: typer.Context, as_json: JsonOption = False) -> None:
    """Report the held-out loss and accuracy of a team and of its ablations.

    OVERRIDES such as team.rounds=1 or tasks.heldout=20 change what is scored.
    """
    run_dir_argument = next((argument for argument in context.args if argument.startswith("run_dir=")), None)
    if run_dir_argument is None:
        raise UsageError("run_dir is missing: pass run_dir=DIRECTORY, where `r2orch team train` wrote the team")
    from orchestrator.latent.checkpoint import load_team_config
    from orchestrator.latent.evaluation import evaluate_team
    from orchestrator.reporting.terminal import Terminal

    overrides = [argument for argument in context.args if argument != run_dir_argument]
    config = load_team_config(run_dir_argument.removeprefix("run_dir="), overrides)
    require_applicable("team eval", context.args)
    with Terminal(stderr=True).live_display() as terminal:
        rows = evaluate_team(config, terminal.report_progress)
    if as_json:
        print(json.dumps(rows))
    else:
        print_table([_format_score_row(row) for row in rows])


def _format_score_row(row: dict[str, Any]) -> dict[str, Any]:
    return {
        "": row["talk"],
        "tasks": row["tasks"],
        "loss": f"{row['loss']:.3f}",
        "accuracy (95%)": f"{row['accuracy']:.2f} ({row['low']:.2f} to {row['high']:.2f})",
        "decoded tokens": f"{row['decoded']:.1f}",
        "seconds": f"{row['seconds']:.2f}",
    }
