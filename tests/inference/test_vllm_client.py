"""The stall and start timeouts, against a loopback server. A blocking sleep simulates a suspended run."""

import asyncio
import contextlib
import socket
import time

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from orchestrator.config import SamplerConfig
from orchestrator.errors import FatalError
from orchestrator.inference.vllm_client import VllmClient
from orchestrator.inference.vllm_server import VllmServer, build_server_arguments

STALL_SECONDS = 0.6


@contextlib.asynccontextmanager
async def open_client():
    async def handle_request(request):
        body = await request.json()
        time.sleep(body.get("suspend_seconds", 0))
        await asyncio.sleep(body.get("delay_seconds", 0))
        return web.json_response("done")

    application = web.Application()
    application.router.add_post("/work", handle_request)
    async with TestServer(application) as loopback_server:
        client = VllmClient(str(loopback_server.make_url("")), STALL_SECONDS)
        try:
            yield client
        finally:
            await client.close()


def test_suspension_does_not_count_against_the_stall_timeout():
    async def send_requests():
        async with open_client() as client:
            return await client.send_request("/work", {"suspend_seconds": 1.5 * STALL_SECONDS, "delay_seconds": 0.05})

    assert asyncio.run(send_requests()) == "done"


def test_stall_fails_every_pending_request():
    async def send_requests():
        async with open_client() as client:
            requests = [client.send_request("/work", {"delay_seconds": 60}) for _ in range(2)]
            return await asyncio.gather(*requests, return_exceptions=True)

    for error in asyncio.run(send_requests()):
        assert isinstance(error, FatalError)
        assert "sent no response for 0.6 seconds (sampler.stall_seconds)" in str(error)


def test_request_may_exceed_the_stall_timeout_while_others_get_responses():
    async def send_requests():
        async with open_client() as client:
            slow_request = asyncio.create_task(client.send_request("/work", {"delay_seconds": 1.5 * STALL_SECONDS}))
            while not slow_request.done():
                await client.send_request("/work", {"delay_seconds": 0.05})
            return await slow_request

    assert asyncio.run(send_requests()) == "done"


def test_idle_time_does_not_count_against_the_stall_timeout():
    async def send_requests():
        async with open_client() as client:
            await client.send_request("/work", {})
            await asyncio.sleep(1.5 * STALL_SECONDS)
            return await client.send_request("/work", {"delay_seconds": 0.05})

    assert asyncio.run(send_requests()) == "done"


@pytest.fixture
def starting_server(tmp_path):
    """A server whose process runs but never listens."""
    (tmp_path / "private").mkdir()
    interpreter = tmp_path / "python"
    interpreter.write_text("#!/bin/sh\nexec sleep 60\n")
    interpreter.chmod(0o700)
    server = VllmServer(str(interpreter), [], "", tmp_path / "private/s", tmp_path / "log")
    yield server
    server.close()


def test_suspension_does_not_count_against_the_start_timeout(starting_server, monkeypatch):
    real_sleep = time.sleep
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(starting_server.address)
        events = [lambda: real_sleep(1.2 * STALL_SECONDS), listener.listen]
        monkeypatch.setattr(time, "sleep", lambda seconds: events.pop(0)())
        starting_server.wait_until_ready(STALL_SECONDS)
    assert not events


def test_server_that_never_listens_exceeds_the_start_timeout(starting_server):
    with pytest.raises(FatalError, match=r"did not start in 0.3 seconds \(sampler.start_seconds\)"):
        starting_server.wait_until_ready(0.3)


def test_user_arguments_follow_the_defaults_that_they_override():
    config = SamplerConfig(arguments=["--max-num-seqs", "64"])
    arguments = build_server_arguments("model", "bfloat16", 8192, 0, config, uses_gpu=True)
    assert [arguments[index + 1] for index, flag in enumerate(arguments) if flag == "--max-num-seqs"] == ["256", "64"]
