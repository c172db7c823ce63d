"""Trains a team's links in two stages, inner and then outer. The run directory records each step as a cycle."""

import contextlib
import random
import time
from collections.abc import Iterator, Sequence

import torch
from transformers import get_cosine_schedule_with_warmup

from orchestrator.config import Config
from orchestrator.errors import UsageError
from orchestrator.latent.checkpoint import load_links, load_optimizer_state, load_team_config, save_team_checkpoint
from orchestrator.latent.team import Team, TeamRequest, open_team, validate_team_config
from orchestrator.reporting.terminal import Terminal
from orchestrator.reporting.tracking import open_tracker
from orchestrator.seeds import derive_seed
from orchestrator.storage.run_directory import RunDirectory
from orchestrator.storage.run_identity import claim_run_directory, get_run_directory
from orchestrator.tasks.pool import TaskPool, load_task_pool
from orchestrator.tasks.skipped import report_skipped_rows
from orchestrator.types import Task


def train_team(config: Config, terminal: Terminal) -> RunDirectory:
    """Train the team of `config`, resuming from its last checkpoint if it has one, and return its run directory."""
    validate_team_config(config.team)
    run_directory = get_run_directory(config)
    pool = load_task_pool(config.tasks, config.seed, config.sandbox.packages)
    pool.require_training_tasks()
    build_team_batch(pool, [pool.get_task(0)])  # This rejects a family without solutions before any model is loaded.
    with run_directory.acquire_lock(), contextlib.ExitStack() as stack:
        run_id = claim_run_directory(run_directory, config)
        saved_step = run_directory.last_checkpoint_cycle
        if saved_step > 0:
            terminal.log_message(f"Resuming {run_directory.path} after step {saved_step}.", "bold")
        else:
            terminal.log_message(f"Starting {run_directory.path}.", "bold")
        if skipped_summary := report_skipped_rows(pool, run_directory.path):
            terminal.log_message(skipped_summary, "yellow")

        terminal.set_status("loading the models")
        team = stack.enter_context(open_team(config))
        saved_rows = run_directory.rewind_to_cycle(saved_step)
        tracker = stack.enter_context(
            open_tracker(config, run_directory.path, run_id, saved_rows, terminal.log_message)
        )
        if saved_step >= 0:
            load_links(run_directory.get_checkpoint_path(saved_step), team)
        else:
            save_team_checkpoint(run_directory.get_checkpoint_path(0), team, optimizer=None)

        total_steps = config.team.inner_steps + config.team.outer_steps
        for row, optimizer in _run_training_steps(team, pool, config, run_directory, max(saved_step, 0)):
            step = int(row["cycle"])
            run_directory.append_metrics(row)
            tracker.log_metrics(row)
            terminal.set_status(f"step {step} of {total_steps}")
            if step % config.commit_every == 0 or step == total_steps:
                save_team_checkpoint(run_directory.get_checkpoint_path(step), team, optimizer)
                run_directory.prune_old_files(config.keep)
                terminal.log_message(_format_metrics(row))
    return run_directory


def _run_training_steps(
    team: Team, pool: TaskPool, config: Config, run_directory: RunDirectory, completed_steps: int
) -> Iterator[tuple[dict[str, float], torch.optim.Optimizer]]:
    """Run the steps after `completed_steps`, and yield the metrics row and the optimizer after each one.

    Each stage has its own optimizer and cosine learning-rate schedule. A step with a non-finite gradient is skipped.
    """
    settings = config.team
    stages = (
        ("inner", team.compute_inner_loss, 0, settings.inner_steps),
        ("outer", team.compute_outer_loss, settings.inner_steps, settings.outer_steps),
    )
    for stage, compute_loss, first_step, step_count in stages:
        end_step = first_step + step_count
        team.links.requires_grad_(False)
        parameters = list(team.links[stage].requires_grad_(True).parameters())
        optimizer = torch.optim.AdamW([{"params": parameters, "initial_lr": settings.lr}], lr=settings.lr)
        if first_step < completed_steps < end_step:
            load_optimizer_state(run_directory.get_checkpoint_path(completed_steps), optimizer)
        start_step = max(completed_steps, first_step)
        # This schedule has a closed form. Under the recursive `CosineAnnealingLR`, resuming would change the rounding.
        scheduler = get_cosine_schedule_with_warmup(
            optimizer, num_warmup_steps=0, num_training_steps=step_count, last_epoch=start_step - first_step - 1
        )
        for step in range(start_step, end_step):
            start_time = time.perf_counter()
            requests, solutions = build_team_batch(pool, _sample_step_tasks(pool, config, step))
            loss = compute_loss(requests, solutions)
            loss.backward()
            grad_norm = torch.nn.utils.clip_grad_norm_(parameters, config.update.max_grad_norm)
            row: dict[str, float] = {"cycle": step + 1}
            if grad_norm.isfinite():
                optimizer.step()
                row[f"{stage}/loss"] = loss.item()
                row[f"{stage}/grad_norm"] = grad_norm.item()
            scheduler.step()
            optimizer.zero_grad()
            row["seconds"] = time.perf_counter() - start_time
            yield row, optimizer


def build_team_batch(pool: TaskPool, tasks: Sequence[Task]) -> tuple[list[TeamRequest], list[str]]:
    """Return the request and the gold solution of each task."""
    requests = []
    solutions = []
    for task in tasks:
        family = pool.families[task.family]
        solution = family.solution(task)
        if solution is None:
            raise UsageError(
                f"the task {task.id} has no written solution, which a team needs: choose a family such as tasks=math"
            )
        with contextlib.closing(family.start(task)) as episode:
            requests.append(TeamRequest(episode.goal, episode.context))
        solutions.append(solution)
    return requests, solutions


def list_trained_digests(run_directory: RunDirectory) -> set[int]:
    """Return the digests of the tasks that the team was trained on, by replaying its seeded batches.

    The set is empty if the task files no longer exist.
    """
    config = load_team_config(run_directory.path)
    try:
        pool = load_task_pool(config.tasks, config.seed, config.sandbox.packages)
    except UsageError:
        return set()
    steps = range(run_directory.last_checkpoint_cycle)
    return {task.digest() for step in steps for task in _sample_step_tasks(pool, config, step)}


def _sample_step_tasks(pool: TaskPool, config: Config, step: int) -> list[Task]:
    rng = random.Random(derive_seed(config.seed, step))
    return [pool.get_task(index) for index in pool.sample_tasks(config.team.batch, rng)]


def _format_metrics(row: dict[str, float]) -> str:
    return "  ".join(f"{key} {value:.4g}" for key, value in row.items()).replace("cycle", "step")
