import asyncio
import time

import aiohttp
import pytest

from orchestrator.runtime import http
from tests.mock_endpoints import serve_mock_endpoint


@pytest.fixture(autouse=True)
def _shorten_retry_delays(monkeypatch):
    monkeypatch.setattr(http, "_RETRY_DELAYS_SECONDS", (0.001,) * 3)


@pytest.mark.parametrize(("status", "expected_request_count"), [(429, 4), (503, 4), (404, 1), (500, 1)])
def test_only_transient_statuses_are_retried(status, expected_request_count):
    paths = []
    with (
        serve_mock_endpoint(lambda path, *_: paths.append(path) or status) as url,
        pytest.raises(aiohttp.ClientResponseError, match=str(status)),
    ):
        asyncio.run(http.post_json(url, {}))
    assert len(paths) == expected_request_count


def test_timeout_is_retried():
    delays = iter([0.4])

    def handle_request(*_):
        time.sleep(next(delays, 0))
        return "ok"

    with serve_mock_endpoint(handle_request) as url:
        assert asyncio.run(http.post_json(url, {}, timeout_seconds=0.2)) == "ok"
