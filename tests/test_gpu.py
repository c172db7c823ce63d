"""Compares the GPU kernels, in bfloat16, with the unmodified transformers model in float32."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from orchestrator import api
from orchestrator.config import UpdateConfig
from orchestrator.models.policy import build_policy
from orchestrator.trainer import parallel
from orchestrator.trainer.samples import TrainingSample
from orchestrator.trainer.trainer import Trainer
from tests.support import (
    FIXTURES,
    MODEL_SHAPES,
    QUICK_RUN_OVERRIDES,
    compute_reference_logprobs,
    get_test_tokenizer,
    make_reference_model,
    make_test_sampler,
    read_metric_rows,
    run_cli,
    sample_completions,
)
from tests.trainer.batches import (
    assert_gradients_close,
    flatten_gradients,
    make_branching_samples,
    simulate_no_free_memory,
)

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def widen_attention_heads(monkeypatch):
    for name, shape in MODEL_SHAPES.items():  # FlexAttention needs a head size of at least 16.
        monkeypatch.setitem(MODEL_SHAPES, name, shape | ({"n_head": 2} if name == "gpt2" else {"head_dim": 16}))
    # With a recurrent head size of 8, rounding the weights to bfloat16 already changes the reference gradient by 21%.
    recurrent_heads = {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
    monkeypatch.setitem(MODEL_SHAPES, "recurrent", MODEL_SHAPES["recurrent"] | recurrent_heads)
    monkeypatch.setitem(
        MODEL_SHAPES,
        "experts",
        MODEL_SHAPES["qwen3"]
        | {"model_type": "qwen3_moe", "num_experts": 8, "num_experts_per_tok": 8, "moe_intermediate_size": 16},
    )


def make_gpu_policy(shape, lora_rank=0):
    model = make_reference_model(shape).cuda()
    return build_policy(model.bfloat16() if lora_rank else model, get_test_tokenizer(), lora_rank, 0, 1.0)


@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        ("qwen3", {}),
        ("qwen3", {"compile": False}),
        ("sliding", {"micro_batch_tokens": 60}),
        ("gpt2", {}),
        ("experts", {}),
        ("recurrent", {}),
    ],
    ids=str,
)
def test_gradient_matches_the_reference_model(shape, settings):
    samples = [replace(sample, inference_logprobs=None) for sample in make_branching_samples(prefix_length=200)]
    reference = make_reference_model(shape).cuda()
    for sample in samples:
        logprobs = compute_reference_logprobs(reference, torch.tensor(sample.tokens).cuda(), sample.targets)
        (-logprobs @ torch.tensor(sample.weights).cuda()).backward()
    policy = make_gpu_policy(shape)

    Trainer(policy, UpdateConfig(**settings)).accumulate_gradients(samples)

    assert_gradients_close(flatten_gradients(policy.model), flatten_gradients(reference), tolerance=0.1)


def test_activation_checkpointing_preserves_the_gradient(monkeypatch):
    reference = make_gpu_policy("qwen3", lora_rank=4)
    checkpointed = make_gpu_policy("qwen3", lora_rank=4)
    Trainer(reference, UpdateConfig()).accumulate_gradients(make_branching_samples())

    simulate_no_free_memory(monkeypatch)
    Trainer(checkpointed, UpdateConfig()).accumulate_gradients(make_branching_samples())

    assert_gradients_close(flatten_gradients(checkpointed.model), flatten_gradients(reference.model), tolerance=0.01)


@pytest.mark.parametrize(
    ("shape", "lora_rank"),
    [("qwen3", 0), ("qwen3", 4), ("sliding", 0), ("gpt2", 0), ("experts", 0), ("recurrent", 0)],
)
def test_sampler_and_trainer_agree_over_turns_and_updates(shape, lora_rank):
    """Replies are long and end at different times, so rows leave the batch and its KV buffer fills up."""
    policy = make_gpu_policy(shape, lora_rank)
    sampler = make_test_sampler(policy)
    trainer = Trainer(policy, UpdateConfig(lr=0.02, compile=False))
    for version in (1, 2):
        prompts = [[*range(10, 40), *[5 + index] * (index % 7)] for index in range(48)]
        samples = []
        for _ in range(2):
            completions = sample_completions(sampler, prompts, max_tokens=300)
            for prompt, completion in zip(prompts, completions, strict=True):
                targets = len(prompt) + np.arange(len(completion.tokens))
                weights = np.ones(len(targets), dtype=np.float32)
                tokens = np.array([*prompt, *completion.tokens])
                samples.append(TrainingSample(tokens, targets, weights, np.float32(completion.logprobs)))
            prompts = [[*sample.tokens, 7] for sample in samples]
        metrics = trainer.train_step(samples)
        assert metrics.grad_norm > 0
        assert metrics.sampler_kl < 2e-3
        sampler.update_weights(version)


@pytest.fixture
def nccl_process_group(tmp_path, monkeypatch):
    """Start a group of one rank, because NCCL rejects two ranks on one GPU."""
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("nccl", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize("lora_rank", [0, 4])
@pytest.mark.parametrize("mode", ["ddp", "fsdp"])
def test_compiled_layers_give_the_same_gradient_under_ddp_and_fsdp(mode, lora_rank, nccl_process_group):
    reference = make_gpu_policy("qwen3", lora_rank)
    wrapped = make_gpu_policy("qwen3", lora_rank)
    Trainer(reference, UpdateConfig()).accumulate_gradients(make_branching_samples())
    if mode == "fsdp":
        parallel.shard_with_fsdp(wrapped, torch.device("cuda"), 1)
    trainer = Trainer(wrapped, UpdateConfig(parallel=mode))
    if mode == "ddp":
        trainer._module = parallel.wrap_with_ddp(wrapped)
    trainer.accumulate_gradients(make_branching_samples())
    actual = torch.cat([parallel.gather_full_tensor(weight.grad).flatten() for weight in trainer.parameters.values()])
    assert_gradients_close(actual, flatten_gradients(reference.model), tolerance=0.1)


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_a_run_trains_resumes_and_exports_an_agent_that_samples(lora_rank, tmp_path):
    run_directory = tmp_path / "run"
    overrides = (
        "tasks=safes",
        "tasks.heldout=4",
        *QUICK_RUN_OVERRIDES,
        f"model.lora_rank={lora_rank}",
        "wandb.mode=disabled",
    )
    run_cli("train", *overrides, f"run_dir={run_directory}")
    run_cli("train", *overrides, f"run_dir={run_directory}", "cycles=2")
    assert [row["cycle"] for row in read_metric_rows(run_directory)] == [0, 1, 2]
    assert api.evaluate([f"run_dir={run_directory}"])["scores"][0]["tasks"] == 4
    agent_directory = api.export(run_directory, tmp_path / "agent")
    assert api.solve("red safe 1", agent_directory).tree.nodes[0].steps


def test_a_latent_team_trains_both_stages(tmp_path):
    make_reference_model().save_pretrained(tmp_path / "model")
    get_test_tokenizer().save_pretrained(tmp_path / "model")
    team = "team=sequential", f"team.model={tmp_path}/model", "team.latent_steps=2", "team.batch=2"
    steps = "team.inner_steps=3", "team.outer_steps=3"
    tasks = "tasks=math", f"tasks.path={FIXTURES}/math.jsonl"
    run_cli("team", "train", *team, *steps, *tasks, "wandb.mode=disabled", f"run_dir={tmp_path}/run")
    assert [row["cycle"] for row in read_metric_rows(tmp_path / "run")] == [1, 2, 3, 4, 5, 6]
