from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.reporting.metrics import compute_effective_answer_count
from orchestrator.types import StopReason
from tests.support import make_node, make_tree


def make_trees(answers, **changes):
    return [make_tree(replace(make_node(0.0), value=answer, **changes)) for answer in answers]


@given(st.integers(1, 20), st.integers(1, 5))
def test_equally_frequent_answers_count_once_each(answer_count, repeat_count):
    trees = make_trees([*range(answer_count)] * repeat_count)
    assert compute_effective_answer_count(trees) == pytest.approx(answer_count)


def test_dominant_answer_gives_a_count_near_one():
    assert 1 < compute_effective_answer_count(make_trees(["a"] * 98 + ["b", "c"])) < 1.2


def test_unfinished_roots_have_no_answer():
    assert compute_effective_answer_count(make_trees([None], stop_reason=StopReason.STEP_LIMIT)) is None
