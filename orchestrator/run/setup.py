"""Opens a run from its config and its directory. A first start is a resume without a commit to return to."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator.agent.prompts import Prompts
from orchestrator.config import Config, WarmStartConfig
from orchestrator.errors import UsageError
from orchestrator.reporting.terminal import Terminal
from orchestrator.run.inputs import RunInputs
from orchestrator.run.seed_skills import load_seed_cards
from orchestrator.run.self_imitation import get_max_replay_steps
from orchestrator.sandbox.factory import open_sandbox
from orchestrator.serving.stored_agent import StoredAgent, find_model
from orchestrator.storage import run_identity
from orchestrator.storage.heldout_split import restore_heldout_split
from orchestrator.storage.prompts import read_run_prompts, resolve_prompts, write_run_prompts
from orchestrator.storage.run_directory import RunDirectory
from orchestrator.tasks.files import has_rows
from orchestrator.tasks.pool import TaskPool, load_task_pool
from orchestrator.tasks.skipped import report_skipped_rows
from skills import database
from skills.cards import Card, Decision, Reason, State, get_latest_decisions
from skills.library import Commit, Library
from skills.lifecycle import SkillLifecycle
from skills.settings import SkillsConfig

if TYPE_CHECKING:
    from orchestrator.run.state import Run


@contextlib.contextmanager
def open_run(config: Config, terminal: Terminal) -> Iterator[Run]:
    """Start or resume the run of `config`. Every check that needs no model runs before torch is imported."""
    with _open_inputs(config, terminal) as inputs:
        terminal.set_status("loading the model")
        from orchestrator.run.assembly import assemble_run

        with assemble_run(inputs) as run:
            yield run


@contextlib.contextmanager
def _open_inputs(config: Config, terminal: Terminal) -> Iterator[RunInputs]:
    """Validate `config`, then lock the run's directory and open its sandbox and its library."""
    _require_valid_policy(config)
    if config.skills.writer.kind == "replies" and not get_max_replay_steps(config):
        raise UsageError("skills.writer.kind=replies needs self-imitation: a local policy, and update.replay_steps > 0")
    run_directory = run_identity.get_run_directory(config)
    is_new_run = not run_directory.has_weights
    if is_new_run and not config.model.api.url:
        _require_valid_trace_source(config.warm_start)

    pool = load_task_pool(config.tasks, config.seed, config.sandbox.packages)
    pool.require_runnable()
    fingerprint = None
    if run_directory.format_version == 1:  # Its stored split is valid only for the same task files.
        fingerprint = run_identity.compute_fingerprint(config)
        run_identity.require_same_run(run_directory, fingerprint)
        restore_heldout_split(pool, run_directory)
    pool.require_training_tasks()

    initial_model = find_model(config.model.name) if is_new_run and config.model.name else None
    if initial_model:
        _require_unseen_heldout(config, pool, initial_model)
    seed_cards = load_seed_cards(config.skills, pool, terminal) if run_directory.last_checkpoint_cycle <= 0 else []

    with contextlib.closing(open_sandbox(config.sandbox, config.limits)) as sandbox, run_directory.acquire_lock():
        engine = database.open_engine(config.library.url or run_directory.default_library_url)
        library = Library(engine, run_identity.claim_run_directory(run_directory, config, fingerprint))
        prompts = _store_prompts(config, run_directory, pool, initial_model)
        last_commit = _resume_library(library, run_directory, config.skills)

        terminal.log_run_start(run_directory.path, sandbox.name, pool, last_commit)
        if skipped_summary := report_skipped_rows(pool, run_directory.path):
            terminal.log_message(skipped_summary, "yellow")
        if last_commit or not config.skills.enabled:
            seed_cards = []
        lifecycle = _load_lifecycle(config.skills, library, seed_cards)
        terminal.warn_if_run_too_short(lifecycle, config, last_commit)
        yield RunInputs(
            config=config,
            run_directory=run_directory,
            pool=pool,
            prompts=prompts,
            sandbox=sandbox,
            library=library,
            lifecycle=lifecycle,
            last_commit=last_commit,
            terminal=terminal,
        )


def _require_valid_policy(config: Config) -> None:
    model = config.model
    if not model.api.url:
        if model.api.model:
            raise UsageError("model.api.model needs model.api.url, the address of its endpoint")
        if not model.name and not (model.shape and config.warm_start.is_enabled):
            raise UsageError("set model.name, or set model.shape and warm_start.trees to train a model from scratch")
    elif model.name or model.shape:
        raise UsageError("model.api.url conflicts with model.name or model.shape: set model=endpoint")
    elif not model.api.model:
        raise UsageError("model.api.url needs model.api.model, the endpoint's name for its model")
    elif not config.skills.enabled:
        raise UsageError("with model.api.url only skills are learned, but skills.enabled is false: use recipe=default")


def _require_valid_trace_source(config: WarmStartConfig) -> None:
    if config.path and config.teacher.url:
        raise UsageError("set only one of warm_start.path and warm_start.teacher.url")
    if config.path and not Path(config.path).expanduser().exists():
        raise UsageError(f"warm_start.path: there is no file or directory {config.path}")
    if config.teacher.team or bool(config.teacher.url) != bool(config.teacher.model):
        raise UsageError("a teacher is an endpoint: set both warm_start.teacher.url and warm_start.teacher.model")


def _require_unseen_heldout(config: Config, pool: TaskPool, initial_model: StoredAgent) -> None:
    """Reject held-out tasks that `initial_model` was trained on.

    Generated tasks are exempt: their world depends on the seed, so an equal goal need not be the same task.
    """
    if all(has_rows(source) for source in (config.tasks, *config.tasks.mix)):
        initial_model.require_unseen(pool.heldout, str(config.model.name))


def _store_prompts(
    config: Config, run_directory: RunDirectory, pool: TaskPool, initial_model: StoredAgent | None
) -> Prompts:
    """Write and return the run's prompts. A new run takes those that `initial_model` was trained on."""
    stored_prompts = read_run_prompts(run_directory)
    if stored_prompts is None and initial_model:
        stored_prompts = initial_model.prompts
    prompts = resolve_prompts(stored_prompts, config, pool.families.values())
    write_run_prompts(run_directory, prompts)
    return prompts


def _resume_library(library: Library, run_directory: RunDirectory, config: SkillsConfig) -> Commit | None:
    """Roll `library` back to its last commit, and return that commit.

    The commit must match the directory, because rewinding to another library's commit would delete valid checkpoints.
    """
    database.upgrade_schema(library.engine)
    # `r2orch skills show` rebuilds a skill's tests from these settings.
    test_settings = {"test": config.test, "margin": config.margin, "alpha": config.alpha, "withdraw": config.withdraw}
    commit = library.resume_run(run_directory.path.name, test_settings)
    if commit and not (run_directory.path / commit.checkpoint).is_dir():
        raise UsageError(f"the library's last commit names {run_directory.path / commit.checkpoint}, which is missing")
    if not commit and run_directory.last_checkpoint_cycle > 0:
        raise UsageError(
            f"{run_directory.path} has checkpoints, but its library has no record of them; "
            "restore the library's database, or set another run_dir"
        )
    return commit


def _load_lifecycle(config: SkillsConfig, library: Library, seed_cards: list[Card]) -> SkillLifecycle:
    """Rebuild the state of every skill from `library`, and put `seed_cards` on trial."""
    decisions = library.load_decisions() + [Decision(card, State.TRIAL, Reason.SEEDED, 0) for card in seed_cards]
    current_cards = [decision.card for decision in get_latest_decisions(decisions).values()]
    return SkillLifecycle(config, decisions, library.load_contrasts(current_cards))
