"""The `math` family: parsing rows, and scoring answers with the checker's worker processes."""

import asyncio
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.agent.cells import cell
from orchestrator.config import SourceConfig
from orchestrator.inference.scripted_sampler import ScriptedSampler
from orchestrator.rollout.tree import RolloutRequest
from orchestrator.tasks.answer_text import extract_box_contents
from orchestrator.tasks.family_calls import maybe_await
from orchestrator.tasks.math import Math, parse_math_row
from orchestrator.tasks.numbers import parse_number
from tests.support import FIXTURES, get_test_renderer, make_agent

FAMILY = Math(SourceConfig(path=str(FIXTURES / "math.jsonl"), heldout=0, options={"seconds": 1}), 0)
ACCOUNTING_NEGATIVES = ["(2)", "($1,200.00)", "$ (5.00)", "2-"]
pytestmark = pytest.mark.xdist_group("math")  # These tests share the checker's processes.


def score_answer(gold, value, family=FAMILY):
    async def await_score():
        return await maybe_await(family.score(gold, value))

    return asyncio.run(await_score())


@pytest.mark.parametrize(
    ("gold", "given"),
    [
        *(("1200", value) for value in [1200, 1200.0, " 1,200 ", "$1200.00", "2400/2", 1199.9999999999998, "1.2e3"]),
        ("1.200E+03", "1,200"),
        *((gold, -1200) for gold in ["-$1,200", "–1 200", "-1\u00a0200", "£-1,200.00", "-1200 €"]),
        *((gold, 1.5) for gold in ["1½", "1 1/2", "150%"]),
        ("−３０", -30),
        ("10²", 100),
        (r"50\%", 50),
        ("25", "25 %"),
        (r"2\sqrt{3}", "√12"),
        ("90°", 90),
        ("1200", r"So it is \boxed{1200}."),
        (r"\frac{3}{2}", 1.5),
        (r"\frac{\sqrt{3}}{3}", r"\frac{1}{\sqrt{3}}"),
        (r"\left( 3, \frac{\pi}{2} \right)", r"(3,\pi/2)"),
        ("(a+5)(b+2)", "ab+2a+5b+10"),
        (r"90^\circ", 90),
        (r"10,\!080", 10080),
        (r"\text{east}", "east"),
        ("3, 5, 7", "7,5,3"),
    ],
)
def test_equivalent_notation_scores_one(gold, given):
    assert score_answer(gold, given) == 1


@pytest.mark.parametrize(
    "given",
    [
        *("21", "", None, True, [1], "1 or 2", "0, 1, 2, 3", 1.001, float("nan"), "1/0", "It is not 1", "1} 2 {"),
        r"\boxed{1} \boxed{2}",
    ],
)
def test_incorrect_or_hedged_answer_scores_zero(given):
    assert score_answer("1", given) == 0


@pytest.mark.parametrize(("gold", "given"), [("10²", 102), ("1 200", 201), ("1½", 5.5), ("-1½", -0.5), ("50%", "0.5%")])
def test_formatted_number_is_not_parsed_as_a_different_number(gold, given):
    assert score_answer(gold, given) == 0


@pytest.mark.parametrize("gold", ACCOUNTING_NEGATIVES)
def test_gold_in_accounting_notation_is_rejected(gold):
    with pytest.raises(ValueError, match="could be negative"):
        parse_math_row("", {"question": "?", "answer": gold})


@pytest.mark.parametrize("gold", ACCOUNTING_NEGATIVES)
def test_boxed_gold_in_accounting_notation_is_kept(gold):
    assert parse_math_row("", {"question": "?", "answer": rf"\boxed{{{gold}}}"}).data.answer == gold


@pytest.mark.parametrize("gold", ["#DIV/0!", "#NAME?", "#N/A", "n/a", "nan"])
def test_spreadsheet_error_value_is_rejected_as_gold(gold):
    with pytest.raises(ValueError, match="missing value"):
        parse_math_row("", {"question": "?", "answer": gold})


def test_score_is_the_same_in_a_thread_and_in_a_forked_process():
    golds = [r"\frac{1}{2}"] * 2
    values = [r"\frac{2}{4}", r"\frac{2}{3}"]
    with ThreadPoolExecutor() as threads, ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as processes:
        assert list(threads.map(score_answer, golds, values)) == [1, 0]
        assert processes.submit(score_with_new_family, golds, values).result() == [1, 0]


def score_with_new_family(golds, values):
    family = Math(SourceConfig(), 0)
    return [score_answer(gold, value, family) for gold, value in zip(golds, values, strict=True)]


def test_nonterminating_check_is_killed_without_timing_out_queued_checks():
    answers = ["x+9^{9^{9^{9}}}"] * 2 + ["1+x"] * 20

    async def score_concurrently():
        return await asyncio.gather(*(FAMILY.score("x+1", answer) for answer in answers))

    start_time = time.monotonic()
    assert asyncio.run(score_concurrently()) == [0] * 2 + [1] * 20
    assert time.monotonic() - start_time < 60


@given(st.integers(-(10**30), 10**30))
def test_adjacent_integers_are_distinguished(value):
    assert FAMILY.score(str(value), f"{value:,}") == 1
    assert FAMILY.score(str(value), value + 1) == 0


@given(st.text() | st.text("0123456789+-.,/e$ ½²€"))
def test_parse_number_never_raises(text):
    assert isinstance(parse_number(text), Fraction | None)


@given(st.recursive(st.sampled_from(["x", r"\{", r"\pi "]), lambda texts: st.builds("{}{{{}}}".format, texts, texts)))
def test_box_ends_at_its_matching_brace(content):
    assert extract_box_contents(rf"{{ \boxed{{{content}}} }}") == [content]


def test_gold_is_the_last_box_of_a_worked_solution():
    task = parse_math_row("", {"problem": "?", "solution": r"\boxed{1}, so \boxed{\frac{1}{2}}.", "level": "Level 2"})
    assert (task.data.answer, task.level) == (r"\frac{1}{2}", "level 2")


@pytest.mark.parametrize(("answer", "success"), [(36, 1), (35, 0)])
def test_child_inherits_root_success(sandbox, answer, success):
    def generate_reply(messages, rng):
        return cell(f"finish({answer})" if messages[0] == "help" else "finish(await launch_subagent('help'))")

    agent = make_agent(sandbox, FAMILY, ScriptedSampler(generate_reply, get_test_renderer()))
    (tree,) = agent.roll_out([RolloutRequest(FAMILY.train[0], 0)])
    assert [node.success for node in tree.nodes] == [success, success]
