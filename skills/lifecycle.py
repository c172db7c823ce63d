"""The state machine of a run's skills, driven by the admission test and the withdrawal test.

    trial --admission test--> active --withdrawal test--> withdrawn --admission test--> active
      +--withdrawal test, or no decision in time--> rejected
      +--withdrawal test, if it was absorbed on trial--> withdrawn

All state is a function of the decisions and contrasts so far, so the e-values are rebuilt and never stored.
"""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from skills import bootstrap
from skills.cards import Card, Decision, Reason, State
from skills.evidence import (
    BettingTest,
    Contrast,
    compute_benefit_interval,
    compute_mean,
    create_admission_test,
    create_withdrawal_test,
)
from skills.settings import SkillsConfig

RECENT_GROUP_COUNT = 20
_MAX_IDLE_TRIAL_CYCLES = 50
"""A trial without evidence for this many cycles ends, or a skill that no task retrieves would keep its trial slot."""
_MIN_GROUPS_BEFORE_REWRITE = 12
"""A rewrite discards the card's evidence, so a card is first tested on this many groups."""
_SOLVED_SUCCESS_RATE = 0.5
"""An arm with at least this mean success counts as solving the skill's tasks."""
_FAILED_GROUPS_TO_HALVE_PRIORITY = 4
_TRIAL_SLOT_GROUP_COUNT = 3
"""A trial frees its slot while the hidden arm solves the tasks of this many latest groups."""


@dataclass
class Skill:
    """A skill's current card and state, with its evidence and its two sequential tests."""

    decision: Decision
    """The latest decision, which started the current tests."""
    all_contrasts: list[Contrast]
    """The contrasts of the current card, in every state that it has had."""
    withdrawal_test: BettingTest
    admission_test: BettingTest = field(default_factory=create_admission_test)
    contrasts_since_decision: list[Contrast] = field(default_factory=list)

    @property
    def card(self) -> Card:
        return self.decision.card

    @property
    def state(self) -> State:
        return self.decision.state

    @property
    def recent_contrasts(self) -> list[Contrast]:
        return self.all_contrasts[-RECENT_GROUP_COUNT:]

    @property
    def recent_benefit(self) -> float:
        return compute_mean([contrast.success_difference for contrast in self.recent_contrasts])

    @property
    def recent_shown_success(self) -> float:
        return compute_mean([contrast.shown_success for contrast in self.recent_contrasts])

    @property
    def recent_hidden_success(self) -> float:
        return compute_mean([contrast.hidden_success for contrast in self.recent_contrasts])

    @property
    def test_priority(self) -> float:
        """The largest e-value that can change the skill's state, discounted by recent groups without a success.

        Such groups change no e-value, so without the discount one skill could keep the highest priority indefinitely.
        """
        e_value = self.withdrawal_test.e_value
        if self.state is State.TRIAL:
            e_value = max(e_value, self.admission_test.e_value)
        failed_group_count = sum(not contrast.has_success for contrast in self.recent_contrasts)
        return e_value / (1 + failed_group_count / _FAILED_GROUPS_TO_HALVE_PRIORITY)


class SkillLifecycle:
    """Tracks every skill of one run, and decides its state from the evidence."""

    def __init__(
        self, config: SkillsConfig, decisions: Iterable[Decision] = (), contrasts: Iterable[Contrast] = ()
    ) -> None:
        """Replay `decisions`, and the `contrasts` of each skill's current card. Both must be in chronological order."""
        self._config = config
        self.skills: dict[str, Skill] = {}
        self.decisions: list[Decision] = []
        self._decisions_by_name: dict[str, list[Decision]] = {}
        self._removal_cycles: dict[str, int] = {}
        """For each skill, the last cycle in which one of its cards went out of use."""
        self._dependent_names: dict[str, set[str]] = defaultdict(set)
        """For each skill, the skills whose withdrawal test includes a group that also retrieved it."""
        self._sorted_names_by_state: dict[State, list[str]] = {state: [] for state in State}
        for decision in decisions:
            self.apply_decision(decision)
        for contrast in contrasts:
            self._record_contrast(contrast)

    def get_skills_in_state(self, *states: State) -> list[Skill]:
        """Return the skills that are in one of `states`, sorted by name."""
        names = sorted(name for state in states for name in self._sorted_names_by_state[state])
        return [self.skills[name] for name in names]

    def count_skills(self, state: State) -> int:
        return len(self._sorted_names_by_state[state])

    @property
    def cards_in_use(self) -> list[Card]:
        return [skill.card for skill in self.get_skills_in_state(State.TRIAL, State.ACTIVE)]

    def count_occupied_trial_slots(self) -> int:
        """Return the number of skills on trial. Under the betting test, those whose tasks are solved are left out.

        Such a skill needs many groups to leave, and would meanwhile block the cards for the tasks that still fail.
        """
        if self._config.test != "betting":
            return self.count_skills(State.TRIAL)
        latest_contrasts = (
            skill.all_contrasts[-_TRIAL_SLOT_GROUP_COUNT:] for skill in self.get_skills_in_state(State.TRIAL)
        )
        return sum(
            compute_mean([contrast.hidden_success for contrast in contrasts]) < _SOLVED_SUCCESS_RATE
            for contrasts in latest_contrasts
        )

    @property
    def has_capacity(self) -> bool:
        """Whether another card may start a trial. Trials share the groups, so with too many none would finish."""
        in_use_count = self.count_skills(State.TRIAL) + self.count_skills(State.ACTIVE)
        return in_use_count < self._config.max_in_use and self.count_occupied_trial_slots() < self._config.max_on_trial

    def find_rewrite_candidate(self, names: Iterable[str]) -> Card | None:
        """Return the card with the lowest recent benefit among the skills in `names` that may be rewritten."""
        skills = [self.skills[name] for name in names if self._is_rewritable(self.skills[name])]
        return min(skills, key=lambda skill: skill.recent_benefit).card if skills else None

    def get_tested_card(self, contrast: Contrast) -> Card:
        """Return the version of the skill that the group of `contrast` read, which may have been rewritten since.

        A manual decision takes effect before the groups of its cycle, and any other decision after them.
        """
        decisions = self._decisions_by_name[contrast.skill_name]
        for decision in reversed(decisions):
            effective_cycle = decision.cycle if decision.reason is Reason.MANUAL else decision.cycle + 1
            if effective_cycle <= contrast.launch_cycle:
                return decision.card
        return decisions[0].card

    def compute_benefits(self) -> dict[str, float]:
        """Return each active skill's context distillation weight h: its recent benefit, clipped to [0, 1]."""
        return {skill.card.name: max(0.0, skill.recent_benefit) for skill in self.get_skills_in_state(State.ACTIVE)}

    def is_decision_pending(self, name: str) -> bool:
        """Return whether the skill is on trial, or active with a recent benefit below half of the margin."""
        skill = self.skills[name]
        if skill.decision.held:
            return False
        if skill.state is State.ACTIVE:
            return self._config.withdraw and skill.recent_benefit < self._config.margin / 2
        return skill.state is State.TRIAL

    def find_closest_to_decision(self, count: int) -> list[Skill]:
        """Return up to `count` skills in use that are not held, by decreasing `test_priority`.

        All but the first have a pending decision.
        """
        skills = [skill for skill in self.get_skills_in_state(State.TRIAL, State.ACTIVE) if not skill.decision.held]
        skills.sort(key=lambda skill: skill.test_priority, reverse=True)
        pending_skills = (skill for skill in skills[1:] if self.is_decision_pending(skill.card.name))
        return [*skills[:1], *itertools.islice(pending_skills, count - 1)]

    def add_evidence(self, cycle: int, contrasts: Iterable[Contrast]) -> None:
        """Record a cycle's `contrasts`, in launch order, and evaluate the skill's tests after each one."""
        for contrast in contrasts:
            self._record_contrast(contrast)
            skill = self.skills[contrast.skill_name]
            if not skill.decision.held and (decision := self._decide_transition(skill, cycle)):
                self.apply_decision(decision)
        self._reject_idle_trials(cycle)

    def apply_decision(self, decision: Decision) -> None:
        """Move a skill to the state in `decision`, and restart its tests."""
        name = decision.card.name
        previous = self.skills.get(name)
        self.decisions.append(decision)
        self._decisions_by_name.setdefault(name, []).append(decision)

        is_same_card = previous is not None and previous.card == decision.card
        contrasts = previous.all_contrasts if previous and is_same_card else []
        self.skills[name] = Skill(decision, contrasts, create_withdrawal_test(self._config.margin))
        if previous:
            previous_names = self._sorted_names_by_state[previous.state]
            del previous_names[bisect.bisect_left(previous_names, name)]
        bisect.insort(self._sorted_names_by_state[decision.state], name)

        if previous and previous.state.in_use and not (is_same_card and decision.state.in_use):
            self._removal_cycles[name] = decision.cycle
            for dependent_name in self._dependent_names.pop(name, ()):
                dependent = self.skills[dependent_name]
                if dependent.state.in_use:
                    self._rebuild_withdrawal_test(dependent)

    def _is_rewritable(self, skill: Skill) -> bool:
        """Return whether `skill` has been tested enough, adds little, and has tasks that still mostly fail."""
        return (
            skill.state.in_use
            and not skill.decision.held
            and len(skill.all_contrasts) >= _MIN_GROUPS_BEFORE_REWRITE
            and skill.recent_benefit < self._config.margin
            and skill.recent_shown_success < _SOLVED_SUCCESS_RATE
        )

    def _record_contrast(self, contrast: Contrast) -> None:
        skill = self.skills[contrast.skill_name]
        if self.get_tested_card(contrast) != skill.card:
            return
        skill.all_contrasts.append(contrast)
        if contrast.launch_cycle > skill.decision.cycle:  # Otherwise the group started under the previous state.
            skill.contrasts_since_decision.append(contrast)
            skill.admission_test.add_observation(contrast.success_difference)
            self._update_withdrawal_test(skill, contrast)

    def _rebuild_withdrawal_test(self, skill: Skill) -> None:
        skill.withdrawal_test = create_withdrawal_test(self._config.margin)
        for contrast in skill.contrasts_since_decision:
            self._update_withdrawal_test(skill, contrast)

    def _update_withdrawal_test(self, skill: Skill, contrast: Contrast) -> None:
        """Add `contrast` to the withdrawal test of `skill`, unless its group is of one of two kinds.

        A group without any success is skipped, or a skill would be withdrawn just before it becomes useful. A group
        that retrieved a skill that has since been removed is skipped, or two redundant skills would both be withdrawn.
        """
        if not contrast.has_success:
            return
        if any(self._removal_cycles.get(name, -1) >= contrast.launch_cycle for name in contrast.other_skill_names):
            return
        for name in contrast.other_skill_names:
            self._dependent_names[name].add(contrast.skill_name)
        skill.withdrawal_test.add_observation(self._config.margin - contrast.success_difference)

    def _decide_transition(self, skill: Skill, cycle: int) -> Decision | None:
        config = self._config
        is_on_trial = skill.state is State.TRIAL
        may_be_admitted = is_on_trial or skill.state is State.WITHDRAWN
        may_be_removed = is_on_trial or (skill.state is State.ACTIVE and config.withdraw)
        if config.test == "betting":
            is_admitted = may_be_admitted and skill.admission_test.rejects_null(config.alpha)
            is_removed = may_be_removed and skill.withdrawal_test.rejects_null(config.alpha)
        else:
            differences = bootstrap.get_window_differences(skill.all_contrasts, cycle)
            is_admitted = may_be_admitted and bootstrap.passes_admission_test(differences)
            is_removed = may_be_removed and bootstrap.passes_withdrawal_test(differences)

        if is_admitted:
            return Decision(skill.card, State.ACTIVE, Reason.HELPS if is_on_trial else Reason.NEEDED_AGAIN, cycle)
        if is_removed and is_on_trial and config.withdraw and config.test == "betting" and _was_absorbed(skill):
            return Decision(skill.card, State.WITHDRAWN, Reason.ABSORBED, cycle)
        if is_removed:
            state = State.REJECTED if is_on_trial else State.WITHDRAWN
            return Decision(skill.card, state, self._get_removal_reason(skill), cycle)
        if is_on_trial and len(skill.contrasts_since_decision) >= config.trial_groups:
            return Decision(skill.card, State.REJECTED, Reason.UNDECIDED, cycle)
        return None

    def _get_removal_reason(self, skill: Skill) -> Reason:
        if skill.state is State.ACTIVE and skill.recent_hidden_success >= _SOLVED_SUCCESS_RATE:
            return Reason.ABSORBED
        return Reason.HARMFUL if skill.recent_benefit <= -self._config.margin else Reason.NEVER_HELPED

    def _reject_idle_trials(self, cycle: int) -> None:
        for skill in self.get_skills_in_state(State.TRIAL):
            last_activity_cycle = skill.decision.cycle
            if skill.all_contrasts:
                last_activity_cycle = max(last_activity_cycle, skill.all_contrasts[-1].launch_cycle)
            if cycle - last_activity_cycle >= _MAX_IDLE_TRIAL_CYCLES:
                self.apply_decision(Decision(skill.card, State.REJECTED, Reason.UNDECIDED, cycle))


def _was_absorbed(skill: Skill) -> bool:
    """Return whether `skill` clearly helped until its hidden arm first solved a task, and that arm now solves them."""
    early_contrasts = list(
        itertools.takewhile(lambda contrast: contrast.hidden_success < _SOLVED_SUCCESS_RATE, skill.all_contrasts)
    )
    has_helped = bool(early_contrasts) and compute_benefit_interval(early_contrasts)["low"] > 0
    return has_helped and skill.recent_hidden_success >= _SOLVED_SUCCESS_RATE
