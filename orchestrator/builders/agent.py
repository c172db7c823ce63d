"""Builds the agent for training, evaluation and `solve` alike. Only the source of its completions differs.

Imports are deferred so that an endpoint's agent loads no torch, and a local agent no HTTP client.
"""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator.agent.chat import BaseChatRenderer, ChatRenderer, build_chat_renderer
from orchestrator.agent.prompts import Prompts
from orchestrator.builders.workers import build_scorer, build_worker_pool
from orchestrator.config import Config, WorkerConfig
from orchestrator.inference.sampler import Sampler
from orchestrator.rollout.tree import Agent
from orchestrator.sandbox.protocol import Sandbox
from orchestrator.tasks.protocol import Family

if TYPE_CHECKING:
    from orchestrator.builders.sampler import SamplingMode
    from orchestrator.models.policy import Policy
    from orchestrator.trainer.learner import Learner


class AgentBuilder:
    def __init__(self, config: Config, families: Mapping[str, Family], prompts: Prompts, sandbox: Sandbox) -> None:
        """Build the workers and the judge, so that their settings are validated before the policy loads."""
        self._config = config
        self._families = families
        self._prompts = prompts
        self._sandbox = sandbox
        self.worker_pool = build_worker_pool(config)
        self._scorer = build_scorer(config)

    def build_renderer(self, policy: Policy) -> ChatRenderer:
        return build_chat_renderer(policy.base_model, policy.tokenizer, self._config.model, self._prompts)

    @contextlib.contextmanager
    def open_learner_agent(
        self, learner: Learner, chat: ChatRenderer, sampling_mode: SamplingMode, log_directory: Path
    ) -> Iterator[Agent]:
        """Yield an agent whose sampler takes the weights of `learner` at each `update_weights`."""
        from orchestrator.builders.sampler import open_sampler

        context_tokens = self._get_context_tokens(learner.policy)
        with open_sampler(self._config, sampling_mode, learner, chat, context_tokens, log_directory) as sampler:
            yield self._build_agent(chat, sampler, context_tokens)

    def build_local_agent(self, policy: Policy) -> Agent:
        """Return an agent that samples from the frozen `policy` in this process."""
        from orchestrator.inference.in_process import build_local_sampler

        chat = self.build_renderer(policy)
        sampler = build_local_sampler(policy, chat, self._config)
        return self._build_agent(chat, sampler, self._get_context_tokens(policy))

    def build_endpoint_agent(self, api: WorkerConfig, config_key: str) -> Agent:
        """Return an agent that samples from the endpoint `api`, which errors call `config_key`."""
        from orchestrator.inference.endpoint_sampler import ApproximateChatRenderer, EndpointSampler
        from orchestrator.inference.endpoint_worker import EndpointClient

        limits = self._config.limits
        chat = ApproximateChatRenderer()
        sampler = EndpointSampler(EndpointClient(api, config_key), chat, limits.reasoning_tokens)
        return self._build_agent(chat, sampler, limits.context_tokens)

    def _get_context_tokens(self, policy: Policy) -> int:
        return min(self._config.limits.context_tokens, policy.max_positions)

    def _build_agent(self, chat: BaseChatRenderer, sampler: Sampler, context_tokens: int) -> Agent:
        return Agent(
            families=self._families,
            chat=chat,
            sampler=sampler,
            sandbox=self._sandbox,
            limits=replace(self._config.limits, context_tokens=context_tokens),
            config=self._config.rollout,
            worker_pool=self.worker_pool,
            scorer=self._scorer,
            prompts=self._prompts,
        )
