"""Specifies each group before its rollouts start: the task, the skill snapshot, the candidate skills and the arms.

The assignment of trees to arms is random and precedes every outcome, so each group is a randomized experiment.
"""

import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from statistics import fmean
from typing import Any

from orchestrator.config import Config
from orchestrator.curriculum.arms import assign_hidden_skills, compute_max_candidates
from orchestrator.curriculum.contrasts import compute_paper_scores, compute_variance_score
from orchestrator.rollout.dispatcher import GroupSpec
from orchestrator.rollout.tree import RolloutRequest
from orchestrator.seeds import derive_seed
from orchestrator.tasks.pool import TaskPool
from orchestrator.types import Group
from proposer.protocol import Observation, Proposer
from skills import bootstrap
from skills.cards import Card, Decision, State
from skills.lifecycle import SkillLifecycle
from skills.retrieval import SkillSnapshot

_TARGETING_SAMPLE_SIZE = 256
"""The number of random tasks that are searched for one that retrieves a targeted skill."""
_MAX_TRACKED_TASKS = 4096
_SETTLED_SKILL_WEIGHT = 0.15
"""How often a skill without a pending decision is tested, relative to one with. These tests detect its absorption."""
_TRIALS_PER_AIMED_SHARE = 4
_MAX_SCALED_AIMED_SHARE = 0.75
"""However many skills are on trial, the Proposer keeps the rest of the groups."""


class Planner:
    def __init__(
        self,
        pool: TaskPool,
        proposer: Proposer,
        lifecycle: SkillLifecycle,
        config: Config,
        create_snapshot: Callable[[Iterable[Card]], SkillSnapshot],
    ) -> None:
        self._pool = pool
        self._proposer = proposer
        self._lifecycle = lifecycle
        self._config = config
        self._create_snapshot = create_snapshot
        self._snapshot = create_snapshot(())
        self._retrieved_skills: dict[int, set[str]] = {}
        """The skills that each recent task's trees retrieved. Only a rollout reveals the goals of child nodes."""
        self._success_priors: dict[str, float] = {}

    def plan_groups(self, cycle: int, first_index: int, count: int) -> list[GroupSpec]:
        """Return the specifications of `count` groups of `cycle`, numbered from `first_index`."""
        rng = random.Random(derive_seed(self._config.seed, "plan", cycle, first_index))
        snapshot = self.get_snapshot()
        names_in_use = {card.name for card in snapshot.cards}

        def get_skill_names(task_index: int) -> set[str]:
            return self._get_known_skills(task_index, snapshot) & names_in_use

        specs = []
        targets = self._iterate_targets(rng)
        proposed_tasks = self._proposer.propose_tasks(count, cycle, get_skill_names, rng)
        for group_index, task_index in enumerate(proposed_tasks, first_index):
            if self._config.skills.candidate == "aimed":
                task_index, candidates = self._select_aimed_test(task_index, next(targets), snapshot, rng)
            else:
                candidate = self._select_thompson_candidate(task_index, snapshot, cycle, rng)
                candidates = [candidate] if candidate else []
            specs.append(self._build_group_spec(task_index, candidates, snapshot, cycle, group_index, rng))
        return specs

    def get_snapshot(self) -> SkillSnapshot:
        """Return a snapshot of the skills in use. Its index is rebuilt only if they have changed."""
        cards = tuple(self._lifecycle.cards_in_use)
        if cards != self._snapshot.cards:
            self._snapshot = self._create_snapshot(cards)
        return self._snapshot

    def update_proposer(self, groups: Sequence[Group], decisions: Sequence[Decision]) -> list[float]:
        """Update the Proposer from a cycle's `groups` and `decisions`, and return the groups' learnability.

        A group with fewer than two scored trees has no learnability, and is skipped.
        """
        groups = [group for group in groups if sum(tree.success is not None for tree in group.trees) > 1]
        if self._config.proposer.score == "paper":
            scores = compute_paper_scores(groups, self._success_priors)
        else:
            scores = [compute_variance_score(group) for group in groups]

        observations = []
        for group, score in zip(groups, scores, strict=True):
            skill_names = {name for tree in group.trees for name in tree.retrieved_skills}
            # Reinserting the task keeps the dictionary in order of recency.
            self._retrieved_skills[group.task_index] = self._retrieved_skills.pop(group.task_index, set()) | skill_names
            success = fmean(tree.success for tree in group.trees if tree.success is not None)
            observations.append(Observation(group.task_index, group.launch_cycle, skill_names, score, success))
        self._proposer.add_observations(observations)
        self._retrieved_skills = dict(list(self._retrieved_skills.items())[-_MAX_TRACKED_TASKS:])

        for decision in decisions:
            if not decision.state.in_use:
                name = decision.card.name
                self._proposer.reset_skill_statistics(name, self._get_retrieving_tasks(name))
        return scores

    def state_dict(self) -> dict[str, Any]:
        """Return the state that a checkpoint stores in state.json."""
        return {
            "proposer": self._proposer.state_dict(),
            "retrieved": [(task_index, sorted(names)) for task_index, names in self._retrieved_skills.items()],
            "priors": self._success_priors,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._proposer.load_state_dict(state["proposer"])
        self._retrieved_skills = {task_index: set(names) for task_index, names in state["retrieved"]}
        self._success_priors = state["priors"]

    def _select_aimed_test(
        self, proposed_task: int, target: Card | None, snapshot: SkillSnapshot, rng: random.Random
    ) -> tuple[int, list[Card]]:
        """Return a group's task index and candidates for `skills.candidate=aimed`.

        A group with a `target` replaces `proposed_task` with a task that retrieves that skill.
        """
        if target:
            task_index = self._sample_retrieving_task(target, snapshot.with_card(target), rng)
            if task_index is not None:
                return task_index, self._extend_candidates(target, task_index, snapshot, rng)
        cards = self._get_candidates(proposed_task, snapshot)
        if not cards:
            return proposed_task, []
        if min(self._config.skills.per_group, self._config.skills.per_node) == 1:
            return proposed_task, [rng.choice(cards)]
        weights = [1 if self._lifecycle.is_decision_pending(card.name) else _SETTLED_SKILL_WEIGHT for card in cards]
        return proposed_task, self._extend_candidates(rng.choices(cards, weights)[0], proposed_task, snapshot, rng)

    def _extend_candidates(
        self, first: Card, task_index: int, snapshot: SkillSnapshot, rng: random.Random
    ) -> list[Card]:
        """Return `first`, and other skills in its state that the task is known to retrieve.

        If `first` has a pending decision, so have the others, because each active candidate makes the arms smaller.
        """
        lifecycle = self._lifecycle
        state = lifecycle.skills[first.name].state
        max_candidates = compute_max_candidates(state, self._config.rollout.trees, self._config.skills)
        if max_candidates == 1:
            return [first]
        known_names = self._get_known_skills(task_index, snapshot) - {first.name}
        others = [
            card for card in snapshot.cards if card.name in known_names and lifecycle.skills[card.name].state is state
        ]
        if lifecycle.is_decision_pending(first.name):
            others = [card for card in others if lifecycle.is_decision_pending(card.name)]
        return [first, *rng.sample(others, min(len(others), max_candidates - 1))]

    def _iterate_targets(self, rng: random.Random) -> Iterator[Card | None]:
        """Yield the target of each group of a batch: a skill close to a decision, a withdrawn one to audit, or None.

        The skills close to a decision take turns, so that no skill's tasks dominate the batch.
        """
        config = self._config.skills
        closest_skills = self._lifecycle.find_closest_to_decision(config.max_targets)
        closest_cards = itertools.cycle(skill.card for skill in closest_skills)
        trial_count = min(self._lifecycle.count_occupied_trial_slots(), config.max_targets)
        scaled_share = min(config.aimed_share * trial_count / _TRIALS_PER_AIMED_SHARE, _MAX_SCALED_AIMED_SHARE)
        aimed_share = max(config.aimed_share, scaled_share)
        while True:
            draw = rng.random()
            if draw < aimed_share:
                yield next(closest_cards, None)
            elif draw < aimed_share + config.audit_share and (auditable_cards := self._get_auditable_cards()):
                yield rng.choice(auditable_cards)
            else:
                yield None

    def _select_thompson_candidate(
        self, task_index: int, snapshot: SkillSnapshot, cycle: int, rng: random.Random
    ) -> Card | None:
        """Return the R²Orch paper's candidate: an audit, or the skill with the lowest Thompson sample of benefit."""
        if rng.random() < self._config.skills.audit_share:
            audit_candidates = self._get_candidates(task_index, self._create_snapshot(self._get_auditable_cards()))
            if audit_candidates:
                return rng.choice(audit_candidates)

        def sample_benefit(card: Card) -> float:
            contrasts = self._lifecycle.skills[card.name].all_contrasts
            return bootstrap.draw_thompson_sample(bootstrap.get_window_differences(contrasts, cycle), rng)

        return min(self._get_candidates(task_index, snapshot), key=sample_benefit, default=None)

    def _get_auditable_cards(self) -> list[Card]:
        return [skill.card for skill in self._lifecycle.get_skills_in_state(State.WITHDRAWN) if not skill.decision.held]

    def _get_known_skills(self, task_index: int, snapshot: SkillSnapshot) -> set[str]:
        """Return the skills that the task's root retrieves from `snapshot`, and those that its past trees retrieved."""
        if not snapshot.cards:
            return set()
        task = self._pool.get_task(task_index)
        root_skills = {card.name for card in snapshot.retrieve_cards(task.goal, task.family, task.level)}
        return root_skills | self._retrieved_skills.get(task_index, set())

    def _get_retrieving_tasks(self, skill_name: str) -> list[int]:
        return [task_index for task_index, names in self._retrieved_skills.items() if skill_name in names]

    def _sample_retrieving_task(self, card: Card, snapshot: SkillSnapshot, rng: random.Random) -> int | None:
        """Sample uniformly from the tasks that retrieve `card`.

        The Proposer would bias the test, because it avoids the tasks on which the policy has absorbed the skill.
        """
        sampled_tasks = self._pool.sample_tasks(_TARGETING_SAMPLE_SIZE, rng)
        for task_index in rng.sample(sampled_tasks, len(sampled_tasks)):  # A small pool returns its tasks in order.
            if self._proposer.is_unlocked(task_index) and card.name in self._get_known_skills(task_index, snapshot):
                return task_index
        retrieving_tasks = self._get_retrieving_tasks(card.name)
        return rng.choice(retrieving_tasks) if retrieving_tasks else None

    def _get_candidates(self, task_index: int, snapshot: SkillSnapshot) -> list[Card]:
        """Return the cards in the task's scope that it is known to retrieve, or all in its scope if there are none."""
        known_names = self._get_known_skills(task_index, snapshot)
        family, level = self._pool.get_scope(task_index)
        cards_in_scope = [card for card in snapshot.cards if card.applies_to(family, level)]
        return [card for card in cards_in_scope if card.name in known_names] or cards_in_scope

    def _build_group_spec(
        self,
        task_index: int,
        candidates: Sequence[Card],
        snapshot: SkillSnapshot,
        cycle: int,
        group_index: int,
        rng: random.Random,
    ) -> GroupSpec:
        config = self._config
        task = self._pool.get_task(task_index)
        names = [card.name for card in candidates]
        are_on_trial = all(self._lifecycle.skills[name].state is State.TRIAL for name in names)
        assignment = assign_hidden_skills(names, are_on_trial, config.rollout.trees, config.skills.hidden_share, rng)
        group_snapshot = snapshot.with_card(candidates[0]) if candidates else snapshot
        requests = [
            RolloutRequest(
                task=task,
                seed=derive_seed(config.seed, cycle, group_index, tree_index),
                temperature=config.rollout.temperature,
                snapshot=group_snapshot,
                hidden_skills=hidden_skills,
            )
            for tree_index, hidden_skills in enumerate(assignment)
        ]
        return GroupSpec(task, names[0] if names else None, requests, cycle, task_index)
