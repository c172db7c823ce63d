"""Decides when a run stops: at its budget or target, without learning signal, after outages, or on a signal."""

from collections.abc import Sequence

from orchestrator.config import Config
from orchestrator.errors import Outage
from orchestrator.run.progress import Progress
from orchestrator.types import Group


class StopConditions:
    def __init__(self, config: Config, progress: Progress) -> None:
        self._config = config
        self._progress = progress
        self._is_stop_requested = False
        self._is_interrupted = False
        self._outage_cycle_count = 0

    @property
    def is_idle(self) -> bool:
        """Whether the last `rollout.max_idle` cycles had no learning signal."""
        return self._progress.idle_cycle_count >= self._config.rollout.max_idle

    @property
    def is_finished(self) -> bool:
        """Whether the run is complete, so that the same command would train no further."""
        progress = self._progress
        return self.is_idle or self._config.has_reached_stop_condition(
            progress.cycle, progress.rollout_count, progress.heldout_success
        )

    @property
    def should_stop(self) -> bool:
        return self.is_finished or self._is_interrupted

    def request_stop(self) -> None:
        """Ask the run to stop after its next checkpoint. A signal handler may call this at any time."""
        self._is_stop_requested = True

    def accept_stop_request(self) -> None:
        """Let a pending request take effect.

        This precedes the decision to save a checkpoint. A request that arrives after that decision waits for the next
        cycle, so the run never stops on a cycle without a checkpoint.
        """
        self._is_interrupted = self._is_stop_requested

    def check_outages(self, groups: Sequence[Group]) -> None:
        """Count a cycle in which every tree had an outage, and raise `Outage` at `rollout.max_outages` in a row."""
        outages = [tree.outage for group in groups for tree in group.trees]
        if outages and all(outages):
            self._outage_cycle_count += 1
        else:
            self._outage_cycle_count = 0
        if self._outage_cycle_count >= self._config.rollout.max_outages:
            raise Outage(
                "rollouts",
                f"{self._outage_cycle_count} cycles in a row had no known tree (rollout.max_outages); "
                f"the last error was {outages[-1]}",
            )
