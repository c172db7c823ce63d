"""The counters of a run, and their stored form in a checkpoint's state.json."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass
class Progress:
    cycle: int = 0
    weight_version: int = 0
    idle_cycle_count: int = 0
    """The number of consecutive cycles that had known trees and no optimizer step."""
    rollout_count: int = 0
    """The number of training trees so far."""
    heldout_success: float = 0.0
    """The success of the latest held-out evaluation, in the condition of `Config.score_section`."""


def serialize_progress(progress: Progress) -> dict[str, Any]:
    return {
        "cycle": progress.cycle,
        "weight_version": progress.weight_version,
        "idle": progress.idle_cycle_count,
        "rollouts": progress.rollout_count,
        "score": progress.heldout_success,
    }


def deserialize_progress(values: Mapping[str, Any]) -> Progress:
    return Progress(
        cycle=values["cycle"],
        weight_version=values["weight_version"],
        idle_cycle_count=values["idle"],
        rollout_count=values["rollouts"],
        heldout_success=values["score"],
    )
