import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.config import SourceConfig
from orchestrator.errors import UsageError
from orchestrator.tasks.choice import Choice, score_choice
from tests.support import score_value, write_jsonl_rows

COLOURS = ["red", "green", "blue"]
COLOURS_BY_LETTER = {"A": "red", "B": "green", "C": "blue"}
AMBIGUOUS_ROWS = [{"choices": [2, 1, 0], "answer": index} for index in range(3)]

ROW_BUILDERS = {
    "mmlu": lambda index: {"choices": COLOURS, "answer": index},
    "from 1": lambda index: {"choices": str(COLOURS), "answer": f"{index + 1}"},
    "medqa": lambda index: {"options": COLOURS_BY_LETTER, "answer": COLOURS[index], "answer_idx": "ABC"[index]},
    "sheet": lambda index: COLOURS_BY_LETTER | {"Answer": "abc"[index]},
    "arc": lambda index: {"choices": {"text": COLOURS, "label": list("ABC")}, "answerKey": "ABC"[index]},
    "gpqa": lambda index: {
        "Correct Answer": COLOURS[index],
        "Incorrect Answer 1": "pink",
        "Incorrect Answer 2": "grey",
    },
    "reversed": lambda index: {"choices": {"text": COLOURS[::-1], "label": list("CBA")}, "answerKey": "ABC"[index]},
    "mixed labels": lambda index: {
        "choices": {"text": COLOURS, "label": list("123" if index else "ABC")},
        "answerKey": "A23"[index],
    },
    "prefixed": lambda index: {"options": ["(A) red", "(B) green", "(C) blue"], "answer": COLOURS[index]},
    "aqua": lambda index: {"options": ["A)red", "B)green", "C)blue"], "correct": "ABC"[index]},
    "mixed": lambda index: {"choices": COLOURS, "answer": ["A", "green", "C"][index]},
}
"""By layout, a function that builds a row whose gold option is `COLOURS[index]`."""

ANSWER_TEMPLATES = [
    "{letter}",
    "**{letter}**",
    r"\boxed{{{letter}}}",
    "\boxed{{\text{{{letter}}}}}",  # not a raw string, as models often write it
    "({letter}).",
    "Option {letter}",
    "{text}",
    "{lower}.",
    "{letter}) {text}",
    "({letter}) {lower}",
    "**{letter}.** {text}",
    "{text} ({letter})",
    "The answer is {letter}.",
    "{letter}: {text}",
]


def load_choice_family(directory, *rows, **options):
    rows = [{"question": f"Q{index}?"} | row for index, row in enumerate(rows)]
    return Choice(SourceConfig(path=write_jsonl_rows(directory / "rows.jsonl", *rows), heldout=0, options=options), 0)


def get_gold_texts(family):
    return [task.data.options["ABCD".index(family.reference(task).value)] for task in family.train]


@pytest.fixture(scope="module")
def green_family(tmp_path_factory):
    return load_choice_family(tmp_path_factory.mktemp("choice"), {"choices": COLOURS, "answer": "B"})


@pytest.mark.parametrize("layout", ROW_BUILDERS)
def test_each_layout_yields_the_same_gold_options(tmp_path, layout):
    assert get_gold_texts(load_choice_family(tmp_path, *map(ROW_BUILDERS[layout], range(3)))) == COLOURS


def test_answers_that_could_be_indices_or_texts_are_rejected(tmp_path):
    with pytest.raises(UsageError, match=r"answers=from0 or tasks.options.answers=text"):
        load_choice_family(tmp_path, *AMBIGUOUS_ROWS)


def test_answers_option_resolves_an_ambiguous_format(tmp_path):
    assert get_gold_texts(load_choice_family(tmp_path, *AMBIGUOUS_ROWS, answers="from0")) == ["2", "1", "0"]


def test_gpqa_options_are_shuffled(tmp_path):
    row = {"Correct Answer": "x", "Incorrect Answer 1": "y", "Incorrect Answer 2": "z"}
    family = load_choice_family(tmp_path, *[row] * 30)
    assert {family.reference(task).value for task in family.train} == set("ABC")


@pytest.mark.parametrize("answer", ["B", "(b)", "B.", "green", "B. green"])
def test_letter_or_text_of_the_gold_option_scores_one(green_family, answer):
    assert score_value(green_family, green_family.train[0], answer) == 1


@pytest.mark.parametrize("answer", ["A", "", None, 1, "A, B, C", ["B"], "B or C", "ABC"])
def test_any_other_answer_scores_zero(green_family, answer):
    assert score_value(green_family, green_family.train[0], answer) == 0


def test_numeric_labels_are_ordered_by_value(tmp_path):
    choices = {str(number): f"item {number}" for number in range(1, 13)}
    family = load_choice_family(tmp_path, {"choices": choices, "answer": "3"})
    assert family.train[0].goal.endswith("L. item 12")
    assert get_gold_texts(family) == ["item 3"]


def test_one_out_of_range_index_does_not_decide_the_answer_format(tmp_path):
    rows = [{"choices": COLOURS, "answer": answer} for answer in [3, *[0, 1, 2] * 5]]
    family = load_choice_family(tmp_path, *rows)
    assert get_gold_texts(family) == COLOURS * 5
    assert [row.row_number for row in family.train.skipped_rows] == [1]


def test_duplicate_of_the_gold_option_scores_one(tmp_path):
    family = load_choice_family(tmp_path, {"choices": ["oak", "oak", "elm"], "answer": "A"})
    assert [score_value(family, family.train[0], letter) for letter in "ABC"] == [1, 1, 0]


def test_wrong_answer_skips_duplicates_of_the_gold_option(tmp_path):
    family = load_choice_family(tmp_path, {"choices": ["oak", "oak", "elm"], "answer": "A"})
    assert family.wrong(family.train[0]).value == "C"


def test_goal_starts_with_the_passage(tmp_path):
    family = load_choice_family(tmp_path, {"article": "The door is green.", "choices": COLOURS, "answer": "B"})
    assert family.train[0].goal.startswith("The door is green.\n\nQ0?\nA. red")


@given(
    options=st.permutations(["Lima", "New Delhi", "B cells", "12", "-12"]),
    index=st.integers(0, 4),
    template=st.sampled_from(ANSWER_TEMPLATES),
)
def test_each_answer_template_matches_exactly_one_option(options, index, template):
    answer = template.format(letter="ABCDE"[index], text=options[index], lower=options[index].lower())
    assert [gold_index for gold_index in range(5) if score_choice(options, gold_index, answer)] == [index]


@pytest.mark.parametrize("answer", ["A) green", "B) red", r"\boxed{A} \boxed{B}", "**A** or **B**", "not green"])
def test_contradictory_answer_matches_no_option(answer):
    assert not any(score_choice(COLOURS, gold_index, answer) for gold_index in range(3))


def test_matching_is_case_sensitive_if_options_differ_only_in_case():
    assert [score_choice(["Co", "CO"], 0, answer) for answer in ("Co", "CO", "co")] == [1, 0, 0]
