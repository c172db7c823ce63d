"""Times every command and the Python API as separate processes, on inputs of a typical size and of ten times that."""

import csv
import json
import os
import random
import shlex
import shutil
import string
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import BenchmarkResult, TableRow
from benchmarks.presets import LONG_RUN_OVERRIDES, SMALL_RUN_OVERRIDES, SMALL_WARM_START_OVERRIDES

_VOCABULARY_SIZE = 20_000
_POLL_SECONDS = 0.01
_SOLVER_SCRIPT = """
from orchestrator.api import Solver
with Solver("agent") as agent:
    for index in range({goal_count}):
        agent.solve(f"red safe {{index}}")
"""
_LOAD_MODEL_SCRIPT = """
from transformers import AutoModelForCausalLM, AutoTokenizer
AutoModelForCausalLM.from_pretrained({model_path!r}), AutoTokenizer.from_pretrained({model_path!r})
"""
_SKILLS_SUBCOMMANDS = (
    "list",
    "search ab",
    "show card-7",
    "history",
    "pin card-7",
    "edit card-7 --do Other",
    "export all.jsonl",
)

type _Case = tuple[str, str]
"""The name of a case, and its command line."""


def _write_rows(path: Path, rows: Sequence[dict[str, Any]]) -> None:
    """Write `rows` in the format that the suffix of `path` names."""
    match path.suffix:
        case ".csv":
            with path.open("w", newline="") as file:
                csv.writer(file).writerows([rows[0].keys(), *(row.values() for row in rows)])
        case ".parquet":
            pq.write_table(pa.Table.from_pylist(rows), path)
        case ".json":
            path.write_text(json.dumps(rows))
        case _:
            path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def _write_inputs(directory: Path, scale: int, seed: int) -> None:
    rng = random.Random(seed)
    vocabulary = ["".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 9))) for _ in range(_VOCABULARY_SIZE)]

    def generate_text(word_count: int) -> str:
        """Sample words with log-uniform ranks, which approximates Zipf's law."""
        return " ".join(vocabulary[int(_VOCABULARY_SIZE ** rng.random()) - 1] for _ in range(word_count))

    math_rows = [
        {"question": f"{generate_text(12)} {index}?", "answer": rng.randrange(1000)} for index in range(10_000 * scale)
    ]
    _write_rows(directory / "math.csv", math_rows)
    choice_rows = [
        {"question": generate_text(40), "choices": generate_text(4).split(), "answer": "B"}
        for _ in range(10_000 * scale)
    ]
    _write_rows(directory / "choice.parquet", choice_rows)
    qa_rows = [
        {"question": generate_text(12), "answer": generate_text(2), "passages": [generate_text(90) for _ in range(5)]}
        for _ in range(1000 * scale)
    ]
    _write_rows(directory / "qa.jsonl", qa_rows)
    documents = [{"title": generate_text(3), "text": generate_text(100)} for _ in range(10_000 * scale)]
    _write_rows(directory / "corpus.jsonl", documents)
    code_rows = [
        {"question": f"Add {index}.", "answer": f"def f(x): return x + {index}", "tests": f"assert f(1) == {index + 1}"}
        for index in range(100 * scale)
    ]
    _write_rows(directory / "code.jsonl", code_rows)
    cards = [
        {"name": f"card-{index}", "when": generate_text(12), "do": generate_text(40)} for index in range(200 * scale)
    ]
    _write_rows(directory / "cards.json", cards)
    (directory / "context.txt").write_text(generate_text(1000) * 200 * scale)


def _iterate_cases(directory: Path, scale: int, model_path: str) -> Iterator[_Case]:
    """Yield the cases. Each one may use the outputs of earlier ones, so it must be run before the next is requested."""
    yield "--help", "r2orch --help"
    yield "train --cfg job", "r2orch train --cfg job"
    yield from _iterate_task_cases()
    yield from _iterate_run_cases(directory, scale, model_path)
    yield from _iterate_team_cases(scale, model_path)
    yield from _iterate_library_cases()


def _iterate_task_cases() -> Iterator[_Case]:
    check_qa = "r2orch tasks check tasks=qa tasks.path=qa.jsonl"
    yield "tasks check, 10,000 of math", "r2orch tasks check tasks=math tasks.path=math.csv"
    yield "tasks check, 10,000 of choice", "r2orch tasks check tasks=choice tasks.path=choice.parquet"
    yield "tasks check, 1,000 of qa", check_qa
    yield "the same, indexing 10,000 documents", f"{check_qa} tasks.options.corpus=corpus.jsonl"
    yield "the same, with that index", f"{check_qa} tasks.options.corpus=corpus.jsonl"
    yield "tasks check, 100 of code", "r2orch tasks check tasks=code tasks.path=code.jsonl"


def _iterate_run_cases(directory: Path, scale: int, model_path: str) -> Iterator[_Case]:
    run_overrides = " ".join([*SMALL_RUN_OVERRIDES, *LONG_RUN_OVERRIDES])
    train = f"r2orch train {run_overrides} model.name={model_path} warm_start.trees=0 run_dir=run cycles={50 * scale}"
    yield "train, 50 cycles", train
    yield "train again, with nothing left", train
    yield "report", "r2orch report run"

    ignore_large_files = shutil.ignore_patterns("*.parquet", "wandb", "cycle-*")
    for index in range(9 * scale):
        shutil.copytree(directory / "run", directory / f"sweep/{index}", ignore=ignore_large_files)
    yield "compare, 9 such runs", "r2orch compare sweep"

    math_overrides = "tasks=math tasks.path=math.csv limits.steps=1 limits.reply_tokens=32"
    yield "eval, 100 tasks", f"r2orch eval run_dir=run {math_overrides} tasks.heldout={100 * scale} eval.skills=without"
    load_script = _LOAD_MODEL_SCRIPT.format(model_path=model_path)
    yield "transformers alone loads that model", f"python -c {shlex.quote(load_script)}"
    yield "export", "r2orch export run agent"
    yield "solve, 1 MB of context", "r2orch solve 'red safe 1' --agent agent --context context.txt"
    yield "Solver, 20 goals", f"python -c {shlex.quote(_SOLVER_SCRIPT.format(goal_count=20 * scale))}"


def _iterate_team_cases(scale: int, model_path: str) -> Iterator[_Case]:
    overrides = (
        f"run_dir=team team.model={model_path} model.device=cpu tasks=math tasks.path=math.csv "
        "team.latent_steps=4 team.reply_tokens=16 team.message_tokens=16 "
        f"team.inner_steps={10 * scale} team.outer_steps={10 * scale}"
    )
    yield "team train, 20 steps", f"r2orch team train {overrides}"
    yield "team eval, 32 tasks", f"r2orch team eval run_dir=team tasks.heldout={32 * scale}"


def _iterate_library_cases() -> Iterator[_Case]:
    db_option = "--db sqlite:///shelf.sqlite"
    yield "db upgrade", f"r2orch db upgrade {db_option}"
    yield "skills import, 200 cards", f"r2orch skills import cards.json {db_option}"
    for subcommand in _SKILLS_SUBCOMMANDS:
        yield f"skills {subcommand.split()[0]}", f"r2orch skills {subcommand} {db_option}"
    yield "skills export, as directories", f"r2orch skills export skill_directories {db_option}"
    yield "skills import, of directories", f"r2orch skills import skill_directories {db_option}"
    yield "skills import, with history", "r2orch skills import all.jsonl --db sqlite:///other.sqlite"


def _measure_command(command_line: str, directory: Path) -> tuple[float, int]:
    """Run `command_line` in `directory`. Return its seconds, and the peak resident MiB of its main process."""
    program, *arguments = shlex.split(command_line)
    command = [Path(sys.executable).with_name(program), *arguments]
    environment = os.environ | {"HF_ASSETS_CACHE": str(directory)}
    peak_bytes = 0
    with tempfile.TemporaryFile() as log_file:
        start_time = time.perf_counter()
        process = psutil.Popen(command, cwd=directory, env=environment, stdout=log_file, stderr=log_file)
        while process.poll() is None:
            peak_bytes = max(peak_bytes, process.memory_info().rss)
            time.sleep(_POLL_SECONDS)
        seconds = time.perf_counter() - start_time
        log_file.seek(0)
        output = log_file.read()
    # `solve` fails if the small model finds no answer, which does not affect the timing.
    if process.returncode and b"No answer" not in output:
        raise SystemExit(f"{command_line} failed:\n{output.decode()[-2000:]}")
    return seconds, peak_bytes // 2**20


def run_benchmark(options: Namespace) -> BenchmarkResult:
    rows_by_name: dict[str, TableRow] = {}
    with tempfile.TemporaryDirectory() as temporary_directory:
        root_directory = Path(options.keep or temporary_directory).absolute()
        root_directory.mkdir(exist_ok=True)
        warm_start_overrides = " ".join([*SMALL_RUN_OVERRIDES, *SMALL_WARM_START_OVERRIDES])
        _measure_command(f"r2orch train {warm_start_overrides} run_dir=warm cycles=0", root_directory)
        for scale in (1, 10):
            directory = root_directory / f"x{scale}"
            directory.mkdir()
            _write_inputs(directory, scale, options.seed)
            for name, command_line in _iterate_cases(directory, scale, f"{root_directory}/warm/warm_start"):
                seconds, peak_mib = _measure_command(command_line, directory)
                print(f"{name}, x{scale}: {seconds:.2f} s, {peak_mib} MiB", file=sys.stderr)
                row = rows_by_name.setdefault(name, {"command": name})
                row[f"seconds x{scale}"] = seconds
                row[f"MiB x{scale}"] = peak_mib
    rows = list(rows_by_name.values())
    max_time_growth = max(row["seconds x10"] / row["seconds x1"] for row in rows)
    return rows, {"ratio": 10 / max_time_growth, "ratio_is": "the growth of the input over the worst of the time"}
