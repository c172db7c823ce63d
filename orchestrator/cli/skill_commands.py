"""`r2orch skills`: commands that inspect and edit a skill library. They are safe to use while its run is training.

Imports inside the commands keep SQLAlchemy, pydantic and NumPy out of `r2orch --help`.
"""

import contextlib
import json
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from orchestrator.errors import UsageError
from orchestrator.runtime.terminal_text import sanitize_text
from skills.cards import ANY_FAMILY, Card, Decision, State, get_latest_decisions
from skills.errors import LibraryError

if TYPE_CHECKING:
    from skills.library import Library

app = typer.Typer(
    help="Inspect and edit skills. Exits with 1 if nothing is found, and with 2 on invalid input.", no_args_is_help=True
)
_LONG_CARD_CHARS = 1600
"""Approximately the number of characters that fit in the default `skills.prompt_tokens`."""


def _open_library(db: str, run: str | None, create: bool = False) -> Library:
    from orchestrator.storage.library_access import open_library

    return open_library(db, run, create)


def _complete_skill_name(context: typer.Context, incomplete: str) -> list[str]:
    with contextlib.suppress(UsageError, LibraryError):
        library = _open_library(context.params.get("db") or "", context.params.get("run"))
        return [name for name in library.get_current_state() if name.startswith(incomplete)]
    return []


DbOption = Annotated[str, typer.Option("--db", envvar="R2ORCH_DB", help="A run directory, or a SQLAlchemy URL.")]
RunOption = Annotated[str | None, typer.Option("--run", help="The run's name or id, if the database has several.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
NoteOption = Annotated[str, typer.Option("--note", help="The reason for the change, stored in the admin log.")]
StateFilter = Annotated[list[State] | None, typer.Option("--state", help="Only skills in this state. Repeatable.")]
FamilyFilter = Annotated[str | None, typer.Option("--family", help="Only skills that apply to this task family.")]
NameArgument = Annotated[str, typer.Argument(autocompletion=_complete_skill_name)]
NamesArgument = Annotated[list[str], typer.Argument(autocompletion=_complete_skill_name)]
_WHEN_HELP = "The tasks that the skill applies to, in the words that their goals use."
_DO_HELP = "What the agent should do."
_PITFALL_HELP = "The mistake that the agent should avoid."
_FAMILY_HELP = "The task family that the skill applies to, or * for every family."
_LEVEL_HELP = "The level that the skill applies to. Empty means every level."


@app.command("list")
def list_skills(
    db: DbOption,
    run: RunOption = None,
    states: StateFilter = None,
    family: FamilyFilter = None,
    as_json: JsonOption = False,
) -> None:
    """List every skill, with its state and the reason for it."""
    decisions, pending_names = _select_skills(_open_library(db, run), states, family)
    _print_skills(decisions, pending_names, as_json)


@app.command("search")
def search_library(
    query_terms: Annotated[list[str], typer.Argument(metavar="WORDS...")],
    db: DbOption,
    run: RunOption = None,
    states: StateFilter = None,
    family: FamilyFilter = None,
    limit: Annotated[int, typer.Option("--limit", min=1, help="The maximum number of results.")] = 20,
    as_json: JsonOption = False,
) -> None:
    """List the skills whose text best matches WORDS."""
    from skills.search import search_skills

    decisions, pending_names = _select_skills(_open_library(db, run), states, family)
    matches = search_skills(decisions, " ".join(query_terms))[:limit]
    _print_skills(matches, pending_names, as_json)
    raise typer.Exit(0 if matches else 1)


@app.command("show")
def show_skill(name: NameArgument, db: DbOption, run: RunOption = None, as_json: JsonOption = False) -> None:
    """Show a skill's text, versions, source failures and evidence, and the e-values of its tests."""
    from orchestrator.reporting import skill_page
    from skills.report import build_skill_report

    report = build_skill_report(_open_library(db, run), name)
    report["failures"] = skill_page.load_source_failures(report, db)
    if as_json:
        print(json.dumps(report))
    else:
        skill_page.print_skill_report(report)


@app.command("history")
def show_history(
    db: DbOption,
    name: Annotated[str | None, typer.Argument(autocompletion=_complete_skill_name)] = None,
    run: RunOption = None,
    as_json: JsonOption = False,
) -> None:
    """List every decision and every manual change, of one skill or of all."""
    from orchestrator.reporting import skill_page
    from skills.admin import get_decision
    from skills.report import load_events

    library = _open_library(db, run)
    current_state = library.get_current_state()
    names = [get_decision(current_state, name).card.name] if name else list(current_state)
    events = load_events(library, names)
    if as_json:
        print(json.dumps(events))
    else:
        skill_page.print_events(events)


@app.command("add")
def add_skill(
    name: str,
    db: DbOption,
    when: Annotated[str, typer.Option("--when", help=_WHEN_HELP)],
    do: Annotated[str, typer.Option("--do", help=_DO_HELP)],
    pitfall: Annotated[str, typer.Option("--pitfall", help=_PITFALL_HELP)] = "",
    family: Annotated[str, typer.Option("--family", help=_FAMILY_HELP)] = ANY_FAMILY,
    level: Annotated[str | None, typer.Option("--level", help=_LEVEL_HELP)] = None,
    pin: Annotated[bool, typer.Option("--pin", help="Keep the skill active, without a trial.")] = False,
    run: RunOption = None,
    note: NoteOption = "",
    as_json: JsonOption = False,
) -> None:
    """Add a skill, and start its trial."""
    from skills import admin

    card = Card(name, when.strip(), do.strip(), pitfall.strip(), family, level or None)
    if card.validation_error:  # An invalid card must not create a library.
        raise UsageError(card.validation_error)
    library = _open_library(db, run, create=True)
    admin.add_skill(library, card, pin, note)
    _print_confirmation(library, "add", [name], as_json)


@app.command("edit")
def edit_skill(
    name: NameArgument,
    db: DbOption,
    when: Annotated[str | None, typer.Option("--when", help=_WHEN_HELP)] = None,
    do: Annotated[str | None, typer.Option("--do", help=_DO_HELP)] = None,
    pitfall: Annotated[str | None, typer.Option("--pitfall", help=_PITFALL_HELP)] = None,
    family: Annotated[str | None, typer.Option("--family", help=_FAMILY_HELP)] = None,
    level: Annotated[str | None, typer.Option("--level", help=_LEVEL_HELP)] = None,
    run: RunOption = None,
    note: NoteOption = "",
    as_json: JsonOption = False,
) -> None:
    """Create a new version of a skill. It starts a trial, unless the skill was pinned or manually withdrawn."""
    from skills import admin

    options = {"when": when, "do": do, "pitfall": pitfall, "family": family, "level": level}
    fields: dict[str, Any] = {key: value.strip() for key, value in options.items() if value is not None}
    if level == "":
        fields["level"] = None
    library = _open_library(db, run)
    admin.edit_skill(library, name, fields, note)
    _print_confirmation(library, "edit", [name], as_json)


def _register_override_command(action: str, description: str) -> None:
    @app.command(action, help=description)
    def override_state(
        names: NamesArgument, db: DbOption, run: RunOption = None, note: NoteOption = "", as_json: JsonOption = False
    ) -> None:
        from skills import admin

        library = _open_library(db, run)
        admin.override_state(library, action, names, note)
        _print_confirmation(library, action, names, as_json)


_register_override_command("pin", "Keep skills active, regardless of the withdrawal test.")
_register_override_command("withdraw", "Withdraw skills. No audit or writer restores them.")
_register_override_command("restore", "Make skills active, and subject to the withdrawal test again.")


@app.command("import")
def import_skills(
    path: Annotated[Path, typer.Argument(help="Agent Skills, a SkillRL bank, an array of cards, or a .jsonl export.")],
    db: DbOption,
    run: RunOption = None,
    family: Annotated[str, typer.Option("--family", help="The family of the cards that have none.")] = ANY_FAMILY,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only print what would change.")] = False,
    note: NoteOption = "",
    as_json: JsonOption = False,
) -> None:
    """Import skills atomically. Repeating an import changes nothing."""
    from orchestrator.storage.library_access import library_exists
    from skills import importer
    from skills.formats.files import read_skills

    parsed = read_skills(path.expanduser(), family)
    notes = list(parsed.notes)
    if dry_run and not library_exists(db):
        result = importer.ImportResult(added=[card.name for card in parsed.cards])
    else:
        library = _open_library(db, run, create=True)
        result = importer.import_skills(library, parsed, dry_run, note or f"imported from {sanitize_text(path.name)}")
        notes += importer.describe_omissions(library, parsed, result)
    if long_names := [card.name for card in parsed.cards if len(card.text) > _LONG_CARD_CHARS]:
        notes.append(
            f"{len(long_names)} cards, such as {long_names[0]}, are stored in full but are retrieved only with a "
            "larger skills.prompt_tokens"
        )

    names_by_outcome = importer.serialize_import_result(result)
    if as_json:
        print(json.dumps({**names_by_outcome, "notes": notes, "dry_run": dry_run}))
    else:
        counts = ", ".join(f"{len(names)} {outcome}" for outcome, names in names_by_outcome.items())
        print(f"Dry run: {counts}." if dry_run else f"{counts}.", *notes, sep="\n")


@app.command("export")
def export_skills(
    path: Annotated[Path, typer.Argument(help=".jsonl has all history, .json is a SkillRL bank, else Agent Skills.")],
    db: DbOption,
    run: RunOption = None,
    states: StateFilter = None,
    family: FamilyFilter = None,
    as_json: JsonOption = False,
) -> None:
    """Write skills to a new file or directory."""
    from orchestrator.runtime.files import require_empty_target, write_atomically
    from skills.formats.files import write_skills

    library = _open_library(db, run)
    decisions, _ = _select_skills(library, states, family)
    cards = [decision.card for decision in decisions]
    with write_atomically(require_empty_target(path)) as temporary_path:
        write_skills(library, cards, temporary_path, path.suffix.lower())
    print(json.dumps([card.name for card in cards]) if as_json else f"Wrote {len(cards)} skills to {path}.")


def _select_skills(library: Library, states: list[State] | None, family: str | None) -> tuple[list[Decision], set[str]]:
    """Return the latest decision of each skill that passes the filters, and the skills with a pending change."""
    recorded_decisions, pending_decisions = library.get_history()
    decisions = list(get_latest_decisions(recorded_decisions + pending_decisions).values())
    if states:
        decisions = [decision for decision in decisions if decision.state in states]
    if family:
        decisions = [decision for decision in decisions if decision.card.applies_to(family, level="")]
    pending_names = set() if library.is_shelf else {decision.card.name for decision in pending_decisions}
    return decisions, pending_names


def _print_skills(decisions: Sequence[Decision], pending_names: Collection[str], as_json: bool) -> None:
    from orchestrator.reporting import skill_page

    rows = [decision.json_row | {"pending": decision.card.name in pending_names} for decision in decisions]
    if as_json:
        print(json.dumps(rows))
    else:
        skill_page.print_skill_list(rows)


def _print_confirmation(library: Library, action: str, names: Sequence[str], as_json: bool) -> None:
    if as_json:
        print(json.dumps({"action": action, "names": names}))
        return
    message = f"Recorded: {action} {', '.join(names)}."
    if not library.is_shelf:
        message += " The run applies the change in its next cycle."
    print(message)
