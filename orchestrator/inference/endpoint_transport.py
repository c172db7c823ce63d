"""The address, credentials and headers of an endpoint's requests. Only the user's settings decide what is sent."""

import base64
import functools
import os
import re
import ssl
from dataclasses import dataclass, field

import httpx2

from orchestrator.config import WorkerConfig
from orchestrator.errors import UsageError

_MAX_PORT = 65535
_MIN_DISTINCTIVE_LENGTH = 8
"""A shorter secret is redacted only as a whole word, because it also occurs inside ordinary words."""


@dataclass(frozen=True)
class Destination:
    url: httpx2.URL = field(repr=False)
    """The chat completions URL, with the query string and without the user information."""
    authorization: str | None = field(repr=False)
    secrets: frozenset[str] = field(repr=False)

    @property
    def origin(self) -> str:
        return f"{self.url.scheme}://{self.url.netloc.decode()}"

    def redact_secrets(self, text: str) -> str:
        """Return `text` without the credentials, which some providers quote in their errors."""
        for secret in sorted(self.secrets, key=len, reverse=True):
            if len(secret) >= _MIN_DISTINCTIVE_LENGTH:
                text = text.replace(secret, "***")
            else:
                text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", text)
        return text


def resolve_destination(config: WorkerConfig, config_key: str) -> Destination:
    """Build the destination from `config.url` and `config.key_variable`. Errors call `config` by `config_key`."""
    try:
        base_url = httpx2.URL(config.url or "")
    except httpx2.InvalidURL:
        base_url = httpx2.URL()
    if not base_url.host or not 0 <= (base_url.port or 0) <= _MAX_PORT:
        raise UsageError(f"{config_key}.url has no valid host and port: write it like http://localhost:8000/v1")

    api_key = _read_api_key(config.key_variable, config_key)
    secrets = {api_key, base_url.password or base_url.username}
    secrets.update(value for name, value in base_url.params.multi_items() if name != "api-version")
    authorization = f"Bearer {api_key}" if api_key else None
    if base_url.userinfo:
        if api_key:
            raise UsageError(
                f"{config_key}.url has a user name and {config.key_variable} has a key, "
                "but a request has one Authorization header: remove one of them"
            )
        credentials = base64.b64encode(f"{base_url.username}:{base_url.password}".encode()).decode()
        authorization = f"Basic {credentials}"
        secrets.add(credentials)

    path, separator, query = base_url.raw_path.partition(b"?")
    secrets.add(query.decode())
    raw_path = path.rstrip(b"/").removesuffix(b"/chat/completions") + b"/chat/completions" + separator + query
    url = base_url.copy_with(userinfo=b"", raw_path=raw_path, fragment=None)
    return Destination(url, authorization, frozenset(secrets - {""}))


def _read_api_key(variable: str | None, config_key: str) -> str:
    if not variable:
        return ""
    if variable not in os.environ:
        raise UsageError(f"{config_key}.key_variable: {variable} is not set")
    api_key = os.environ[variable].strip()
    if not (api_key.isascii() and api_key.isprintable()):
        raise UsageError(f"{config_key}.key_variable: {variable} holds a character that is not printable ASCII")
    return api_key


class DestinationTransport(httpx2.AsyncHTTPTransport):
    """Sends each request's body to one destination, and replaces all of its headers.

    The `openai` client adds platform telemetry and the values of `OPENAI_*` variables to its headers, and has no
    option that turns all of them off. It also logs URLs, so it is never given the credentials.
    """

    def __init__(self, destination: Destination) -> None:
        super().__init__(verify=_create_ssl_context())
        self._destination = destination

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        headers = {"Content-Type": "application/json", "Accept": "*/*", "User-Agent": "r2orch"}
        if self._destination.authorization:
            headers["Authorization"] = self._destination.authorization
        outgoing = httpx2.Request(
            request.method,
            self._destination.url,
            headers=headers,
            content=request.content,
            extensions=request.extensions,
        )
        return await super().handle_async_request(outgoing)


@functools.cache
def _create_ssl_context() -> ssl.SSLContext:
    """Cached, because loading the certificates costs more than a request."""
    return ssl.create_default_context()
