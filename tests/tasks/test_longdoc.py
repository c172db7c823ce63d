import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.config import SourceConfig
from orchestrator.rollout.tree import RolloutRequest
from orchestrator.tasks.longdoc import LongDoc, compute_oolong_score
from tests.support import get_test_renderer, make_agent


@pytest.mark.parametrize(
    ("gold", "prediction", "expected"),
    [
        ("12", 12.0, 1),
        ("12", "10", 0.75**2),
        ("1200", "1,200", 1),
        ("1", "", 0),
        ("1", "0, 1, 2, 3", 0.25),
        ("Fire Bolt", " fire bolt", 1),
        ("Light, Sleep", ["sleep", "light"], 1),
        ("Light, Sleep", "Light", 0.5),
        ("Light, Sleep", "Light, Sleep, Bless, Bane", 0.5),
    ],
)
def test_oolong_score_penalizes_numeric_error_and_extra_items(gold, prediction, expected):
    assert compute_oolong_score(gold, prediction) == expected


@given(st.integers(-5000, 5000), st.sampled_from([r"\boxed{{{}}}", "So \boxed{{{:,}}}.", "**{}**", "{}.", "{:.2f}"]))
def test_number_scores_by_its_error_in_each_format(gold, template):
    assert [compute_oolong_score(str(gold), template.format(gold + error)) for error in (0, 2)] == [1, 0.75**2]


def test_boxed_list_is_parsed():
    assert compute_oolong_score("Light, Sleep", r"\boxed{\text{Sleep, Light}}") == 1


def test_several_different_boxes_score_zero():
    assert compute_oolong_score("3", r"\boxed{3} or \boxed{4}") == 0


def test_document_of_eight_context_windows_is_solved_at_depth_ten(sandbox):
    family = LongDoc(SourceConfig(heldout=1, options={"lines": [513], "readable": 1}), 0)
    task = family.heldout[0]
    agent = make_agent(sandbox, family, context_tokens=512, max_depth=10, tree_nodes=2048)
    (tree,) = agent.roll_out([RolloutRequest(task, 0)])
    assert len(get_test_renderer().encode("\n".join(task.data.context))) > 8 * 512
    assert tree.depth == 10
    assert {node.success for node in tree.nodes} == {1}


@pytest.fixture(scope="module")
def longdoc_family():
    return LongDoc(SourceConfig(), 0)


@pytest.fixture(scope="module")
def mixed_task(longdoc_family):
    """A task in which some lines, but not all, match the question."""
    return next(task for task in longdoc_family.train if 0 < task.data.answer < len(task.data.context))


def test_children_with_their_parents_lines_are_scored_exactly(longdoc_family, mixed_task):
    root = longdoc_family.start(mixed_task)
    lines = mixed_task.data.context
    children = [root.delegate(mixed_task.goal, lines[:8]), root.delegate(mixed_task.goal, "\n".join(lines[8:]))]
    accepted_counts = [count for child in children for count in range(len(lines)) if child.score(count)]
    assert sum(accepted_counts) == mixed_task.data.answer


@pytest.mark.parametrize("context", [[], ["made up"], None])
def test_child_without_its_parents_lines_has_no_exact_score(longdoc_family, mixed_task, context):
    assert longdoc_family.start(mixed_task).delegate(mixed_task.goal, context).score(0) is None


def test_child_with_a_free_text_goal_has_no_exact_score(longdoc_family, mixed_task):
    assert longdoc_family.start(mixed_task).delegate("Sum it up.", mixed_task.data.context).score(0) is None
