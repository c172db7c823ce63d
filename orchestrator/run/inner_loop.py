"""The policy side of a run: the agent that generates rollouts, the optimizer step and the sampler's weight update."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from orchestrator.algorithms.batch import select_rehearsal_samples
from orchestrator.config import UpdateConfig
from orchestrator.reporting.metrics import PhaseTimer
from orchestrator.rollout.dispatcher import RolloutDispatcher
from orchestrator.rollout.tree import Agent
from orchestrator.run.progress import Progress
from orchestrator.run.self_imitation import SelfImitation
from orchestrator.trainer.samples import TrainingSample

if TYPE_CHECKING:
    from orchestrator.trainer.learner import Learner
    from orchestrator.trainer.trainer import UpdateMetrics


@dataclass(frozen=True)
class InnerLoop:
    config: UpdateConfig
    progress: Progress
    agent: Agent
    dispatcher: RolloutDispatcher
    learner: Learner | None
    """None if the policy is an endpoint, which is never trained."""
    self_imitation: SelfImitation
    max_staleness: int
    """The number of weight updates by which a group may lag the trained policy."""

    def train_and_update_weights(self, samples: Sequence[TrainingSample], timer: PhaseTimer) -> UpdateMetrics:
        """Train the policy on `samples`, and load the new weights into the sampler, which is paused meanwhile."""
        with timer("publish"), self.agent.sampler.pause_generation():
            with timer("update"):
                update_metrics = self._train_policy(samples)
            if not update_metrics.skip_reason:
                self.progress.weight_version += 1
                self.progress.idle_cycle_count = 0
            elif samples:  # A cycle of outages has no samples, and counts against `rollout.max_outages` instead.
                self.progress.idle_cycle_count += 1
            self.agent.sampler.update_weights(self.progress.weight_version)
        return update_metrics

    def _train_policy(self, samples: Sequence[TrainingSample]) -> UpdateMetrics:
        """Take one optimizer step on `samples`, then the rehearsals of its SFT samples, then the replay steps."""
        assert self.learner
        update_metrics = self.learner.train_step(samples)
        rehearsal_samples = select_rehearsal_samples(samples, self.config)
        if rehearsal_samples and not update_metrics.skip_reason:
            for _ in range(self.config.rehearsals):
                update_metrics.add_cost(self.learner.train_step(rehearsal_samples))
        for replay_samples in self.self_imitation.iterate_batches():
            replay_metrics = self.learner.train_step(replay_samples)
            update_metrics.add_cost(replay_metrics)
            if not replay_metrics.skip_reason:
                update_metrics.skip_reason = None
        return update_metrics
