import pytest

from orchestrator.builders.sampler import SamplingMode, select_sampling_mode
from orchestrator.overrides.composition import compose_config

LOCAL = SamplingMode(uses_vllm=False, max_staleness=0, is_lockstep=True)
SYNCHRONOUS_VLLM = SamplingMode(uses_vllm=True, max_staleness=0, is_lockstep=False)
ASYNCHRONOUS_VLLM = SamplingMode(uses_vllm=True, max_staleness=3, is_lockstep=False)


@pytest.mark.parametrize(
    ("overrides", "has_gpu", "expected"),
    [
        ("model=smollm2", False, LOCAL),
        ("model=tiny", True, LOCAL),
        ("model=smollm2", True, SYNCHRONOUS_VLLM),
        ("model=smollm2 sampler=local", True, LOCAL),
        ("model=qwen3_4b hardware=one_80gb", True, SYNCHRONOUS_VLLM),
        ("model=qwen3_4b hardware=eight_80gb", True, ASYNCHRONOUS_VLLM),
        ("model=smollm2 sampler.urls=[http://localhost:1]", False, ASYNCHRONOUS_VLLM),
    ],
)
def test_default_sampling_mode_depends_on_the_hardware(overrides, has_gpu, expected, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: has_gpu)
    assert select_sampling_mode(compose_config([*overrides.split(), "sampler.python=with-vllm"])) == expected
