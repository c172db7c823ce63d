"""A batch with every kind of prefix sharing, and helpers that compute and compare its gradient."""

import numpy as np
import torch

from orchestrator.config import UpdateConfig
from orchestrator.trainer.samples import TrainingSample
from orchestrator.trainer.trainer import Trainer
from tests.support import make_test_policy

SFT_SAMPLE_INDEX = 4
LONG_SAMPLE_INDEX = 5


def make_branching_samples(prefix_length=0):
    """Return samples that branch on a target token. `prefix_length` more tokens are common to all of them."""
    rng = np.random.default_rng(0)

    def sample_tokens(length):
        return list(rng.integers(4, 200, length))

    prompt = sample_tokens(12)
    trunk = prompt + sample_tokens(5)
    first = trunk + sample_tokens(6)
    sequences = [
        first,
        first,  # a duplicate
        first[:15],  # a prefix of another sample
        trunk + sample_tokens(4),
        prompt + sample_tokens(9),
        prompt + sample_tokens(300),
        sample_tokens(14),  # without the common prompt
    ]
    prefix = sample_tokens(prefix_length)
    samples = []
    for sample_index, sequence in enumerate(sequences):
        tokens = np.array(prefix + sequence)
        last_index = len(tokens) - 1
        targets = np.array([i for i in range(prefix_length + 10, len(tokens)) if i % 7 != 0 or i == last_index])
        inference_logprobs = None if sample_index == SFT_SAMPLE_INDEX else np.float32(rng.uniform(-9, -4, len(targets)))
        weights = np.float32(rng.normal(size=len(targets)) / 100)
        samples.append(TrainingSample(tokens, targets, weights, inference_logprobs))
    return samples


def make_sft_sample(tokens):
    """Return a sample in which every token but the first is a target of weight 1."""
    return TrainingSample(np.array(tokens), np.arange(1, len(tokens)), np.ones(len(tokens) - 1), None)


def flatten_gradients(model):
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters() if parameter.requires_grad])


def compute_packed_gradient(samples, shape="qwen3", lora_rank=0, temperature=1.0, **update_settings):
    """Return the trainer's flattened gradient of `samples` on a new policy, and its `UpdateMetrics`."""
    policy = make_test_policy(shape, lora_rank, temperature)
    metrics = Trainer(policy, UpdateConfig(**update_settings)).accumulate_gradients(samples)
    return flatten_gradients(policy.model), metrics


def assert_gradients_close(actual, expected, tolerance=1e-4):
    assert expected.norm() > 0
    assert (actual - expected).norm() < tolerance * expected.norm()


def simulate_no_free_memory(monkeypatch):
    """Make the trainer apply activation checkpointing to every layer."""
    monkeypatch.setattr("orchestrator.trainer.trainer.get_free_bytes", lambda device: 0)


def force_compiled_path(monkeypatch):
    """Make the trainer use compiled layers and FlexAttention on the CPU, as it does on a GPU."""
    monkeypatch.setattr("orchestrator.trainer.trainer.should_compile", lambda *_: True)
    monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *_: None)
