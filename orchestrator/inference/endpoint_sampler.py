"""An OpenAI-compatible endpoint as the policy, for evaluation. It returns no token ids, so it cannot be trained."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace

from orchestrator.agent.chat import BaseChatRenderer, TemplateSegments, Tokens
from orchestrator.agent.replies import ReplyParser, opens_reasoning
from orchestrator.inference.endpoint_worker import EndpointClient
from orchestrator.inference.sampler import Completion, Sampler, SamplingRequest
from orchestrator.inference.worker import WorkerResponse

_BYTES_PER_TOKEN = 4


class ApproximateChatRenderer(BaseChatRenderer):
    """Stands in for an unknown tokenizer, so that token limits and counts apply. A token is four bytes of UTF-8."""

    def __init__(self) -> None:
        super().__init__(TemplateSegments(), ReplyParser())

    def encode(self, text: str) -> Tokens:
        data = text.encode(errors="replace")
        starts = range(0, len(data), _BYTES_PER_TOKEN)
        return tuple(int.from_bytes(data[start : start + _BYTES_PER_TOKEN], "little") for start in starts)

    def decode(self, tokens: Sequence[int]) -> str:
        data = b"".join(token.to_bytes(_BYTES_PER_TOKEN, "little") for token in tokens)
        return data.replace(b"\0", b"").decode(errors="ignore")


class EndpointSampler(Sampler):
    """Infers from the responses whether the model reasons, and whether its server opens the reasoning block for it."""

    def __init__(self, endpoint: EndpointClient, chat: ApproximateChatRenderer, reasoning_tokens: int) -> None:
        self._endpoint = endpoint
        self._chat = chat
        self._reasoning_tokens = reasoning_tokens
        self._stream_parser = chat.parser
        self._has_untruncated_response = False
        self._uses_reasoning = False

    async def sample_completions(self, requests: Sequence[SamplingRequest]) -> list[Completion]:
        return await asyncio.gather(*map(self._sample_completion, requests))

    def update_weights(self, weight_version: int) -> None:
        """Do nothing, because the provider controls the weights."""

    async def _sample_completion(self, request: SamplingRequest) -> Completion:
        """Return the response up to the end of its first cell. Repeat a request that lacked the reasoning budget."""
        messages = self._build_messages(request)
        had_reasoning_budget = self._uses_reasoning
        response = await self._request_response(messages, request)
        if response.truncated and self._uses_reasoning and not had_reasoning_budget and self._reasoning_tokens:
            response = await self._request_response(messages, request)
        cell = self._chat.parser.find_closed_cell(response.text)
        text = response.text[: cell.end] if cell else response.text
        tokens = self._chat.encode(text or " ")  # A completion has at least one token.
        return Completion(tokens, (0.0,) * len(tokens), truncated=response.truncated and not cell)

    def _build_messages(self, request: SamplingRequest) -> list[dict[str, str]]:
        messages = [{"role": "system", "content": request.system_prompt}]
        for index, text in enumerate(request.turns):
            if index % 2:
                messages.append({"role": "assistant", "content": self._chat.parser.strip_reasoning(text) or "..."})
            else:
                messages.append({"role": "user", "content": text})
        return messages

    async def _request_response(self, messages: Sequence[dict[str, str]], request: SamplingRequest) -> WorkerResponse:
        """Request a response, and update what is known about the model's reasoning.

        A stream is stopped at its first cell only after one untruncated response has been read. Until then, that cell
        could be a draft inside reasoning that has no opening tag.
        """
        max_tokens = request.max_tokens
        if self._uses_reasoning:
            max_tokens += self._reasoning_tokens
        is_complete = self._has_closed_cell if self._has_untruncated_response else None
        response = await self._endpoint.request_completion(messages, max_tokens, request.temperature, is_complete)
        content_start = self._chat.parser.find_content_start(response.text)
        if response.has_reasoning or content_start != 0:
            self._uses_reasoning = True
        if content_start and not opens_reasoning(response.text[:content_start]):
            self._stream_parser = replace(self._stream_parser, starts_in_reasoning=True)
        if not response.truncated:
            self._has_untruncated_response = True
        return response

    def _has_closed_cell(self, text: str) -> bool:
        return self._stream_parser.find_closed_cell(text) is not None
