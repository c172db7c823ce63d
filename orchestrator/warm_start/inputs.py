"""The inputs that all stages of the warm start share."""

from collections.abc import Sequence
from dataclasses import dataclass

from orchestrator.agent.chat import ChatRenderer
from orchestrator.agent.prompts import Prompts
from orchestrator.config import Config, Limits
from orchestrator.inference.scripted_sampler import ScriptedSampler
from orchestrator.inference.worker_pool import WorkerPool
from orchestrator.reporting.terminal import Terminal
from orchestrator.rollout.tree import Agent
from orchestrator.sandbox.protocol import Sandbox
from orchestrator.tasks.pool import TaskPool
from orchestrator.types import Script


@dataclass(frozen=True)
class WarmStartInputs:
    config: Config
    pool: TaskPool
    prompts: Prompts
    sandbox: Sandbox
    worker_pool: WorkerPool
    terminal: Terminal

    def build_scripted_agent(self, chat: ChatRenderer, limits: Limits, scripts: Sequence[Script] = ()) -> Agent:
        """Return an agent with the run's prompts and tools, whose replies come from `scripts`."""
        return Agent(
            families=self.pool.families,
            chat=chat,
            sampler=ScriptedSampler(scripts, chat),
            sandbox=self.sandbox,
            limits=limits,
            config=self.config.rollout,
            worker_pool=self.worker_pool,
            prompts=self.prompts,
        )
