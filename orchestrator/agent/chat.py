"""Renders conversations as tokens. The chat template is split once into fixed segments, so a history is append-only.

Rendering the full conversation at each turn would re-tokenize sampled text, and some templates drop earlier reasoning.
In both cases the model would be trained on a context that differs from the one in which it sampled.
"""

import bisect
import copy
import datetime
import functools
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from jinja2 import TemplateError

from orchestrator.agent.cells import CLOSE_TAG, FENCE
from orchestrator.agent.prompts import Prompts
from orchestrator.agent.replies import REASONING_TOKENS, ReplyParser, has_open_reasoning
from orchestrator.config import ModelConfig
from orchestrator.errors import UsageError

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

_SYSTEM_MARKER = "@@system@@"
_GOAL_MARKER = "@@goal@@"
_REPLY_MARKER = "@@reply@@"
_OUTPUT_MARKER = "@@output@@"
_FALLBACK_TEMPLATE = "{% for m in messages %}{{ m.role }}:\n{{ m.content }}\n\n{% endfor %}assistant:\n{{ '' }}"
_ENCODE_CACHE_SIZE = 4096

Tokens = tuple[int, ...]


@dataclass(frozen=True)
class TemplateSegments:
    """The tokens that a chat template puts around the messages."""

    before_system: Tokens = ()
    before_goal: Tokens = ()
    after_goal: Tokens = ()
    before_output: Tokens = ()
    after_output: Tokens = ()


class BaseChatRenderer(ABC):
    """Builds prompts from template segments, and detects the end of a reply. A subclass supplies the tokenization."""

    end_of_turn_token: int | None = None

    def __init__(
        self,
        segments: TemplateSegments,
        parser: ReplyParser,
        end_tokens: frozenset[int] = frozenset(),
        uses_reasoning: bool = False,
    ) -> None:
        self._segments = segments
        self._may_close_cell = functools.cache(self._has_closing_character)
        self.parser = parser
        self.end_tokens = end_tokens
        self.uses_reasoning = uses_reasoning
        """Whether replies begin with reasoning, and so get `limits.reasoning_tokens` additional tokens."""
        self.stops_at_cell_end = True
        """Whether a reply ends with its first cell, as well as with one of `end_tokens`."""

    @abstractmethod
    def encode(self, text: str) -> Tokens:
        """Tokenize `text`. The name of a special token in it is encoded as ordinary text."""

    @abstractmethod
    def decode(self, tokens: Sequence[int]) -> str:
        """Return the text without special tokens, except those that delimit reasoning."""

    @property
    def after_goal_tokens(self) -> Tokens:
        """The end of the first user message, and the generation prompt."""
        return self._segments.after_goal

    def render_prompt(self, system: str, skills: Sequence[str], goal: str) -> tuple[Tokens, tuple[int, int]]:
        """Return a node's first prompt, and the span whose removal gives the same prompt without `skills`.

        The parts are ordered from most to least shared between nodes, which maximizes prefix cache hits.
        """
        prefix = self._segments.before_system + self.encode(system) + self._segments.before_goal
        skill_tokens = tuple(token for skill in skills for token in self.encode(skill))
        prompt = prefix + skill_tokens + self.encode(goal) + self._segments.after_goal
        return prompt, (len(prefix), len(prefix) + len(skill_tokens))

    def render_observation(self, last_token: int, output: str) -> Tokens:
        """Return the tokens between a reply that ended in `last_token` and the start of the next reply."""
        prefix = self._segments.before_output
        if prefix[:1] == (last_token,) and last_token in self.end_tokens:  # The reply has already ended its turn.
            prefix = prefix[1:]
        return prefix + self.encode(output) + self._segments.after_output

    def encode_reply(self, text: str) -> Tokens:
        """Return the tokens up to where sampling would stop: the end of the first cell, or an end-of-turn token."""
        if cell := self.parser.find_closed_cell(text):
            return self.encode(text[: cell.end])
        return self.encode(text) + (() if self.end_of_turn_token is None else (self.end_of_turn_token,))

    def is_reply_complete(self, reply: Sequence[int]) -> bool:
        """Return whether the last token of `reply` ends it."""
        return reply[-1] in self.end_tokens or self._closes_cell(reply, len(reply))

    def find_stop_length(self, reply: Sequence[int], start: int = 0) -> int | None:
        """Return the length of the shortest prefix of `reply` that is complete and longer than `start`."""
        for length in range(start + 1, len(reply) + 1):
            if reply[length - 1] in self.end_tokens or self._closes_cell(reply, length):
                return length
        return None

    def count_tokens_before(self, reply: Sequence[int], offset: int) -> int:
        """Return how many tokens of `reply` end at or before the character `offset` of its text."""
        if not offset:
            return 0
        return bisect.bisect_right(range(len(reply)), offset, key=lambda index: len(self.decode(reply[: index + 1])))

    def _closes_cell(self, reply: Sequence[int], length: int) -> bool:
        """Return whether `reply[:length]` ends a cell. This runs for every token, so the cheap checks come first."""
        if not (self.stops_at_cell_end and self._may_close_cell(reply[length - 1])):
            return False
        suffix = self.decode(reply[max(0, length - len(CLOSE_TAG)) : length])
        if CLOSE_TAG not in suffix and FENCE not in suffix:
            return False
        return self.parser.find_closed_cell(self.decode(reply[:length])) is not None

    def _has_closing_character(self, token: int) -> bool:
        text = self.decode([token])
        return CLOSE_TAG[-1] in text or FENCE[-1] in text


class ChatRenderer(BaseChatRenderer):
    """Uses a model's tokenizer and chat template."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        template_args: Mapping[str, Any] | None = None,
        end_tokens: Iterable[int] = (),
        prompts: Prompts = Prompts(),  # noqa: B008  (it is frozen)
    ) -> None:
        # On this copy, a special token's name such as "<|im_end|>" in a goal or an output is ordinary text.
        self._text_tokenizer = copy.deepcopy(tokenizer.backend_tokenizer)
        self._text_tokenizer.no_truncation()
        self._text_tokenizer.no_padding()
        self._text_tokenizer.encode_special_tokens = True
        self._encode_cached = functools.lru_cache(_ENCODE_CACHE_SIZE)(self._encode_uncached)
        added_tokens = self._text_tokenizer.get_added_tokens_decoder().items()
        self._hidden_tokens = frozenset(
            token for token, added in added_tokens if added.special and added.content not in REASONING_TOKENS
        )

        template_args = {**prompts.template_args, **(template_args or {})}
        first_prompt, second_prompt = _render_marker_prompts(tokenizer, template_args, prompts.template_date)
        segments = TemplateSegments(
            before_system=_encode_segment(tokenizer, first_prompt, None, _SYSTEM_MARKER),
            before_goal=_encode_segment(tokenizer, first_prompt, _SYSTEM_MARKER, _GOAL_MARKER),
            after_goal=_encode_segment(tokenizer, first_prompt, _GOAL_MARKER, None),
            before_output=_encode_segment(tokenizer, second_prompt, _REPLY_MARKER, _OUTPUT_MARKER),
            after_output=_encode_segment(tokenizer, second_prompt, _OUTPUT_MARKER, None),
        )

        # In a template with channels, the token that ends a turn also ends the reasoning channel, so it is no stop.
        has_channels = "<|channel|>" in second_prompt
        turn_end_tokens = set() if has_channels else set(segments.before_output[:1]) & set(tokenizer.all_special_ids)
        self.end_of_turn_token = min(turn_end_tokens, default=tokenizer.eos_token_id)
        starts_in_reasoning = has_open_reasoning(first_prompt.partition(_GOAL_MARKER)[2])
        is_thinking_enabled = any(template_args.get(name) for name in ("enable_thinking", "thinking"))
        super().__init__(
            segments,
            ReplyParser(prompts.tags_only, starts_in_reasoning),
            end_tokens=frozenset({tokenizer.eos_token_id, *end_tokens, *turn_end_tokens} - {None}),
            uses_reasoning=not prompts.tags_only and (has_channels or is_thinking_enabled or starts_in_reasoning),
        )

    def encode(self, text: str) -> Tokens:
        return self._encode_cached(text)

    def _encode_uncached(self, text: str) -> Tokens:
        return tuple(self._text_tokenizer.encode(text, add_special_tokens=False).ids)

    def decode(self, tokens: Sequence[int]) -> str:
        visible_tokens = [token for token in tokens if token not in self._hidden_tokens]
        text: str = self._text_tokenizer.decode(visible_tokens, skip_special_tokens=False)
        return text


def build_chat_renderer(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, config: ModelConfig, prompts: Prompts | None = None
) -> ChatRenderer:
    eos_token_ids = model.generation_config.eos_token_id
    end_tokens = eos_token_ids if isinstance(eos_token_ids, list) else [eos_token_ids]
    return ChatRenderer(tokenizer, config.template_args, end_tokens, prompts or Prompts())


def _render_marker_prompts(
    tokenizer: PreTrainedTokenizerBase, template_args: Mapping[str, Any], template_date: str | None
) -> tuple[str, str]:
    """Return the first and the second prompt of a conversation in which each message is a marker string."""
    template = tokenizer.get_chat_template() if tokenizer.chat_template else _FALLBACK_TEMPLATE
    if template_date:
        template = _pin_template_date(template, datetime.date.fromisoformat(template_date))

    def render_turns(turns: Sequence[tuple[str, str]]) -> str:
        text: str = tokenizer.apply_chat_template(
            [{"role": role, "content": content} for role, content in turns],
            chat_template=template,
            tokenize=False,
            add_generation_prompt=True,
            **template_args,
        )
        return text

    first_turns = [("system", _SYSTEM_MARKER), ("user", _GOAL_MARKER)]
    try:
        first_prompt = render_turns(first_turns)
    except TemplateError:  # The template has no system role.
        first_turns = [("user", f"{_SYSTEM_MARKER}\n\n{_GOAL_MARKER}")]
        first_prompt = render_turns(first_turns)
    return first_prompt, render_turns([*first_turns, ("assistant", _REPLY_MARKER), ("user", _OUTPUT_MARKER)])


def _pin_template_date(template: str, date: datetime.date) -> str:
    """Replace each `strftime_now(format)` by its value on `date`, so that the prompt does not change every day."""
    return re.sub(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""", lambda call: repr(date.strftime(call[2])), template)


def _encode_segment(
    tokenizer: PreTrainedTokenizerBase, prompt: str, start_marker: str | None, end_marker: str | None
) -> Tokens:
    """Tokenize the part of `prompt` between two markers. None stands for the start or the end of `prompt`."""
    if any(marker and prompt.count(marker) != 1 for marker in (start_marker, end_marker)):
        raise UsageError("the model's chat template drops or repeats a message")
    segment = prompt
    if start_marker:
        segment = segment.partition(start_marker)[2]
    if end_marker:
        segment = segment.partition(end_marker)[0]
    return tuple(tokenizer.encode(segment, add_special_tokens=False))
