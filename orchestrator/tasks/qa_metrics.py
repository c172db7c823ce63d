"""Computes exact match and token F1 of short answers.

The reward variants keep every meaningful character. The SQuAD variants follow its script, for comparison with papers.
"""

import functools
import re
import string
import unicodedata
from collections import Counter
from collections.abc import Sequence

import regex

_CHARACTER_REPLACEMENTS = str.maketrans(dict.fromkeys("−–‐‑‒", "-") | {"⁄": "/", "&": " and ", "♯": "#", "’": "'"})
_MEANINGFUL_PUNCTUATION = "|".join(
    [
        r"[\p{S}%‰@]|!(?==)|(?<=\d)!",  # symbols and operators
        r"(?<=\d)[-./:,*'](?=\d)",  # inside a number, a date or a range
        r"(?<![\w)-])-(?=\p{Sc}?\d)|^-(?=\w)",  # a minus sign
        r"(?<=[\w#*])[#*]|(?<=(?<!\w)\w{1,2})-(?![\w-])|(?<=\w)-(?=\.?$)",  # "C#", "A*" and "O-"
    ]
)
_PUNCTUATION = regex.compile(rf"({_MEANINGFUL_PUNCTUATION})|[^\p{{L}}\p{{M}}\p{{N}}\s]")
_REWRITES = [
    (regex.compile(pattern), replacement)
    for pattern, replacement in [
        (r"[`\u200b-\u200d\ufe0f\u00ad]", ""),
        (r"\*\*(\w[^*]*)\*\*", r"\1"),
        (r"(?<![\d.,])\d{1,3}(?:,\d{3})+(?!\d|,\d)", lambda match: match[0].replace(",", "")),
        (r"(?<![\w.])\.(?=\d)", "0."),
        (r"(?<=(?<![\d.])\d+)\.0+(?!\d|\.\d)", ""),
        (r"(?<=\d) ?\bper ?cent\b", "%"),
        (r"^- (?=\d)", "-"),
        (r"(?<=\d) ([-/]) (?=\d)", r"\1"),
        (r"\s+(?=[\p{Sm}%°])|(?<=[<>=≤≥~\p{Sc}])\s+|(?<=\d\s?[\p{Sm}])\s+(?=\d)", ""),
    ]
]
_LETTER_A_QUALIFIERS = frozenset(("major", "minor", "flat", "sharp", "positive", "negative", "and", "or"))
"""Before one of these, a leading "A" is a name, as in "A minor", and not an article."""
_SQUAD_PUNCTUATION = str.maketrans("", "", string.punctuation)


@functools.lru_cache(16)  # One prediction is compared with many aliases.
def tokenize_answer(answer: str, separator: str = " ") -> tuple[str, ...]:
    """Return the tokens of `answer` without case, articles and punctuation, which `separator` replaces.

    Signs, operators, combining marks and the punctuation inside a number stay.
    """
    text = " ".join(answer.split())
    # NFKC would merge an exponent or a fraction into the digits before it.
    text = re.sub(r"(?<=\d)[⁰¹²³⁴-⁹⁺⁻]+", r"^\g<0>", text)
    text = re.sub(r"(?<=\d)(?=[¼-¾⅐-⅞])", " ", text)
    text = unicodedata.normalize("NFKC", re.sub("[™®©´]", "", text)).casefold().translate(_CHARACTER_REPLACEMENTS)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    article = re.match(r"""[\s"'“(]*an? +(\w+)""", text)
    content = text[article.start(1) :] if article and article[1] not in _LETTER_A_QUALIFIERS else text

    def replace_punctuation(match: regex.Match[str]) -> str:
        if meaningful_punctuation := match[1]:
            return meaningful_punctuation
        return "" if match[0] == "'" else separator

    tokens = _PUNCTUATION.sub(replace_punctuation, content).split()
    return tuple([token for token in tokens if token != "the"] or tokens or answer.split())


def compute_exact_match(prediction: str, gold: str) -> float:
    """Return 1 if the tokens are equal. Punctuation may separate tokens ("Jean-Paul") or join them ("U.S.")."""
    return float(
        any(tokenize_answer(prediction, separator) == tokenize_answer(gold, separator) for separator in (" ", ""))
    )


def compute_f1(prediction: str, gold: str) -> float:
    """Return the token F1. As in HotpotQA, "yes" and "no" earn no partial credit."""
    if compute_exact_match(prediction, gold):
        return 1.0
    predicted_tokens = tokenize_answer(prediction)
    gold_tokens = tokenize_answer(gold)
    if {"yes", "no"} & {" ".join(predicted_tokens), " ".join(gold_tokens)}:
        return 0.0
    return _compute_token_f1(predicted_tokens, gold_tokens)


def compute_squad_exact_match(prediction: str, gold: str) -> float:
    return float(_tokenize_as_squad(prediction) == _tokenize_as_squad(gold))


def compute_squad_f1(prediction: str, gold: str) -> float:
    return _compute_token_f1(_tokenize_as_squad(prediction), _tokenize_as_squad(gold))


def _tokenize_as_squad(text: str) -> list[str]:
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_SQUAD_PUNCTUATION)).split()


def _compute_token_f1(predicted_tokens: Sequence[str], gold_tokens: Sequence[str]) -> float:
    common_count = (Counter(predicted_tokens) & Counter(gold_tokens)).total()
    return 2 * common_count / (len(predicted_tokens) + len(gold_tokens)) if common_count else 0.0
