"""Selects the in-process sampler that a model's architecture supports."""

from orchestrator.agent.chat import ChatRenderer
from orchestrator.config import Config
from orchestrator.inference.generate_sampler import GenerateSampler
from orchestrator.inference.local_sampler import LocalSampler
from orchestrator.inference.sampler import Sampler
from orchestrator.models.policy import Policy


def build_local_sampler(policy: Policy, chat: ChatRenderer, config: Config) -> Sampler:
    sampler_class = LocalSampler if policy.uses_tree_attention else GenerateSampler
    return sampler_class(policy, chat, config.sampler)
