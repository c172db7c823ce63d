"""Parses chat completion bodies in all providers' variants. A full body and a streamed chunk share one parser."""

import json
from dataclasses import dataclass
from typing import Any

from pydantic import AliasChoices, BaseModel, Field, ValidationError

_TEXT_PART_TYPES = ("text", "output_text")
_REASONING_PART_TYPES = ("thinking", "redacted_thinking", "reasoning")
_TRUNCATION_REASONS = ("length", "model_length")


class MalformedReplyError(Exception):
    """A response with a success status that is not a chat completion. `body` is its content."""

    def __init__(self, body: object) -> None:
        super().__init__("the response is not a chat completion")
        self.body = body


class _ContentPart(BaseModel):
    type: str = "text"
    text: str | None = None


class _Message(BaseModel):
    content: str | list[_ContentPart | str] | None = None
    reasoning_content: Any = None
    reasoning: Any = None


class _Choice(BaseModel):
    message: _Message | None = Field(None, validation_alias=AliasChoices("delta", "message"))
    finish_reason: str | None = None
    error: Any = None


class _TokenDetails(BaseModel):
    reasoning_tokens: int | None = None


class _Usage(BaseModel):
    total_tokens: int | None = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    reasoning_tokens: int | None = None
    completion_tokens_details: _TokenDetails | None = None


class _CompletionBody(BaseModel):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None


@dataclass
class ReplyBuilder:
    """Accumulates the chunks of one reply."""

    text: str = ""
    reasoning_length: int = 0
    """The number of characters. It gives a token estimate if the provider reports no usage."""
    has_reasoning: bool = False
    has_message: bool = False
    truncated: bool = False
    total_tokens: int | None = None

    def add_chunk(self, chunk: object) -> str:
        """Add a decoded JSON chunk or full body, and return the text that it adds."""
        try:
            completion = _CompletionBody.model_validate(chunk)
        except ValidationError as error:
            raise MalformedReplyError(chunk) from error
        if completion.usage:
            self._add_usage(completion.usage)
        if not completion.choices:
            return ""
        choice = completion.choices[0]
        if choice.finish_reason == "error":
            raise MalformedReplyError(choice.error or chunk)
        if choice.finish_reason in _TRUNCATION_REASONS:
            self.truncated = True
        return self._add_message(choice.message) if choice.message else ""

    def _add_usage(self, usage: _Usage) -> None:
        summed_tokens = (usage.prompt_tokens or 0) + (usage.completion_tokens or 0)
        self.total_tokens = usage.total_tokens or summed_tokens or self.total_tokens
        details = usage.completion_tokens_details
        if usage.reasoning_tokens or (details and details.reasoning_tokens):
            self.has_reasoning = True

    def _add_message(self, message: _Message) -> str:
        self.has_message = True
        if reasoning := message.reasoning_content or message.reasoning:
            self.has_reasoning = True
            self.reasoning_length += len(str(reasoning))
        added_text = ""
        parts = message.content if isinstance(message.content, list) else [message.content or ""]
        for part in parts:
            if isinstance(part, str):
                added_text += part
            elif part.type in _TEXT_PART_TYPES:
                added_text += part.text or ""
            elif part.type in _REASONING_PART_TYPES:
                self.has_reasoning = True
        self.text += added_text
        return added_text


def get_error_message(body: object) -> str:
    """Return the provider's explanation from an error `body`, which is decoded JSON or text."""
    if isinstance(body, list) and len(body) == 1:
        return get_error_message(body[0])
    if isinstance(body, dict) and "loc" not in body:  # A validation error names its parameter in `loc`.
        for key in ("error", "message", "detail"):
            is_error_code = key == "error" and isinstance(body.get(key), str) and body.get("message")
            if body.get(key) and not is_error_code:
                return get_error_message(body[key])
    if body is None or isinstance(body, str):
        return body or ""
    return json.dumps(body, ensure_ascii=False)
