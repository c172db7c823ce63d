"""Trains teams of tiny models, each of which has only part of the facts, and compares their message modes."""

import tempfile
from argparse import Namespace
from functools import partial
from pathlib import Path

from benchmarks import BenchmarkResult
from benchmarks.processes import map_in_processes
from orchestrator.latent.team import MessageMode
from tests.latent.boxes import HELDOUT_TASK_COUNT, MEMBER_SHAPES, PATTERNS, pretrain_member, train_and_score_team

_TEAMS = [("sequential", 1), ("sequential", 2), *((pattern, 3) for pattern in PATTERNS)]
"""The pattern and the number of rounds of each team."""


def run_benchmark(options: Namespace) -> BenchmarkResult:
    patterns, round_counts = zip(*_TEAMS, strict=True)
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        map_in_processes(partial(pretrain_member, directory=directory), range(len(MEMBER_SHAPES)))
        rows = map_in_processes(partial(train_and_score_team, directory=directory), patterns, round_counts)
    min_error_rate = 1 / HELDOUT_TASK_COUNT
    error_ratios = [(1 - row[MessageMode.ALONE]) / max(1 - row[MessageMode.LATENT], min_error_rate) for row in rows]
    return rows, {
        "ratio": min(error_ratios),
        "ratio_is": "errors alone over errors as a team",
        "least_gain": min(row[MessageMode.LATENT] - row[MessageMode.ALONE] for row in rows),
        "most_gain_shuffled": max(row[MessageMode.SHUFFLED] - row[MessageMode.ALONE] for row in rows),
    }
