"""The checks that a generated card must pass before any node reads it."""

import functools
import re
from collections.abc import Iterable

from skills.cards import Card
from skills.retrieval import extract_keywords
from skills.terms import split_terms

MAX_CHARS = 600
_MIN_SPECIFIC_KEYWORDS = 2
_DUPLICATE_JACCARD_SIMILARITY = 0.8
_LEAK_NGRAM_LENGTH = 8
"""A card that shares this many consecutive keywords with a goal is specific to that one task."""
_WORD_CHARACTER = r"[^\W\u0e00-\U0010ffff]"
"""Excludes Thai, Chinese and the other scripts from U+0E00 on, which may join words without a space."""
_GENERIC_WORD = re.compile(
    r"(accura|alway|answer|approach|attenti|avoid|best|better|careful|check|clear|code|correct|detail|doubl|ensur|error"
    r"|everythi|follow|goal|good|hard|instruct|make|mistak|pay|problem|proper|question|read|result|right|solv|solut|step"
    r"|sure|task|think|thorough|try|understand|verif|work|wrong)\w*|again|all|before|do|each|first|more|use|what|your?"
)
_LITERAL_ANSWER = re.compile(r"""\bAnswer:\s*(\S.*)|\bfinish\(\s*(["'].+["']|-?\d+)\s*\)""")


def get_refusal_reason(
    card: Card, existing_cards: Iterable[Card], goals: Iterable[str] = (), answers: Iterable[str] = ()
) -> str | None:
    """Return the first check that `card` fails, or None. `goals` and `answers` are those of its source tasks."""
    if card.validation_error or not (extract_keywords(card.when) and extract_keywords(card.do)):
        return "malformed"
    if len(card.text) > MAX_CHARS:
        return "too long"
    if _is_vague(card):
        return "vague"
    if _leaks_task(card, goals, answers):
        return "leak"
    if any(card.name == other.name or is_near_duplicate(card, other) for other in existing_cards):
        return "duplicate"
    return None


def compile_answer_pattern(answer: str) -> re.Pattern[str]:
    """Return a pattern that matches `answer` between word boundaries: 1200 in "$1,200.00", not "12000" or "1200.5"."""
    if re.fullmatch(r"-?\d+", answer):
        digits = ",?".join(answer.lstrip("-"))
        return re.compile(rf"(?<![\w.])(?<!\d,){digits}(\.0+)?(?!\w|[.,]\d)", re.ASCII)
    phrase = r"\s+".join(map(re.escape, answer.split()))
    return re.compile(rf"(?<!{_WORD_CHARACTER}){phrase}(?!{_WORD_CHARACTER})", re.IGNORECASE)


def is_near_duplicate(card: Card, other: Card) -> bool:
    """Return whether two cards have the same family and literal answer, and similar keywords in `when` and `do`."""
    if card.family != other.family or not (_is_similar(card.when, other.when) and _is_similar(card.do, other.do)):
        return False
    return _find_literal_answer(card) == _find_literal_answer(other)


def _find_literal_answer(card: Card) -> list[str] | None:
    """Return the terms of the answer that `card.do` spells out, as in `Answer: pay_bill` or `finish("no")`."""
    match = _LITERAL_ANSWER.search(card.do)
    return split_terms(match[1] or match[2]) if match else None


def _is_vague(card: Card) -> bool:
    if _find_literal_answer(card):
        return False
    specific_keywords = {keyword for keyword in extract_keywords(card.do) if not _GENERIC_WORD.fullmatch(keyword)}
    return len(specific_keywords) < _MIN_SPECIFIC_KEYWORDS


def _leaks_task(card: Card, goals: Iterable[str], answers: Iterable[str]) -> bool:
    text = " ".join((card.name.replace("-", " "), card.when, card.do, card.pitfall))
    if any(compile_answer_pattern(answer).search(text) for answer in answers):
        return True
    return any(_extract_ngrams(goal) & _extract_ngrams(text) for goal in goals)


def _is_similar(text: str, other_text: str) -> bool:
    """Return whether the Jaccard similarity of the texts' keywords reaches the duplicate threshold."""
    keywords = _get_keyword_set(text)
    other_keywords = _get_keyword_set(other_text)
    intersection_size = len(keywords & other_keywords)
    union_size = len(keywords) + len(other_keywords) - intersection_size
    return intersection_size >= _DUPLICATE_JACCARD_SIMILARITY * union_size


@functools.lru_cache(1 << 16)
def _get_keyword_set(text: str) -> frozenset[str]:
    return frozenset(extract_keywords(text))


def _extract_ngrams(text: str) -> set[tuple[str, ...]]:
    keywords = extract_keywords(text)
    starts = range(len(keywords) - _LEAK_NGRAM_LENGTH + 1)
    return {tuple(keywords[start : start + _LEAK_NGRAM_LENGTH]) for start in starts}
