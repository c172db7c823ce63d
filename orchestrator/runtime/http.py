"""JSON requests, with retries, to the search service that the user configured."""

from typing import Any

import aiohttp
import tenacity

from orchestrator.config import WorkerConfig

_RETRY_DELAYS_SECONDS = (0.5, 2.0, 8.0)
_TRANSIENT_STATUSES = (429, 502, 503, 504)


async def post_json(url: str, body: Any, timeout_seconds: float = WorkerConfig.seconds) -> Any:
    """POST `body` and return the decoded response. A timeout or a transient status is retried."""
    delays = [tenacity.wait_fixed(min(delay, timeout_seconds)) for delay in _RETRY_DELAYS_SECONDS]
    retrying = tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception(_is_transient),
        wait=tenacity.wait_chain(*delays),
        stop=tenacity.stop_after_attempt(1 + len(delays)),
        reraise=True,
    )
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(timeout_seconds)) as session:
        return await retrying(_post_once, session, url, body)


async def _post_once(session: aiohttp.ClientSession, url: str, body: Any) -> Any:
    async with session.post(url, json=body, allow_redirects=False, raise_for_status=True) as response:
        return await response.json(content_type=None)


def _is_transient(error: BaseException) -> bool:
    if isinstance(error, aiohttp.ClientResponseError):
        return error.status in _TRANSIENT_STATUSES
    return isinstance(error, TimeoutError)


def describe_http_error(error: Exception) -> str:
    """Return a summary of `error` without its URL, which may contain a password."""
    if isinstance(error, aiohttp.ClientResponseError):
        return f"status {error.status}, {error.message}"
    if isinstance(error, aiohttp.ClientConnectorError):
        return f"cannot connect to {error.host}:{error.port}"
    if isinstance(error, TimeoutError):
        return "the request timed out"
    return f"invalid response ({type(error).__name__})"
