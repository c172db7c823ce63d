"""Writes a self-contained HTML report of a running or finished run, for `r2orch report`.

The run's data is embedded as JSON, which report.js only ever inserts into the page as text.
"""

import base64
import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from statistics import fmean
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from orchestrator.errors import UsageError
from orchestrator.runtime.files import write_atomically
from orchestrator.storage import trees
from orchestrator.storage.library_access import open_library
from orchestrator.storage.run_directory import RunDirectory
from skills.cards import Decision

# Without --cycle, the report samples the trees of the run within these limits.
_SAMPLED_CYCLES = 8
_SAMPLED_GROUPS_PER_CYCLE = 2
_MAX_SAMPLED_NODES = 20_000

_NODE_COLUMNS = ("path", "goal", "skills", "ending", "success", "reward", "advantage", "value")
_TREE_COLUMNS = ("cycle", "group", "task_id", "candidate", "tree", "arm", "hidden_skills", "outage")
_COLUMNS = (*_TREE_COLUMNS, "steps", *_NODE_COLUMNS)
_HEADER_BYTES = 1024
_PAGE_TEMPLATE = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{script_digest}'">
<title>r2orch report</title><style>{style}</style>
<main></main>
<script id="data" type="application/json">{data}</script><script>{script}</script></html>
"""

type _GroupData = dict[str, Any]


def write_report(run_dir: Path, output_path: Path, cycles: Sequence[int] = ()) -> None:
    """Write the report of `run_dir` to `output_path`, with all trees of `cycles`, or else with a sample of trees."""
    run_directory = RunDirectory(run_dir)
    _require_replaceable(output_path)
    decisions, pending_decisions = open_library(str(run_dir)).get_history()
    metric_rows = run_directory.read_metrics()
    if not metric_rows:
        raise UsageError(f"{run_dir} has not finished a cycle yet")
    data = {
        "name": run_dir.absolute().name,
        "config": (run_dir / "config.yaml").read_text("utf-8"),
        "metrics": metric_rows,
        "decisions": [_serialize_decision(decision) for decision in decisions + pending_decisions],
        "groups": _read_groups_of_cycles(run_directory, cycles) if cycles else _sample_groups(run_directory),
    }
    page = _render_page(data)
    with write_atomically(output_path) as temporary_path:
        temporary_path.write_bytes(page.encode())


def _require_replaceable(output_path: Path) -> None:
    """Raise `UsageError` unless `output_path` is absent, an empty file or an earlier report."""
    if not output_path.exists():
        return
    if output_path.is_file():
        with output_path.open("rb") as file:
            header = file.read(_HEADER_BYTES)
        if not header or b"<title>r2orch report</title>" in header:
            return
    raise UsageError(f"{output_path} exists and is not an earlier report; choose another --out")


def _render_page(data: dict[str, Any]) -> str:
    package_files = resources.files(__package__)
    script = (package_files / "report.js").read_text("utf-8")
    return _PAGE_TEMPLATE.format(
        script=script,
        script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        style=(package_files / "report.css").read_text("utf-8"),
        data=json.dumps(data).replace("<", "\\u003c"),  # No string in the data can then close the script element.
    )


def _serialize_decision(decision: Decision) -> dict[str, Any]:
    return {
        "name": decision.card.name,
        "when": decision.card.when,
        "do": decision.card.do,
        "state": decision.state,
        "reason": decision.reason,
        "cycle": decision.cycle,
    }


def _read_groups_of_cycles(run_directory: RunDirectory, cycles: Sequence[int]) -> list[_GroupData]:
    files = []
    for cycle in cycles:
        paths = [run_directory.get_trees_path(split, cycle) for split in ("train", "test")]
        existing_paths = [path for path in paths if path.exists()]
        if not existing_paths:
            raise UsageError(f"{run_directory.path} has no trees of cycle {cycle}")
        files += existing_paths
    return [group for file in files for group in _read_groups(file, max_groups=None)]


def _sample_groups(run_directory: RunDirectory) -> list[_GroupData]:
    """Return groups of evenly spaced training cycles and of the last evaluation, oldest first.

    Files are read from the latest one, so the node limit drops the earliest cycles.
    """
    train_files = sorted(run_directory.path.glob("trees/train-*.parquet"))
    heldout_files = sorted(run_directory.path.glob("trees/test-*.parquet"))
    groups = []
    node_count = 0
    for file in reversed(_select_evenly_spaced(train_files, _SAMPLED_CYCLES) + heldout_files[-1:]):
        if node_count >= _MAX_SAMPLED_NODES:
            break
        for group in _read_groups(file, _SAMPLED_GROUPS_PER_CYCLE):
            groups.append(group)
            node_count += sum(len(tree["nodes"]) for tree in group["trees"])
    return groups[::-1]


def _select_evenly_spaced(files: Sequence[Path], count: int) -> list[Path]:
    """Return at most `count` of `files`, including the first and the last."""
    if not files:
        return []
    return sorted({files[round(index * (len(files) - 1) / (count - 1))] for index in range(count)})


def _read_groups(file: Path, max_groups: int | None) -> list[_GroupData]:
    table = trees.read_columns(file, _COLUMNS)
    return [
        _serialize_group(table.filter(pc.field("group") == group_index).to_pylist(), trees.is_heldout_file(file))
        for group_index in _rank_groups(table)[:max_groups]
    ]


def _rank_groups(table: pa.Table) -> list[int]:
    """Return the group indexes by decreasing difference in success between the arms, and then by node count."""
    successes_by_group_and_arm: dict[int, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for root in table.select(["group", "arm", "path", "success"]).filter(trees.IS_ROOT).to_pylist():
        successes_by_group_and_arm[root["group"]][root["arm"]].append(root["success"] or 0)
    node_counts = Counter(table["group"].to_pylist())

    def compute_priority(group_index: int) -> tuple[float, int]:
        arm_means = [fmean(successes) for successes in successes_by_group_and_arm[group_index].values()]
        return max(arm_means) - min(arm_means), node_counts[group_index]

    return sorted(successes_by_group_and_arm, key=compute_priority, reverse=True)


def _serialize_group(nodes: Sequence[trees.NodeRow], is_heldout: bool) -> _GroupData:
    trees_by_index: dict[int, dict[str, Any]] = {}
    for node in nodes:
        empty_tree = {"hidden_skills": trees.get_hidden_skills(node), "outage": node["outage"], "nodes": []}
        tree = trees_by_index.setdefault(node["tree"], empty_tree)
        steps = [[step["reply"], step["output"], step["raised"]] for step in node["steps"]]
        tree["nodes"].append({column: node[column] for column in _NODE_COLUMNS} | {"steps": steps})
    return {
        "cycle": nodes[0]["cycle"],
        "task_id": nodes[0]["task_id"],
        "candidates": sorted({name for tree in trees_by_index.values() for name in tree["hidden_skills"]}),
        "heldout": is_heldout,
        "trees": list(trees_by_index.values()),
    }
