"""A skill writer that needs no model: a reply that has solved several tasks becomes a card.

The card's condition lists the keywords that distinguish those tasks' goals, and its instruction is the reply.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from orchestrator.curriculum.reply_memory import ReplyMemory
from skills.cards import Card
from skills.extraction import Failure
from skills.lifecycle import SkillLifecycle
from skills.reply_cards import build_reply_card
from skills.retrieval import extract_keywords

_MIN_SOLVED_TASKS = 3


class ReplyWriter:
    def __init__(self, memory: ReplyMemory, lifecycle: SkillLifecycle) -> None:
        self._memory = memory
        self._lifecycle = lifecycle

    def applies_to(self, family: str) -> bool:
        return family in self._memory.sharing_families

    def write_cards(self, failures: Sequence[Failure]) -> Iterator[Card]:
        """Yield cards for the families of `failures` whose tasks share their replies."""
        for family in dict.fromkeys(failure.family for failure in failures):
            if self.applies_to(family):
                yield from self._write_family_cards(family)

    def _write_family_cards(self, family: str) -> Iterator[Card]:
        """Yield a card for each reply that has solved enough tasks and has none yet, the most successful first."""
        replies = sorted(self._memory.get_replies(family), key=lambda reply: -len(reply.solved_goals))
        keyword_counts = [_count_keywords(reply.solved_goals.values()) for reply in replies if reply.solved_goals]
        total_counts: Counter[str] = Counter()
        for counts in keyword_counts:
            total_counts.update(counts)
        for reply, counts in zip(replies, keyword_counts, strict=False):
            if len(reply.solved_goals) < _MIN_SOLVED_TASKS:
                return
            card = build_reply_card(reply.text, _rank_keywords(counts, total_counts), family, tuple(reply.solved_goals))
            if counts and card.name not in self._lifecycle.skills:
                yield card


def _count_keywords(goals: Iterable[str]) -> Counter[str]:
    """Return the number of `goals` that contain each keyword."""
    return Counter(keyword for goal in goals for keyword in dict.fromkeys(extract_keywords(goal)))


def _rank_keywords(counts: Counter[str], total_counts: Counter[str]) -> list[str]:
    """Sort by the geometric mean of a keyword's count for this reply and its share of all replies' counts."""
    return sorted(counts, key=lambda keyword: -counts[keyword] / math.sqrt(total_counts[keyword]))
