"""Reads and writes rollout trees as Parquet, with one row per node, so that `datasets.load_dataset` can open them.

The column names are a stored format. The rows of a tree are consecutive and in path order, so its root comes first.
"""

import itertools
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from operator import itemgetter
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from orchestrator.algorithms.advantages import compute_group_advantages, compute_rewards
from orchestrator.errors import UsageError
from orchestrator.runtime.files import write_atomically
from orchestrator.types import Arm, Group, Step, Task, Tree

_STEP_TYPE = pa.struct(
    {
        "start": pa.int32(),
        "cell_start": pa.int32(),
        "logprobs": pa.list_(pa.float32()),
        "weight_version": pa.int32(),
        "reply": pa.string(),
        "output": pa.string(),
        "raised": pa.bool_(),
        "truncated": pa.bool_(),
    }
)
_SCHEMA = pa.schema(
    {
        "cycle": pa.int32(),
        "group": pa.int32(),
        "task_id": pa.string(),
        "family": pa.string(),
        "level": pa.string(),
        "candidate": pa.string(),
        "tree": pa.int32(),
        "arm": pa.string(),
        "outage": pa.string(),
        "path": pa.list_(pa.int32()),
        "goal": pa.string(),
        "skills": pa.list_(pa.string()),
        "skill_span": pa.list_(pa.int32()),
        "ending": pa.string(),
        "success": pa.float64(),
        "cost": pa.float64(),
        "reward": pa.float64(),
        "advantage": pa.float64(),
        "value": pa.string(),
        "tokens": pa.list_(pa.int32()),
        "steps": pa.list_(_STEP_TYPE),
        "prompt_turns": pa.list_(pa.string()),
        "task_digest": pa.uint64(),
        "condition": pa.string(),
        "hidden_skills": pa.list_(pa.string()),
    }
)
_COLUMNS_WITHOUT_TOKENS = tuple(name for name in _SCHEMA.names if name != "tokens")
"""Token ids take up most of a file, and are meaningless without the tokenizer."""
_TREE_KEY_COLUMNS = ("cycle", "condition", "group", "tree")
"""These identify a tree within its split."""
_ROWS_PER_BATCH = 128
"""Rows are converted to Python in batches of this size, so a reader that stops early converts few of them."""

IS_ROOT = pc.list_value_length(pc.field("path")) == 0

type NodeRow = dict[str, Any]
type _TreeKey = tuple[Any, ...]


def save_groups(path: Path, cycle: int, groups: Sequence[Group], delegation_bonus: float) -> None:
    """Write every node of `groups` to `path`, with its reward and its advantage."""
    rows = []
    for group_index, group in enumerate(groups):
        advantages = {id(node): advantage for node, advantage in compute_group_advantages(group, delegation_bonus)}
        for tree_index, tree in enumerate(group.trees):
            position = {"cycle": cycle, "group": group_index, "tree": tree_index, "candidate": group.candidate}
            for node, row in zip(tree.nodes, serialize_tree(group.task, tree, delegation_bonus), strict=True):
                rows.append(row | position | {"advantage": advantages.get(id(node))})
    write_rows(path, rows)


def serialize_tree(task: Task, tree: Tree, delegation_bonus: float) -> list[NodeRow]:
    """Return a row for each node, without the columns that give the tree's position in its run or evaluation."""
    rewards = {id(node): reward for node, reward in compute_rewards(tree, delegation_bonus)}
    task_digest = task.digest()
    return [
        {
            "task_id": task.id,
            "task_digest": task_digest,
            "family": task.family,
            "level": task.level,
            "arm": tree.arm,
            "hidden_skills": sorted(tree.hidden_skills),
            "outage": tree.outage,
            "path": node.path,
            "goal": node.goal,
            "prompt_turns": node.prompt_turns,
            "skills": node.skills,
            "skill_span": node.skill_span,
            "ending": node.stop_reason,
            "success": node.success,
            "cost": node.cost,
            "reward": rewards.get(id(node)),
            "value": json.dumps(node.value),
            "tokens": node.tokens,
            "steps": [_serialize_step(step) for step in node.steps],
        }
        for node in tree.nodes
    ]


def _serialize_step(step: Step) -> dict[str, Any]:
    return {
        "start": step.start,
        "cell_start": step.cell_start,
        "logprobs": step.logprobs,
        "weight_version": step.weight_version,
        "reply": step.reply,
        "output": step.output,
        "raised": step.raised,
        "truncated": step.truncated,
    }


def get_hidden_skills(row: NodeRow) -> list[str]:
    """Return the skills that were hidden from the tree of `row`. A file without that column had one candidate."""
    if row["hidden_skills"]:
        return list(row["hidden_skills"])
    return [row["candidate"]] if row["arm"] == Arm.HIDDEN and row["candidate"] else []


def write_rows(path: Path, rows: Sequence[NodeRow]) -> None:
    """Write `rows` to `path` atomically. No file is created if `rows` is empty."""
    if rows:
        with write_atomically(path) as temporary_path:
            pq.write_table(pa.Table.from_pylist(rows, _SCHEMA), temporary_path, compression="zstd")


def find_tree_files(directory: Path) -> list[Path]:
    """Return the tree files of a run or an evaluation, latest first. A cycle's evaluation follows its training."""
    files = [file for split in ("test", "train") for file in directory.glob(f"trees/{split}-*.parquet")]
    if not files:
        raise UsageError(f"{directory} holds no trees: expected the directory of a run or an evaluation")
    return sorted(files, key=get_file_number, reverse=True)


def get_file_number(file: Path) -> int:
    """Return the cycle of a run's tree file, or the number of results that precede an evaluation's."""
    return int(file.stem.partition("-")[2])


def is_heldout_file(file: Path) -> bool:
    return file.name.startswith("test")


def iterate_trees(
    files: Sequence[Path], root_filter: pc.Expression | None = None
) -> Iterator[tuple[Path, list[NodeRow]]]:
    """Yield the file and the nodes of each tree whose root satisfies `root_filter`.

    A tree that an evaluation retried occurs in several files. Only its first occurrence in `files` counts, whether or
    not that one satisfies `root_filter`.
    """
    seen_keys_by_split: dict[bool, set[_TreeKey]] = defaultdict(set)
    for file in files:
        table = read_columns(file, _COLUMNS_WITHOUT_TOKENS)
        row_keys = _list_tree_keys(table)
        matching_keys = row_keys if root_filter is None else _list_tree_keys(table.filter(IS_ROOT & root_filter))
        seen_keys = seen_keys_by_split[is_heldout_file(file)]
        selected_keys = set(matching_keys) - seen_keys
        seen_keys.update(row_keys)

        selected_table = table.filter(pa.array([key in selected_keys for key in row_keys], pa.bool_()))
        rows = (row for batch in selected_table.to_batches(_ROWS_PER_BATCH) for row in batch.to_pylist())
        for _, nodes in itertools.groupby(rows, itemgetter(*_TREE_KEY_COLUMNS)):
            yield file, list(nodes)


def _list_tree_keys(table: pa.Table) -> list[_TreeKey]:
    """Return the key of each row's tree."""
    return list(zip(*(table[name].to_pylist() for name in _TREE_KEY_COLUMNS), strict=True))


def read_columns(file: Path, columns: Sequence[str]) -> pa.Table:
    """Read `columns` of a tree file. A column that is newer than the file is filled with nulls."""
    try:
        with file.open("rb") as stream:
            return pq.read_table(stream, columns=list(columns), schema=_SCHEMA)
    except pa.ArrowException as error:
        raise UsageError(f"cannot read {file}: {str(error).splitlines()[0]}") from error


def read_failed_nodes(file: Path, task_ids: Sequence[str]) -> list[NodeRow]:
    """Return the task id, goal, success and steps of each node of `task_ids` whose success is 0."""
    table = read_columns(file, ["task_id", "goal", "success", "steps"])
    is_requested_task = pc.field("task_id").isin(pa.array(task_ids, pa.string()))
    return list(table.filter(is_requested_task & (pc.field("success") == 0)).to_pylist())
