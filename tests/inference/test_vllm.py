"""The vLLM sampler against real vLLM servers on the CPU. `make test-vllm` runs these tests."""

import asyncio
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from types import SimpleNamespace
from urllib.request import urlopen

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from orchestrator.agent.cells import CLOSE_TAG, OPEN_TAG
from orchestrator.builders.sampler import open_sampler, select_sampling_mode
from orchestrator.config import Config
from orchestrator.errors import FatalError, UsageError
from orchestrator.inference.sampler import SamplingRequest
from orchestrator.inference.vllm_server import SERVER_ENVIRONMENT, SERVER_MODULE
from orchestrator.models.from_scratch import build_random_model
from orchestrator.run.sampler_check import require_matching_logprobs
from orchestrator.trainer.learner import Learner
from orchestrator.trainer.world import World
from tests import locks
from tests.inference.test_samplers import PROMPTS, assert_reference_logprobs, build_training_samples
from tests.support import (
    MODEL_SHAPES,
    ROOT,
    get_test_renderer,
    get_test_tokenizer,
    read_metric_rows,
    run_torchrun,
    sample_completions,
)

pytestmark = pytest.mark.vllm

VLLM_PYTHON = str(ROOT / ".venv-vllm/bin/python")
CPU_ENVIRONMENT = {"VLLM_CPU_KVCACHE_SPACE": "1", "OMP_NUM_THREADS": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
MIN_KERNEL_SHAPE = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 32, "initializer_range": 0.1}
"""The smallest sizes that vLLM's kernels support."""
VLLM_OVERRIDES = ("sampler=vllm", f"sampler.python={VLLM_PYTHON}", "sampler.arguments=['--enforce-eager']")
SMALL_RUN_OVERRIDES = ("model.shape.head_dim=32", "limits.context_tokens=256", "skills.alpha=0.6", "cycles=8")


@pytest.fixture(scope="module", autouse=True)
def _set_cpu_environment():
    with pytest.MonkeyPatch.context() as patch:
        for name, value in CPU_ENVIRONMENT.items():
            patch.setenv(name, value)
        yield


def save_model(directory, shape):
    model = build_random_model(shape, get_test_tokenizer(), 0)
    model.generation_config.update(do_sample=True, top_k=2, top_p=0.1, repetition_penalty=5.0)
    model.save_pretrained(directory)
    get_test_tokenizer().save_pretrained(directory)
    return str(directory)


@contextlib.contextmanager
def open_vllm(directory, model_path, lora_rank, **settings):
    """Yield a vLLM sampler that has loaded weight version 0, and its learner."""
    config = Config()
    config.model.lora_rank = lora_rank
    config.update.lr = 0.01
    for name, value in {"kind": "vllm", "python": VLLM_PYTHON, "arguments": ["--enforce-eager"], **settings}.items():
        setattr(config.sampler, name, value)
    learner = Learner(model_path, None, config, World())
    with open_sampler(config, select_sampling_mode(config), learner, get_test_renderer(), 512, directory) as sampler:
        sampler.update_weights(0)
        yield SimpleNamespace(sampler=sampler, learner=learner)


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"), MODEL_SHAPES["qwen3"] | MIN_KERNEL_SHAPE)


@pytest.fixture(scope="module", params=[0, 4], ids=["all weights", "LoRA"])
def vllm_setup(request, model_path, tmp_path_factory):
    with open_vllm(tmp_path_factory.mktemp("run"), model_path, request.param, sleeps=True) as setup:
        yield setup


def assert_trainer_logprobs(setup, prompts, completions, temperature=1.0):
    model = setup.learner.policy.base_model
    original_attention = model.config._attn_implementation
    model.set_attn_implementation("sdpa")
    assert_reference_logprobs(model, prompts, completions, temperature, tolerance=0.02)
    model.set_attn_implementation(original_attention)


def run_startup_check(setup):
    require_matching_logprobs(setup.sampler, setup.learner, PROMPTS[0], 1.0, 16)


def list_vllm_processes():
    descendants = psutil.Process().children(recursive=True)
    return [process for process in descendants if "vllm" in " ".join(process.cmdline()).lower()]


def assert_processes_exit(processes):
    _, remaining = psutil.wait_procs(processes, 5)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in remaining)


@pytest.mark.parametrize("temperature", [0.6, 1.0, 1.3])
def test_logprobs_match_the_trainer_before_and_after_a_weight_update_with_sleep(vllm_setup, temperature):
    """The model's `generation_config` sets top-k, and the long prompt is in the prefix cache."""
    sampler = vllm_setup.sampler
    before = sample_completions(sampler, PROMPTS, temperature)
    assert_trainer_logprobs(vllm_setup, PROMPTS, before, temperature)
    with sampler.pause_generation():
        vllm_setup.learner.train_step(build_training_samples(PROMPTS, before))
        sampler.update_weights(before[0].weight_version + 1)
    after = sample_completions(sampler, PROMPTS, temperature)
    assert_trainer_logprobs(vllm_setup, PROMPTS, after, temperature)
    assert after[-1].logprobs != pytest.approx(before[-1].logprobs, abs=0.1)
    assert after[0].weight_version == before[0].weight_version + 1


def test_seed_determines_the_completion(vllm_setup):
    prompts = [PROMPTS[0]] * 8
    tokens = [completion.tokens for completion in sample_completions(vllm_setup.sampler, prompts)]
    assert len(set(tokens)) == 8
    assert [completion.tokens for completion in sample_completions(vllm_setup.sampler, prompts)] == tokens


@pytest.fixture(scope="module")
def long_completions(vllm_setup):
    return sample_completions(vllm_setup.sampler, [PROMPTS[0]] * 24, temperature=2.0, max_tokens=300)


def test_completion_ends_with_its_first_stop_or_at_its_token_limit(long_completions):
    renderer = get_test_renderer()
    stop_kinds = set()
    for completion in long_completions:
        tokens = completion.tokens
        assert not any(renderer.is_reply_complete(tokens[:length]) for length in range(1, len(tokens)))
        if completion.truncated:
            assert len(tokens) == 300
        elif tokens[-1] in renderer.end_tokens:
            stop_kinds.add("end token")
        else:
            stop_kinds.add(renderer.decode(tokens)[-len(CLOSE_TAG) :])
    assert stop_kinds == {"end token", CLOSE_TAG}


def test_next_turn_continues_from_the_sampled_token_ids(vllm_setup, long_completions):
    prompts = [
        [*PROMPTS[0], *completion.tokens, *get_test_renderer().render_observation(completion.tokens[-1], OPEN_TAG)]
        for completion in long_completions
    ]
    assert_trainer_logprobs(vllm_setup, prompts, sample_completions(vllm_setup.sampler, prompts))


def test_startup_check_passes_without_changing_weights(vllm_setup):
    before = {name: weight.clone() for name, weight in vllm_setup.learner.gather_weights().items()}
    run_startup_check(vllm_setup)
    assert all(torch.equal(weight, before[name]) for name, weight in vllm_setup.learner.gather_weights().items())


def test_server_listens_only_on_loopback(vllm_setup):
    processes = list_vllm_processes()
    assert processes
    connections = [connection for process in processes for connection in process.net_connections("inet")]
    addresses = {connection.laddr.ip for connection in connections if connection.status == psutil.CONN_LISTEN}
    assert addresses <= {"127.0.0.1", "::1"}


@pytest.mark.parametrize("signal_number", [signal.SIGSTOP, signal.SIGKILL])
def test_stalled_or_dead_server_ends_the_run_within_the_timeout(model_path, tmp_path, signal_number):
    earlier_processes = list_vllm_processes()
    with (
        pytest.raises(FatalError, match="the vLLM server"),
        open_vllm(tmp_path, model_path, 0, stall_seconds=10) as setup,
    ):
        server_processes = [process for process in list_vllm_processes() if process not in earlier_processes]
        start_time = time.monotonic()
        engine = next(process for process in server_processes if "EngineCore" in process.cmdline()[0])
        engine.send_signal(signal_number)
        sample_completions(setup.sampler, PROMPTS)
    assert time.monotonic() - start_time < 15
    assert_processes_exit(server_processes)


def save_multimodal_qwen3_5(directory):
    rope_parameters = {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.25,
        "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    }
    text_config = {
        **MODEL_SHAPES["recurrent"],
        **MIN_KERNEL_SHAPE,
        "head_dim": 64,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "vocab_size": len(get_test_tokenizer()),
        "rope_parameters": rope_parameters,
    }
    vision_config = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
    torch.manual_seed(0)
    config = AutoConfig.for_model("qwen3_5", text_config=text_config, vision_config=vision_config)
    AutoModelForImageTextToText.from_config(config).save_pretrained(directory)
    get_test_tokenizer().save_pretrained(directory)
    return str(directory)


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_logprobs_match_the_trainer_for_a_checkpoint_with_a_vision_tower(tmp_path, lora_rank):
    model_path = save_multimodal_qwen3_5(tmp_path / "model")
    arguments = ["--enforce-eager", "--dtype", "bfloat16"]  # vLLM supports no other dtype for this model.
    short_prompts = PROMPTS[:-1]  # The CPU build fails on a seeded request with a chunked prefill.
    with open_vllm(tmp_path, model_path, lora_rank, arguments=arguments) as setup:
        run_startup_check(setup)
        batches = []
        for version in (1, 2):
            setup.sampler.update_weights(version)
            batches.append(build_training_samples(short_prompts, sample_completions(setup.sampler, short_prompts)))
            assert setup.learner.train_step(batches[-1]).sampler_kl < 0.01
        assert setup.learner.train_step(batches[0]).sampler_kl > 0.1


def wait_for_port(port, timeout_seconds=300):
    for _ in range(timeout_seconds):
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(1)


@pytest.fixture(scope="module")
def replica_urls(model_path):
    """The URLs of two servers that are started outside the run, as a user would start them."""
    with contextlib.ExitStack() as stack:
        ports = []
        for _ in range(2):
            with socket.create_server(("127.0.0.1", 0)) as listener:
                ports.append(listener.getsockname()[1])
            arguments = ["--host", "127.0.0.1", "--port", str(ports[-1]), "--enforce-eager", "--dtype", "float32"]
            arguments += ["--enable-lora", "--max-model-len", "512", "--logprobs-mode", "processed_logprobs"]
            process = subprocess.Popen(
                [VLLM_PYTHON, "-m", SERVER_MODULE, "--model", model_path, *arguments],
                env=os.environ | SERVER_ENVIRONMENT,
                stdout=subprocess.DEVNULL,
                start_new_session=True,
            )
            stack.callback(process.wait)
            stack.callback(os.killpg, process.pid, signal.SIGKILL)
        for port in ports:
            wait_for_port(port)
        yield [f"http://127.0.0.1:{port}" for port in ports]


def count_served_requests(url):
    lines = urlopen(f"{url}/metrics").read().decode().splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith("vllm:request_success_total"))


def test_requests_of_one_tree_are_routed_to_one_replica(model_path, replica_urls, tmp_path):
    requests = [
        SamplingRequest(PROMPTS[0], [], seed=0, max_tokens=8, temperature=1.0, tree_index=tree_index)
        for tree_index in (0, 0, 0, 1)
    ]
    with open_vllm(tmp_path, model_path, 4, urls=replica_urls) as setup:
        initial_counts = {url: count_served_requests(url) for url in replica_urls}
        completions = asyncio.run(setup.sampler.sample_completions(requests))
        assert_trainer_logprobs(setup, [PROMPTS[0]] * 4, completions)
        assert [count_served_requests(url) - initial_counts[url] for url in replica_urls] == [3, 1]


def test_no_adapter_remains_on_external_replicas(model_path, replica_urls, tmp_path):
    def count_models():
        return [len(json.load(urlopen(f"{url}/v1/models"))["data"]) for url in replica_urls]

    with open_vllm(tmp_path, model_path, 4, urls=replica_urls):
        assert count_models() == [2, 2]
    assert count_models() == [1, 1]
    assert not list(tmp_path.iterdir())


def test_startup_check_rejects_a_partially_applied_adapter(model_path, replica_urls, tmp_path, monkeypatch):
    original_export = Learner.export_for_vllm

    def export_with_renamed_layer(learner, directory):
        original_export(learner, directory)
        path = directory / "adapter_model.safetensors"
        save_file({name.replace("layers.1.", "blocks.1."): weight for name, weight in load_file(path).items()}, path)

    monkeypatch.setattr(Learner, "export_for_vllm", export_with_renamed_layer)
    with (
        open_vllm(tmp_path, model_path, 4, urls=replica_urls) as setup,
        pytest.raises(UsageError, match="whole LoRA adapter"),
    ):
        run_startup_check(setup)


def test_startup_check_rejects_a_replica_of_another_model(replica_urls, tmp_path):
    other_path = save_model(tmp_path / "other", MODEL_SHAPES["qwen3"] | MIN_KERNEL_SHAPE | {"initializer_range": 0.2})
    with (
        open_vllm(tmp_path, other_path, 4, urls=replica_urls) as setup,
        pytest.raises(UsageError, match="the same model"),
    ):
        run_startup_check(setup)


def assert_run_trained(run_dir, max_staleness):
    rows = read_metric_rows(run_dir)[1:]
    assert len(rows) == 8
    assert sum(row["update/grad_norm"] > 0 for row in rows) >= 2
    assert all(row["train/known"] == row["train/trees"] for row in rows)
    assert (max(row["train/staleness"] for row in rows) > 0) == (max_staleness > 0)
    assert all(row["train/staleness"] <= max_staleness for row in rows)
    assert all(row["update/sampler_kl"] < 0.01 for row in rows if not row["train/staleness"])


@pytest.mark.parametrize(("lora_rank", "staleness"), [(0, 0), (8, 2)])
def test_run_trains_with_a_server_that_it_starts(tmp_path, lora_rank, staleness):
    overrides = (f"model.lora_rank={lora_rank}", f"rollout.staleness={staleness}")
    locks.run_training(tmp_path, *VLLM_OVERRIDES, *SMALL_RUN_OVERRIDES, *overrides)
    assert_run_trained(tmp_path, staleness)


def test_fsdp_run_sends_unsharded_weight_updates_during_rollouts(tmp_path):
    overrides = (*VLLM_OVERRIDES, *SMALL_RUN_OVERRIDES, "update.parallel=fsdp", "rollout.staleness=2")
    run_torchrun("-m", "orchestrator", "train", *locks.build_overrides(tmp_path, *overrides))
    assert_run_trained(tmp_path, 2)


def test_killed_run_leaves_no_server_process(tmp_path):
    overrides = locks.build_overrides(tmp_path, *VLLM_OVERRIDES, *SMALL_RUN_OVERRIDES)
    command = [sys.executable, "-m", "orchestrator", "train", *overrides, "warm_start.steps=2"]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as run:
        next(line for line in run.stdout if "vLLM agrees" in line)
        descendants = psutil.Process(run.pid).children(recursive=True)
        run.kill()
    assert len(descendants) >= 4
    assert_processes_exit(descendants)
