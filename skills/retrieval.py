"""Retrieves the cards that a node reads: the best matches for its goal, within a token budget."""

import functools
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from skills.bm25 import bm25s
from skills.cards import Card
from skills.terms import split_terms

_STOPWORDS = frozenset(bm25s.stopwords.STOPWORDS_EN)
_QUERY_CACHE_SIZE = 4096
_AUDIT_SNAPSHOT_CACHE_SIZE = 16

type ScoreFunction = Callable[[str], np.ndarray]
"""Returns the score of each indexed text for a query. Only a text with a positive score is a match."""
type IndexBuilder = Callable[[Sequence[str]], ScoreFunction]


def extract_keywords(text: str) -> list[str]:
    """Return the normalized terms of `text`, without English stopwords."""
    return [term for term in split_terms(text) if term not in _STOPWORDS]


def build_bm25_index(texts: Sequence[str]) -> ScoreFunction:
    documents = [extract_keywords(text) for text in texts]
    if not any(documents):  # bm25s cannot index an empty vocabulary.
        return lambda query: np.zeros(len(texts))
    index = bm25s.BM25()
    index.index(documents, show_progress=False)

    def score_query(query: str) -> np.ndarray:
        keywords = extract_keywords(query)
        return index.get_scores(keywords) if keywords else np.zeros(len(texts))

    return score_query


def create_embedding_index_builder(embed: Callable[[str], np.ndarray], min_similarity: float) -> IndexBuilder:
    """Return a builder of cosine similarity indexes. `embed` must return unit vectors, and runs once for each text."""
    embed_text = functools.cache(embed)
    embed_query = functools.lru_cache(_QUERY_CACHE_SIZE)(embed)

    def build_index(texts: Sequence[str]) -> ScoreFunction:
        vectors = np.stack([embed_text(text) for text in texts])
        return lambda query: vectors @ embed_query(query) - min_similarity

    return build_index


class SkillSnapshot:
    """An immutable set of cards with its retrieval index. A group keeps its snapshot even if the library changes."""

    def __init__(
        self,
        cards: Iterable[Card] = (),
        max_cards: int = 1,
        max_tokens: int = 10**9,
        count_tokens: Callable[[str], int] = len,
        build_index: IndexBuilder = build_bm25_index,
    ) -> None:
        self.cards = tuple(sorted(cards, key=lambda card: card.name))
        self._max_cards = max_cards
        self._max_tokens = max_tokens
        self._count_tokens = count_tokens
        self._build_index = build_index
        # These caches belong to the instance, so they are freed with it.
        self.retrieve_cards = functools.lru_cache(_QUERY_CACHE_SIZE)(self._retrieve_cards)
        self.with_card = functools.lru_cache(_AUDIT_SNAPSHOT_CACHE_SIZE)(self._with_card)

    def _with_card(self, card: Card) -> SkillSnapshot:
        """Return a snapshot that also contains `card`. An audit uses it to show a withdrawn card."""
        if card in self.cards:
            return self
        return SkillSnapshot(
            (*self.cards, card),
            max_cards=self._max_cards,
            max_tokens=self._max_tokens,
            count_tokens=self._count_tokens,
            build_index=self._build_index,
        )

    @functools.cached_property
    def _score_query(self) -> ScoreFunction:
        return self._build_index([f"{card.name.replace('-', ' ')}: {card.when}" for card in self.cards])

    def _retrieve_cards(self, goal: str, family: str, level: str) -> tuple[Card, ...]:
        """Return the best matches for `goal` that are in scope. A card that exceeds the remaining budget is skipped."""
        if not self.cards:
            return ()
        scores = self._score_query(goal)
        match_count = np.count_nonzero(scores > 0)
        selected_cards: list[Card] = []
        remaining_tokens = self._max_tokens
        for index in np.argsort(-scores, kind="stable")[:match_count]:
            card = self.cards[index]
            if not card.applies_to(family, level):
                continue
            token_count = self._count_tokens(card.text)
            if token_count <= remaining_tokens:
                selected_cards.append(card)
                remaining_tokens -= token_count
                if len(selected_cards) == self._max_cards:
                    break
        return tuple(selected_cards)
