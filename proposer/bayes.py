"""The default Proposer: samples tasks by the square of their expected learnability, under a decaying Beta posterior.

It samples because a greedy choice would fill a batch with one kind of task, and the policy would forget the others.

The prior is hierarchical (family, then level, then retrieved skills), so an unseen task has an informative one. Only a
shortlist is scored, so the cost of a proposal does not depend on the size of the catalog. In a family that generates
its tasks, a level is unlocked once the success at the level below it reaches `proposer.unlock`.
"""

import heapq
import random
from collections.abc import Collection, Iterable, Sequence
from statistics import fmean
from typing import Any

from proposer.protocol import GetSkillNames, Observation, Proposer, Scope, TaskCatalog
from proposer.settings import ProposerConfig

_PRIOR_GROUP_COUNT = 3.0
"""The weight of a prior, as a number of pseudo-observations."""
_GLOBAL_PRIOR_MEAN = 0.5
_SHORTLIST_FACTOR = 8
"""For each proposed task, the shortlist has this many random tasks, and this many with the highest learnability."""
_MIN_GROUP_COUNT = 1e-3
"""A task's statistics are discarded once their decayed group count falls to this value."""
_MIN_SAMPLING_WEIGHT = 1e-12

type Statistics = tuple[float, float, int]
"""The decayed sum of the observed values, the decayed group count, and the cycle up to which both are decayed."""


class BayesProposer(Proposer):
    def __init__(self, catalog: TaskCatalog, config: ProposerConfig) -> None:
        self._catalog = catalog
        self._config = config
        self._task_statistics: dict[int, Statistics] = {}
        self._pooled_statistics: dict[str, Statistics] = {}
        """Learnability by family, level and skill, and success by scope. The keys are stored in checkpoints."""
        self._solved_scopes: set[Scope] = set()

    def propose_tasks(self, count: int, cycle: int, get_skill_names: GetSkillNames, rng: random.Random) -> list[int]:
        shortlist_size = _SHORTLIST_FACTOR * count
        sampled_tasks: list[int] = []
        while len(sampled_tasks) < shortlist_size:
            sampled_tasks += filter(self.is_unlocked, self._catalog.sample_tasks(shortlist_size, rng))
        distinct_tasks = list(dict.fromkeys(sampled_tasks))
        if len(distinct_tasks) <= count:
            return sampled_tasks[:count]
        random_tasks = distinct_tasks[:shortlist_size]
        best_tasks = self._find_best_tasks(shortlist_size, cycle)
        uniform_count = sum(rng.random() < self._config.floor for _ in range(count))
        uniform_picks = random_tasks[:uniform_count]

        # Importance weights: a random task represents many others. Without them, the few tasks with observations
        # would displace an unobserved remainder that is equally learnable.
        random_task_weight = max(1, (self._catalog.size - len(best_tasks)) / len(random_tasks))
        importance_weights = dict.fromkeys(random_tasks, random_task_weight) | dict.fromkeys(best_tasks, 1)
        sampling_weights = {}
        for task_index in sorted(importance_weights.keys() - uniform_picks):
            mean = self.compute_posterior_mean(task_index, cycle, get_skill_names(task_index))
            sampling_weights[task_index] = importance_weights[task_index] * (mean**2 + _MIN_SAMPLING_WEIGHT)
        picks = uniform_picks + _sample_without_replacement(sampling_weights, count - len(uniform_picks), rng)
        return rng.sample(picks, count)

    def compute_posterior_mean(self, task_index: int, cycle: int, skill_names: Collection[str]) -> float:
        """Return the task's expected learnability. Each level of the hierarchy is the prior of the next."""
        pooled = self._pooled_statistics
        family_key, level_key, *skill_keys = self._get_pooling_keys(task_index, skill_names)
        family_mean = self._shrink_mean(pooled.get(family_key), _GLOBAL_PRIOR_MEAN, cycle)
        level_mean = self._shrink_mean(pooled.get(level_key), family_mean, cycle)
        skill_means = [self._shrink_mean(pooled.get(key), level_mean, cycle) for key in skill_keys]
        prior_mean = fmean(skill_means) if skill_means else level_mean
        return self._shrink_mean(self._task_statistics.get(task_index), prior_mean, cycle)

    def is_unlocked(self, task_index: int) -> bool:
        easier_scope = self._catalog.get_easier_scope(self._catalog.get_scope(task_index))
        return easier_scope is None or easier_scope in self._solved_scopes or not self._config.unlock

    def add_observations(self, observations: Sequence[Observation]) -> None:
        if not observations:
            return
        for observation in observations:
            self._record_learnability(observation)
            self._record_success(observation)
        cycle = observations[-1].cycle
        self._task_statistics = {
            task_index: statistics
            for task_index, statistics in self._task_statistics.items()
            if self._apply_decay(statistics, cycle)[1] > _MIN_GROUP_COUNT
        }

    def reset_skill_statistics(self, skill_name: str, task_indices: Iterable[int]) -> None:
        self._pooled_statistics.pop(f"skill {skill_name}", None)
        for task_index in task_indices:
            self._task_statistics.pop(task_index, None)

    def state_dict(self) -> Any:
        return {
            "tasks": list(self._task_statistics.items()),
            "pools": self._pooled_statistics,
            "reached": sorted(self._solved_scopes),
        }

    def load_state_dict(self, state: Any) -> None:
        self._task_statistics = {task_index: tuple(statistics) for task_index, statistics in state["tasks"]}
        self._pooled_statistics = {key: tuple(statistics) for key, statistics in state["pools"].items()}
        self._solved_scopes = set(map(tuple, state["reached"]))

    def _find_best_tasks(self, count: int, cycle: int) -> list[int]:
        """Return the `count` observed tasks with the largest decayed sum of learnability."""
        statistics = self._task_statistics
        return heapq.nlargest(count, statistics, key=lambda index: self._apply_decay(statistics[index], cycle)[0])

    def _record_learnability(self, observation: Observation) -> None:
        learnability = min(max(observation.learnability, 0.0), 1.0)  # The paper's score can exceed both bounds.
        self._accumulate_value(self._task_statistics, observation.task_index, learnability, observation.cycle)
        for key in self._get_pooling_keys(observation.task_index, observation.skill_names):
            self._accumulate_value(self._pooled_statistics, key, learnability, observation.cycle)

    def _record_success(self, observation: Observation) -> None:
        scope = self._catalog.get_scope(observation.task_index)
        key = f"success {' '.join(scope)}"
        self._accumulate_value(self._pooled_statistics, key, observation.success, observation.cycle)
        success_sum, group_count, _ = self._pooled_statistics[key]
        if success_sum >= self._config.unlock * (group_count + _PRIOR_GROUP_COUNT):
            self._solved_scopes.add(scope)

    def _get_pooling_keys(self, task_index: int, skill_names: Collection[str]) -> list[str]:
        family, level = self._catalog.get_scope(task_index)
        return [f"family {family}", f"level {family} {level}", *(f"skill {name}" for name in sorted(skill_names))]

    def _accumulate_value[K](self, statistics_by_key: dict[K, Statistics], key: K, value: float, cycle: int) -> None:
        total, group_count = self._apply_decay(statistics_by_key.get(key), cycle)
        statistics_by_key[key] = (total + value, group_count + 1, cycle)

    def _shrink_mean(self, statistics: Statistics | None, prior_mean: float, cycle: int) -> float:
        """Return the mean of the Beta posterior with the given prior mean."""
        total, group_count = self._apply_decay(statistics, cycle)
        return (total + _PRIOR_GROUP_COUNT * prior_mean) / (group_count + _PRIOR_GROUP_COUNT)

    def _apply_decay(self, statistics: Statistics | None, cycle: int) -> tuple[float, float]:
        """Return the sum and the group count of `statistics`, decayed up to `cycle`."""
        total, group_count, last_cycle = statistics or (0.0, 0.0, cycle)
        factor = self._config.decay ** (cycle - last_cycle)
        return total * factor, group_count * factor


def _sample_without_replacement(weights: dict[int, float], count: int, rng: random.Random) -> list[int]:
    """Return a weighted sample of `count` keys, as the first arrivals of an exponential race."""
    arrival_times = {key: rng.expovariate(weight) for key, weight in weights.items()}
    return heapq.nsmallest(count, arrival_times, key=arrival_times.__getitem__)
