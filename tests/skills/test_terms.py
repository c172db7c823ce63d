"""Retrieval and search in any script."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from skills.cards import Card, Decision, Reason, State
from skills.retrieval import SkillSnapshot
from skills.search import search_skills
from skills.terms import split_terms
from tests.support import run_cli

# A card's `when`, a goal that retrieves it, and a query that finds it.
CASES = {
    "chinese": ("需要计算利息的问题", "请帮我计算三年的利息", "利息"),
    "japanese": ("ファイルを圧縮するとき", "このﾌｧｲﾙを小さく", "圧縮"),
    "korean": ("날씨를 물어볼 때", "내일 날씨가 어때요", "날씨"),
    "thai": ("เมื่อต้องจองโรงแรม", "หาโรงแรมใกล้ทะเล", "โรงแรม"),
    "hindi": ("किताब खोजना", "यह किताब कहाँ है", "किताब"),
    "mixed": ("编写sql查询", "Fix this ＳＱＬ", "SQL"),
    "accents": ("Un café", "Deux cafe\u0301", "CAFE\u0301"),
}
CARDS = {name: Card(name, when, "Act.", "", "*") for name, (when, _, _) in CASES.items()}


def search_names(cards, query):
    decisions = [Decision(card, State.TRIAL, Reason.SEEDED, 0) for card in cards]
    return [decision.card.name for decision in search_skills(decisions, query)]


@pytest.mark.parametrize("name", CASES)
def test_goal_retrieves_only_the_card_with_a_shared_term(name):
    assert SkillSnapshot(CARDS.values(), max_cards=3).retrieve_cards(CASES[name][1], "f", "") == (CARDS[name],)


@pytest.mark.parametrize("name", CASES)
def test_search_returns_only_the_card_with_the_query_term(name):
    assert search_names(CARDS.values(), CASES[name][2]) == [name]


@pytest.mark.parametrize(("query", "expected"), [("息", ["chinese"]), ("caf", ["accents"]), ("afé", []), ("ताब", [])])
def test_search_matches_only_at_possible_word_starts(query, expected):
    assert search_names(CARDS.values(), query) == expected


def test_search_matches_the_original_name_of_an_imported_skill():
    assert search_names([Card("pogoda", "Rain.", "Look.", "", "*", extra='{"name": "Погода"}')], "погода") == ["pogoda"]


@given(st.text(st.characters(codec="ascii") | st.sampled_from("é’—™²½·°")))
def test_latin_text_splits_at_everything_but_letters_and_digits(text):
    assert split_terms(text) == re.findall(r"[^\W_]+", text.casefold())


@given(st.text("aZ9 _-'éЖ²"))
def test_fast_path_equals_segmentation(text):
    assert split_terms(f"{text}中文") == [*split_terms(text), "中文"]


def test_search_command_ranks_by_all_query_terms(tmp_path):
    db_option = "--db", f"sqlite:///{tmp_path}/shelf.sqlite"
    for name, when in (("one", "merge rows"), ("both", "merge tables"), ("neither", "split rows")):
        run_cli("skills", "add", name, "--when", when, "--do", "Act.", *db_option)
    results = json.loads(run_cli("skills", "search", "merge", "tables", "--json", *db_option))
    assert [row["name"] for row in results] == ["both", "one"]
