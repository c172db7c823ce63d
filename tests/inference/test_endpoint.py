"""The endpoint client against loopback servers that imitate the providers' chat APIs."""

import asyncio
import base64
import itertools
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest

from orchestrator.config import WorkerConfig
from orchestrator.curriculum.endpoint_writer import build_endpoint_completer
from orchestrator.errors import FatalError, Outage, ToolError, UsageError
from orchestrator.inference.endpoint_worker import EndpointClient
from orchestrator.inference.worker import WorkerResponse
from skills.settings import WriterConfig
from skills.writer import CARD_SCHEMA
from tests.mock_endpoints import (
    MockResponse,
    create_completion_body,
    create_json_response,
    create_stream_response,
    serve_mock_endpoint,
)

MESSAGES = [{"role": "user", "content": "question"}]


@pytest.fixture(autouse=True)
def _shorten_backoff(monkeypatch):
    monkeypatch.setattr("openai._base_client.INITIAL_RETRY_DELAY", 0.001)


def create_endpoint(url, **settings):
    return EndpointClient(WorkerConfig("m", url, **settings), "workers.w")


def request_completion(endpoint, is_complete=None):
    return asyncio.run(endpoint.request_completion(MESSAGES, 50, 0.0, is_complete))


def has_closing_tag(text):
    return "</python>" in text


def create_error(status, message, **fields):
    return create_json_response(status, {"error": {"message": message, **fields}})


def create_reply(finish_reason="stop", **message):
    return {"choices": [{"message": message, "finish_reason": finish_reason}], "usage": {"total_tokens": 9}}


def test_first_request_uses_max_tokens():
    bodies = []
    with serve_mock_endpoint(lambda path, body, headers: bodies.append(body) or create_completion_body("ok")) as url:
        request_completion(create_endpoint(url))
    assert bodies == [{"model": "m", "messages": MESSAGES, "max_tokens": 50, "temperature": 0.0}]


@pytest.mark.parametrize(
    "create_refusal",
    [
        lambda name: create_error(400, "That is not available for this model.", param=name),
        lambda name: create_error(400, f"Unsupported value: '{name}' cannot be used here."),
        lambda name: create_json_response(422, {"detail": [{"loc": ["body", name], "msg": "Extra inputs"}]}),
        lambda name: create_json_response(400, [{"error": {"message": f'Unknown name "{name}"'}}]),
        lambda name: MockResponse(400, [f"unknown field {name}".encode()]),
    ],
)
@pytest.mark.parametrize(
    ("refused", "expected"),
    [
        (["max_tokens", "temperature"], {"max_completion_tokens", "stream", "stream_options"}),
        (["stream_options"], {"max_tokens", "temperature", "stream"}),
        (["stream"], {"max_tokens", "temperature"}),
    ],
)
def test_refused_parameter_is_dropped_from_later_requests(create_refusal, refused, expected):
    bodies = []

    def handle_request(path, body, headers):
        bodies.append(body)
        return next((create_refusal(name) for name in refused if name in body), create_completion_body("ok"))

    with serve_mock_endpoint(handle_request) as url:
        endpoint = create_endpoint(url)
        assert [request_completion(endpoint, has_closing_tag).text for _ in range(2)] == ["ok", "ok"]
    assert len(bodies) == len(refused) + 2
    assert set(bodies[-1]) - {"model", "messages"} == expected


def test_dropped_temperature_is_logged_once(caplog):
    with serve_mock_endpoint(
        lambda path, body, _: create_error(400, "temperature") if "temperature" in body else create_completion_body("")
    ) as url:
        endpoint = create_endpoint(url)
        request_completion(endpoint)
        request_completion(endpoint)
    assert caplog.text.count("workers.w refuses temperature=0") == 1


def test_unrelated_error_that_mentions_a_parameter_does_not_drop_it():
    bodies = []
    replies = iter([create_error(400, "Flagged: what temperature melts lead?")] * 2 + [create_completion_body("ok")])
    with serve_mock_endpoint(lambda path, body, headers: bodies.append(body) or next(replies)) as url:
        endpoint = create_endpoint(url)
        with pytest.raises(Outage, match="Flagged"):
            request_completion(endpoint)
        request_completion(endpoint)
    assert bodies[-1]["temperature"] == 0


@pytest.mark.parametrize("message", ["max_tokens is too large: 50", "max_tokens or max_completion_tokens is unknown"])
def test_every_request_has_a_token_limit(message):
    bodies = []
    with (
        serve_mock_endpoint(lambda path, body, _: bodies.append(body) or create_error(400, message)) as url,
        pytest.raises(Outage),
    ):
        request_completion(create_endpoint(url))
    assert all(50 in body.values() for body in bodies)
    assert len(bodies) == (1 if "too large" in message else 2)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (create_reply("length", content=None), WorkerResponse("", 9, truncated=True)),
        (create_reply(content="a", reasoning_content="r"), WorkerResponse("a", 9, has_reasoning=True)),
        (create_reply(content="a", reasoning="r"), WorkerResponse("a", 9, has_reasoning=True)),
        (create_reply(content="a", reasoning_content=None), WorkerResponse("a", 9)),
        (create_reply(content=[{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]), WorkerResponse("ab", 9)),
        (
            create_reply(content=[{"type": "thinking", "thinking": [{"text": "r"}]}, {"type": "text", "text": "a"}]),
            WorkerResponse("a", 9, has_reasoning=True),
        ),
        (
            create_completion_body("a")
            | {"usage": {"total_tokens": 9, "completion_tokens_details": {"reasoning_tokens": 5}}},
            WorkerResponse("a", 9, has_reasoning=True),
        ),
        (create_completion_body("four") | {"usage": None}, WorkerResponse("four", 3)),
        (create_completion_body("a") | {"usage": {"prompt_tokens": 4, "completion_tokens": 3}}, WorkerResponse("a", 7)),
    ],
)
@pytest.mark.parametrize("is_complete", [None, has_closing_tag])
def test_json_body_is_parsed_whether_or_not_a_stream_was_requested(body, expected, is_complete):
    with serve_mock_endpoint(lambda *_: body) as url:
        assert request_completion(create_endpoint(url), is_complete) == expected


@pytest.mark.parametrize("has_content_type", [True, False])
def test_stream_chunks_are_accumulated_into_one_response(has_content_type):
    events = [
        {"choices": []},
        {"choices": [{"delta": {"content": None, "reasoning_content": "r"}}]},
        "a\u2028",
        "b > c",
        {"choices": [{"delta": {}, "finish_reason": "length"}]},
        {"choices": [], "usage": {"total_tokens": 70}},
    ]
    stream = create_stream_response(events)
    with serve_mock_endpoint(lambda *_: stream if has_content_type else MockResponse(200, stream.chunks)) as url:
        assert request_completion(create_endpoint(url), has_closing_tag) == WorkerResponse(
            "a\u2028b > c", 70, True, True
        )


def test_stream_is_closed_once_the_reply_is_complete():
    disconnected = threading.Event()
    checked_texts = []

    def generate_events():
        try:
            yield from ["<python>", "x", "</py", "thon>"]
            yield from itertools.repeat("more")
        finally:
            disconnected.set()

    with serve_mock_endpoint(lambda *_: create_stream_response(generate_events())) as url:
        response = request_completion(
            create_endpoint(url), lambda text: checked_texts.append(text) or has_closing_tag(text)
        )
        assert disconnected.wait(10)
    assert response.text == "<python>x</python>"
    assert checked_texts == ["<python>", response.text]


def test_stream_timeout_applies_to_each_chunk():
    with serve_mock_endpoint(lambda *_: create_stream_response(time.sleep(0.1) or "a" for _ in range(12))) as url:
        assert request_completion(create_endpoint(url, seconds=1), has_closing_tag).text == "a" * 12


@pytest.mark.parametrize("headers", [{}, {"Content-Type": "text/event-stream"}])
def test_keep_alive_bytes_do_not_extend_the_timeout(headers):
    paths = []

    def handle_request(path, *_):
        paths.append(path)
        return MockResponse(200, (time.sleep(0.02) or b"\n" for _ in itertools.count()), headers)

    with (
        serve_mock_endpoint(handle_request) as url,
        pytest.raises(FatalError, match=r"workers\.w has stalled: 4 attempts timed out \(workers\.w\.seconds=0\.2\)"),
    ):
        request_completion(create_endpoint(url, seconds=0.2), has_closing_tag)
    assert len(paths) == 4


def create_interrupted_stream():
    first_chunk = next(iter(create_stream_response(["lost"]).chunks))
    return MockResponse(200, [first_chunk], {"Content-Type": "text/event-stream", "Content-Length": "9999"})


def test_interrupted_stream_is_retried():
    replies = iter([create_interrupted_stream(), create_stream_response(["complete"])])
    with serve_mock_endpoint(lambda *_: next(replies)) as url:
        assert request_completion(create_endpoint(url), has_closing_tag).text == "complete"


def test_client_retries_and_body_retries_share_one_attempt_budget():
    paths = []

    def handle_request(path, *_):
        paths.append(path)
        return create_interrupted_stream() if len(paths) == 2 else 503

    with serve_mock_endpoint(handle_request) as url, pytest.raises(Outage, match="status 503"):
        request_completion(create_endpoint(url), has_closing_tag)
    assert len(paths) == 4


@pytest.mark.parametrize(("status", "expected_count"), [(429, 4), (500, 4), (503, 4), (529, 4), (401, 1), (404, 1)])
def test_only_transient_statuses_are_retried(status, expected_count):
    paths = []
    with (
        serve_mock_endpoint(lambda path, *_: paths.append(path) or create_error(status, "Reason.")) as url,
        pytest.raises(Outage, match=rf"^workers\.w: status {status}, Reason\.$"),
    ):
        request_completion(create_endpoint(url))
    assert len(paths) == expected_count


def test_provider_error_message_is_sanitized_and_truncated():
    with (
        serve_mock_endpoint(lambda *_: create_error(401, "Provider\n\x1b message." + "x" * 9999)) as url,
        pytest.raises(Outage, match=r"^workers\.w: status 401, Provider message\.x+ \[\.\.\.\]$") as raised,
    ):
        request_completion(create_endpoint(url))
    assert len(str(raised.value)) < 500


def test_retry_waits_for_the_retry_after_header():
    times = []
    replies = iter([create_json_response(429, {}, {"Retry-After": "1"}), create_completion_body("ok")])
    with serve_mock_endpoint(lambda *_: times.append(time.monotonic()) or next(replies)) as url:
        request_completion(create_endpoint(url))
    assert times[1] - times[0] >= 0.99


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        ({"error": {"message": "No credit."}}, "No credit."),
        (create_stream_response(["a", {"error": {"message": "No credit."}}]), "No credit."),
        ({"choices": [{"finish_reason": "error", "error": {"message": "No credit."}}]}, "No credit."),
        (MockResponse(200, [b"<html>Sign in \xff</html>"]), "Sign in"),
        (MockResponse(200, [b"data: {\n\n"]), "invalid response"),
        ({"choices": []}, "choices"),
        ({"choices": [{"message": {"content": 5}}]}, "content"),
        (None, "invalid response"),
    ],
)
def test_success_status_without_a_completion_is_an_outage(response, expected):
    with serve_mock_endpoint(lambda *_: response) as url, pytest.raises(Outage, match=expected):
        request_completion(create_endpoint(url), has_closing_tag)


def test_request_has_no_environment_or_platform_headers(monkeypatch):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "private")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Team: private\nAuthorization: private\nUser-Agent: private")
    received = {}
    with (
        serve_mock_endpoint(lambda *_: 500) as other_url,
        serve_mock_endpoint(lambda *args: received.update(args[2]) or create_completion_body("")) as url,
    ):
        monkeypatch.setenv("OPENAI_BASE_URL", other_url)
        monkeypatch.setenv("http_proxy", other_url)
        request_completion(create_endpoint(url))
    assert set(received) == {"Host", "Content-Length", "Content-Type", "Accept", "User-Agent"}
    assert received["User-Agent"] == "r2orch"


def test_redirect_is_not_followed():
    paths = []
    with serve_mock_endpoint(
        lambda path, *_: paths.append(path) or MockResponse(307, [], {"Location": "/elsewhere"})
    ) as url:
        with pytest.raises(Outage, match="status 307"):
            request_completion(create_endpoint(url))
        assert paths == ["/chat/completions"]


@pytest.mark.parametrize("path", ["/v1", "/v1/", "/v1/chat/completions"])
def test_url_credentials_and_query_string_are_sent(path):
    with serve_mock_endpoint(
        lambda path, body, headers: create_completion_body(f"{path} {headers['Authorization']}")
    ) as url:
        response = request_completion(
            create_endpoint(url.replace("://", "://me:p%40ss@") + path + "?api-version=2025-01-01")
        )
    assert response.text == "/v1/chat/completions?api-version=2025-01-01 Basic " + base64.b64encode(b"me:p@ss").decode()


@pytest.mark.parametrize(("user", "key_variable"), [("me:s3cret@", None), ("", "SOME_KEY")])
def test_secrets_are_redacted_from_errors(monkeypatch, user, key_variable):
    monkeypatch.setenv("SOME_KEY", "s3cret\r\n")
    with serve_mock_endpoint(
        lambda path, body, headers: create_error(401, f"{path} {headers['Authorization']} s3cret")
    ) as url:
        endpoint = create_endpoint(url.replace("://", f"://{user}") + "?key=t0ken%2Fvalue", key_variable=key_variable)
        with pytest.raises(Outage, match=r"completions\?\*\*\* \w+ \*\*\* \*\*\*$") as raised:
            request_completion(endpoint)
    text = "".join(traceback.format_exception(raised.value, limit=0))
    assert "s3cret" not in text
    assert "t0ken" not in text


@pytest.mark.parametrize("url", ["http://", "http://me:s3cret@localhost:port/v1", "http://localhost:99999"])
def test_invalid_url_error_names_the_setting(url):
    with pytest.raises(UsageError, match=r"^workers\.w\.url has no valid host and port"):
        create_endpoint(url)


def test_client_serves_concurrent_calls_on_several_event_loops():
    prompts = [f"{index}\ud800" for index in range(40)]

    async def request_answers():
        return [response.text for response in await asyncio.gather(*map(endpoint.answer_prompt, prompts))]

    with (
        serve_mock_endpoint(lambda path, body, _: create_completion_body(body["messages"][0]["content"])) as url,
        ThreadPoolExecutor(2) as pool,
    ):
        endpoint = create_endpoint(url)
        results = list(pool.map(lambda _: asyncio.run(request_answers()), range(3)))
    assert results == [[f"{index}?" for index in range(40)]] * 3


def test_reply_truncated_in_reasoning_is_an_outage_that_names_reply_tokens():
    with serve_mock_endpoint(lambda *_: create_reply("length", content=None, reasoning="r")) as url:
        endpoint = create_endpoint(url)
        with pytest.raises(Outage, match=r"reasoning used up workers\.w\.reply_tokens=512"):
            asyncio.run(endpoint.answer_prompt("question"))


def test_truncated_worker_reply_is_returned_and_logged_once(caplog):
    with serve_mock_endpoint(lambda *_: create_reply("length", content="half")) as url:
        endpoint = create_endpoint(url)
        assert [asyncio.run(endpoint.answer_prompt("question")).text for _ in range(2)] == ["half", "half"]
    assert caplog.text.count("workers.w.reply_tokens=512") == 1


def test_worker_context_overflow_is_a_tool_error():
    with serve_mock_endpoint(lambda *_: create_error(400, "This model's maximum context length is 8 tokens.")) as url:
        endpoint = create_endpoint(url)
        with pytest.raises(ToolError, match="maximum context length is 8"):
            asyncio.run(endpoint.answer_prompt("question"))


@pytest.mark.parametrize(("content", "expected"), [("Do: add\nAvoid: do not", "Do: add"), (None, "")])
def test_truncated_writer_reply_loses_its_last_line(caplog, content, expected):
    with serve_mock_endpoint(lambda *_: create_reply("length", content=content)) as url:
        assert build_endpoint_completer(WriterConfig(url=url, model="m"))(["prompt"]) == [expected]
    assert "skills.writer.reply_tokens=200" in caplog.text


def test_failed_writer_request_keeps_the_other_replies():
    with serve_mock_endpoint(
        lambda path, body, _: 400 if body["messages"][0]["content"] == "bad" else create_completion_body("card")
    ) as url:
        assert build_endpoint_completer(WriterConfig(url=url, model="m"))(["bad", "good"]) == ["", "card"]


@pytest.mark.parametrize(
    ("status", "message"), [(400, "Guided decoding is unavailable."), (500, "response_format: unexpected type")]
)
def test_writer_stops_sending_a_schema_that_the_provider_refuses(status, message):
    schemas = []

    def handle_request(path, body, headers):
        schemas.append(body.get("response_format", {}).get("json_schema", {}).get("schema"))
        return create_error(status, message) if schemas[-1] else create_completion_body("card")

    with serve_mock_endpoint(handle_request) as url:
        complete_prompts = build_endpoint_completer(WriterConfig(url=url, model="m"))
        assert complete_prompts(["first"]) == complete_prompts(["second"]) == ["card"]
    assert schemas[-3:] == [CARD_SCHEMA, None, None]


def test_writer_at_its_own_url_does_not_get_the_policys_key(monkeypatch):
    monkeypatch.setenv("POLICY_KEY", "secret")
    with serve_mock_endpoint(lambda path, _, headers: create_completion_body(str(headers["Authorization"]))) as url:
        policy_api = WorkerConfig("policy", f"{url}/policy", "POLICY_KEY")
        assert build_endpoint_completer(WriterConfig(url=url, model="m"), policy_api)(["prompt"]) == ["None"]
