"""The R²Orch paper's Proposer: a model picks two of eight tasks, and is trained toward the more learnable one."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Protocol

from proposer.protocol import GetSkillNames, Observation, Proposer, TaskCatalog

LETTERS = "ABCDEFGH"
_MAX_GOAL_CHARS = 200
_MIN_PROBABILITY = 1e-30
"""Keeps the second pick possible if the first has all of the probability."""


@dataclass(frozen=True)
class PairSample:
    """A training sample for the Proposer's model: two picks from one prompt, as indices into `LETTERS`."""

    prompt: str
    first_choice: int
    second_choice: int
    advantage: float
    """The advantage of the first pick. That of the second is its negative."""


class ProposerModel(Protocol):
    def compute_probabilities(self, prompts: Sequence[str]) -> list[list[float]]:
        """Return, for each prompt, the probability of each of `LETTERS` as the reply."""

    def train_step(self, samples: Sequence[PairSample]) -> None: ...


@dataclass(frozen=True)
class _ProposedPair:
    cycle: int
    prompt: str
    choices: tuple[int, int]
    task_indices: tuple[int, int]


def compute_pairwise_advantages(reward_pairs: Sequence[tuple[float, float]]) -> list[float]:
    """Return (R_a − R_b) / 2 for each pair, normalized to unit RMS."""
    advantages = [(first_reward - second_reward) / 2 for first_reward, second_reward in reward_pairs]
    rms = math.sqrt(fmean(advantage**2 for advantage in advantages)) if advantages else 0
    return [advantage / rms if rms else 0.0 for advantage in advantages]


class LlmProposer(Proposer):
    def __init__(self, catalog: TaskCatalog, model: ProposerModel) -> None:
        self._catalog = catalog
        self._model = model
        self._pending_pairs: list[_ProposedPair] = []
        self._rewards: dict[tuple[int, int], float] = {}
        """Learnability by cycle and task index."""

    def propose_tasks(self, count: int, cycle: int, get_skill_names: GetSkillNames, rng: random.Random) -> list[int]:
        shortlists = [self._catalog.sample_tasks(len(LETTERS), rng) for _ in range((count + 1) // 2)]
        prompts = [self._build_prompt(shortlist, get_skill_names) for shortlist in shortlists]
        distributions = self._model.compute_probabilities(prompts)
        picks: list[int] = []
        for shortlist, prompt, probabilities in zip(shortlists, prompts, distributions, strict=True):
            first, second = _sample_pair(probabilities, rng)
            task_indices = (shortlist[first], shortlist[second])
            self._pending_pairs.append(_ProposedPair(cycle, prompt, (first, second), task_indices))
            picks += task_indices
        return picks[:count]

    def add_observations(self, observations: Sequence[Observation]) -> None:
        """Train on the pairs that now have both rewards.

        Groups arrive in launch order, so a pair that is incomplete when a later cycle's group arrives is discarded.
        """
        for observation in observations:
            self._rewards[observation.cycle, observation.task_index] = observation.learnability
        complete_pairs = [pair for pair in self._pending_pairs if self._has_both_rewards(pair)]
        advantages = compute_pairwise_advantages([self._get_rewards(pair) for pair in complete_pairs])
        if any(advantages):
            samples = [
                PairSample(pair.prompt, *pair.choices, advantage)
                for pair, advantage in zip(complete_pairs, advantages, strict=True)
            ]
            self._model.train_step(samples)
        latest_cycle = max((observation.cycle for observation in observations), default=0)
        self._pending_pairs = [
            pair for pair in self._pending_pairs if pair.cycle >= latest_cycle and pair not in complete_pairs
        ]
        self._rewards = {key: reward for key, reward in self._rewards.items() if key[0] >= latest_cycle}

    def _has_both_rewards(self, pair: _ProposedPair) -> bool:
        return all((pair.cycle, task_index) in self._rewards for task_index in pair.task_indices)

    def _get_rewards(self, pair: _ProposedPair) -> tuple[float, float]:
        first_task, second_task = pair.task_indices
        return self._rewards[pair.cycle, first_task], self._rewards[pair.cycle, second_task]

    def _build_prompt(self, task_indices: Sequence[int], get_skill_names: GetSkillNames) -> str:
        lines = ["Which task will an agent sometimes solve and sometimes fail?"]
        for letter, task_index in zip(LETTERS, task_indices, strict=True):
            tags = ", ".join([*self._catalog.get_scope(task_index), *sorted(get_skill_names(task_index))])
            goal = " ".join(self._catalog.get_goal(task_index).split())[:_MAX_GOAL_CHARS]
            lines.append(f"{letter}. [{tags}] {goal}")
        lines.append("Reply with its letter.")
        return "\n".join(lines)


def _sample_pair(probabilities: Sequence[float], rng: random.Random) -> tuple[int, int]:
    """Sample two indices without replacement."""
    indices = range(len(probabilities))
    (first,) = rng.choices(indices, probabilities)
    remaining_weights = [probability + _MIN_PROBABILITY for probability in probabilities]
    remaining_weights[first] = 0.0
    (second,) = rng.choices(indices, remaining_weights)
    return first, second
