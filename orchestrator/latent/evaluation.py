"""Scores a trained team on held-out tasks, always together with the ablations that show what its links contribute."""

import asyncio
import contextlib
import json
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch

from orchestrator.config import Config
from orchestrator.errors import UsageError
from orchestrator.latent.checkpoint import open_trained_team
from orchestrator.latent.team import MessageMode, Team, TeamResponse
from orchestrator.latent.training import build_team_batch, list_trained_digests
from orchestrator.reporting.intervals import compute_wilson_interval
from orchestrator.seeds import derive_seed
from orchestrator.storage.run_identity import get_run_directory
from orchestrator.tasks.contamination import require_unseen_tasks
from orchestrator.tasks.family_calls import attribute_errors_to_task, maybe_await
from orchestrator.tasks.pool import TaskPool, load_task_pool
from orchestrator.types import Task


@dataclass(frozen=True)
class _TaskResult:
    score: float
    decoded_tokens: int
    batch_loss: float
    seconds: float
    """The batch's generation time, divided by its size."""


def evaluate_team(config: Config, report_progress: Callable[[str], None] = lambda text: None) -> list[dict[str, Any]]:
    """Return one row of scores for each `MessageMode`, and write them to `scores.json` in the run directory."""
    pool = load_task_pool(config.tasks, config.seed, config.sandbox.packages)
    if len(pool.heldout) < 2:
        raise UsageError(
            f"shuffling messages needs at least 2 held-out tasks, and there are {len(pool.heldout)}: "
            "raise tasks.heldout or set tasks.heldout_path"
        )
    run_directory = get_run_directory(config)
    require_unseen_tasks(pool.heldout, list_trained_digests(run_directory), "this team")

    # The remainder is spread over the batches, because a last batch of one row could not be shuffled.
    batch_count = max(1, len(pool.heldout) // config.team.eval_batch)
    batches = [pool.heldout[index::batch_count] for index in range(batch_count)]
    rows = []
    with open_trained_team(config) as team:
        for mode in MessageMode:
            report_progress(f"scoring: {mode}")
            results = []
            for index, tasks in enumerate(batches):
                results += _evaluate_batch(team, pool, tasks, mode, derive_seed(config.seed, index))
            rows.append(_build_score_row(mode, results))
    run_directory.write_text("scores.json", json.dumps({"rounds": config.team.rounds, "scores": rows}, indent=2))
    return rows


def _build_score_row(mode: MessageMode, results: Sequence[_TaskResult]) -> dict[str, Any]:
    """Return a row of `scores.json` and of `team eval --json`. `low` and `high` bound the accuracy at 95%."""
    scores = [result.score for result in results]
    low, high = compute_wilson_interval(scores)
    return {
        "talk": mode.value,
        "tasks": len(results),
        "low": low,
        "high": high,
        "accuracy": fmean(scores),
        "loss": fmean(result.batch_loss for result in results),
        "decoded": fmean(result.decoded_tokens for result in results),
        "seconds": fmean(result.seconds for result in results),
    }


@torch.no_grad()
def _evaluate_batch(
    team: Team, pool: TaskPool, tasks: Sequence[Task], mode: MessageMode, seed: int
) -> list[_TaskResult]:
    requests, solutions = build_team_batch(pool, tasks)
    sampler = team.build_sampler(seed)
    start_time = time.perf_counter()
    state, suffix, decoded_counts = team.run_rounds(requests, mode, sampler)
    responses = asyncio.run(team.generate_answers(state.clone_state(), suffix, decoded_counts, sampler))
    seconds_per_task = (time.perf_counter() - start_time) / len(tasks)

    scores = asyncio.run(_score_responses(pool, tasks, responses))
    loss = team.compute_cross_entropy(state, suffix, solutions).item()
    return [
        _TaskResult(score, response.decoded_tokens, loss, seconds_per_task)
        for score, response in zip(scores, responses, strict=True)
    ]


async def _score_responses(pool: TaskPool, tasks: Sequence[Task], responses: Sequence[TeamResponse]) -> list[float]:
    async def score_response(task: Task, response: TeamResponse) -> float:
        family = pool.families[task.family]
        with attribute_errors_to_task(), contextlib.closing(family.start(task)) as episode:
            return float(await maybe_await(episode.score(family.answer_in(response.text))))

    return await asyncio.gather(*map(score_response, tasks, responses, strict=True))
