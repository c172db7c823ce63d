"""`probe=true`: runs one cycle in a temporary directory, and projects the duration of the full run from it."""

import math
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import TYPE_CHECKING

from orchestrator.algorithms.batch import build_batch, build_on_policy_sample, has_learning_signal
from orchestrator.config import Config, LibraryConfig, WandbConfig
from orchestrator.loop import collect_groups
from orchestrator.reporting.metrics import CycleResult, MetricsRow, PhaseTimer
from orchestrator.reporting.terminal import Terminal
from orchestrator.run.setup import open_run
from orchestrator.run.state import Run
from orchestrator.storage.run_directory import count_rollouts
from orchestrator.trainer.samples import TrainingSample
from orchestrator.types import Group

if TYPE_CHECKING:
    from orchestrator.trainer.trainer import UpdateMetrics

_PLACEHOLDER_LOSS_WEIGHT = 1e-6
_SECONDS_PER_HOUR = 3600


@dataclass(frozen=True)
class _Measurement:
    metrics_row: MetricsRow
    group_count: int
    signal_share: float
    """The fraction of the groups that had learning signal."""
    rollout_seconds: float
    update_seconds: float
    """The time of the optimizer steps and of the sampler's weight update."""


def run_probe(config: Config, terminal: Terminal) -> None:
    with tempfile.TemporaryDirectory(prefix="r2orch-probe-") as run_dir:
        probe_config = replace(
            config, run_dir=run_dir, cycles=1, library=LibraryConfig(), wandb=WandbConfig(mode="disabled")
        )
        with open_run(probe_config, terminal) as run:
            measurement = _measure_cycle(run)
    row = measurement.metrics_row
    cycle_count = config.cycles
    if config.rollouts:
        cycle_count = min(cycle_count, math.ceil(config.rollouts / count_rollouts(row)))
    hours = _project_seconds(run, measurement, cycle_count) / _SECONDS_PER_HOUR

    success = f"{row['train/success']:.2f}" if "train/success" in row else "unknown"
    memory_lines = []
    if "speed/peak_gib" in row:
        memory_lines.append(f"peak memory         {row['speed/peak_gib']:.1f} GiB, in the trainer's process")
    for line in (
        f"\nsuccess             {success} over {row['train/known']} known trees of {row['train/trees']}",
        f"groups with signal  {measurement.signal_share:.0%} of {measurement.group_count}",
        f"truncated replies   {row.get('train/truncated_share', 0):.0%}",
        *memory_lines,
        f"a cycle             {measurement.rollout_seconds:.1f} s of rollouts "
        f"and {measurement.update_seconds:.1f} s of update",
        f"projected           {hours:.2g} hours for {cycle_count} cycles and their evaluations",
    ):
        terminal.log_message(line)


def _measure_cycle(run: Run) -> _Measurement:
    config = run.config
    cycle = run.begin_cycle()
    timer = PhaseTimer()
    with timer("rollout"):
        groups = collect_groups(run, cycle, skill_benefits={})
        search = run.inner_loop.self_imitation.collect_successes(groups)
    signal_share = fmean(has_learning_signal(group, {}, config.update) for group in groups)
    update_metrics = _measure_update(run, groups, bool(signal_share), timer)
    return _Measurement(
        metrics_row=run.reporter.compute_metrics(
            CycleResult(cycle, groups, update_metrics, timer=timer, search=search)
        ),
        group_count=len(groups),
        signal_share=signal_share,
        rollout_seconds=timer.seconds["rollout"],
        update_seconds=timer.seconds.get("update", 0) + timer.seconds.get("publish", 0),
    )


def _measure_update(run: Run, groups: Sequence[Group], has_signal: bool, timer: PhaseTimer) -> UpdateMetrics | None:
    config = run.config
    learner = run.inner_loop.learner
    if not learner:
        return None
    from orchestrator.trainer.trainer import should_compile

    if has_signal:
        samples = build_batch(groups, {}, config.update)
    else:
        samples = _build_placeholder_samples(groups[: config.rollout.groups])

    update_metrics = run.inner_loop.train_and_update_weights(samples, timer)
    if should_compile(learner.policy, config.update):  # The first step's time was mostly compilation.
        second_timer = PhaseTimer()
        run.inner_loop.train_and_update_weights(samples, second_timer)
        timer.seconds.update(second_timer.seconds)
    return update_metrics


def _build_placeholder_samples(groups: Sequence[Group]) -> list[TrainingSample]:
    """Give every node a nonzero loss weight, so that the step takes the time and the memory of a real one."""
    trees = [tree for group in groups for tree in group.trees]
    nodes = [node for tree in trees for node in tree.nodes if node.steps]
    return [build_on_policy_sample(node, [_PLACEHOLDER_LOSS_WEIGHT] * len(node.steps)) for node in nodes]


def _project_seconds(run: Run, measurement: _Measurement, cycle_count: int) -> float:
    """Return the duration of `cycle_count` cycles and their held-out evaluations at the measured speed."""
    config = run.config
    if run.inner_loop.max_staleness and (config.sampler.urls or config.sampler.devices):  # The phases overlap.
        cycle_seconds = max(measurement.rollout_seconds, measurement.update_seconds)
    else:
        cycle_seconds = measurement.rollout_seconds + measurement.update_seconds
    evaluation_count = 1 + math.ceil(cycle_count / config.eval_every)
    tree_seconds = measurement.rollout_seconds / measurement.metrics_row["train/trees"]
    return cycle_count * cycle_seconds + evaluation_count * len(run.evaluator.tasks) * tree_seconds
