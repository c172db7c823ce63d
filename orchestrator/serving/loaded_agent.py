"""Loads a stored agent for inference: its frozen model, its sampler, a sandbox and its skills."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from orchestrator.builders.agent import AgentBuilder
from orchestrator.config import Config, WorkerConfig
from orchestrator.models.adapters import get_adapter_rank
from orchestrator.rollout.tree import Agent
from orchestrator.sandbox.factory import open_sandbox
from orchestrator.serving.stored_agent import StoredAgent
from orchestrator.storage.prompts import resolve_prompts
from orchestrator.tasks.protocol import Family
from skills.retrieval import SkillSnapshot


@dataclass(frozen=True)
class LoadedAgent:
    agent: Agent
    skill_snapshot: SkillSnapshot
    is_lockstep: bool


def get_policy_endpoint(config: Config) -> WorkerConfig:
    """Return the endpoint that is scored in place of local weights. Its `url` is None if there is none."""
    return config.model.api if config.model.api.url and not config.eval.api.url else config.eval.api


@contextlib.contextmanager
def load_agent(
    config: Config,
    stored_agent: StoredAgent,
    families: Mapping[str, Family],
    log_directory: Path,
    api_setting: str = "eval.api",
) -> Iterator[LoadedAgent]:
    """Yield `stored_agent`, on its endpoint if it has one. Errors call `config.eval.api` by `api_setting`."""
    lora_rank = get_adapter_rank(stored_agent.adapter_path) if stored_agent.adapter_path else 0
    config = replace(
        config, model=replace(config.model, lora_rank=lora_rank), rollout=replace(config.rollout, staleness=0)
    )
    prompts = resolve_prompts(stored_agent.prompts, config, families.values())
    with contextlib.ExitStack() as stack:
        sandbox = stack.enter_context(contextlib.closing(open_sandbox(config.sandbox, config.limits)))
        builder = AgentBuilder(config, families, prompts, sandbox)
        if (api := get_policy_endpoint(config)).url:
            agent = builder.build_endpoint_agent(api, api_setting if config.eval.api.url else "model.api")
            is_lockstep = False
        else:
            agent, is_lockstep = stack.enter_context(_open_model_agent(builder, config, stored_agent, log_directory))
        yield LoadedAgent(agent, _build_skill_snapshot(config, stored_agent, agent), is_lockstep)


@contextlib.contextmanager
def _open_model_agent(
    builder: AgentBuilder, config: Config, stored_agent: StoredAgent, log_directory: Path
) -> Iterator[tuple[Agent, bool]]:
    """Load the weights of `stored_agent`, and yield the agent and whether it samples in lockstep."""
    from orchestrator.builders.sampler import select_sampling_mode
    from orchestrator.models.policy import load_frozen_policy

    sampling_mode = select_sampling_mode(config)
    if not sampling_mode.uses_vllm:
        policy = load_frozen_policy(stored_agent.base_model, stored_agent.adapter_path, config.model)
        yield builder.build_local_agent(policy), True
        return

    from orchestrator.trainer.learner import Learner
    from orchestrator.trainer.world import World

    # The vLLM sampler takes its weights from a learner, even if nothing is trained.
    learner = Learner(stored_agent.base_model, stored_agent.adapter_path, config, World(), for_training=False)
    chat = builder.build_renderer(learner.policy)
    with builder.open_learner_agent(learner, chat, sampling_mode, log_directory) as agent:
        agent.sampler.update_weights(0)
        yield agent, sampling_mode.is_lockstep


def _build_skill_snapshot(config: Config, stored_agent: StoredAgent, agent: Agent) -> SkillSnapshot:
    if not stored_agent.cards:
        return SkillSnapshot()
    from orchestrator.builders.curriculum import build_skill_index, build_snapshot_factory

    create_snapshot = build_snapshot_factory(config.skills, agent.chat, build_skill_index(config.skills))
    return create_snapshot(stored_agent.cards)
