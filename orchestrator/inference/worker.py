"""The protocol of a worker: a frozen model that answers one prompt at a time, for a cell or as a judge."""

from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class WorkerResponse:
    text: str
    token_count: int
    """The sum of the prompt tokens and the completion tokens."""
    truncated: bool = False
    """Whether the reply stopped at its token limit."""
    has_reasoning: bool = False
    """Whether the provider returned or counted reasoning separately from `text`."""


class Worker(Protocol):
    async def answer_prompt(self, prompt: str) -> WorkerResponse:
        """Return the greedy reply to `prompt`. Raise `ToolError` if it is too long, and `Outage` on other failures."""
