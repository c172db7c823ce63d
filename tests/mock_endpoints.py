"""A JSON server on loopback that mocks a user's endpoint."""

import contextlib
import json
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any


@dataclass(frozen=True)
class MockResponse:
    """A response with a custom status and headers. Each of `chunks` is sent as soon as it is produced."""

    status: int
    chunks: Iterable[bytes]
    headers: Mapping[str, str] = field(default_factory=dict)


@contextlib.contextmanager
def serve_mock_endpoint(respond: Callable[[str, Any, Any], Any]) -> Iterator[str]:
    """Yield the server's URL. `respond(path, body, headers)` returns JSON data, a status or a `MockResponse`."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            response = respond(
                self.path, json.loads(self.rfile.read(int(self.headers["Content-Length"]))), self.headers
            )
            if not isinstance(response, MockResponse):
                response = create_json_response(response if isinstance(response, int) else 200, response)
            with contextlib.suppress(OSError):  # The client has disconnected.
                self.send_response(response.status)
                for name, value in response.headers.items():
                    self.send_header(name, value)
                self.send_header("Content-Type", "application/json")
                self.end_headers()
                for chunk in response.chunks:
                    self.wfile.write(chunk)

        def log_message(self, *_: object) -> None:
            pass

    ThreadingHTTPServer.request_queue_size = 256
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def create_completion_body(text: str, total_tokens: int = 10) -> dict[str, Any]:
    return {"choices": [{"message": {"content": text}}], "usage": {"total_tokens": total_tokens}}


def create_json_response(status: int, body: Any, headers: Mapping[str, str] | None = None) -> MockResponse:
    return MockResponse(status, [json.dumps(body).encode()], headers or {})


def create_stream_response(events: Iterable[Any]) -> MockResponse:
    """Return an event stream. A string in `events` is a chunk's text, and any other value is the chunk itself."""

    def encode_events() -> Iterator[bytes]:
        for event in events:
            chunk = {"choices": [{"delta": {"content": event}}]} if isinstance(event, str) else event
            yield f"data: {json.dumps(chunk, ensure_ascii=False)}\n\n".encode()
        yield b"data: [DONE]\n\n"

    return MockResponse(200, encode_events(), {"Content-Type": "text/event-stream"})
