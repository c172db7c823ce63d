"""Variants of the example family `Locks`, and the settings of a small training run on it."""

from examples.locks import COLOURS, Lock, Locks
from orchestrator.launcher.job import run_job
from orchestrator.overrides.composition import compose_config

__all__ = ["COLOURS", "BrokenLocks", "EasyLocks", "Locks", "build_overrides", "run_training"]


class EasyLocks(Locks):
    """There are only four keys, so the policy gradient finds them without skills."""

    alphabets = ("ab", "AB")


class _DisconnectedLock(Lock):
    def score(self, value):
        raise ConnectionResetError("the scoring service is gone")


class BrokenLocks(Locks):
    """Scoring any of its episodes causes an outage."""

    def start(self, task):
        return _DisconnectedLock(task)


def build_overrides(run_dir, *extra_overrides):
    return [
        f"run_dir={run_dir}",
        "model=tiny",
        "tasks=demo",
        "tasks.family=examples.locks.Locks",
        "model.shape.num_hidden_layers=2",
        "warm_start.trees=1000",
        "warm_start.steps=400",
        "warm_start.batch=16",
        "rollout.groups=8",
        "rollout.trees=4",
        "limits.steps=2",
        "update.lr=7e-4",
        "wandb.mode=disabled",
        *extra_overrides,
    ]


def run_training(run_dir, *extra_overrides):
    return run_job(compose_config(build_overrides(run_dir, *extra_overrides)))
