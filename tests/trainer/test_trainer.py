from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.config import UpdateConfig
from orchestrator.models.policy import add_lora_adapter
from orchestrator.trainer.loss import compute_cispo_loss
from orchestrator.trainer.packing import pack_micro_batches
from orchestrator.trainer.trainer import Trainer
from tests.support import MODEL_SHAPES, compute_reference_logprobs, make_reference_model, make_test_policy
from tests.trainer.batches import (
    assert_gradients_close,
    compute_packed_gradient,
    flatten_gradients,
    make_branching_samples,
    make_sft_sample,
)

SHAPES_WITHOUT_TREE_ATTENTION = ("softcap", "recurrent")
TOKEN_SEQUENCES = st.lists(st.lists(st.integers(0, 2), min_size=2, max_size=9), min_size=1, max_size=8)


def compute_reference_loss(model, samples, temperature):
    """Return the CISPO loss from one forward pass per sample, with the default attention."""
    loss = 0
    for sample in samples:
        logprobs = compute_reference_logprobs(model, sample.tokens, sample.targets, temperature)
        ratio = 1
        if sample.inference_logprobs is not None:
            ratio = (logprobs.detach() - torch.tensor(sample.inference_logprobs)).exp().clamp(0, 5)
        loss = loss - (ratio * torch.tensor(sample.weights) * logprobs).sum()
    return loss


def copy_weights(policy):
    return [parameter.clone() for parameter in policy.model.parameters()]


def are_weights_equal(policy, expected_weights):
    return all(map(torch.equal, policy.model.parameters(), expected_weights, strict=True))


@pytest.mark.parametrize("prefix_length", [0, 150])
@pytest.mark.parametrize(("shape", "lora_rank"), [*((shape, 0) for shape in MODEL_SHAPES), ("qwen3", 4)])
def test_packed_gradient_matches_the_per_sample_reference(shape, lora_rank, prefix_length):
    samples = make_branching_samples(prefix_length)
    reference = make_reference_model(shape)
    if lora_rank:
        reference = add_lora_adapter(reference, lora_rank, seed=0).eval()
    expected_loss = compute_reference_loss(reference, samples, temperature=0.8)
    expected_loss.backward()

    gradient, metrics = compute_packed_gradient(samples, shape, lora_rank, temperature=0.8)

    assert_gradients_close(gradient, flatten_gradients(reference))
    assert metrics.loss == pytest.approx(expected_loss.item(), abs=1e-4)
    shares_prefixes = metrics.unique_tokens < metrics.raw_tokens - 50
    assert shares_prefixes == (shape not in SHAPES_WITHOUT_TREE_ATTENTION)


@pytest.mark.parametrize("max_tokens", [1, 30, 60])
def test_micro_batch_size_does_not_change_the_gradient(max_tokens):
    expected, _ = compute_packed_gradient(make_branching_samples())

    actual, _ = compute_packed_gradient(make_branching_samples(), micro_batch_tokens=max_tokens)

    assert_gradients_close(actual, expected)


@pytest.mark.parametrize("free_bytes", [0, 10**12])
def test_shared_prefix_is_forwarded_once_for_all_micro_batches(free_bytes, monkeypatch):
    monkeypatch.setattr("orchestrator.trainer.trainer.get_free_bytes", lambda device: free_bytes)
    samples = make_branching_samples(prefix_length=150)
    actual, metrics = compute_packed_gradient(samples, micro_batch_tokens=30)

    monkeypatch.setattr("orchestrator.trainer.trainer.find_shared_prefix_length", lambda *_: 0)
    expected, single_batch_metrics = compute_packed_gradient(samples)

    assert_gradients_close(actual, expected)
    assert single_batch_metrics.unique_tokens < metrics.unique_tokens < single_batch_metrics.unique_tokens + 100


def test_zero_weight_samples_do_not_change_the_gradient():
    samples = make_branching_samples()
    padding = [replace(sample, tokens=sample.tokens[::-1].copy(), weights=sample.weights * 0) for sample in samples]
    expected, _ = compute_packed_gradient(samples)

    actual, _ = compute_packed_gradient(samples + padding, micro_batch_tokens=60)

    assert_gradients_close(actual, expected)


def test_non_finite_targets_are_masked_and_counted():
    corrupted_samples = make_branching_samples()
    corrupted_samples[0].inference_logprobs[2] = np.nan
    corrupted_samples[3].weights[1] = np.inf
    masked_samples = make_branching_samples()
    masked_samples[0].weights[2] = 0
    masked_samples[3].weights[1] = 0
    expected, _ = compute_packed_gradient(masked_samples)

    actual, metrics = compute_packed_gradient(corrupted_samples)

    assert metrics.masked_tokens == 2
    assert_gradients_close(actual, expected)


def train_with_infinite_gradient(trainer, policy):
    with policy.base_model.lm_head.weight.register_hook(lambda grad: grad * torch.inf):
        return trainer.train_step(make_branching_samples())


def test_non_finite_gradient_skips_the_optimizer_step():
    policy = make_test_policy()
    trainer = Trainer(policy, UpdateConfig(lr=0.1))
    initial_weights = copy_weights(policy)

    metrics = train_with_infinite_gradient(trainer, policy)

    assert metrics.skip_reason == "the gradient is not finite"
    assert are_weights_equal(policy, initial_weights)
    assert not trainer.optimizer.state


def test_non_finite_gradient_does_not_affect_the_next_step():
    policy = make_test_policy()
    trainer = Trainer(policy, UpdateConfig(lr=0.1))
    train_with_infinite_gradient(trainer, policy)

    assert trainer.train_step(make_branching_samples()).skip_reason is None
    assert all(parameter.isfinite().all() for parameter in policy.model.parameters())


def test_zero_weight_batch_skips_the_step_and_still_measures_kl():
    policy = make_test_policy()
    initial_weights = copy_weights(policy)
    samples = [replace(sample, weights=sample.weights * 0) for sample in make_branching_samples()]

    metrics = Trainer(policy, UpdateConfig(lr=0.1)).train_step(samples)

    assert metrics.skip_reason == "no signal"
    assert metrics.sampler_kl > 0
    assert are_weights_equal(policy, initial_weights)


def test_cispo_clips_the_importance_ratio_and_keeps_the_gradient():
    logprobs = torch.tensor([0.1, 0.2, 0.9]).log().requires_grad_()
    inference_logprobs = torch.tensor([0.2, 0.2, 0.01]).log()

    compute_cispo_loss(logprobs, inference_logprobs, weights=torch.tensor([1.0, -2.0, 1.0]), max_ratio=5).backward()

    assert logprobs.grad.tolist() == pytest.approx([-0.5, 2.0, -5.0])


@given(TOKEN_SEQUENCES, st.integers(1, 30))
def test_packing_puts_every_sample_in_one_micro_batch_within_max_tokens(sequences, max_tokens):
    samples = [make_sft_sample(tokens) for tokens in sequences]

    micro_batches = list(pack_micro_batches(samples, max_tokens))

    assert sorted(id(sample) for batch in micro_batches for sample in batch.samples) == sorted(map(id, samples))
    for batch in micro_batches:
        assert len(batch) <= max_tokens or len({tuple(sample.tokens) for sample in batch.samples}) == 1


@given(TOKEN_SEQUENCES, st.integers(1, 30))
def test_packed_trie_gives_every_target_its_original_context(sequences, max_tokens):
    """This pins the layout of TRL's `TreeRow`, on which packing depends."""
    for batch in pack_micro_batches([make_sft_sample(tokens) for tokens in sequences], max_tokens):
        packed = {key: tensor.numpy() for key, tensor in batch.packed.items()}
        paths = np.split(packed["tree_kv_index"], packed["tree_cu_chains_k"][1:-1])
        contexts = []
        for index in packed["token_index"]:
            path = paths[np.searchsorted(packed["tree_cu_chains_q"], index, "right") - 1]
            context_indices = path[: packed["position_ids"][index] + 1]
            contexts.append([*packed["input_ids"][context_indices], packed["shift_labels"][index]])
        assert contexts == [list(sample.tokens[: target + 1]) for sample in batch.samples for target in sample.targets]


def test_small_update_is_not_rounded_away_under_bfloat16_autocast(monkeypatch):
    monkeypatch.setattr("orchestrator.models.policy.uses_bf16", lambda device: True)
    policy = make_test_policy()
    weight = policy.base_model.model.layers[0].mlp.up_proj.weight
    initial_weight = weight.detach().clone()

    Trainer(policy, UpdateConfig(lr=1e-6, weight_decay=0)).train_step(make_branching_samples())

    assert (weight - initial_weight).abs().median().item() == pytest.approx(1e-6, rel=0.05)
    # Weights stored in bfloat16 would have lost almost all of this update.
    assert (weight.bfloat16() == initial_weight.bfloat16()).float().mean() > 0.9
