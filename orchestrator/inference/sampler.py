"""The sampler protocol. A sampler draws from softmax(logits / temperature), without top-p, top-k or penalties."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class SamplingRequest:
    prompt: Sequence[int]
    messages: Sequence[str]
    """The same history as text: the skills and the goal, then alternating replies and outputs."""
    seed: int
    max_tokens: int
    temperature: float
    """0 selects greedy decoding."""
    tree_index: int = 0
    """The requests of one tree share prefixes, so they are routed to the same replica."""
    system_prompt: str = ""
    turns: Sequence[str] = ()
    """`messages` as they appear in `prompt`, with labelled outputs."""


@dataclass(frozen=True)
class Completion:
    tokens: tuple[int, ...]
    logprobs: tuple[float, ...]
    truncated: bool
    weight_version: int = 0


class Sampler(Protocol):
    async def sample_completions(self, requests: Sequence[SamplingRequest]) -> list[Completion]:
        """Return one completion for each request, in order. Raise `Outage` on failure."""

    def update_weights(self, weight_version: int) -> None:
        """Apply a weight update: load the trainer's current weights, and invalidate the KV cache of earlier ones."""

    def reset_prefix_cache(self) -> None:
        """Drop any cache whose contents could change the floating-point rounding of a result."""
        return

    def pause_generation(self) -> AbstractContextManager[object]:
        """Return a context to hold from before an optimizer step until after `update_weights`.

        It pauses a sampler that shares weights or GPU memory with the trainer.
        """
        return nullcontext()
