"""The policy of a run: weights that it trains, or an endpoint that it only samples from."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from orchestrator.rollout.tree import Agent

if TYPE_CHECKING:
    from orchestrator.curriculum.frozen_model import FrozenBaseModel
    from orchestrator.trainer.learner import Learner


@dataclass(frozen=True)
class RunPolicy:
    """The defaults describe an endpoint."""

    agent: Agent
    is_lockstep: bool = False
    max_staleness: int = 0
    learner: Learner | None = None
    frozen_model: FrozenBaseModel | None = None
