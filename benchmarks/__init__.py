"""Benchmarks, each a module with a function `run_benchmark(options)`.

`python -m benchmarks NAME` prints a table, and then a JSON line whose `ratio` is the cost of the strongest baseline
divided by that of r2orch, unless `ratio_is` defines it differently.
"""

import os
from pathlib import Path
from typing import Any

type TableRow = dict[str, Any]
type BenchmarkResult = tuple[list[TableRow], dict[str, Any]]
"""The rows of the table, and the object of the JSON line."""


def get_data_path(name: str) -> Path:
    """Return the path of a public data file under `R2ORCH_DATA`."""
    return Path(os.environ.get("R2ORCH_DATA", "../shared/data"), name).absolute()
