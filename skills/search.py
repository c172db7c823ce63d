"""Ranks cards by their full text for `r2orch skills search`. Nodes use skills/retrieval.py instead."""

import json
import math
from collections import defaultdict
from collections.abc import Sequence

from skills.cards import Card, Decision
from skills.terms import compile_prefix_pattern, normalize_text, split_terms


def search_skills(decisions: Sequence[Decision], query: str) -> list[Decision]:
    """Return the decisions whose card has a word that begins with a term of `query`, by summed IDF."""
    texts = [_get_searched_text(decision.card) for decision in decisions]
    scores = defaultdict[int, float](float)
    for term in sorted(set(split_terms(query))):
        pattern = compile_prefix_pattern(term)
        matching_indices = [index for index, text in enumerate(texts) if term in text and pattern.search(text)]
        for index in matching_indices:
            scores[index] += math.log1p(len(texts) / len(matching_indices))
    return [decisions[index] for index in sorted(scores, key=lambda index: (-scores[index], index))]


def _get_searched_text(card: Card) -> str:
    """Return the card's text and its name in the imported file, of which `card.name` may be a transliteration."""
    original_name = json.loads(card.extra).get("name", "") if card.extra else ""
    return normalize_text(f"{card.text}{original_name}")
