"""Splits text in any script into the terms that retrieval and search compare."""

import re
import unicodedata
from itertools import pairwise

import regex

_UNSPACED = (
    r"[[\p{L}\p{Nl}]&&[\p{Han}\p{scx=Hiragana}\p{scx=Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
    r"--\p{Script=Latin}]"
)
"""Letters of the scripts that put no space between words. Korean has spaces, but none before its particles."""
_MARK = r"[[\p{Mn}\p{Mc}]--\p{Variation_Selector}]"
_SPACED = rf"[[\p{{L}}\p{{N}}]--{_UNSPACED}]"
_RUN = regex.compile(rf"(?V1)(?:({_UNSPACED}{_MARK}*))+|{_SPACED}[{_SPACED}{_MARK}]*")
_UNSPACED_LETTER = regex.compile(rf"(?V1){_UNSPACED}")
_NEEDS_SEGMENTATION = regex.compile(rf"(?V1)[{_UNSPACED}{_MARK}]")
_NON_ASCII = re.compile(r"[^\x00-\x7f]+")
_ALPHANUMERIC_RUN = re.compile(r"[^\W_]+")
_WIDTH_VARIANTS = re.compile(r"[\uff01-\uffef]+")


def normalize_text(text: str) -> str:
    """Fold case, character width and the composition of accents. Full NFKC would join "™" to the word before it."""
    if text.isascii():
        return text.lower()
    text = _WIDTH_VARIANTS.sub(lambda match: unicodedata.normalize("NFKC", match[0]), text)
    return unicodedata.normalize("NFC", text.casefold())


def split_terms(text: str) -> list[str]:
    """Return the normalized words of `text`. A run in a script without spaces gives its overlapping bigrams."""
    text = normalize_text(text)
    if not _NEEDS_SEGMENTATION.search("".join(_NON_ASCII.findall(text))):  # A fast path for indexing a corpus.
        return _ALPHANUMERIC_RUN.findall(text)
    terms: list[str] = []
    for run in _RUN.finditer(text):
        characters = run.captures(1)
        if len(characters) > 1:
            terms.extend(first + second for first, second in pairwise(characters))
        else:
            terms.append(run[0])
    return terms


def compile_prefix_pattern(term: str) -> regex.Pattern[str]:
    """Return a pattern that finds `term` in normalized text, wherever a word may begin."""
    boundary = "" if _UNSPACED_LETTER.match(term) else rf"(?<!{_SPACED}{_MARK}*)"
    return regex.compile(f"(?V1){boundary}{regex.escape(term)}")
