"""Builds real components in small sizes for the tests. The only fake is a scripted policy."""

import asyncio
import functools
import json
import os
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from typer.testing import CliRunner

from orchestrator.agent.cells import cell
from orchestrator.agent.chat import ChatRenderer
from orchestrator.agent.prompts import build_default_prompts
from orchestrator.cli.app import app
from orchestrator.config import Limits, RolloutConfig, SamplerConfig
from orchestrator.inference.generate_sampler import GenerateSampler
from orchestrator.inference.local_sampler import LocalSampler
from orchestrator.inference.sampler import SamplingRequest
from orchestrator.inference.scripted_sampler import ScriptedSampler
from orchestrator.models.from_scratch import build_random_model, train_tokenizer
from orchestrator.models.policy import build_policy
from orchestrator.rollout.tree import Agent, RolloutRequest
from orchestrator.tasks.family_calls import maybe_await
from orchestrator.tasks.pool import TaskPool
from orchestrator.tasks.protocol import Episode
from orchestrator.types import Arm, Group, Node, Step, StopReason, Task, Tree

ROOT = Path(__file__).parents[1]
FIXTURES = ROOT / "tests" / "fixtures"
R2ORCH_EXECUTABLE = Path(sys.executable).with_name("r2orch")
TORCHRUN_COMMAND = (
    sys.executable,
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--local-addr=127.0.0.1",
    "--nproc-per-node=2",
)
QUICK_RUN_OVERRIDES = (
    "warm_start.trees=4",
    "warm_start.steps=2",
    "rollout.groups=2",
    "rollout.trees=2",
    "rollout.refills=0",
    "limits.steps=3",
    "limits.reply_tokens=96",
    "cycles=1",
)
"""Overrides with which a run from scratch takes a second or two."""

_SMALL_SHAPE = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.2,  # This is large enough for the context to affect the logits.
}
MODEL_SHAPES = {
    "qwen3": {"model_type": "qwen3", **_SMALL_SHAPE},
    "llama": {"model_type": "llama", **_SMALL_SHAPE},
    "gpt2": {"model_type": "gpt2", "n_embd": 32, "n_layer": 2, "n_head": 4, "initializer_range": 0.2},
    "sliding": {"model_type": "mistral", **_SMALL_SHAPE, "sliding_window": 6},
    "softcap": {"model_type": "gemma2", **_SMALL_SHAPE, "attn_implementation": "eager"},
    "recurrent": {
        "model_type": "qwen3_5_text",
        **_SMALL_SHAPE,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
    },
}


def get_shared_data_path(name):
    """Return the path of a public data file outside this repository, or skip the test if it is missing."""
    path = Path(os.environ.get("R2ORCH_DATA", ROOT.parent / "shared" / "data")) / name
    if not path.exists():
        pytest.skip(f"{name} is not under R2ORCH_DATA")
    return str(path)


@functools.cache
def get_test_tokenizer():
    return train_tokenizer([cell("finish(value)"), "hello world"])


@functools.cache
def get_test_renderer():
    return ChatRenderer(get_test_tokenizer())


def make_reference_model(shape="qwen3"):
    return build_random_model(MODEL_SHAPES[shape], get_test_tokenizer(), seed=0).eval()


def make_test_policy(shape="qwen3", lora_rank=0, temperature=1.0):
    """Return a policy with the weights of `make_reference_model(shape)`."""
    return build_policy(make_reference_model(shape), get_test_tokenizer(), lora_rank, 0, temperature)


def make_test_sampler(policy, **settings):
    sampler_class = LocalSampler if policy.uses_tree_attention else GenerateSampler
    return sampler_class(policy, get_test_renderer(), SamplerConfig(**settings))


def sample_completions(sampler, prompts, temperature=1.0, max_tokens=8, seeds=None):
    seeds = seeds or range(len(prompts))
    requests = [
        SamplingRequest(prompt, [], seed, max_tokens, temperature) for prompt, seed in zip(prompts, seeds, strict=True)
    ]
    return asyncio.run(sampler.sample_completions(requests))


def compute_reference_logprobs(model, tokens, targets, temperature=1.0):
    """Return the log-probabilities at the indices `targets`, from one sequence, default attention and all logits."""
    tokens = torch.as_tensor(tokens)
    targets = torch.as_tensor(targets)
    logits = model(input_ids=tokens[None], use_cache=False).logits[0] / temperature
    return logits.log_softmax(-1)[targets - 1, tokens[targets]]


class ScriptedFamily(Episode):
    """A family whose goal is the policy's script: cells, separated by "---". Any truthy answer scores 1."""

    tool_guide = guide_key = ""

    def __init__(self, goal="", notes=None):
        self.goal = goal
        self.notes = [] if notes is None else notes
        self.tools = {"note": self.add_note, "broken": self.raise_connection_error}

    def raise_connection_error(self):
        raise ConnectionResetError("the database is gone")

    def add_note(self, value):
        self.notes.append(value)
        return list(self.notes)

    def start(self, task):
        return ScriptedFamily(task.goal)

    def delegate(self, goal, context):
        return ScriptedFamily(goal, self.notes)

    def score(self, value):
        return float(bool(value))

    @staticmethod
    def script(messages, rng):
        cells = messages[0].partition("\nThe variable `context`")[0].split("\n---\n")
        step_index = len(messages) // 2
        return cell(cells[step_index] if step_index < len(cells) else "finish(True)")


def make_agent(sandbox, family=None, sampler=None, concurrency=256, **limits):
    family = family or ScriptedFamily()
    config = RolloutConfig(concurrency=concurrency, instructions="")
    return Agent(
        families=defaultdict(lambda: family),
        chat=get_test_renderer(),
        sampler=sampler or ScriptedSampler(family.script, get_test_renderer()),
        sandbox=sandbox,
        limits=Limits(**{"reply_tokens": 4000, "context_tokens": 100_000, "tree_tokens": 10**7, **limits}),
        config=config,
        prompts=build_default_prompts(config),
    )


def make_rollout_request(*cells, seed=0, **options):
    return RolloutRequest(Task("task", "playground", "all", "\n---\n".join(cells)), seed, **options)


def run_cells(sandbox, *cells, **options):
    """Return the tree of a root that runs `cells`, one in each step."""
    return make_agent(sandbox, **options).roll_out([make_rollout_request(*cells)])[0]


def get_root_outputs(tree):
    return [step.output for step in tree.nodes[0].steps]


def make_node(success, path=(), skills=(), raised=(False,), reply=""):
    """Return a node with one step for each flag in `raised`.

    The prompt has six tokens, of which two are skills if there are any. A step has one token of reasoning, two of its
    cell, and one of output.
    """
    steps = tuple(
        Step(
            start=6 + 4 * index,
            cell_start=7 + 4 * index,
            logprobs=(-1.0,) * 3,
            weight_version=0,
            reply=reply,
            output="",
            raised=step_raised,
            truncated=False,
        )
        for index, step_raised in enumerate(raised)
    )
    return Node(
        path=path,
        goal="goal",
        tokens=tuple(range(10, 10 + steps[-1].end)),
        steps=steps,
        skills=skills,
        skill_span=(2, 4) if skills else (2, 2),
        stop_reason=StopReason.FINISHED,
        success=success,
    )


def make_tree(*nodes, arm=Arm.SHOWN, retrieved_skills=(), outage=None, hidden_skills=()):
    """Return a tree of `nodes`. A number in place of a node is the success of a root."""
    nodes = tuple(node if isinstance(node, Node) else make_node(node) for node in nodes)
    arm = Arm.HIDDEN if hidden_skills else arm
    return Tree(arm, nodes, frozenset(retrieved_skills), outage, frozenset(hidden_skills))


def make_group(*trees, candidate=None, launch_cycle=0):
    return Group(Task("task", "playground", "all", "goal"), candidate, trees, launch_cycle)


def make_task_pool(*task_lists, weights=None):
    families = [SimpleNamespace(name=tasks[0].family, train=tasks, heldout=[]) for tasks in task_lists]
    return TaskPool(families, weights)


def score_value(family, task, value):
    async def compute_score():
        return await maybe_await(family.start(task).score(value))

    return asyncio.run(compute_score())


def write_jsonl_rows(path, *rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def read_metric_rows(run_dir):
    return [json.loads(line) for line in (run_dir / "metrics.jsonl").read_text().splitlines()]


def wait_until(condition, timeout_seconds=300):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline, f"the condition was not met within {timeout_seconds} seconds"
        time.sleep(0.05)


def run_cli(*arguments):
    """Run `r2orch` in this process, which has already imported torch, and return its standard output."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def run_subprocess(*arguments, cwd=ROOT, check=True):
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    process = subprocess.run(list(map(str, arguments)), cwd=cwd, env=environment, capture_output=True, text=True)
    if check:
        assert process.returncode == 0, process.stdout + process.stderr
    return process


def run_cli_subprocess(*arguments, **options):
    """Run the installed `r2orch` command in a subprocess."""
    return run_subprocess(R2ORCH_EXECUTABLE, *arguments, **options)


def run_torchrun(*arguments, **options):
    """Run `arguments` under torchrun, with two ranks on the CPU."""
    return run_subprocess(*TORCHRUN_COMMAND, *arguments, **options)
