"""Measures the overhead of the agent runtime under a scripted policy, against platoon.

platoon is the RAO authors' runtime, which has no sandbox. The time of a step or a node is what it adds to an episode
that finishes immediately, so neither runtime is charged for its setup.
"""

import contextlib
import json
import random
import resource
import subprocess
import time
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median

import psutil

from benchmarks import BenchmarkResult
from orchestrator.agent.cells import cell
from orchestrator.agent.chat import ChatRenderer
from orchestrator.config import Limits, RolloutConfig, TasksConfig
from orchestrator.inference.scripted_sampler import ScriptedSampler
from orchestrator.models.from_scratch import train_tokenizer
from orchestrator.rollout.tree import Agent, RolloutRequest
from orchestrator.sandbox.process import ProcessSandbox
from orchestrator.storage.prompts import read_format_1_prompts
from orchestrator.tasks.textcraft import TextCraft
from orchestrator.types import Script, Tree

_ROUND_COUNT = 6
"""The first round is a warm-up."""
_CHILD_COUNT = 20
_MAX_OPEN_FILES = 1024
_MEMORY_SAMPLE_NODE_COUNT = 300
_PLATOON_ITEM = "t8_i1"
_LIMITS = Limits(steps=1000, context_tokens=10**6, tree_nodes=2000, tree_tokens=10**7, max_depth=12)
# These cells differ, because platoon stops an agent that repeats itself.
_INVENTORY_CELLS = [cell(f"print({index}, view_inventory())") for index in range(199)]
_FINISH_CELL = cell("finish('done')")


@dataclass(frozen=True)
class _Episode:
    name: str
    replies: list[str]

    @property
    def extra_reply_count(self) -> int:
        """The number of steps or nodes beyond the first."""
        return len(self.replies) - 1


def _build_episodes(item: str) -> list[_Episode]:
    """Return the episodes of one round, starting with the baseline. Each child is asked to craft `item`."""
    launch_cell = cell(f"for _ in range({_CHILD_COUNT}):\n    await launch_subagent({{'{item}': 1}})\nfinish('done')")
    return [
        _Episode("baseline", [_FINISH_CELL]),
        _Episode("step of a 25-step node", [*_INVENTORY_CELLS[:24], _FINISH_CELL]),
        _Episode("step of a 200-step node", [*_INVENTORY_CELLS, _FINISH_CELL]),
        _Episode("node", [launch_cell] + [_FINISH_CELL] * _CHILD_COUNT),
    ]


def _compute_marginal_milliseconds(episodes: Sequence[_Episode], seconds: Sequence[float]) -> dict[str, float]:
    """Return the time per extra step or node of each episode. `seconds` has the times of all rounds, in order."""
    timed_seconds = seconds[len(episodes) :]
    baseline_seconds, *medians = (median(timed_seconds[index :: len(episodes)]) for index in range(len(episodes)))
    return {
        episode.name: 1000 * (median_seconds - baseline_seconds) / episode.extra_reply_count
        for episode, median_seconds in zip(episodes[1:], medians, strict=True)
    }


def _measure_platoon(python: str) -> dict[str, float]:
    episodes = _build_episodes(_PLATOON_ITEM)
    process = subprocess.run(
        [python, "-P", str(Path(__file__).with_name("platoon_runner.py"))],
        input=json.dumps([episode.replies for episode in episodes] * _ROUND_COUNT),
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    return _compute_marginal_milliseconds(episodes, json.loads(process.stdout.splitlines()[-1]))


class _ScriptedRuntime:
    """Generates trees for one TextCraft task with r2orch's runtime."""

    def __init__(self, tasks_path: str | None, sandbox: ProcessSandbox) -> None:
        self._sandbox = sandbox
        self._family = TextCraft(TasksConfig(path=tasks_path, heldout=0, generated=1), 0)
        self._task = self._family.train[0]
        self._item = next(iter(self._task.data.recipes))
        self._renderer = ChatRenderer(train_tokenizer([]))
        self._prompts = read_format_1_prompts()  # The workload must not depend on the default prompts.

    def measure_episodes(self) -> dict[str, float]:
        episodes = _build_episodes(self._item)
        return _compute_marginal_milliseconds(episodes, list(map(self._time_episode, episodes * _ROUND_COUNT)))

    def measure_wide_tree(self) -> tuple[float, int]:
        """Launch three children per node up to the node limit. Return the MiB per live node, and the node count."""
        launches = f"*(launch_subagent({{'{self._item}': 1}}) for _ in range(3)), return_exceptions=True"
        launch_cell = cell(f"await asyncio.gather({launches})\nfinish('done')")
        launching_node_count = 0
        process_sizes_mib: list[float] = []

        def generate_reply(messages: Sequence[str], rng: random.Random) -> str:
            nonlocal launching_node_count
            if len(messages) == 1:
                return _INVENTORY_CELLS[0]
            launching_node_count += 1
            if launching_node_count == _MEMORY_SAMPLE_NODE_COUNT:
                process_sizes_mib.extend(self._read_process_sizes_mib())
            return launch_cell

        tree = self._generate_tree(generate_reply)
        return fmean(process_sizes_mib), len(tree.nodes)

    def _time_episode(self, episode: _Episode) -> float:
        replies = iter(episode.replies)
        start_time = time.perf_counter()
        self._generate_tree(lambda messages, rng: next(replies))
        return time.perf_counter() - start_time

    def _generate_tree(self, script: Script) -> Tree:
        families = {self._task.family: self._family}
        sampler = ScriptedSampler(script, self._renderer)
        agent = Agent(families, self._renderer, sampler, self._sandbox, _LIMITS, RolloutConfig(), prompts=self._prompts)
        (tree,) = agent.roll_out([RolloutRequest(self._task, seed=0)])
        assert not tree.outage
        assert not any(step.raised for node in tree.nodes for step in node.steps)
        return tree

    def _read_process_sizes_mib(self) -> list[float]:
        """Return the proportional set size of each live REPL process."""
        sizes = []
        for process in psutil.Process(self._sandbox.zygote_process.pid).children():
            with contextlib.suppress(psutil.Error):
                sizes.append(process.memory_full_info().pss / 2**20)
        return sizes


def run_benchmark(options: Namespace) -> BenchmarkResult:
    if not Path(options.platoon).exists():
        raise SystemExit(f"--platoon {options.platoon} does not exist: run `make platoon` first")
    platoon_milliseconds = _measure_platoon(options.platoon)

    resource.setrlimit(resource.RLIMIT_NOFILE, (_MAX_OPEN_FILES, _MAX_OPEN_FILES))
    with contextlib.closing(ProcessSandbox(_LIMITS, landlock=True)) as sandbox:
        runtime = _ScriptedRuntime(options.tasks, sandbox)
        r2orch_milliseconds = runtime.measure_episodes()
        mib_per_node, node_count = runtime.measure_wide_tree()

    rows = [
        {
            "ms per": name,
            "r2orch": milliseconds,
            "platoon": platoon_milliseconds[name],
            "ratio": platoon_milliseconds[name] / milliseconds,
        }
        for name, milliseconds in r2orch_milliseconds.items()
    ]
    short_step_row, _, node_row = rows
    return rows, {
        "ratio": short_step_row["ratio"],
        "ratio_node": node_row["ratio"],
        "mib_a_live_node": mib_per_node,
        "nodes_under_1024_descriptors": node_count,
    }
