"""Times the admin commands and the library's part of a cycle, with 10,000 skills and 1,000,000 rows of evidence."""

import contextlib
import itertools
import random
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from pathlib import Path
from statistics import median

from benchmarks import BenchmarkResult
from orchestrator.config import Config
from orchestrator.curriculum.planner import Planner
from orchestrator.overrides.composition import compose_config
from orchestrator.tasks.pool import load_task_pool
from proposer.bayes import BayesProposer
from skills import database
from skills.cards import Card, Decision, Reason, State
from skills.evidence import Contrast
from skills.extraction import Failure, extract_skills
from skills.library import Commit, Library
from skills.lifecycle import SkillLifecycle
from skills.retrieval import SkillSnapshot
from skills.settings import SkillsConfig
from tests.postgres import find_postgres_bin_directory, run_postgres_server

_SKILL_COUNT = 10_000
_CONTRASTS_PER_SKILL = 100
_ACTIVE_SKILL_COUNT = 190
"""This is just below the default of `skills.max_in_use`."""
_SKILLS_PER_TRANSACTION = 250
_COMMAND_REPEATS = 5
_TIMED_CYCLES = range(100, 109)
_TIME_LIMITS = {"--help": 0.7, "list, 10 skills": 0.7, "list": 1.5, "show": 1.5, "search": 1.5, "cycle": 0.1}
_VOCABULARY = [f"word{index}" for index in range(2000)]


def _generate_card(index: int, rng: random.Random) -> Card:
    condition = " ".join(rng.choices(_VOCABULARY, k=10))
    action = " ".join(rng.choices(_VOCABULARY, k=25))
    colour = rng.choice(["red", "blue", "green"])
    return Card(
        name=f"skill-{index}",
        when=f"{colour} safe {condition}",
        do=action,
        pitfall="",
        family="safes",
        sources=("a:1",),
    )


def _generate_contrast(skill_name: str, cycle: int, rng: random.Random) -> Contrast:
    other_skill_name = f"skill-{_SKILL_COUNT - 1 - rng.randrange(_ACTIVE_SKILL_COUNT)}"
    return Contrast(
        skill_name=skill_name,
        launch_cycle=cycle,
        task_id="task",
        shown_success=rng.randint(2, 4) / 4,
        hidden_success=rng.randint(0, 3) / 4,
        shown_tree_count=4,
        hidden_tree_count=4,
        other_skill_names=frozenset({other_skill_name}),
    )


def _populate_library(url: str, skill_count: int) -> Library:
    """Create skills that were on trial and then active. All but the last `_ACTIVE_SKILL_COUNT` are withdrawn."""
    library = Library(database.open_engine(url), "run")
    database.upgrade_schema(library.engine)
    library.resume_run("run", {"margin": 0.1})
    rng = random.Random(0)
    index_batches = itertools.batched(range(skill_count), _SKILLS_PER_TRANSACTION, strict=False)
    for cycle, indexes in enumerate(index_batches, 1):
        cards = [_generate_card(index, rng) for index in indexes]
        decisions = [Decision(card, State.TRIAL, Reason.DISTILLED, cycle) for card in cards]
        decisions += [Decision(card, State.ACTIVE, Reason.HELPS, cycle) for card in cards]
        decisions += [
            Decision(card, State.WITHDRAWN, Reason.ABSORBED, cycle)
            for index, card in zip(indexes, cards, strict=True)
            if index < skill_count - _ACTIVE_SKILL_COUNT
        ]
        evidence = [(card, _generate_contrast(card.name, cycle + 1, rng)) for card in cards * _CONTRASTS_PER_SKILL]
        library.record_cycle(cycle, decisions, evidence, Commit(cycle, "none"))
    return library


def _time_command(*arguments: str) -> float:
    """Return the median seconds of `r2orch` with `arguments`, as a separate process."""
    seconds = []
    for _ in range(_COMMAND_REPEATS):
        start_time = time.perf_counter()
        subprocess.run([Path(sys.executable).with_name("r2orch"), *arguments], check=True, stdout=subprocess.DEVNULL)
        seconds.append(time.perf_counter() - start_time)
    return median(seconds)


def _time_cycle(library: Library, config: Config) -> float:
    """Return the median seconds of the library's work in a cycle.

    That is admin requests, planning 16 groups with their retrieval, adding their evidence, one new card and the commit.
    """
    rng = random.Random(1)
    decisions = library.load_decisions()
    stored_contrasts = library.load_contrasts(list({decision.card for decision in decisions}))
    lifecycle = SkillLifecycle(SkillsConfig(max_on_trial=99), decisions, stored_contrasts)
    pool = load_task_pool(config.tasks, 0)
    proposer = BayesProposer(pool, config.proposer)
    planner = Planner(pool, proposer, lifecycle, config, lambda cards: SkillSnapshot(cards, max_cards=3))

    def write_cards(failures: object) -> list[Card]:
        return [_generate_card(rng.randrange(10**5, 10**9), rng)]

    seconds = []
    for cycle in _TIMED_CYCLES:
        start_time = time.perf_counter()
        recorded_count = len(lifecycle.decisions)
        library.apply_requests(cycle)
        lifecycle.compute_benefits()
        specs = planner.plan_groups(cycle, 0, 16)
        for spec in specs:
            spec.requests[0].snapshot.retrieve_cards(spec.task.goal, "safes", "all")
        contrasts = [_generate_contrast(spec.candidate, cycle, rng) for spec in specs if spec.candidate]
        lifecycle.add_evidence(cycle, contrasts)
        extract_skills([Failure("t", "safes", "all", "goal", ())], {}, write_cards, lifecycle, cycle)
        evidence = [(lifecycle.get_tested_card(contrast), contrast) for contrast in contrasts]
        library.record_cycle(cycle, lifecycle.decisions[recorded_count:], evidence, Commit(cycle, ""))
        seconds.append(time.perf_counter() - start_time)
    return median(seconds)


def _time_operations(small_url: str, large_url: str) -> dict[str, float]:
    _populate_library(small_url, skill_count=10)
    library = _populate_library(large_url, _SKILL_COUNT)
    if library.engine.dialect.name == "postgresql":
        with database.begin_transaction(library.engine, write=True) as connection:
            connection.exec_driver_sql("ANALYZE")  # Autovacuum would do this on a long-running server.
    return {
        "--help": _time_command("--help"),
        "list, 10 skills": _time_command("skills", "list", "--db", small_url),
        "list": _time_command("skills", "list", "--db", large_url),
        "show": _time_command("skills", "show", f"skill-{_SKILL_COUNT - 1}", "--db", large_url),
        "search": _time_command("skills", "search", "red safe word7", "--db", large_url),
        "cycle": _time_cycle(library, compose_config(["tasks=safes"])),
    }


def run_benchmark(options: Namespace) -> BenchmarkResult:
    with contextlib.ExitStack() as stack:
        directory = stack.enter_context(tempfile.TemporaryDirectory())
        urls_by_backend = {"SQLite": [f"sqlite:///{directory}/{name}.sqlite" for name in ("small", "large")]}
        if find_postgres_bin_directory():
            server = stack.enter_context(run_postgres_server())
            urls_by_backend["PostgreSQL"] = [server.create_database(name) for name in ("small", "large")]
        seconds_by_backend = {backend: _time_operations(*urls) for backend, urls in urls_by_backend.items()}
    rows = []
    limit_ratios = []
    for backend, seconds in seconds_by_backend.items():
        rows.append({"seconds": backend} | {operation: f"{value:.3f}" for operation, value in seconds.items()})
        limit_ratios += [limit / seconds[operation] for operation, limit in _TIME_LIMITS.items()]
    rows.append({"seconds": "limit", **_TIME_LIMITS})
    return rows, {"ratio": min(limit_ratios), "ratio_is": "the tightest limit over its time"}
