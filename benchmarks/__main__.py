"""The entry point of `python -m benchmarks NAME`."""

import argparse
import importlib
import json
import os
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console
from rich.table import Table

from benchmarks import TableRow, get_data_path

_SPEED_BENCHMARKS = ("update", "throughput", "sampling", "cycle", "runtime", "library", "latent", "commands")
_LEARNING_BENCHMARKS = ("withdrawal", "curriculum", "intents", "proposer", "writer", "recursion", "teams")
_RELIABILITY_BENCHMARKS = ("faults", "soak")


def _parse_options() -> argparse.Namespace:
    default_tasks_path = get_data_path("textcraft/val.jsonl.gz")
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("name", choices=[*_SPEED_BENCHMARKS, *_LEARNING_BENCHMARKS, *_RELIABILITY_BENCHMARKS])
    parser.add_argument(
        "--only", default="", help="run only the faults, or `curriculum`'s baselines, whose name contains this"
    )
    parser.add_argument(
        "--keep",
        help="a directory in which to keep the runs of `commands`, or of `recursion` or `intents`, which resume",
    )
    parser.add_argument("--seed", type=int, default=0, help="the seed of the inputs of `commands`")
    parser.add_argument(
        "--tasks",
        default=str(default_tasks_path) if default_tasks_path.exists() else None,
        help="a TextCraft-Synth file; the default is the one under R2ORCH_DATA, or else generated medium tasks",
    )
    parser.add_argument(
        "--shape", choices=["small", "0.6b", "4b"], default="small", help="the model size; 0.6b and 4b need a GPU"
    )
    parser.add_argument(
        "--full",
        action="store_true",
        help="use more trees from any medium task, a learning rate tuned for each recipe, more seeds, or Banking77 too",
    )
    parser.add_argument(
        "--intents", nargs=2, type=Path, metavar=("TRAIN", "TEST"), help="files of messages to use in place of CLINC's"
    )
    parser.add_argument("--platoon", default=".venv-platoon/bin/python", help="the Python that `make platoon` installs")
    parser.add_argument(
        "--vllm", help="a Python that has vLLM; on a CPU, the default is the one that `make test-vllm` installs"
    )
    return parser.parse_args()


def _print_table(rows: Sequence[TableRow]) -> None:
    table = Table(*rows[0], box=None)
    for row in rows:
        table.add_row(*(f"{value:,.2f}" if isinstance(value, float) else str(value) for value in row.values()))
    Console(width=200).print(table)


def main() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    options = _parse_options()
    rows, summary = importlib.import_module(f"benchmarks.{options.name}").run_benchmark(options)
    _print_table(rows)
    print(json.dumps({key: round(value, 2) if isinstance(value, float) else value for key, value in summary.items()}))


if __name__ == "__main__":
    main()
