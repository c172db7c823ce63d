"""Evaluates the policy on the held-out tasks during training. Every evaluation of a run uses the same seeds."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from orchestrator.config import Config
from orchestrator.curriculum.planner import Planner
from orchestrator.errors import Outage
from orchestrator.reporting.metrics import CycleResult, compute_success_rate
from orchestrator.reporting.terminal import Terminal
from orchestrator.rollout.dispatcher import RolloutDispatcher
from orchestrator.rollout.tree import RolloutRequest
from orchestrator.run.progress import Progress
from orchestrator.seeds import derive_seed
from orchestrator.types import Group, Task, Tree


@dataclass
class HeldoutEvaluator:
    config: Config
    progress: Progress
    tasks: Sequence[Task]
    planner: Planner
    dispatcher: RolloutDispatcher
    terminal: Terminal
    _frozen_policy_trees: list[Tree] | None = field(default=None, init=False)

    def add_evaluation(self, result: CycleResult) -> CycleResult:
        """Return `result` with one greedy tree for each held-out task without skills, and one with those in use.

        This also sets `progress.heldout_success`.
        """
        snapshot = self.planner.get_snapshot()
        self.terminal.set_status(f"evaluating {len(self.tasks)} held-out tasks")
        requests = [
            RolloutRequest(task, derive_seed(self.config.seed, "heldout", index), temperature=0.0)
            for index, task in enumerate(self.tasks)
        ]
        zero_skill_trees = self._generate_zero_skill_trees(requests)

        if self.config.eval.skills == "without" or not self.config.skills.enabled:
            trees_with_skills = []
        elif snapshot.cards:
            requests_with_skills = [replace(request, snapshot=snapshot) for request in requests]
            trees_with_skills = self.dispatcher.generate_trees(requests_with_skills)
        else:  # With no skill in use, the two conditions are the same.
            trees_with_skills = zero_skill_trees

        scored_trees = trees_with_skills if self.config.score_section == "with_skills" else zero_skill_trees
        self.progress.heldout_success = compute_success_rate(scored_trees) or 0.0
        groups = [Group(task, None, (tree,)) for task, tree in zip(self.tasks, zero_skill_trees, strict=True)]
        return replace(result, heldout_groups=groups, heldout_trees_with_skills=trees_with_skills)

    def _generate_zero_skill_trees(self, requests: Sequence[RolloutRequest]) -> list[Tree]:
        """An endpoint's model does not change, so its trees are reused once none of them is unknown."""
        trees = self._frozen_policy_trees or self.dispatcher.generate_trees(requests)
        if self.config.model.api.url:
            outages = [tree.outage for tree in trees if tree.outage]
            if not outages:
                self._frozen_policy_trees = trees
            elif len(outages) == len(trees) and not self.progress.cycle:  # No checkpoint fixes `model.api.model` yet.
                raise Outage.from_text(outages[0])
        return trees
