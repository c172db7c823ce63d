"""Loads the weights that a run trains, and opens their sampler. A run without weights never imports this, or torch."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from orchestrator.builders.agent import AgentBuilder
from orchestrator.builders.sampler import SamplingMode, select_sampling_mode
from orchestrator.curriculum.frozen_model import FrozenBaseModel
from orchestrator.rollout.tree import Agent
from orchestrator.run.inputs import RunInputs
from orchestrator.run.policy import RunPolicy
from orchestrator.run.progress import Progress
from orchestrator.run.sampler_check import require_matching_logprobs
from orchestrator.run.seed_skills import require_seed_cards_fit
from orchestrator.trainer.learner import Learner, open_master_learner
from orchestrator.trainer.world import get_world
from orchestrator.warm_start.inputs import WarmStartInputs
from orchestrator.warm_start.pipeline import prepare_initial_weights

_SAMPLER_CHECK_TOKENS = 32
"""The maximum length of the completions on which vLLM is compared with the trainer."""


@contextlib.contextmanager
def open_trainable_policy(
    inputs: RunInputs, agent_builder: AgentBuilder, checkpoint_path: Path | None, progress: Progress
) -> Iterator[RunPolicy]:
    """Yield the policy with the weights of `checkpoint_path`, or with its initial weights, after any warm start."""
    config = inputs.config
    sampling_mode = select_sampling_mode(config)  # It can reject the config, so it precedes the warm start.
    warm_start_inputs = WarmStartInputs(
        config, inputs.pool, inputs.prompts, inputs.sandbox, agent_builder.worker_pool, inputs.terminal
    )
    base_model = prepare_initial_weights(warm_start_inputs, inputs.run_directory)
    with (
        open_master_learner(base_model, checkpoint_path, config, get_world()) as learner,
        _open_agent(inputs, agent_builder, learner, sampling_mode) as agent,
    ):

        @contextlib.contextmanager
        def release_gpu() -> Iterator[None]:
            """Pause the sampler inside the block. One that sleeps meanwhile needs its weights again afterwards."""
            with agent.sampler.pause_generation():
                yield
                agent.sampler.update_weights(progress.weight_version)

        frozen_model = FrozenBaseModel(config.model.name or learner.base_name, config, release_gpu)
        yield RunPolicy(agent, sampling_mode.is_lockstep, sampling_mode.max_staleness, learner, frozen_model)


@contextlib.contextmanager
def _open_agent(
    inputs: RunInputs, agent_builder: AgentBuilder, learner: Learner, sampling_mode: SamplingMode
) -> Iterator[Agent]:
    """Yield the agent that samples from `learner`, after checking a vLLM sampler against the trainer."""
    config = inputs.config
    terminal = inputs.terminal
    chat = agent_builder.build_renderer(learner.policy)
    require_seed_cards_fit(inputs, chat)
    if not learner.policy.uses_tree_attention:
        terminal.log_message("This model cannot use tree attention, so it trains without sharing prefixes.")

    terminal.set_status("starting the sampler")
    with agent_builder.open_learner_agent(learner, chat, sampling_mode, inputs.run_directory.path) as agent:
        if sampling_mode.uses_vllm:
            max_prompt_tokens = agent.limits.context_tokens // 2
            prompt = chat.render_prompt("", [], inputs.pool.get_goal(0))[0][-max_prompt_tokens:]
            max_tokens = min(_SAMPLER_CHECK_TOKENS, len(prompt))
            require_matching_logprobs(agent.sampler, learner, prompt, config.rollout.temperature, max_tokens)
            terminal.log_message(
                f"vLLM agrees with the trainer. Rollouts run up to {sampling_mode.max_staleness} updates ahead."
            )
        yield agent
