"""Retrieves fixed-length passages by BM25. A large corpus's index is cached on disk, keyed by a digest of its text."""

import hashlib
import itertools
from array import array
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from orchestrator.runtime.files import write_atomically
from orchestrator.tasks.spool import Spool
from skills.bm25 import bm25s
from skills.retrieval import extract_keywords

type Documents = Sequence[tuple[str, str]] | Spool
"""Each document is a title and a text."""

WORDS_PER_PASSAGE = 100
_MIN_CACHED_CHARS = 4 << 20
"""A corpus of this size takes about half a second to index."""
_CACHE_VERSION = f"1-{bm25s.__version__}"
"""Increment it if the splitting into passages, the tokenization or the cached files change."""
_LOCATIONS_FILE = "places.npy"


@dataclass(frozen=True)
class PassageIndex:
    bm25: Any
    """None if the documents have no keyword."""
    locations: np.ndarray
    """For each passage, the index of its document and the offset of its first word."""

    def find_top_passages(self, query: str, count: int) -> list[list[int]]:
        """Return the locations of up to `count` passages that match `query`, by descending score and then by index."""
        keywords = extract_keywords(query)
        if not (self.bm25 and keywords):
            return []
        scores = self.bm25.get_scores(keywords)
        top_indices = (-scores).argpartition(min(count, len(scores)) - 1)[:count]
        matching_indices = top_indices[scores[top_indices] > 0]
        ranked_indices = sorted(matching_indices, key=lambda index: (-scores[index], index))
        return [self.locations[index].tolist() for index in ranked_indices]


def build_passage_index(documents: Documents) -> PassageIndex:
    """Index each passage together with its document's title."""
    vocabulary = defaultdict[str, int](itertools.count().__next__)
    passage_token_ids = []
    locations = []
    for document_index in range(len(documents)):
        title, text = documents[document_index]
        tokens = text.split()
        for start in range(0, len(tokens), WORDS_PER_PASSAGE):
            keywords = extract_keywords(" ".join([title, *tokens[start : start + WORDS_PER_PASSAGE]]))
            passage_token_ids.append(array("I", map(vocabulary.__getitem__, keywords)))
            locations.append((document_index, start))
    if not vocabulary:
        return PassageIndex(None, np.array(locations))
    bm25 = bm25s.BM25()
    bm25.index((passage_token_ids, dict(vocabulary)), show_progress=False)
    return PassageIndex(bm25, np.array(locations))


def load_or_build_passage_index(documents: Documents) -> PassageIndex:
    """Return the index of `documents`, through the cache if they are large.

    The jobs of a sweep wait for the first one to build it, and then memory-map the same files.
    """
    digest = hashlib.sha256()
    char_count = 0
    for document_index in range(len(documents)):
        title, text = documents[document_index]
        digest.update(f"{len(title)} {len(text)} {title}{text}".encode(errors="replace"))
        char_count += len(text)
    if char_count < _MIN_CACHED_CHARS:
        return build_passage_index(documents)

    from filelock import FileLock
    from huggingface_hub import cached_assets_path

    cache_directory = cached_assets_path("r2orch", "corpora", _CACHE_VERSION) / digest.hexdigest()[:32]
    with FileLock(cache_directory.with_suffix(".lock")):
        if not cache_directory.exists():
            index = build_passage_index(documents)
            if index.bm25 is None:
                return index
            with write_atomically(cache_directory) as partial_directory:
                index.bm25.save(partial_directory, show_progress=False)
                np.save(partial_directory / _LOCATIONS_FILE, index.locations)
    return PassageIndex(
        bm25=bm25s.BM25.load(cache_directory, mmap=True),
        locations=np.load(cache_directory / _LOCATIONS_FILE, mmap_mode="r"),
    )
