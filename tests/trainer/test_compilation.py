"""Runs the GPU's code path on a CPU: the same graphs are traced, and torch's reference FlexAttention runs them."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._dynamo.utils import counters

from orchestrator.config import UpdateConfig
from orchestrator.trainer.compilation import round_to_bucket
from orchestrator.trainer.trainer import Trainer
from tests.support import MODEL_SHAPES, make_test_policy
from tests.trainer.batches import (
    assert_gradients_close,
    compute_packed_gradient,
    force_compiled_path,
    make_branching_samples,
    simulate_no_free_memory,
)


@pytest.mark.parametrize(("shape", "lora_rank"), [("qwen3", 0), pytest.param("sliding", 4, marks=pytest.mark.slow)])
def test_compiled_layers_reproduce_the_eager_gradient_with_few_graphs(shape, lora_rank, monkeypatch):
    monkeypatch.setitem(MODEL_SHAPES[shape], "num_hidden_layers", 6)
    samples = make_branching_samples()
    expected, _ = compute_packed_gradient(samples, shape, lora_rank)
    force_compiled_path(monkeypatch)
    counters.clear()

    with torch.compiler.set_stance(force_backend="aot_eager"):
        compiled_gradient, _ = compute_packed_gradient(samples, shape, lora_rank)
        graph_count = counters["stats"]["unique_graphs"]
        simulate_no_free_memory(monkeypatch)
        checkpointed_gradient, _ = compute_packed_gradient(samples, shape, lora_rank, micro_batch_tokens=60)

    assert_gradients_close(compiled_gradient, expected)
    assert_gradients_close(checkpointed_gradient, expected)
    assert not counters["graph_break"]
    # One graph builds the mask, one runs the first call of a layer, and one runs all other calls.
    assert graph_count <= 3
    assert counters["stats"]["unique_graphs"] <= graph_count + 1


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["qwen3", "sliding"])
def test_block_sparse_kernel_reproduces_the_eager_logprobs(shape, monkeypatch):
    """This runs Inductor's kernel, which skips blocks. On a CPU it has only a forward pass."""
    samples = [replace(sample, weights=sample.weights * 0) for sample in make_branching_samples()]
    expected_kl = Trainer(make_test_policy(shape), UpdateConfig()).train_step(samples).sampler_kl
    force_compiled_path(monkeypatch)
    monkeypatch.setattr("orchestrator.trainer.compilation._compile_function", compile_only_attention)

    actual_kl = Trainer(make_test_policy(shape), UpdateConfig()).train_step(samples).sampler_kl

    assert actual_kl == pytest.approx(expected_kl, rel=1e-4)


def compile_only_attention(function):
    return torch.compile(function, dynamic=False) if function.__name__ == "flex_attention" else function


@given(st.integers(1, 10**6))
def test_rounding_up_pads_at_most_a_quarter_to_a_multiple_of_the_block_size(length):
    bucket_length = round_to_bucket(length)

    assert length <= bucket_length <= max(1024, 1.25 * length)
    assert bucket_length % 128 == 0


@given(st.integers(1, 10**6))
def test_rounding_down_gives_a_length_that_needs_no_padding(length):
    bucket_length = round_to_bucket(length, down=True)

    assert round_to_bucket(bucket_length) == bucket_length <= max(1024, length)
