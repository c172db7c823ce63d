"""Prints stored trees, for `r2orch show`. Markup and control characters in a model's text are not interpreted."""

import itertools
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import pyarrow.compute as pc
from rich.console import Console

from orchestrator.errors import UsageError
from orchestrator.reporting.failures import classify_failure
from orchestrator.reporting.node_names import format_node_name
from orchestrator.runtime.terminal_text import sanitize_lines
from orchestrator.storage import trees
from orchestrator.storage.run_directory import RunDirectory
from orchestrator.types import StopReason

_INDENT = "    "
_OUTCOME_FILTERS = {
    "success": pc.field("success") == 1,
    "failure": pc.field("success") != 1,
    "unknown": pc.field("success").is_null(),
}


@dataclass(frozen=True)
class TreeFilter:
    cycle: int | None = None
    task: str | None = None
    """A task's id, or part of its goal."""
    outcome: str | None = None
    """`success`, `failure` or `unknown`."""


def print_trees(directory: Path, tree_filter: TreeFilter, count: int, skip: int = 0) -> None:
    """Print up to `count` matching trees after the first `skip`, latest cycle first."""
    matches = itertools.islice(_iterate_matches(directory, tree_filter), skip, None)
    selected_trees = list(itertools.islice(matches, count))
    if not selected_trees:
        raise UsageError(f"no {'further ' if skip else ''}tree in {directory} matches these filters")
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    for file, nodes in selected_trees:
        for text, depth, style in _format_tree(file, nodes):
            console.print(textwrap.indent(sanitize_lines(text), _INDENT * depth), style=style)
        console.print()
    if next(matches, None):
        console.print(f"More trees match: add --skip {skip + count}, or raise --count.", style="dim")


def _iterate_matches(directory: Path, tree_filter: TreeFilter) -> Iterator[tuple[Path, list[trees.NodeRow]]]:
    files = trees.find_tree_files(directory)
    if tree_filter.cycle is not None:
        if not RunDirectory(directory).read_identity():
            raise UsageError(f"--cycle applies to a run, and {directory} is an evaluation")
        files = [file for file in files if trees.get_file_number(file) == tree_filter.cycle]
    root_filter = None if tree_filter.outcome is None else _OUTCOME_FILTERS[tree_filter.outcome]
    if tree_filter.task is not None:
        task_filter = pc.field("task_id").isin(_find_task_ids(files, tree_filter.task))
        root_filter = task_filter if root_filter is None else task_filter & root_filter
    return trees.iterate_trees(files, root_filter)


def _find_task_ids(files: Sequence[Path], query: str) -> list[str]:
    """Return `query`, and the ids of the tasks whose goal contains it unless it is an id itself."""
    task_ids = {query}
    for file in files:
        table = trees.read_columns(file, ["task_id", "goal"])
        if table.filter(pc.field("task_id") == query).num_rows:
            return [query]
        matching_rows = table.filter(pc.match_substring(table["goal"], query, ignore_case=True))
        task_ids.update(matching_rows["task_id"].to_pylist())
    return list(task_ids)


def _get_outcome(root: trees.NodeRow) -> str:
    if root["success"] is None:
        return "unknown"
    return "success" if root["success"] == 1 else "failure"


def _format_tree(file: Path, nodes: Sequence[trees.NodeRow]) -> Iterator[tuple[str, int, str | None]]:
    """Yield blocks of text, each with its indentation level and its style."""
    root = nodes[0]
    split = "held-out" if trees.is_heldout_file(file) else "training"
    origin = root["condition"] or f"cycle {root['cycle']}, {split}, group {root['group']}"
    tested_skills = " and ".join(trees.get_hidden_skills(root)) or root["candidate"]
    arm = f", {tested_skills} {root['arm']}" if tested_skills else ""
    yield f"Task {root['task_id']} ({origin}, tree {root['tree']}{arm}): {_get_outcome(root)}", 0, "bold"
    if root["outage"]:
        yield f"Outage: {root['outage']}", 0, "red"
    for node in nodes:
        for text, style in _format_node(node):
            yield text, len(node["path"]), style


def _format_node(node: trees.NodeRow) -> Iterator[tuple[str, str | None]]:
    name = format_node_name(node["path"])
    prompt = node["prompt_turns"][-1] if node["prompt_turns"] else node["goal"]
    yield f"{name}: {prompt}", "bold"
    if node["skills"]:
        yield f"skills: {', '.join(node['skills'])}", "dim"
    for step_number, step in enumerate(node["steps"], 1):
        yield f"step {step_number}{' (truncated)' if step['truncated'] else ''}", "dim"
        yield textwrap.indent(step["reply"].strip(), "  "), "cyan"
        yield textwrap.indent(step["output"], "  | "), "red" if step["raised"] else None
    yield f"{name} {_format_result(node)}", "green" if node["success"] == 1 else "yellow"


def _format_result(node: trees.NodeRow) -> str:
    stop_reason = node["ending"]
    text = f"finished with {node['value']}" if stop_reason == StopReason.FINISHED else f"ended {stop_reason}"
    if node["success"] is None:
        return f"{text}; success unknown"
    text += f"; success {node['success']:g}"
    if node["success"] == 0:
        cause, _ = classify_failure(node)
        text += f" ({cause})"
    return text
