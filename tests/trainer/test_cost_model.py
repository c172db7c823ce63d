"""Compares the cost model's FLOP and memory estimates with what torch measures."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from orchestrator.config import UpdateConfig
from orchestrator.trainer.cost_model import CostModel
from orchestrator.trainer.samples import TrainingSample
from orchestrator.trainer.trainer import Trainer
from tests.support import MODEL_SHAPES, make_reference_model, make_test_policy
from tests.trainer.batches import (
    LONG_SAMPLE_INDEX,
    assert_gradients_close,
    compute_packed_gradient,
    make_branching_samples,
    simulate_no_free_memory,
)

COST_MODEL = CostModel(
    layer_count=36,
    body_parameters=1,
    head_parameters=1,
    matmuls_per_weight=2,
    query_width=1,
    windows=(),
    activation_bytes=150_000,
    recomputed_activation_bytes=10_000,
)


def compute_required_bytes(token_count, recomputed_layers):
    return token_count * ((38 - recomputed_layers) * 150_000 + recomputed_layers * 10_000)


def measure_saved_bytes(policy, token_count):
    """Return the size of the tensors that autograd saves for one sample of `token_count` tokens."""
    storages = {}

    def record_storage(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    tokens = np.arange(token_count) % 200
    sample = TrainingSample(tokens, np.array([token_count - 1]), np.ones(1, dtype=np.float32), None)
    with torch.autograd.graph.saved_tensors_hooks(record_storage, lambda tensor: tensor):
        Trainer(policy, UpdateConfig()).accumulate_gradients([sample])
    return sum(storage.nbytes() for storage in storages.values())


@pytest.mark.parametrize("shape", ["qwen3", "recurrent"])
def test_activation_checkpointing_preserves_the_gradient(shape, monkeypatch):
    expected, _ = compute_packed_gradient(make_branching_samples(), shape)
    simulate_no_free_memory(monkeypatch)

    actual, _ = compute_packed_gradient(make_branching_samples(), shape)

    assert_gradients_close(actual, expected)


@pytest.mark.parametrize("shape", ["qwen3", "recurrent"])
def test_activation_checkpointing_saves_memory(shape, monkeypatch):
    bytes_without_checkpointing = measure_saved_bytes(make_test_policy(shape), 256)
    simulate_no_free_memory(monkeypatch)

    assert measure_saved_bytes(make_test_policy(shape), 256) < bytes_without_checkpointing / 4


@given(st.integers(0, 2**37))
def test_micro_batch_fits_free_memory_and_recomputes_only_to_amortize_the_prefix(free_bytes):
    max_tokens = COST_MODEL.choose_micro_batch_tokens(free_bytes, torch.device("cuda"), shared_tokens=2048)
    recomputed_layers = COST_MODEL.count_recomputed_layers(max_tokens, free_bytes)

    assert max_tokens == 1024 or compute_required_bytes(max_tokens, recomputed_layers) <= free_bytes
    assert max_tokens <= 4 * 2048 or recomputed_layers == 0


@given(st.integers(0, 2**37), st.integers(1, 50_000))
def test_recomputed_layer_count_is_the_smallest_that_fits(free_bytes, token_count):
    recomputed_layers = COST_MODEL.count_recomputed_layers(token_count, free_bytes)

    assert recomputed_layers == 36 or compute_required_bytes(token_count, recomputed_layers) <= free_bytes
    assert recomputed_layers == 0 or compute_required_bytes(token_count, recomputed_layers - 1) > free_bytes


def test_flop_count_matches_the_torch_flop_counter():
    policy = make_test_policy()
    sample = make_branching_samples()[LONG_SAMPLE_INDEX]
    with FlopCounterMode(display=False) as counter:
        make_reference_model().model(torch.tensor(sample.tokens)[None]).last_hidden_state.sum().backward()
    matmul_flops = counter.get_flop_counts()["Global"][torch.ops.aten.mm]
    head_flops = 6 * policy.base_model.lm_head.weight.numel() * len(sample.targets)
    attention_pairs = 312 * 313 // 2
    layer_count = 2
    query_width = 32

    metrics = Trainer(policy, UpdateConfig()).accumulate_gradients([sample])

    assert metrics.flops == matmul_flops + head_flops + layer_count * 12 * query_width * attention_pairs


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_activation_estimate_bounds_the_bytes_that_autograd_saves(lora_rank, monkeypatch):
    layer_count = 4
    wide_shape = {"hidden_size": 256, "intermediate_size": 768, "head_dim": 64, "num_hidden_layers": layer_count}
    monkeypatch.setitem(MODEL_SHAPES, "wide", MODEL_SHAPES["qwen3"] | wide_shape)
    policy = make_test_policy("wide", lora_rank)

    measured_bytes = (measure_saved_bytes(policy, 256) - measure_saved_bytes(policy, 128)) / 128 / layer_count

    assert measured_bytes < CostModel.from_policy(policy, compiled=False).activation_bytes < 3 * measured_bytes
