"""The vLLM sampler against a loopback server that ends each call at a stop string, as vLLM does."""

import asyncio
import contextlib

import pytest

from orchestrator.inference.sampler import SamplingRequest
from orchestrator.inference.vllm_client import VllmClient
from orchestrator.inference.vllm_sampler import VllmSampler, WeightUpdateSpec
from tests.mock_endpoints import serve_mock_endpoint
from tests.support import get_test_renderer

PROMPT = [5, 6]


def sample_scripted_completion(text, max_tokens, directory):
    tokens = get_test_renderer().encode(text)

    def handle_request(path, body, headers):
        if path != "/v1/completions":
            return {}
        sampled_count = len(body["prompt"]) - len(PROMPT)
        assert tuple(body["prompt"]) == (*PROMPT, *tokens[:sampled_count])
        new_tokens = []
        for token in tokens[sampled_count:][: body["max_tokens"]]:
            new_tokens.append(token)
            if any(stop in get_test_renderer().decode(new_tokens) for stop in body["stop"]):
                break
        return {"choices": [{"token_ids": new_tokens, "logprobs": {"token_logprobs": [-1.0] * len(new_tokens)}}]}

    update_spec = WeightUpdateSpec(lambda target: target.mkdir(parents=True), directory, uses_adapter=True)
    with (
        serve_mock_endpoint(handle_request) as url,
        contextlib.closing(VllmSampler([VllmClient(url, 60)], get_test_renderer(), update_spec)) as sampler,
    ):
        sampler.update_weights(0)
        return asyncio.run(
            sampler.sample_completions([SamplingRequest(PROMPT, [], seed=0, max_tokens=max_tokens, temperature=1.0)])
        )[0]


@pytest.mark.parametrize(
    "expected",
    ["<think><python>a</python>```\n</think>```python\nb\n```", "<python>print('</python>')</python>"],
)
def test_completion_continues_past_a_stop_string_that_ends_no_cell(expected, tmp_path):
    completion = sample_scripted_completion(f"{expected}\ntrailing text", 200, tmp_path / "weights")
    assert (get_test_renderer().decode(completion.tokens).rstrip(), completion.truncated) == (expected, False)
    assert len(completion.logprobs) == len(completion.tokens)


def test_continued_completion_respects_max_tokens(tmp_path):
    completion = sample_scripted_completion("<think>" + "<python>a</python>" * 20, 30, tmp_path / "weights")
    assert (len(completion.tokens), completion.truncated) == (30, True)
