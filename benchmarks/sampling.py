"""Times the same rollouts, including the sandbox, with the local sampler, with batched `generate()` and with vLLM."""

import contextlib
import os
import shutil
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks import BenchmarkResult, TableRow
from benchmarks.presets import CPU_VLLM_ENVIRONMENT, CPU_VLLM_PYTHON
from benchmarks.timing import measure_call
from benchmarks.workload import RAO_PROMPT_TOKENS, FixedLengthRenderer, Workload, open_workload
from orchestrator.builders.sampler import open_sampler, select_sampling_mode
from orchestrator.config import Config, Limits, SamplerConfig
from orchestrator.inference.sampler import Sampler
from orchestrator.trainer.learner import Learner
from orchestrator.trainer.world import World


@contextlib.contextmanager
def _open_vllm_sampler(workload: Workload, python: str) -> Iterator[Sampler]:
    config = Config(sampler=SamplerConfig("vllm", python=python))
    if workload.device.type == "cpu":  # These are the settings with which the tests run the CPU build.
        os.environ.update(CPU_VLLM_ENVIRONMENT)
        config.sampler.arguments = ["--enforce-eager"]
    with tempfile.TemporaryDirectory() as directory:
        workload.create_model().save_pretrained(directory)
        workload.tokenizer.save_pretrained(directory)
        learner = Learner(directory, None, config, World())
        renderer = FixedLengthRenderer(workload.tokenizer)
        sampling_mode = select_sampling_mode(config)
        with open_sampler(config, sampling_mode, learner, renderer, Limits.context_tokens, Path(directory)) as sampler:
            sampler.update_weights(0)
            yield sampler


def _measure_sampler(workload: Workload, name: str, sampler: Sampler, prompt_tokens: int | None) -> TableRow:
    measurement = measure_call(partial(workload.generate_trees, prompt_tokens, sampler))
    nodes = [node for tree in measurement.result for node in tree.nodes]
    steps = [step for node in nodes for step in node.steps]
    return {
        "system prompt": prompt_tokens or "unpadded",
        "sampler": name,
        "seconds": measurement.seconds,
        "prompt tokens": sum(step.start for step in steps),
        "forwarded": getattr(sampler, "prefill_token_count", "-"),
        "sampled": sum(len(step.logprobs) for step in steps),
        "peak MiB": "-" if name == "vLLM" else measurement.peak_mib,
    }


def _measure_local_sampler(workload: Workload, prompt_tokens: int | None, uses_tree_attention: bool) -> TableRow:
    sampler = workload.create_local_sampler(workload.create_policy(uses_tree_attention))
    return _measure_sampler(workload, "r2orch" if uses_tree_attention else "generate()", sampler, prompt_tokens)


def run_benchmark(options: Namespace) -> BenchmarkResult:
    with open_workload(options) as workload:
        local_padded = _measure_local_sampler(workload, RAO_PROMPT_TOKENS, uses_tree_attention=True)
        local_unpadded = _measure_local_sampler(workload, None, uses_tree_attention=True)
        generate_padded = _measure_local_sampler(workload, RAO_PROMPT_TOKENS, uses_tree_attention=False)
        generate_unpadded = _measure_local_sampler(workload, None, uses_tree_attention=False)
        padded_rows = [local_padded, generate_padded]
        summary = {
            "ratio": generate_padded["seconds"] / local_padded["seconds"],
            "ratio_own_prompt": generate_unpadded["seconds"] / local_unpadded["seconds"],
        }
        vllm_python = options.vllm
        if not vllm_python and workload.device.type == "cpu":
            vllm_python = shutil.which(CPU_VLLM_PYTHON)
        if vllm_python:
            with _open_vllm_sampler(workload, vllm_python) as sampler:
                vllm_row = _measure_sampler(workload, "vLLM", sampler, RAO_PROMPT_TOKENS)
            padded_rows.append(vllm_row)
            summary["ratio_vllm"] = vllm_row["seconds"] / local_padded["seconds"]
    return [*padded_rows, local_unpadded, generate_unpadded], summary | workload.metadata
