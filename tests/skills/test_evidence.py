"""The admission test and the withdrawal test, their e-values, and the state transitions that they cause."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from skills import bootstrap
from skills.cards import Card, Decision, Reason, State
from skills.evidence import BettingTest, Contrast, compute_min_withdrawal_groups
from skills.lifecycle import SkillLifecycle
from skills.settings import SkillsConfig

# The success of the shown arm and of the hidden arm.
HELPFUL = (1, 0)
ABSORBED = (1, 1)
ALL_FAILED = (0, 0)


def make_card(name):
    return Card(name, name, "Do it.", "", "family")


def make_lifecycle(state, names=("a",), held=False, **settings):
    decisions = [Decision(make_card(name), state, Reason.HELPS, 0, held) for name in names]
    return SkillLifecycle(SkillsConfig(**settings), decisions)


def run_until_transition(lifecycle, arm_successes, first_cycle=1):
    """Add one group per cycle for the skill "a". Return how many it took to change its state, or None."""
    initial_state = lifecycle.skills["a"].state
    for index, (shown_success, hidden_success) in enumerate(arm_successes):
        cycle = first_cycle + index
        lifecycle.add_evidence(cycle, [Contrast("a", cycle, "t", shown_success, hidden_success, 4, 4)])
        if lifecycle.skills["a"].state is not initial_state:
            return index + 1
    return None


def get_status(lifecycle):
    decision = lifecycle.skills["a"].decision
    return decision.state, decision.reason


@given(st.floats(0.05, 1), st.floats(0.05, 1))
def test_expected_e_value_is_one_for_zero_mean_observations(loss, gain):
    expected_e_value = 0
    for outcomes in itertools.product([False, True], repeat=5):
        test = BettingTest(lower_bound=-loss)
        for is_win in outcomes:
            test.add_observation(gain if is_win else -loss)
        assert test.e_value > 0
        probability = np.prod([(loss if is_win else gain) / (loss + gain) for is_win in outcomes])
        expected_e_value += probability * test.e_value
    assert expected_e_value == pytest.approx(1)


@pytest.mark.parametrize(
    ("state", "shown_rate", "wrong_state"), [(State.ACTIVE, 0.55, State.WITHDRAWN), (State.TRIAL, 0.45, State.ACTIVE)]
)
def test_type_one_error_is_at_most_alpha_under_optional_stopping(state, shown_rate, wrong_state):
    rng = np.random.default_rng(0)
    final_states = []
    for _ in range(300):
        lifecycle = make_lifecycle(state)
        run_until_transition(lifecycle, rng.binomial(4, [shown_rate, 0.45], (200, 2)) / 4)
        final_states.append(lifecycle.skills["a"].state)
    assert final_states.count(wrong_state) / len(final_states) <= 0.05


def test_helpful_skill_is_admitted():
    lifecycle = make_lifecycle(State.TRIAL)
    assert run_until_transition(lifecycle, [HELPFUL] * 50) < 10
    assert get_status(lifecycle) == (State.ACTIVE, Reason.HELPS)
    assert lifecycle.compute_benefits() == {"a": 1}


def test_withdrawal_test_detects_absorption_after_a_hundred_lost_bets():
    lifecycle = make_lifecycle(State.ACTIVE)
    assert run_until_transition(lifecycle, [HELPFUL] * 100) is None
    assert run_until_transition(lifecycle, [ABSORBED] * 200, first_cycle=200) < 110
    assert get_status(lifecycle) == (State.WITHDRAWN, Reason.ABSORBED)


def test_withdrawn_skill_that_helps_again_is_restored():
    lifecycle = make_lifecycle(State.ACTIVE)
    run_until_transition(lifecycle, [ABSORBED] * 200)
    assert run_until_transition(lifecycle, [HELPFUL] * 50, first_cycle=500) < 10
    assert get_status(lifecycle) == (State.ACTIVE, Reason.NEEDED_AGAIN)


@pytest.mark.parametrize(
    ("arm_successes", "reason"),
    [((0, 1), Reason.HARMFUL), ((0.5, 0.5), Reason.NEVER_HELPED), (ALL_FAILED, Reason.UNDECIDED)],
)
def test_rejected_trial_records_its_reason(arm_successes, reason):
    lifecycle = make_lifecycle(State.TRIAL)
    run_until_transition(lifecycle, [arm_successes] * 150)
    assert get_status(lifecycle) == (State.REJECTED, reason)


@pytest.mark.parametrize(
    ("arm_successes", "test", "expected"),
    [
        ([], "betting", False),
        ([HELPFUL, HELPFUL, ABSORBED], "betting", False),
        ([HELPFUL, HELPFUL, ABSORBED, ABSORBED], "betting", True),
        ([ABSORBED] * 3, "bootstrap", False),
    ],
)
def test_trial_frees_its_slot_once_its_tasks_are_solved_without_it(arm_successes, test, expected):
    lifecycle = make_lifecycle(State.TRIAL, max_on_trial=1, test=test)
    assert run_until_transition(lifecycle, arm_successes) is None
    assert lifecycle.has_capacity is expected


@pytest.mark.parametrize(
    ("early_successes", "expected_status"),
    [
        ([HELPFUL] * 3, (State.WITHDRAWN, Reason.ABSORBED)),
        ([HELPFUL], (State.REJECTED, Reason.NEVER_HELPED)),
        ([ALL_FAILED] * 3, (State.REJECTED, Reason.NEVER_HELPED)),
    ],
)
def test_trial_is_withdrawn_as_absorbed_only_if_it_clearly_helped_at_first(early_successes, expected_status):
    lifecycle = make_lifecycle(State.TRIAL)
    run_until_transition(lifecycle, early_successes + [ABSORBED] * 140)
    assert get_status(lifecycle) == expected_status


def test_withdrawal_test_ignores_groups_without_a_success():
    assert run_until_transition(make_lifecycle(State.ACTIVE), [ALL_FAILED] * 500) is None


def test_pinned_skill_is_never_withdrawn():
    assert run_until_transition(make_lifecycle(State.ACTIVE, held=True), [ABSORBED] * 500) is None


def test_withdrawal_can_be_disabled():
    assert run_until_transition(make_lifecycle(State.ACTIVE, withdraw=False), [ABSORBED] * 200) is None


def test_min_withdrawal_groups_equals_the_lifecycles_count():
    group_count = run_until_transition(make_lifecycle(State.ACTIVE), [ABSORBED] * 200)
    assert group_count == compute_min_withdrawal_groups(margin=0.1, alpha=0.05)


def test_only_one_of_two_redundant_skills_is_withdrawn():
    lifecycle = make_lifecycle(State.ACTIVE, names=("a", "b"))
    contrasts = [Contrast(name, 1, "t", *ABSORBED, 4, 4, frozenset(other)) for name, other in ("ab", "ba")]
    lifecycle.add_evidence(1, contrasts * 200)
    assert lifecycle.skills["a"].state is State.WITHDRAWN
    assert lifecycle.skills["b"].state is State.ACTIVE
    assert lifecycle.skills["b"].withdrawal_test.e_value == 1


@given(st.randoms(use_true_random=True))
def test_lifecycle_replayed_from_its_rows_equals_the_original(rng):
    original = make_lifecycle(State.TRIAL, names=("a", "b", "c"), margin=0.4, alpha=0.3)
    all_contrasts = []
    for cycle in range(1, 30):
        shown_success = rng.random()
        contrasts = []
        for name in "abcab":
            hidden_success = rng.random() * shown_success
            other_names = frozenset(rng.choice("abc")) - {name}
            contrasts.append(Contrast(name, cycle, "t", shown_success, hidden_success, 4, 4, other_names))
        original.add_evidence(cycle, contrasts)
        all_contrasts += contrasts
    replayed = SkillLifecycle(SkillsConfig(margin=0.4, alpha=0.3), original.decisions, all_contrasts)

    assert list(replayed.skills) == list(original.skills)
    for name, expected in original.skills.items():
        skill = replayed.skills[name]
        assert skill.decision == expected.decision
        assert skill.recent_contrasts == expected.recent_contrasts
        assert skill.admission_test.e_value == expected.admission_test.e_value
        if skill.state.in_use:
            assert skill.withdrawal_test.e_value == expected.withdrawal_test.e_value


def test_trial_without_evidence_is_rejected_while_one_with_sparse_evidence_continues():
    lifecycle = make_lifecycle(State.TRIAL, names=("a", "b"))
    for cycle in range(1, 200):
        contrasts = [Contrast("b", cycle, "t", *ALL_FAILED, 4, 4)] if cycle % 20 == 0 else []
        lifecycle.add_evidence(cycle, contrasts)
    assert get_status(lifecycle) == (State.REJECTED, Reason.UNDECIDED)
    assert lifecycle.skills["b"].state is State.TRIAL


def test_group_launched_before_a_rewrite_is_evidence_for_the_previous_card():
    lifecycle = make_lifecycle(State.ACTIVE)
    lifecycle.apply_decision(Decision(replace(make_card("a"), do="Do better."), State.TRIAL, Reason.REWRITTEN, 5))
    before_rewrite = Contrast("a", 4, "t", *HELPFUL, 4, 4)
    after_rewrite = Contrast("a", 6, "t", *ALL_FAILED, 4, 4)
    lifecycle.add_evidence(7, [before_rewrite, after_rewrite])
    assert lifecycle.skills["a"].all_contrasts == [after_rewrite]
    assert lifecycle.get_tested_card(before_rewrite) == make_card("a")


@pytest.mark.parametrize(
    ("state", "arm_successes", "expected_state"),
    [
        (State.TRIAL, HELPFUL, State.ACTIVE),
        (State.ACTIVE, ABSORBED, State.WITHDRAWN),
        (State.ACTIVE, ALL_FAILED, State.WITHDRAWN),  # This error is the reason why it is not the default.
        (State.WITHDRAWN, HELPFUL, State.ACTIVE),
    ],
)
def test_bootstrap_test_decides_after_twelve_groups(state, arm_successes, expected_state):
    lifecycle = make_lifecycle(state, test="bootstrap")
    assert run_until_transition(lifecycle, [arm_successes] * 50) == 12
    assert lifecycle.skills["a"].state is expected_state


def test_bootstrap_window_covers_thirty_cycles():
    contrasts = [Contrast("a", cycle, "t", *HELPFUL, 2, 3) for cycle in range(1, 101)]
    assert len(bootstrap.get_window_differences(contrasts, cycle=100)) == 30


def test_undecided_bootstrap_trial_is_rejected_after_trial_groups():
    lifecycle = make_lifecycle(State.TRIAL, test="bootstrap", trial_groups=36)
    assert run_until_transition(lifecycle, [HELPFUL, (0, 0.9)] * 50) == 36
    assert get_status(lifecycle) == (State.REJECTED, Reason.UNDECIDED)
