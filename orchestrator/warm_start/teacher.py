"""Collects SFT traces from a teacher model behind an endpoint, by evaluating it on training tasks."""

import random
from dataclasses import replace
from pathlib import Path

from orchestrator.agent.prompts import build_default_prompts
from orchestrator.config import API_CONCURRENCY, Config, EvalConfig, Limits, RolloutConfig
from orchestrator.errors import UsageError
from orchestrator.reporting.failures import explain_failures
from orchestrator.seeds import derive_seed
from orchestrator.serving.evaluation_rollouts import Evaluation
from orchestrator.serving.stored_agent import StoredAgent
from orchestrator.tasks.pool import TaskPool
from orchestrator.types import Task
from orchestrator.warm_start.inputs import WarmStartInputs

_DEFAULT_TEACHER_TREES = 256


def collect_teacher_traces(inputs: WarmStartInputs, directory: Path) -> None:
    """Write the teacher's trees to `directory`. Tasks that already have a result there are not requested again.

    The teacher's prompt has the built-in instructions, followed by `rollout.instructions` if that is set.
    """
    config = inputs.config
    terminal = inputs.terminal
    teacher_config = _build_teacher_config(config)
    prompts = build_default_prompts(teacher_config.rollout)
    if config.rollout.instructions:
        prompts = replace(prompts, instructions=f"{prompts.instructions} {config.rollout.instructions}")
    evaluation = Evaluation(
        config=teacher_config,
        stored_agent=StoredAgent({}, "", prompts=prompts),
        families=inputs.pool.families,
        tasks=_sample_teacher_tasks(inputs.pool, config),
        api_setting="warm_start.teacher",
    )
    with evaluation.claim_directory(directory, evaluation.compute_id(ignored=("url", "tasks"))):
        results = evaluation.collect_results(directory, lambda text: terminal.report_progress(f"teacher: {text}"))
    solved_count = sum(result["success"] == 1 for result in results)
    terminal.log_message(f"The teacher solved {solved_count} of {len(results)} training tasks.")
    if not solved_count:
        terminal.log_message(explain_failures(directory) or "")
        raise UsageError(f"warm_start.teacher solved no task, so there is nothing to imitate; see {directory}")


def _build_teacher_config(config: Config) -> Config:
    return Config(
        seed=config.seed,
        tasks=config.tasks,
        limits=replace(
            config.limits,
            reply_tokens=config.warm_start.teacher.reply_tokens,
            context_tokens=max(config.limits.context_tokens, Limits.context_tokens),
        ),
        sandbox=config.sandbox,
        rollout=RolloutConfig(concurrency=API_CONCURRENCY, mention_inherit=config.rollout.mention_inherit),
        workers=config.workers,
        scoring=config.scoring,
        eval=EvalConfig(api=config.warm_start.teacher),
    )


def _sample_teacher_tasks(pool: TaskPool, config: Config) -> list[Task]:
    """Return distinct training tasks. A larger `warm_start.trees` only appends to them."""
    task_count = min(config.warm_start.trees or _DEFAULT_TEACHER_TREES, pool.size)
    rng = random.Random(derive_seed(config.seed, "teacher"))
    task_indices: dict[int, None] = {}
    while len(task_indices) < task_count:
        task_indices[pool.sample_tasks(1, rng)[0]] = None
    return [pool.get_task(index) for index in task_indices]
