"""Extraction of cards from failures: the model writer, the guards and the library's capacity."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from skills import guards
from skills.cards import Card, Decision, Reason, State
from skills.evidence import Contrast
from skills.extraction import Failure, Success, extract_skills
from skills.lifecycle import SkillLifecycle
from skills.settings import SkillsConfig
from skills.writer import ModelWriter, build_prompt, drop_incomplete_field, parse_card, rank_failures

IRON = Card("iron", "Forging iron tools.", "Heat the forge first.", "", "craft")
GLASS = Card("glass", "Blowing glass tools.", "Cool it slowly, and keep it out of any draught.", "", "craft", "hard")
FAILURE = Failure("task", "craft", "easy", "goal", ())


def create_full_lifecycle(failed_group_count):
    """Return a lifecycle whose only slot holds IRON, which has been tested on groups without a success."""
    lifecycle = SkillLifecycle(SkillsConfig(max_in_use=1), [Decision(IRON, State.TRIAL, Reason.SEEDED, 0)])
    for cycle in range(1, failed_group_count + 1):
        lifecycle.add_evidence(cycle, [Contrast("iron", cycle, "task", 0, 0, 4, 4)])
    return lifecycle


def test_invalid_cards_are_refused_and_counted_by_reason():
    cards = [
        IRON,
        replace(IRON, name="iron-again", do="First, heat the forge!"),
        replace(GLASS, name="Not A Name"),
        replace(GLASS, do=""),
        replace(GLASS, do="word " * 200),
        GLASS,
    ]
    lifecycle = SkillLifecycle(SkillsConfig())
    refusal_counts = extract_skills([FAILURE], {}, lambda _: cards, lifecycle, cycle=1)
    assert refusal_counts == {"duplicate": 1, "malformed": 2, "too long": 1}
    assert [skill.card for skill in lifecycle.get_skills_in_state(State.TRIAL)] == [GLASS, IRON]


def test_writer_is_consumed_only_while_a_trial_slot_is_free():
    cards = iter([IRON, GLASS])
    lifecycle = SkillLifecycle(SkillsConfig(max_on_trial=1))
    for cycle in (1, 2):
        extract_skills([FAILURE], {}, lambda _: cards, lifecycle, cycle)
    assert list(lifecycle.skills) == ["iron"]
    assert list(cards) == [GLASS]


@pytest.mark.parametrize(
    ("advice", "expected_refusals"),
    [
        ("Think carefully, step by step, and always double-check your work.", {"vague": 1}),
        ("Multiply the prices, which gives $1,200.00.", {"leak": 1}),
        ("Say that Ann buys twelve red apples every single Monday morning.", {"leak": 1}),
        ("Multiply the prices by 12000 or 1200.5 grams.", {}),
    ],
)
def test_vague_or_leaking_card_is_refused(advice, expected_refusals):
    failure = replace(FAILURE, goal="Ann buys twelve red apples every single Monday morning. What does she pay?")
    card = replace(IRON, do=advice, sources=("task",))
    lifecycle = SkillLifecycle(SkillsConfig())
    assert extract_skills([failure], {"task": "1200"}, lambda _: [card], lifecycle, cycle=1) == expected_refusals


def test_cards_that_differ_only_in_their_literal_answer_all_start_on_trial():
    replies = ["Answer: pay_bill", "Answer: no", "Answer: not", 'finish("balance")']
    cards = [replace(IRON, name=f"label-{index}", do=reply) for index, reply in enumerate(replies)]
    assert extract_skills([FAILURE], {}, lambda _: cards, SkillLifecycle(SkillsConfig()), cycle=1) == {}


def test_card_with_the_answer_of_a_solved_source_task_is_refused():
    card = replace(IRON, do="Answer: Paris", sources=("solved",))
    lifecycle = SkillLifecycle(SkillsConfig())
    assert extract_skills([FAILURE], {"solved": "Paris"}, lambda _: [card], lifecycle, cycle=1) == {"leak": 1}


@given(st.text(min_size=1).filter(str.strip) | st.integers().map(str))
def test_answer_pattern_matches_any_answer_between_spaces(answer):
    assert guards.compile_answer_pattern(answer).search(f"It is {answer} here")


def test_gold_answer_is_redacted_from_the_writers_input():
    received_failures = []

    def record_failures(failures):
        received_failures.extend(failures)
        return []

    failure = replace(FAILURE, steps=(("finish(3)", "wrong: it is Paris."),))
    extract_skills([failure], {"task": "paris"}, record_failures, SkillLifecycle(SkillsConfig()), cycle=1)
    assert received_failures[0].steps == (("finish(3)", "wrong: it is [hidden]."),)


def test_gold_answer_is_redacted_from_the_paired_success():
    prompts = []
    writer = ModelWriter(lambda texts: prompts.extend(texts) or [], attempts=1)
    failure = replace(FAILURE, success=Success("other", "similar goal", (("x = 6 * 7\nfinish(42)", "42"),)))
    extract_skills([failure], {"other": "42"}, writer, SkillLifecycle(SkillsConfig()), cycle=1)
    assert "similar goal\nIt wrote: x = 6 * 7\nfinish([hidden])\nIt saw: [hidden]" in prompts[0]


def test_model_writer_prefers_a_task_that_also_has_a_success():
    solved = replace(FAILURE, task_id="solved", success=Success("solved", FAILURE.goal, ()))
    (card,) = ModelWriter(lambda prompts: [""] * len(prompts), attempts=1)([FAILURE, solved])
    assert card.sources == ("solved",)


def test_repeated_outputs_and_format_errors_are_ranked_last():
    outputs = {"no action": "reminder", "red": "red rule", "red again": "red rule", "blue": "blue rule"}
    failures = [
        replace(FAILURE, task_id=task_id, steps=(("reply", output),), has_action=task_id != "no action")
        for task_id, output in outputs.items()
    ]
    assert [failure.task_id for failure in rank_failures(failures)] == ["red", "blue", "red again", "no action"]


def test_model_writer_numbers_a_used_name_and_still_refuses_a_duplicate():
    replies = [f"Name: tip\nWhen: forge\nDo: {advice}" for advice in ("Heat iron.", "Cool glass.", "Heat iron.")]
    lifecycle = SkillLifecycle(SkillsConfig())
    writer = ModelWriter(lambda _: replies, attempts=3, skills=lifecycle.skills)
    failures = [replace(FAILURE, task_id=task_id) for task_id in "abc"]
    assert extract_skills(failures, {}, writer, lifecycle, cycle=1) == {"duplicate": 1}
    assert list(lifecycle.skills) == ["tip", "tip-2"]


def test_model_card_that_restates_the_fact_of_a_skill_in_use_is_a_duplicate():
    replies = [f"Name: {word}\nWhen: {word}\nFact: red opens with cat\nDo: {word} it" for word in ("dial", "try")]
    lifecycle = SkillLifecycle(SkillsConfig())
    writer = ModelWriter(lambda _: replies, attempts=2, skills=lifecycle.skills)
    failures = [replace(FAILURE, task_id=task_id) for task_id in "ab"]
    assert extract_skills(failures, {}, writer, lifecycle, cycle=1) == {"duplicate": 1}


@pytest.mark.parametrize(("reply", "expected"), [('dial("red")', "dial('red')"), ('say("it\'s")', 'say("it\'s")')])
def test_json_prompt_uses_single_quotes_where_the_code_stays_equivalent(reply, expected):
    assert expected in build_prompt(replace(FAILURE, steps=((reply, "no"),)), uses_json=True)


@pytest.mark.parametrize("action", ["print(open(", "dial('red 5')"])
def test_action_that_is_incomplete_or_repeats_the_failure_is_dropped(action):
    failure = replace(FAILURE, steps=(('finish(dial("red 5"))', "no"),))
    assert parse_card(f"Fact: Red opens with cat.\nDo: {action}", failure).do == "Red opens with cat."


@pytest.mark.parametrize("suffix", ["}", "}\n```\nDone {!}", ', "other": [1]}', ', "avoid": "a truncated val'])
def test_json_reply_gives_a_card_of_its_complete_fields(suffix):
    reply = '```json\n{"fact": "It is cold.", "do": "heat(\\"it\\")", "when": "iron", "name": "Heat First"' + suffix
    expected = Card("heat-first", "iron", 'It is cold. heat("it")', "", "craft", sources=("task",))
    assert parse_card(drop_incomplete_field(reply), FAILURE) == expected


def test_card_becomes_a_rewrite_candidate_after_twelve_groups():
    candidates = [create_full_lifecycle(group_count).find_rewrite_candidate(["iron"]) for group_count in range(13)]
    assert candidates == [None] * 12 + [IRON]


def test_writer_prompt_contains_the_rewrite_candidate():
    assert IRON.text in build_prompt(replace(FAILURE, weak=IRON))


def test_full_library_accepts_only_a_rewrite_which_starts_without_evidence():
    lifecycle = create_full_lifecycle(failed_group_count=12)
    rewritten_card = replace(IRON, do="Quench the blade in oil.")
    cards = [GLASS, IRON, rewritten_card]
    refusal_counts = extract_skills([replace(FAILURE, weak=IRON)], {}, lambda _: cards, lifecycle, cycle=12)
    assert refusal_counts == {"no room": 1, "duplicate": 1}
    assert lifecycle.decisions[1:] == [Decision(rewritten_card, State.TRIAL, Reason.REWRITTEN, 12)]
    assert not lifecycle.skills["iron"].all_contrasts


def test_model_writer_parses_one_card_per_task_from_a_markdown_reply():
    reply = (
        "<think>Do: no</think>Sure!\n**Name:** Heat First\n- When: Forging iron tools.\n## DO: Heat the forge first."
    )
    writer = ModelWriter(lambda prompts: [reply] * len(prompts), attempts=4)
    assert list(writer([FAILURE] * 3)) == [replace(IRON, name="heat-first", sources=("task",))]


def test_reply_that_echoes_the_instructions_is_malformed():
    assert guards.get_refusal_reason(parse_card(build_prompt(FAILURE), FAILURE), []) == "malformed"


@given(
    st.lists(
        st.sampled_from(["Name:", "When:", "Do:", "Avoid:", "\n", "**", "é", "oil", " ", '{"do":', '"']) | st.text()
    )
)
def test_any_reply_gives_a_single_line_card_or_a_refusal(fragments):
    card = parse_card("".join(fragments), FAILURE)
    assert guards.get_refusal_reason(card, []) or len(card.text.splitlines()) == 1
