"""Retrieval of cards for a node's goal."""

import subprocess
import sys

import numpy as np
import pytest

from skills.cards import Card
from skills.retrieval import SkillSnapshot, build_bm25_index, create_embedding_index_builder

IRON = Card("iron", "Forging iron tools.", "Heat the forge first.", "", "craft")
GLASS = Card("glass", "Blowing glass tools.", "Cool it slowly, and keep it out of any draught.", "", "craft", "hard")
SNAPSHOT = SkillSnapshot([IRON, GLASS], max_cards=2)


def test_cards_are_ranked_by_match_with_the_goal():
    assert SNAPSHOT.retrieve_cards("make GLASS tools", "craft", "hard") == (GLASS, IRON)


def test_card_of_another_level_is_not_retrieved():
    assert SNAPSHOT.retrieve_cards("make glass tools", "craft", "easy") == (IRON,)


def test_card_of_another_family_is_not_retrieved():
    assert SNAPSHOT.retrieve_cards("iron", "math", "easy") == ()


@pytest.mark.parametrize("goal", ["the wool", ""])
def test_goal_without_a_shared_keyword_retrieves_nothing(goal):
    assert SNAPSHOT.retrieve_cards(goal, "craft", "easy") == ()


def test_card_that_exceeds_the_token_budget_is_skipped():
    snapshot = SkillSnapshot([IRON, GLASS], max_cards=2, max_tokens=len(IRON.text))
    assert snapshot.retrieve_cards("glass tools", "craft", "hard") == (IRON,)


@pytest.mark.parametrize(("goal", "expected"), [("steel", (IRON,)), ("wool", ())])
def test_embedding_index_retrieves_cards_above_the_minimum_similarity(goal, expected):
    def embed_text(text):
        angle = {"iron": 0.0, "glass": 1.5, "steel": 0.3, "wool": 3.0}[text.partition(":")[0]]
        return np.array([np.cos(angle), np.sin(angle)])

    build_index = create_embedding_index_builder(embed_text, min_similarity=0.5)
    snapshot = SkillSnapshot([IRON, GLASS], max_cards=2, build_index=build_index)
    assert snapshot.retrieve_cards(goal, "craft", "hard") == expected


def test_retrieval_does_not_import_jax(tmp_path):
    (tmp_path / "jax.py").write_text("print('jax imported')")
    code = "import skills.retrieval, orchestrator.tasks.passages; print('retrieval imported'); import jax"
    process = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert process.stdout == "retrieval imported\njax imported\n"


def test_texts_without_keywords_match_nothing():
    assert build_bm25_index(["", "the"])("a cat").tolist() == [0, 0]
