"""An HTTP client for one vLLM server. A dead or stalled server stops the run with an error that names the server."""

import asyncio
import contextlib
import functools
import json
import os
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

import aiohttp

from orchestrator.errors import FatalError, Outage, mask_credentials
from orchestrator.runtime.timeout import PausableTimeout

_KEEPALIVE_SECONDS = 2
"""vLLM closes an idle connection after 5 seconds."""
_HEALTH_PATH = "/health"
_MAX_ERROR_CHARS = 300


class VllmClient:
    def __init__(self, address: str, stall_seconds: float, read_log_error: Callable[[], str] = lambda: "") -> None:
        """`address` is a URL or the path of a Unix socket. `read_log_error` returns a suffix for fatal errors."""
        if "://" in address:
            self._socket_path = None
            self._url = address.rstrip("/").removesuffix("/v1")
            self.name = f"the vLLM server at {mask_credentials(self._url)}"
        else:
            self._socket_path = address
            self._url = "http://vllm"
            self.name = "the vLLM server"
        self._stall_seconds = stall_seconds
        self._read_log_error = read_log_error
        self._response_received = asyncio.Event()
        self._pending_count = 0
        self._watchdog: asyncio.Task[None]

    @functools.cached_property
    def _http_session(self) -> aiohttp.ClientSession:
        """Created on first use, because a session is bound to the running event loop."""
        connector: aiohttp.BaseConnector
        if self._socket_path:
            connector = aiohttp.UnixConnector(self._socket_path, limit=0, keepalive_timeout=_KEEPALIVE_SECONDS)
        else:
            connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEPALIVE_SECONDS)
        api_key = os.environ.get("VLLM_API_KEY")
        return aiohttp.ClientSession(
            connector=connector,
            headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
            timeout=aiohttp.ClientTimeout(),
        )

    async def send_request(self, path: str, body: dict[str, Any] | None = None) -> Any:
        """POST `body` to `path`, or GET `path` if `body` is None, and return the decoded response.

        A single request has no timeout: it may stay queued as long as the server responds to other requests.
        """
        request = asyncio.create_task(self._fetch_json(path, body))
        if self._pending_count == 0:
            self._watchdog = asyncio.create_task(self._wait_for_stall())
        self._pending_count += 1
        try:
            await asyncio.wait([request, self._watchdog], return_when=asyncio.FIRST_COMPLETED)
            if request.done():
                return request.result()
        finally:
            request.cancel()
            self._pending_count -= 1
            if self._pending_count == 0:
                self._watchdog.cancel()
        raise FatalError(f"{self.name} sent no response for {self._stall_seconds:g} seconds (sampler.stall_seconds)")

    async def _wait_for_stall(self) -> None:
        """Return after `stall_seconds` without a response. Time during which this process is suspended is excluded."""
        with contextlib.suppress(TimeoutError):
            while True:
                self._response_received.clear()
                async with PausableTimeout(self._stall_seconds).count_down():
                    await self._response_received.wait()

    async def _fetch_json(self, path: str, body: dict[str, Any] | None) -> Any:
        """Send one request. Its failure is an `Outage` if the server is still healthy, and otherwise a `FatalError`."""
        method = "GET" if body is None else "POST"
        try:
            async with self._http_session.request(method, self._url + path, json=body) as response:
                text = await response.text()
        except aiohttp.ClientError as error:
            if path == _HEALTH_PATH:
                detail = self._read_log_error() or f": {error}"
                raise FatalError(f"{self.name} is unreachable{detail}") from error
            await self._check_health()
            raise Outage("sampler", f"{self.name} dropped a request") from error
        self._response_received.set()
        if response.ok:
            return json.loads(text) if text and response.content_type == "application/json" else None
        if path == _HEALTH_PATH:
            raise FatalError(f"{self.name} failed its health check{self._read_log_error()}")
        if response.status >= HTTPStatus.INTERNAL_SERVER_ERROR:
            await self._check_health()
        message = " ".join(text.split())[:_MAX_ERROR_CHARS]
        raise Outage("sampler", f"{self.name} returned status {response.status} for {path}: {message}")

    async def _check_health(self) -> None:
        await self._fetch_json(_HEALTH_PATH, None)

    async def close(self) -> None:
        await self._http_session.close()
