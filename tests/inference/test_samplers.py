"""The in-process samplers, checked against an unbatched forward pass and against the trainer."""

import asyncio
import random

import numpy as np
import pytest
import torch

from orchestrator.config import UpdateConfig
from orchestrator.errors import Outage
from orchestrator.inference.sampler import SamplingRequest
from orchestrator.models.policy import build_policy
from orchestrator.trainer.samples import TrainingSample
from orchestrator.trainer.trainer import Trainer
from tests.support import (
    MODEL_SHAPES,
    compute_reference_logprobs,
    get_test_tokenizer,
    make_reference_model,
    make_test_policy,
    make_test_sampler,
    sample_completions,
)

RNG = random.Random(0)
SHARED_PREFIX = RNG.choices(range(4, 200), k=20)
PROMPTS = [SHARED_PREFIX + RNG.choices(range(4, 200), k=length) for length in (0, 0, 1, 3, 9, 40, 300)]


def assert_reference_logprobs(model, prompts, completions, temperature=1.0, tolerance=2e-4):
    for prompt, completion in zip(prompts, completions, strict=True):
        tokens = [*prompt, *completion.tokens]
        with torch.no_grad():
            expected = compute_reference_logprobs(model, tokens, range(len(prompt), len(tokens)), temperature)
        assert completion.logprobs == pytest.approx(expected.tolist(), abs=tolerance)


def build_training_samples(prompts, completions):
    return [
        TrainingSample(
            np.array([*prompt, *completion.tokens]),
            np.arange(len(completion.tokens)) + len(prompt),
            np.ones(len(completion.tokens), dtype=np.float32),
            np.float32(completion.logprobs),
        )
        for prompt, completion in zip(prompts, completions, strict=True)
    ]


def build_next_prompts(prompts, completions, observation):
    return [
        [*prompt, *completion.tokens, *observation] for prompt, completion in zip(prompts, completions, strict=True)
    ]


def sample_tokens(sampler, prompts, **options):
    return [completion.tokens for completion in sample_completions(sampler, prompts, **options)]


@pytest.mark.parametrize("shape", MODEL_SHAPES)
def test_logprobs_match_the_reference_over_two_turns(shape):
    policy = make_test_policy(shape)
    assert policy.uses_tree_attention == (shape not in ("softcap", "recurrent"))
    sampler = make_test_sampler(policy)
    reference_model = make_reference_model(shape)
    prompts = PROMPTS
    for _ in range(2):
        completions = sample_completions(sampler, prompts, max_tokens=40)
        assert_reference_logprobs(reference_model, prompts, completions)
        prompts = build_next_prompts(prompts, completions, [7, 8])


@pytest.fixture(scope="module")
def default_tokens():
    return sample_tokens(make_test_sampler(make_test_policy()), PROMPTS)


@pytest.mark.parametrize("settings", [{"batch": 1}, {"batch": 3}, {"cache_tokens": 60}])
def test_completions_do_not_depend_on_batch_size_or_cache_size(default_tokens, settings):
    sampler = make_test_sampler(make_test_policy(), **settings)
    for _ in range(2):
        assert sample_tokens(sampler, PROMPTS) == default_tokens


def test_same_prompt_gives_different_completions_for_different_seeds(default_tokens):
    assert PROMPTS[0] == PROMPTS[1]
    assert default_tokens[0] != default_tokens[1]


def test_completions_of_different_lengths_are_cached_correctly():
    sampler = make_test_sampler(make_test_policy())
    prompts = [[*SHARED_PREFIX, 10 + index % 5] for index in range(24)]
    completions = sample_completions(sampler, prompts, temperature=3.0, max_tokens=200)
    assert len({len(completion.tokens) for completion in completions}) > 5
    prompts = build_next_prompts(prompts, completions, [7])
    assert_reference_logprobs(make_reference_model(), prompts, sample_completions(sampler, prompts))


def test_row_at_the_last_position_does_not_stop_its_batch():
    policy = make_test_policy("gpt2")
    assert policy.max_positions == 1024
    requests = [SamplingRequest([9] * 1022, [], seed=0, max_tokens=2, temperature=1.0)]
    requests += [SamplingRequest(SHARED_PREFIX, [], seed, max_tokens=9, temperature=1.0) for seed in range(7)]
    completions = asyncio.run(make_test_sampler(policy).sample_completions(requests))
    assert max(len(completion.tokens) for completion in completions) == 9


def test_logprobs_match_the_reference_after_a_long_shared_prefix():
    sampler = make_test_sampler(make_test_policy())
    prompts = [PROMPTS[-1] + prompt[len(SHARED_PREFIX) :] for prompt in PROMPTS]
    for _ in range(2):
        completions = sample_completions(sampler, prompts)
        assert_reference_logprobs(make_reference_model(), prompts, completions)
        prompts = build_next_prompts(prompts, completions, [7, 8])


@pytest.mark.parametrize(("shape", "seed"), [("qwen3", 0), ("sliding", 1)])
def test_requests_that_share_rows_match_unshared_decoding(shape, seed):
    """At low temperatures, rows fork and finish at many different steps, also after the buffers have grown."""
    rng = random.Random(seed)
    requests = [
        SamplingRequest(rng.choice(PROMPTS[1:4]), [], index, rng.choice([1, 5, 12, 40]), rng.choice([0, 0.01, 0.1]))
        for index in range(32)
    ]
    policy = make_test_policy(shape)
    shared_sampler = make_test_sampler(policy)
    unshared_sampler = make_test_sampler(policy, batch=1)
    for _ in range(2):
        actual = asyncio.run(shared_sampler.sample_completions(requests))
        expected = asyncio.run(unshared_sampler.sample_completions(requests))
        assert [completion.tokens for completion in actual] == [completion.tokens for completion in expected]
        for actual_completion, expected_completion in zip(actual, expected, strict=True):
            assert actual_completion.logprobs == pytest.approx(expected_completion.logprobs, abs=2e-3)
        # The second turn reads the keys and values that the first left in the prefix cache.
        requests = [
            SamplingRequest([*request.prompt, *completion.tokens, 7], [], request.seed, 2, 1.0)
            for request, completion in zip(requests, actual, strict=True)
        ]


def test_each_distinct_reply_prefix_is_decoded_once():
    sampler = make_test_sampler(make_test_policy())
    replies = sample_tokens(sampler, [SHARED_PREFIX] * 16, temperature=0.1)
    reply_prefixes = {reply[:length] for reply in replies for length in range(len(reply))}
    assert len(set(replies)) > 1
    assert sampler.decode_token_count == len(reply_prefixes) < sum(map(len, replies))


def test_each_distinct_prefix_is_prefilled_once():
    sampler = make_test_sampler(make_test_policy())
    prompts = [SHARED_PREFIX] * 8
    completions = sample_completions(sampler, prompts)
    assert sampler.prefill_token_count == len(SHARED_PREFIX) - 1
    sample_completions(sampler, build_next_prompts(prompts, completions, [7, 8, 9]))
    assert sampler.prefill_token_count == len(SHARED_PREFIX) - 1 + 8 * 3


@pytest.mark.parametrize("lora_rank", [0, 4])
@pytest.mark.parametrize("temperature", [0.6, 1.0, 1.3])
def test_logprobs_match_the_trainer_before_and_after_a_weight_update(temperature, lora_rank):
    policy = make_test_policy(lora_rank=lora_rank, temperature=temperature)
    sampler = make_test_sampler(policy)
    trainer = Trainer(policy, UpdateConfig(lr=0.02))
    logprobs_by_version = []
    for version in (0, 1):
        completions = sample_completions(sampler, PROMPTS, temperature)
        assert completions[0].weight_version == version
        assert trainer.train_step(build_training_samples(PROMPTS, completions)).sampler_kl < 1e-8
        sampler.update_weights(version + 1)
        logprobs_by_version.append([completion.logprobs for completion in completions])
    assert logprobs_by_version[0] != logprobs_by_version[1]


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_logprobs_match_the_trainer_under_bfloat16_autocast(lora_rank, monkeypatch):
    monkeypatch.setattr("orchestrator.models.policy.uses_bf16", lambda device: True)
    model = make_reference_model().bfloat16() if lora_rank else make_reference_model()
    policy = build_policy(model, get_test_tokenizer(), lora_rank, 0, 1.0)
    trainer = Trainer(policy, UpdateConfig())
    completions = sample_completions(make_test_sampler(policy), PROMPTS)
    metrics = trainer.train_step(build_training_samples(PROMPTS, completions))
    assert policy.uses_tree_attention
    assert metrics.grad_norm > 0
    assert 1e-8 < metrics.sampler_kl < 0.01
    assert {parameter.dtype for parameter in policy.model.parameters() if parameter.requires_grad} == {torch.float32}


def test_sampler_kl_detects_a_stale_prefix_cache():
    policy = make_test_policy()
    sampler = make_test_sampler(policy)
    trainer = Trainer(policy, UpdateConfig(lr=0.02))
    trainer.train_step(build_training_samples(PROMPTS, sample_completions(sampler, PROMPTS)))
    stale_samples = build_training_samples(PROMPTS, sample_completions(sampler, PROMPTS))
    assert trainer.train_step(stale_samples).sampler_kl > 0.01


@pytest.mark.parametrize("shape", ["qwen3", "softcap"])
def test_generation_config_of_the_model_is_ignored(shape):
    policy = make_test_policy(shape)
    expected = sample_completions(make_test_sampler(policy), PROMPTS)
    policy.base_model.generation_config.update(
        do_sample=True, top_k=2, top_p=0.1, repetition_penalty=5.0, temperature=0.1
    )
    assert sample_completions(make_test_sampler(policy), PROMPTS) == expected


@pytest.fixture(scope="module")
def next_token_logits():
    with torch.no_grad():
        return make_reference_model()(torch.tensor([SHARED_PREFIX])).logits[0, -1]


def test_token_frequencies_match_the_full_softmax(next_token_logits):
    sampler = make_test_sampler(make_test_policy(), batch=4000, cache_tokens=10**5)
    tokens = [token for (token,) in sample_tokens(sampler, [SHARED_PREFIX] * 20_000, temperature=0.7, max_tokens=1)]
    frequencies = np.bincount(tokens, minlength=len(next_token_logits)) / len(tokens)
    assert np.abs(frequencies - (next_token_logits / 0.7).softmax(-1).numpy()).max() < 0.01


def test_temperature_zero_is_greedy(next_token_logits):
    sampler = make_test_sampler(make_test_policy())
    expected_token = next_token_logits.argmax().item()
    assert sample_tokens(sampler, [SHARED_PREFIX], temperature=0.0, max_tokens=1) == [(expected_token,)]


def test_non_finite_logits_raise_an_outage():
    policy = make_test_policy()
    policy.base_model.lm_head.weight.data[5] = torch.nan
    with pytest.raises(Outage, match="not finite"):
        sample_completions(make_test_sampler(policy), PROMPTS)
