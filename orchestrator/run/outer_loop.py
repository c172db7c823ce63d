"""The curriculum side of a run: it updates the skill library and the Proposer from each cycle's groups."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from orchestrator.curriculum import feedback
from orchestrator.curriculum.contrasts import compute_contrasts
from orchestrator.curriculum.gold_answers import GoldAnswers
from orchestrator.curriculum.planner import Planner
from orchestrator.curriculum.writer_budget import WriterBudget
from orchestrator.reporting.metrics import CycleResult
from orchestrator.tasks.protocol import Family
from orchestrator.types import Group
from skills.cards import Decision
from skills.extraction import Writer, extract_skills
from skills.library import Commit, Library
from skills.lifecycle import SkillLifecycle

if TYPE_CHECKING:
    from orchestrator.curriculum.proposer_model import AdapterProposerModel


@dataclass
class OuterLoop:
    library: Library
    lifecycle: SkillLifecycle
    planner: Planner
    proposer_model: AdapterProposerModel | None
    writer: Writer | None
    writer_budget: WriterBudget
    families: Mapping[str, Family]
    recorded_decision_count: int
    """The number of leading `lifecycle.decisions` that the library already stores."""

    @property
    def unrecorded_decisions(self) -> list[Decision]:
        return self.lifecycle.decisions[self.recorded_decision_count :]

    @functools.cached_property
    def _gold_answers(self) -> GoldAnswers:
        return GoldAnswers(self.families)

    def apply_admin_requests(self, cycle: int) -> None:
        """Apply the changes that `r2orch skills` commands have requested since the last cycle."""
        for decision in self.library.apply_requests(cycle):
            self.lifecycle.apply_decision(decision)

    def update_skills_and_proposer(self, result: CycleResult) -> CycleResult:
        """Test the candidate skills, extract new skills from failures, and update the Proposer.

        Return `result` with its contrasts, refusal counts and learnability scores.
        """
        contrasts = list(compute_contrasts(result.groups))
        self.lifecycle.add_evidence(result.number, contrasts)
        refusal_counts = self._extract_skills(result.number, result.trained_groups)
        self.writer_budget.add_refusals(refusal_counts)
        learnability = self.planner.update_proposer(result.groups, self.unrecorded_decisions)
        return replace(result, contrasts=contrasts, refusal_counts=refusal_counts, learnability=learnability)

    def record_cycle(self, result: CycleResult, commit: Commit | None) -> None:
        """Store the new decisions, the contrasts of `result` and `commit` in one SQL transaction."""
        decisions = self.unrecorded_decisions
        evidence = [(self.lifecycle.get_tested_card(contrast), contrast) for contrast in result.contrasts]
        self.library.record_cycle(result.number, decisions, evidence, commit)
        self.recorded_decision_count += len(decisions)

    def _extract_skills(self, cycle: int, groups: Sequence[Group]) -> Mapping[str, int]:
        """Put the writer's cards on trial, and return the number of refused cards for each reason."""
        if not self.writer:
            return {}
        tool_guides = {name: family.tool_guide for name, family in self.families.items()}
        failures = feedback.collect_failures(groups, self.lifecycle, tool_guides)
        secret_answers = self._gold_answers.collect_secret_answers(group.task for group in groups)
        return extract_skills(failures, secret_answers, self.writer, self.lifecycle, cycle)
