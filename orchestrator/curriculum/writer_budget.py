"""Stops `skills.writer.kind=auto` from spending time on a base model that cannot write a valid card."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from skills.cards import Reason
from skills.lifecycle import SkillLifecycle

MAX_REFUSALS = 8
_METRIC_PREFIX = "skills/refused/"


class WriterBudget:
    """Its state follows from the run's metrics and decisions, so a resumed run stops at the same cycle."""

    def __init__(
        self, lifecycle: SkillLifecycle, metric_rows: Iterable[Mapping[str, Any]], log_message: Callable[[str], None]
    ) -> None:
        self._lifecycle = lifecycle
        self._log_message = log_message
        self._refusal_count = sum(
            count for row in metric_rows for key, count in row.items() if key.startswith(_METRIC_PREFIX)
        )
        self._has_logged = False

    def add_refusals(self, counts_by_reason: Mapping[str, int]) -> None:
        self._refusal_count += sum(counts_by_reason.values())

    def allow_base_model(self) -> bool:
        """Return False once `MAX_REFUSALS` cards have been refused and none accepted, and log that once."""
        if self._refusal_count < MAX_REFUSALS:
            return True
        if any(decision.reason in (Reason.DISTILLED, Reason.REWRITTEN) for decision in self._lifecycle.decisions):
            return True
        if not self._has_logged:
            self._has_logged = True
            self._log_message(
                f"The base model stops writing skills: all {self._refusal_count} cards so far were refused. "
                "In a new run, skills.writer.url names a stronger writer, and skills.writer.kind=base keeps this one."
            )
        return False
