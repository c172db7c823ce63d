"""The card that recommends a fixed reply. A writer that needs no model makes it, and a warm start demonstrates it."""

from collections.abc import Sequence

from skills.cards import Card
from skills.formats.common import create_name

CONDITION_KEYWORDS = 8


def build_reply_card(reply: str, keywords: Sequence[str], family: str, sources: tuple[str, ...] = ()) -> Card:
    """Return a card that gives `reply` for goals with the first `CONDITION_KEYWORDS` of `keywords`.

    The name has a prefix, because a reply that contains a card's name is not trained on.
    """
    when = " ".join(keywords[:CONDITION_KEYWORDS])
    return Card(create_name(f"use {reply}"), f"{when}.", reply.strip(), "", family, sources=sources)
