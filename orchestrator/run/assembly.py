"""Opens the policy and builds a run's components, after `run.setup` has validated all that needs no model."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from orchestrator.builders.agent import AgentBuilder
from orchestrator.builders.curriculum import (
    build_proposer,
    build_skill_index,
    build_skill_writer,
    build_snapshot_factory,
)
from orchestrator.curriculum.planner import Planner
from orchestrator.curriculum.reply_memory import ReplyMemory
from orchestrator.curriculum.reply_search import ReplySearch
from orchestrator.curriculum.reply_writer import ReplyWriter
from orchestrator.curriculum.writer_budget import WriterBudget
from orchestrator.reporting.metrics import MetricsRow
from orchestrator.reporting.tracking import open_tracker
from orchestrator.rollout.dispatcher import RolloutDispatcher
from orchestrator.run.checkpoint import Checkpointer, read_progress, restore_outer_loop
from orchestrator.run.heldout_evaluation import HeldoutEvaluator
from orchestrator.run.inner_loop import InnerLoop
from orchestrator.run.inputs import RunInputs
from orchestrator.run.outer_loop import OuterLoop
from orchestrator.run.policy import RunPolicy
from orchestrator.run.progress import Progress
from orchestrator.run.reporter import RunReporter
from orchestrator.run.seed_skills import require_seed_cards_fit
from orchestrator.run.self_imitation import SelfImitation
from orchestrator.run.state import Run
from orchestrator.run.stop_conditions import StopConditions
from skills.retrieval import IndexBuilder


@contextlib.contextmanager
def assemble_run(inputs: RunInputs) -> Iterator[Run]:
    """Yield the run in the state of `inputs.last_commit`, or in its initial state, after any warm start."""
    config = inputs.config
    run_directory = inputs.run_directory
    terminal = inputs.terminal
    commit = inputs.last_commit

    # These can reject the config, so they precede the warm start.
    build_index = build_skill_index(config.skills)
    agent_builder = AgentBuilder(config, inputs.pool.families, inputs.prompts, inputs.sandbox)

    metric_rows = run_directory.rewind_to_cycle(commit.cycle if commit else -1)
    checkpoint_path = run_directory.path / commit.checkpoint if commit else None
    progress = read_progress(checkpoint_path) if checkpoint_path else Progress()

    with contextlib.ExitStack() as stack:
        policy = stack.enter_context(_open_policy(inputs, agent_builder, checkpoint_path, progress))
        agent = policy.agent
        learner = policy.learner
        reply_memory = ReplyMemory(inputs.pool.families.values())
        outer_loop = _build_outer_loop(inputs, policy, metric_rows, reply_memory, build_index)
        dispatcher = stack.enter_context(contextlib.closing(RolloutDispatcher(agent, policy.is_lockstep)))
        search = ReplySearch(config, inputs.pool, reply_memory, dispatcher.roll_out)
        self_imitation = SelfImitation(config, progress, reply_memory, search)
        if checkpoint_path:
            restore_outer_loop(outer_loop, checkpoint_path)
            self_imitation.load_checkpoint(checkpoint_path)
        tracker = stack.enter_context(
            open_tracker(config, run_directory.path, inputs.library.run_id, metric_rows, terminal.log_message)
        )
        agent.sampler.update_weights(progress.weight_version)
        yield Run(
            config=config,
            progress=progress,
            inner_loop=InnerLoop(
                config.update, progress, agent, dispatcher, learner, self_imitation, policy.max_staleness
            ),
            outer_loop=outer_loop,
            evaluator=HeldoutEvaluator(config, progress, inputs.pool.heldout, outer_loop.planner, dispatcher, terminal),
            checkpointer=Checkpointer(config, progress, run_directory, learner, outer_loop, self_imitation),
            reporter=RunReporter(
                config=config,
                progress=progress,
                run_directory=run_directory,
                lifecycle=inputs.lifecycle,
                learner=learner,
                terminal=terminal,
                tracker=tracker,
                metric_rows=metric_rows,
            ),
            stop_conditions=StopConditions(config, progress),
        )


def _open_policy(
    inputs: RunInputs, agent_builder: AgentBuilder, checkpoint_path: Path | None, progress: Progress
) -> contextlib.AbstractContextManager[RunPolicy]:
    if not inputs.config.model.api.url:
        from orchestrator.run.trainable_policy import open_trainable_policy

        return open_trainable_policy(inputs, agent_builder, checkpoint_path, progress)
    agent = agent_builder.build_endpoint_agent(inputs.config.model.api, "model.api")
    require_seed_cards_fit(inputs, agent.chat)
    return contextlib.nullcontext(RunPolicy(agent))


def _build_outer_loop(
    inputs: RunInputs,
    policy: RunPolicy,
    metric_rows: Sequence[MetricsRow],
    reply_memory: ReplyMemory,
    build_index: IndexBuilder,
) -> OuterLoop:
    config = inputs.config
    pool = inputs.pool
    log_message = inputs.terminal.log_message
    frozen_model = policy.frozen_model
    parameter_count = policy.learner.policy.base_model.num_parameters() if policy.learner else 0
    proposer, proposer_model = build_proposer(config, pool, frozen_model, parameter_count, log_message)
    create_snapshot = build_snapshot_factory(config.skills, policy.agent.chat, build_index)
    writer_budget = WriterBudget(inputs.lifecycle, metric_rows, log_message)
    reply_writer = ReplyWriter(reply_memory, inputs.lifecycle)
    return OuterLoop(
        library=inputs.library,
        lifecycle=inputs.lifecycle,
        planner=Planner(pool, proposer, inputs.lifecycle, config, create_snapshot),
        proposer_model=proposer_model,
        writer=build_skill_writer(
            config, pool, frozen_model, writer_budget, reply_writer, log_message, inputs.lifecycle.skills
        ),
        writer_budget=writer_budget,
        families=pool.families,
        # The seed skills of a new run are recorded with cycle 0.
        recorded_decision_count=len(inputs.lifecycle.decisions) if inputs.last_commit else 0,
    )
