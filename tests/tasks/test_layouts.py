import json

import pytest

from orchestrator.config import Columns, SourceConfig
from orchestrator.tasks import math
from orchestrator.tasks.layouts import normalize_row
from orchestrator.tasks.user_class import UserClassFamily

SYSTEM_MESSAGE = {"role": "system", "content": "Count in dozens."}
USER_MESSAGE = {"role": "user", "content": "How many is 24?"}
ASSISTANT_MESSAGE = {"role": "assistant", "content": "2"}
GOAL = "Count in dozens.\n\nHow many is 24?"


def parse_goal_and_gold(row, **columns):
    task = math.parse_math_row("", normalize_row(row, Columns(**columns)))
    return task.goal, task.data.answer


LAYOUTS = {
    "verl": {"prompt": [SYSTEM_MESSAGE, USER_MESSAGE], "reward_model": {"ground_truth": "2"}},
    "verl struct": {
        "prompt": [SYSTEM_MESSAGE, USER_MESSAGE],
        "reward_model": {"ground_truth": {"target": ["2"], "solution": "x"}},
    },
    "verl in CSV": {"prompt": json.dumps([SYSTEM_MESSAGE, USER_MESSAGE]), "reward_model": "{'ground_truth': 2}"},
    "TRL solution": {"prompt": [SYSTEM_MESSAGE, USER_MESSAGE], "solution": "2"},
    "TRL completion": {"prompt": [SYSTEM_MESSAGE, USER_MESSAGE], "completion": [ASSISTANT_MESSAGE]},
    "TRL messages": {"messages": [SYSTEM_MESSAGE, USER_MESSAGE, ASSISTANT_MESSAGE]},
    "chat question": {"question": [SYSTEM_MESSAGE, USER_MESSAGE], "answer": 2},
    "content parts": {
        "prompt": [SYSTEM_MESSAGE, USER_MESSAGE | {"content": [{"type": "text", "text": USER_MESSAGE["content"]}]}],
        "answer": 2,
    },
    "ShareGPT": {
        "system": SYSTEM_MESSAGE["content"],
        "conversations": [
            {"from": "human", "value": USER_MESSAGE["content"]},
            {"from": "gpt", "value": "The answer is 2."},
        ],
    },
    "Alpaca": {
        "instruction": SYSTEM_MESSAGE["content"],
        "input": USER_MESSAGE["content"],
        "output": "2",
        "text": f"### {GOAL} ### 2",
    },
    "instruction": {"instruction": SYSTEM_MESSAGE["content"], "question": USER_MESSAGE["content"], "answer": 2},
    "passage": {"context": SYSTEM_MESSAGE["content"], "question": USER_MESSAGE["content"], "final_answer": ["2"]},
    "SVAMP": {"Body": SYSTEM_MESSAGE["content"], "Question": USER_MESSAGE["content"], "Answer": 2.0},
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_each_layout_yields_the_full_question_and_the_gold(name):
    assert parse_goal_and_gold(LAYOUTS[name]) == (GOAL, "2")


def test_alpaca_input_is_kept_when_the_instruction_contains_it():
    assert parse_goal_and_gold({"instruction": "Add 1 to it.", "input": "1", "output": 2})[0] == "Add 1 to it.\n\n1"


def test_multi_turn_prompt_keeps_its_roles():
    goal, _ = parse_goal_and_gold(
        {"prompt": [USER_MESSAGE, ASSISTANT_MESSAGE, {"role": "user", "content": "And 36?"}], "answer": 3}
    )
    assert goal == "User: How many is 24?\n\nAssistant: 2\n\nUser: And 36?"


def test_prompt_with_an_image_is_unusable():
    with pytest.raises(ValueError, match="not text"):
        parse_goal_and_gold({"prompt": [USER_MESSAGE | {"content": [{"type": "image"}]}], "answer": 2})


def test_dotted_path_selects_keys_and_indices():
    row = {"Item": {"Body": "How many?"}, "meta": '{"golds": [5, 6]}'}
    assert parse_goal_and_gold(row, question="item.body", answer="meta.golds.1") == ("How many?", "6")


def test_column_mapped_to_the_answer_is_excluded_from_the_goal():
    assert parse_goal_and_gold({"question": "How many?", "text": "17"}, answer="text") == ("How many?", "17")


@pytest.mark.parametrize(
    ("solution", "expected"),
    [(r"$x = \boxed{3}$ or $x = \boxed{-4}$.", "3, -4"), (r"It is \boxed{3}. Again, \boxed{3}.", "3")],
)
def test_gold_includes_all_boxes_of_a_list(solution, expected):
    assert parse_goal_and_gold({"problem": "Solve it.", "solution": solution})[1] == expected


def test_unrelated_boxes_make_a_row_unusable():
    with pytest.raises(ValueError, match="several different boxes"):
        parse_goal_and_gold({"problem": "Solve it.", "solution": r"One root is \boxed{3}. The other is \boxed{-4}."})


def test_user_class_receives_derived_and_original_columns(tmp_path):
    class Dozens:
        def __init__(self, question: str, answer: str, prompt: list):
            self.goal = question

        def score(self, answer):
            return 0.0

    (tmp_path / "rows.jsonl").write_text(json.dumps(LAYOUTS["verl"]))
    (task,) = UserClassFamily("dozens", Dozens, SourceConfig(path=str(tmp_path / "rows.jsonl"))).train
    assert task.data == {"question": GOAL, "answer": "2", "prompt": [SYSTEM_MESSAGE, USER_MESSAGE]}
