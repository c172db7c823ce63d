from dataclasses import replace

import pytest
import torch

from orchestrator.config import UpdateConfig
from orchestrator.trainer.trainer import Trainer
from tests.support import MODEL_SHAPES, compute_reference_logprobs, make_reference_model, make_test_policy
from tests.trainer.batches import (
    LONG_SAMPLE_INDEX,
    assert_gradients_close,
    compute_packed_gradient,
    flatten_gradients,
    force_compiled_path,
    make_branching_samples,
)

WINDOW_IN_MASK_ONLY = {
    "phimoe": {"num_local_experts": 2},
    "qwen2_moe": {
        "use_sliding_window": True,
        "num_experts": 4,
        "moe_intermediate_size": 16,
        "shared_expert_intermediate_size": 16,
    },
}


@pytest.mark.parametrize("model_type", WINDOW_IN_MASK_ONLY)
def test_sliding_window_that_only_the_default_mask_applies_is_preserved(model_type, monkeypatch):
    shape = MODEL_SHAPES["qwen3"] | {"model_type": model_type, "sliding_window": 20} | WINDOW_IN_MASK_ONLY[model_type]
    monkeypatch.setitem(MODEL_SHAPES, model_type, shape)
    sample = replace(make_branching_samples()[LONG_SAMPLE_INDEX], inference_logprobs=None)
    reference = make_reference_model(model_type)
    (-compute_reference_logprobs(reference, sample.tokens, sample.targets) @ torch.tensor(sample.weights)).backward()

    gradient, _ = compute_packed_gradient([sample], model_type)

    assert_gradients_close(gradient, flatten_gradients(reference))


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_sliding_window_that_the_model_ignores_allows_compiled_tree_attention(monkeypatch):
    expected, _ = compute_packed_gradient(make_branching_samples(), "llama")
    monkeypatch.setitem(MODEL_SHAPES, "llama", MODEL_SHAPES["llama"] | {"sliding_window": 20})
    force_compiled_path(monkeypatch)
    policy = make_test_policy("llama")

    with torch.compiler.set_stance("force_eager"):
        Trainer(policy, UpdateConfig()).accumulate_gradients(make_branching_samples())

    assert policy.uses_tree_attention
    assert_gradients_close(flatten_gradients(policy.model), expected)
