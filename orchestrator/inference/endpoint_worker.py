"""The client of an OpenAI-compatible chat endpoint. It is also a worker. Every request carries a token limit."""

import asyncio
import json
import logging
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import httpx2
import openai
import tenacity

from orchestrator.config import WorkerConfig
from orchestrator.errors import ContextOverflow, FatalError, Outage, ToolError, UsageError
from orchestrator.inference.chat_completions import MalformedReplyError, ReplyBuilder, get_error_message
from orchestrator.inference.endpoint_transport import DestinationTransport, resolve_destination
from orchestrator.inference.worker import WorkerResponse
from orchestrator.runtime.terminal_text import sanitize_text

_MAX_ATTEMPTS = 4
_MAX_ERROR_LENGTH = 400
_CHARACTERS_PER_TOKEN = 4
_OPTIONAL_PARAMETERS = ("stream_options", "max_tokens", "stream", "temperature")
"""In the order in which they are dropped. `temperature` is last, because only dropping it changes the reply."""
_LIMIT_TOO_LARGE = re.compile(r"too large|exceed|range|at most|less than|greater than|<=|\d > \d", re.IGNORECASE)
_CONTEXT_OVERFLOW = re.compile(
    r"context[ _](length|size|window)|(prompt|input) is too long|maximum model length", re.IGNORECASE
)
_SCHEMA_ERROR = re.compile(r"response_format|json_schema")
_CONTEXT_OVERFLOW_STATUSES = (400, 413, 422)
_TIMEOUT_ERRORS = (TimeoutError, openai.APITimeoutError, httpx2.TimeoutException)
_CONNECTION_ERRORS = (openai.APIConnectionError, httpx2.RequestError)
_log = logging.getLogger(__name__)

type IsComplete = Callable[[str], bool]


class EndpointClient:
    """Holds no connection between calls, so any thread's event loop may use it."""

    def __init__(self, config: WorkerConfig, config_key: str) -> None:
        """`config_key` is the key of `config` in the run's config, for error messages."""
        if not config.model:
            raise UsageError(f"{config_key}.url needs {config_key}.model, the endpoint's name for its model")
        self._config = config
        self._config_key = config_key
        self._destination = resolve_destination(config, config_key)
        self._refused_parameters: set[str] = set()
        self._logged_warnings: set[str] = set()

    async def answer_prompt(self, prompt: str) -> WorkerResponse:
        messages = [{"role": "user", "content": prompt}]
        try:
            response = await self.request_completion(messages, self._config.reply_tokens, temperature=0.0)
        except ContextOverflow as error:
            raise ToolError(f"the prompt is too long for {error}") from error
        if response.truncated:
            self.report_truncation(response)
        return response

    def report_truncation(self, response: WorkerResponse) -> None:
        """Report that `response` reached `reply_tokens`: raise `Outage` if it has no text, and otherwise warn once."""
        setting = f"{self._config_key}.reply_tokens={self._config.reply_tokens}"
        if not response.text.strip():
            cause = "reasoning used up" if response.has_reasoning else "it reached"
            raise Outage(self._config_key, f"the reply is empty because {cause} {setting}: raise that setting")
        self._warn_once(f"A reply was truncated at {setting}. Raise that setting to get complete replies.")

    async def request_completion(
        self,
        messages: Sequence[Mapping[str, str]],
        max_tokens: int,
        temperature: float,
        is_complete: IsComplete | None = None,
        json_schema: Mapping[str, Any] | None = None,
    ) -> WorkerResponse:
        """Return the reply to `messages`.

        With `is_complete`, the reply is streamed, and the request is closed once `is_complete(text so far)` holds.
        It is called only after a chunk that could end a cell, so the text may run past the cell.
        `json_schema` constrains the reply, unless the provider refuses or ignores it.
        Raise `FatalError` if every attempt times out, and `Outage` for any other failure.
        """
        parameters: dict[str, Any] = {"max_tokens": max_tokens, "temperature": temperature}
        if is_complete:
            parameters.update(stream=True, stream_options={"include_usage": True})
        if json_schema:
            schema_format = {"name": "reply", "strict": True, "schema": json_schema}
            parameters["response_format"] = {"type": "json_schema", "json_schema": schema_format}
        try:
            reply = await self._negotiate_reply(messages, parameters, is_complete)
        except _TIMEOUT_ERRORS as error:  # Continuing would omit exactly the trees that need this endpoint.
            raise FatalError(
                f"{self._config_key} has stalled: {_MAX_ATTEMPTS} attempts timed out "
                f"({self._config_key}.seconds={self._config.seconds:g})"
            ) from error
        except (openai.APIError, httpx2.RequestError, MalformedReplyError) as error:
            raise self._create_outage(error) from None  # The cause's text may contain credentials.
        prompt_length = sum(len(message["content"]) for message in messages)
        estimated_tokens = (prompt_length + reply.reasoning_length + len(reply.text)) // _CHARACTERS_PER_TOKEN
        return WorkerResponse(
            text=reply.text,
            token_count=reply.total_tokens or estimated_tokens,
            truncated=reply.truncated,
            has_reasoning=reply.has_reasoning,
        )

    async def _negotiate_reply(
        self, messages: Sequence[Mapping[str, str]], requested: Mapping[str, Any], is_complete: IsComplete | None
    ) -> ReplyBuilder:
        """Repeat the request without each parameter that the provider refuses.

        A refusal is remembered only if the request then succeeds: an unrelated error can mention a parameter too.
        """
        refused = set(self._refused_parameters)
        # A cell can put a lone surrogate in a prompt, which UTF-8 cannot encode.
        messages = [
            {**message, "content": message["content"].encode(errors="replace").decode()} for message in messages
        ]
        while True:
            parameters = _remove_refused_parameters(requested, refused)
            try:
                reply = await self._request_reply({"messages": messages, **parameters}, is_complete)
                break
            except openai.APIStatusError as error:
                name = _find_refused_parameter(error, parameters)
                if not name:
                    raise
                refused.add(name)
        self._refused_parameters.update(refused)
        temperature = requested["temperature"]
        if "temperature" in refused and temperature != 1:
            self._warn_once(f"{self._config_key} refuses temperature={temperature:g}, so it samples at its default.")
        return reply

    async def _request_reply(self, arguments: Mapping[str, Any], is_complete: IsComplete | None) -> ReplyBuilder:
        """Request a reply, with at most `_MAX_ATTEMPTS` HTTP requests in total.

        The `openai` client retries only until the response's headers arrive. A failure while the body is read is
        retried here, with the attempts that the client has not used.
        """
        remaining_attempts = _MAX_ATTEMPTS

        async def request_once() -> ReplyBuilder:
            nonlocal remaining_attempts
            max_retries = remaining_attempts - 1
            remaining_attempts = 0  # If no headers arrive, the client has used all attempts.
            async with (
                self._create_client(max_retries) as client,
                client.chat.completions.with_streaming_response.create(
                    model=str(self._config.model), **arguments
                ) as response,
            ):
                remaining_attempts = max_retries - response.retries_taken
                return await _read_reply(response, is_complete, self._config.seconds)

        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type((*_TIMEOUT_ERRORS, *_CONNECTION_ERRORS)),
            stop=lambda _: remaining_attempts == 0,
            reraise=True,
        )
        return await retrying(request_once)

    def _create_client(self, max_retries: int) -> openai.AsyncOpenAI:
        transport = DestinationTransport(self._destination)
        return openai.AsyncOpenAI(
            base_url=self._destination.origin,
            api_key="replaced by the transport",
            timeout=self._config.seconds,
            max_retries=max_retries,
            http_client=httpx2.AsyncClient(transport=transport, follow_redirects=False, trust_env=False),
        )

    def _create_outage(self, error: Exception) -> Outage:
        if isinstance(error, _CONNECTION_ERRORS):
            cause = error.__cause__ if isinstance(error, openai.APIError) else error
            problem = "cannot connect to" if isinstance(cause, httpx2.ConnectError) else "lost the connection to"
            summary = f"{problem} {self._destination.url.netloc.decode()}"
            message = str(cause or "")
        else:
            summary = "invalid response"
            if isinstance(error, openai.APIStatusError):
                summary = f"status {error.status_code}"
            message = get_error_message(getattr(error, "body", None))
        message = " ".join(sanitize_text(self._destination.redact_secrets(message)).split())
        if len(message) > _MAX_ERROR_LENGTH:
            message = message[:_MAX_ERROR_LENGTH] + " [...]"
        status = getattr(error, "status_code", None)
        is_overflow = status in _CONTEXT_OVERFLOW_STATUSES and _CONTEXT_OVERFLOW.search(message)
        outage_type = ContextOverflow if is_overflow else Outage
        return outage_type(self._config_key, f"{summary}, {message}" if message else summary)

    def _warn_once(self, message: str) -> None:
        if message not in self._logged_warnings:
            self._logged_warnings.add(message)
            _log.warning("%s", message)


def _remove_refused_parameters(requested: Mapping[str, Any], refused: set[str]) -> dict[str, Any]:
    """Return the `requested` parameters without those in `refused`.

    `max_tokens` is tried first. A provider that does not support it returns an error, whereas one that does not support
    `max_completion_tokens` may ignore it.
    """
    parameters = {name: value for name, value in requested.items() if name not in refused}
    if "max_tokens" in refused:
        parameters["max_completion_tokens"] = requested["max_tokens"]
    if "stream" in refused:
        parameters.pop("stream_options", None)
    return parameters


def _find_refused_parameter(error: openai.APIStatusError, parameters: Mapping[str, Any]) -> str | None:
    """Return the optional parameter among `parameters` that `error` names, if there is one.

    Providers have no common wording for an unsupported schema, so `response_format` is the default.
    """
    message = get_error_message(error.body)
    default_name = "response_format" if "response_format" in parameters else None
    if not isinstance(error, openai.BadRequestError | openai.UnprocessableEntityError):
        return default_name if _SCHEMA_ERROR.search(message) else None  # Some servers report it with status 500.
    if _CONTEXT_OVERFLOW.search(message):
        return None
    candidates = [name for name in _OPTIONAL_PARAMETERS if name in parameters]
    if _LIMIT_TOO_LARGE.search(message) and "max_tokens" in candidates:
        candidates.remove("max_tokens")  # Only the value is refused. Under the other name it might be ignored.
    if error.param in candidates:
        return error.param
    named_candidates = (name for name in candidates if re.search(rf"\b{name}(ing)?\b", message, re.IGNORECASE))
    return next(named_candidates, default_name)


async def _read_reply(
    response: openai.AsyncAPIResponse[Any], is_complete: IsComplete | None, timeout_seconds: float
) -> ReplyBuilder:
    """Read a JSON body or an event stream, whichever arrives. Keep-alive bytes do not extend the timeout."""
    reply = ReplyBuilder()
    body: object = None
    async with asyncio.timeout(timeout_seconds) as timeout:
        is_stream = "text/event-stream" in response.headers.get("Content-Type", "")
        if not is_stream:
            body = (await response.read()).decode("utf-8-sig", errors="replace")
            is_stream = body.lstrip().startswith(("data:", "event:", ":"))
        try:
            if is_stream:
                async with await response.parse(to=openai.AsyncStream[object]) as chunks:
                    async for chunk in chunks:
                        timeout.reschedule(asyncio.get_running_loop().time() + timeout_seconds)
                        added_text = reply.add_chunk(chunk)
                        if is_complete and (">" in added_text or "`" in added_text) and is_complete(reply.text):
                            reply.truncated = False  # The token limit did not cut the cell.
                            break
            else:
                body = json.loads(str(body))
                reply.add_chunk(body)
        except (json.JSONDecodeError, UnicodeDecodeError) as error:
            raise MalformedReplyError(body) from error
    if not (reply.has_message or reply.truncated):
        raise MalformedReplyError(body)
    return reply
