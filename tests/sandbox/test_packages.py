"""Which packages a cell can import, and that importing them affects neither its limits nor its reproducibility."""

import contextlib

import psutil
import pytest

from orchestrator.config import Limits, SandboxConfig
from orchestrator.errors import UsageError
from orchestrator.sandbox.factory import open_sandbox
from tests.support import get_root_outputs, make_agent, make_rollout_request, run_cells

EXPECTED_OUTPUTS = {
    "import numpy as np; int(np.linalg.solve(2 * np.eye(200), np.full(200, 6))[0])": "3",
    "import pandas as pd; int(pd.DataFrame({'k': ['a', 'a'], 'v': [1, 2]}).groupby('k').v.sum()['a'])": "3",
    "from sympy import solve, Symbol; solve(Symbol('x') ** 2 - 9)": "[-3, 3]",
    "import sqlite3; sqlite3.connect(':memory:').execute('select 1 + 2').fetchall()": "[(3,)]",
}
with_earlier_cells = pytest.mark.parametrize("earlier_cells", [[], ["x = 1"]], ids=["first-cell", "later-cell"])


@pytest.fixture(scope="module")
def low_memory_sandbox():
    with contextlib.closing(open_sandbox(SandboxConfig(), Limits(cell_memory_mb=128))) as sandbox:
        yield sandbox


@with_earlier_cells
def test_default_packages_work(sandbox, earlier_cells):
    assert sandbox.packages == ("numpy", "pandas", "sympy", "sqlite3")
    outputs = get_root_outputs(run_cells(sandbox, *earlier_cells, *EXPECTED_OUTPUTS))
    assert outputs[len(earlier_cells) : -1] == list(EXPECTED_OUTPUTS.values())


@with_earlier_cells
def test_package_imports_do_not_count_against_time_limit(low_memory_sandbox, earlier_cells):
    tree = run_cells(low_memory_sandbox, *earlier_cells, "import pandas, sympy; 'imported'", cell_seconds=0.4)
    assert get_root_outputs(tree)[-2] == "imported"


@with_earlier_cells
def test_package_imports_do_not_count_against_memory_limit(low_memory_sandbox, earlier_cells):
    tree = run_cells(low_memory_sandbox, *earlier_cells, "import numpy; len(bytes(50 << 20))", "bytes(500 << 20)")
    *_, within_limit, over_limit, _ = get_root_outputs(tree)
    assert within_limit == str(50 << 20)
    assert over_limit.startswith("MemoryError")


def test_a_node_without_packages_starts_no_second_zygote():
    existing_children = set(psutil.Process().children())
    with contextlib.closing(open_sandbox(SandboxConfig(), Limits())) as sandbox:
        assert get_root_outputs(run_cells(sandbox, "import sys; 'numpy' in sys.modules"))[0] == "False"
        assert len(set(psutil.Process().children()) - existing_children) == 1


@with_earlier_cells
def test_generators_are_seeded_for_each_node(sandbox, earlier_cells):
    cells = [
        *earlier_cells,
        "import numpy as np; np.random.rand()",
        "generator = np.random.default_rng(); generator, generator.random()",
        "import random, uuid; random.Random().random(), uuid.uuid4()",
    ]
    trees = make_agent(sandbox).roll_out([make_rollout_request(*cells, seed=seed) for seed in (0, 0, 1)])
    first, same_seed, other_seed = (get_root_outputs(tree)[-4:-1] for tree in trees)
    assert first == same_seed
    assert not set(first) & set(other_seed)


def test_sqlite_sort_larger_than_its_cache_needs_no_file(sandbox):
    rows = "with recursive n(x) as (select 1 union all select x + 1 from n limit 5000) select x, zeroblob(999) from n"
    code = f"import sqlite3; sqlite3.connect(':memory:').execute('{rows} order by -x').fetchone()[0]"
    assert get_root_outputs(run_cells(sandbox, code))[0] == "5000"


def test_import_error_for_unlisted_package_lists_available_packages(sandbox):
    output, _ = get_root_outputs(run_cells(sandbox, "import yaml"))
    assert output.startswith("ModuleNotFoundError")
    assert "numpy, pandas, sympy, sqlite3" in output


@pytest.mark.parametrize("kind", ["landlock", "seccomp"])
def test_packages_setting_accepts_import_name_that_differs_from_distribution_name(kind):
    with contextlib.closing(open_sandbox(SandboxConfig(kind, packages=["yaml"]), Limits())) as sandbox:
        assert sandbox.packages[-1] == "yaml"
        assert get_root_outputs(run_cells(sandbox, "x = 1", "import yaml; yaml.safe_load('a: 1')"))[1] == "{'a': 1}"


@pytest.mark.parametrize("kind", ["seccomp", "monty"])
def test_sandbox_without_landlock_lists_exactly_the_importable_packages(kind):
    names = ["numpy", "pandas", "sympy", "sqlite3"]
    with contextlib.closing(open_sandbox(SandboxConfig(kind), Limits())) as sandbox:
        steps = run_cells(sandbox, *(f"import {name}" for name in names)).nodes[0].steps
    assert tuple(name for name, step in zip(names, steps, strict=False) if not step.raised) == sandbox.packages


@pytest.mark.parametrize(("kind", "name"), [("auto", "not_installed"), ("auto", "a-b.c"), ("monty", "numpy")])
def test_an_unavailable_package_in_the_setting_is_a_usage_error(kind, name):
    with pytest.raises(UsageError, match=rf"sandbox\.packages: .*{name}"):
        open_sandbox(SandboxConfig(kind, packages=[name]), Limits())
