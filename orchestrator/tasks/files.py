"""Splits a source's tasks into training and held-out tasks. No task digest occurs in both splits."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from orchestrator.config import SourceConfig
from orchestrator.errors import UsageError
from orchestrator.tasks.columns import Rows
from orchestrator.tasks.escaping import escape_usage_errors
from orchestrator.tasks.loader import Fingerprint, Part, RowParser, TaskLoader
from orchestrator.tasks.rows import find_row_files, read_dataset, read_rows
from orchestrator.types import Task

type Split = tuple[Sequence[Task], Sequence[Task]]
"""The training tasks and the held-out tasks."""
type FileFinder = Callable[[Path], list[Path]]

_HELDOUT_KEYWORDS = frozenset(("test", "val", "valid", "validation", "dev"))
_TRAIN_KEYWORDS = frozenset(("train", "training"))
_IGNORED_KEYWORDS = frozenset(("of", "v", "set", "data", "split", "part", "shard", "seen", "unseen"))
"""Keywords that name no topic, as in "test-00000-of-00002" and "valid_unseen"."""
_MIN_TASKS_PER_HELDOUT_TASK = 5
"""Without a held-out source, at most a fifth of the distinct tasks is held out."""


def has_rows(config: SourceConfig) -> bool:
    """Return whether `config` names a file, a directory or a Hub dataset."""
    return bool(config.path or config.heldout_path or config.dataset)


def load_split(
    config: SourceConfig,
    parse_row: RowParser,
    *,
    find_files: FileFinder = find_row_files,
    read_file: Callable[[Path], Rows] = read_rows,
    get_gold: Fingerprint | None = None,
    get_variant: Fingerprint | None = None,
) -> Split:
    """Load the files or the Hub dataset of `config`. `TaskLoader` describes `get_gold` and `get_variant`."""
    if config.dataset and not (config.path or config.heldout_path):
        train_parts = _load_dataset_parts(config.dataset, config.subset, config.split)
        heldout_parts = _load_dataset_parts(config.dataset, config.subset, config.heldout_split)
    else:
        with escape_usage_errors():
            train_files, heldout_files = _find_split_files(config, find_files)
        train_parts = [(str(file), read_file(file)) for file in train_files]
        heldout_parts = [(str(file), read_file(file)) for file in heldout_files]
    return split_parts(config, parse_row, train_parts, heldout_parts, get_gold=get_gold, get_variant=get_variant)


def split_parts(
    config: SourceConfig,
    parse_row: RowParser,
    train_parts: Sequence[Part],
    heldout_parts: Sequence[Part],
    *,
    get_gold: Fingerprint | None = None,
    get_variant: Fingerprint | None = None,
) -> Split:
    """Hold out the tasks with the lowest digests under `config.split_seed`.

    They come from `heldout_parts`, or from `train_parts` if there are none.
    """
    with escape_usage_errors():
        tasks = TaskLoader(config, parse_row, get_gold, get_variant).load_parts(train_parts, heldout_parts)
    train = tasks.select_subset(tasks.records["from_heldout_source"] == 0)
    candidates = tasks.select_subset(tasks.records["from_heldout_source"] == 1) if heldout_parts else train
    if heldout_parts and config.heldout >= len(candidates):
        return train, candidates
    keys, first_indices = np.unique(candidates.records["key"], return_index=True)
    heldout_count = config.heldout if heldout_parts else min(config.heldout, len(keys) // _MIN_TASKS_PER_HELDOUT_TASK)
    heldout = candidates.select_subset(np.sort(first_indices[:heldout_count]))
    return train.select_subset(~np.isin(train.records["key"], heldout.records["key"])), heldout


def _load_dataset_parts(dataset: str, subset: str | None, split: str | None) -> list[Part]:
    return [(f"{dataset}/{split}", read_dataset(dataset, subset, split))] if split else []


def _find_split_files(config: SourceConfig, find_files: FileFinder) -> tuple[list[Path], list[Path]]:
    """Return the training files and the held-out files.

    The held-out files are, in order of precedence: those under `heldout_path` that are named as a held-out split, all
    files under `heldout_path`, and those under `path` that are named as a held-out split.
    """
    train_files, default_heldout_files = _partition_files(config.path, find_files)
    unnamed_heldout_files, named_heldout_files = _partition_files(config.heldout_path, find_files)
    return train_files, named_heldout_files or unnamed_heldout_files or default_heldout_files


def _partition_files(path: str | None, find_files: FileFinder) -> tuple[list[Path], list[Path]]:
    """Return the files under `path` that are not named as a test or validation split, and those that are.

    If every file has such a name, the names distinguish nothing, and all files are in the first list.
    """
    if not path:
        return [], []
    root = Path(path).expanduser()
    files = find_files(root)
    if not files:
        raise UsageError(f"{path} holds no tasks")
    components_by_file = {file: _extract_path_keywords(file.relative_to(root)) for file in files}
    all_components = {keywords for components in components_by_file.values() for keywords in components}
    has_train_split = any(keywords & _TRAIN_KEYWORDS for keywords in all_components)

    def is_heldout_name(keywords: frozenset[str]) -> bool:
        """Accept "gsm8k-test" beside "gsm8k" or a training split, but not "driving-test" beside "algebra"."""
        topic = keywords - _HELDOUT_KEYWORDS
        return topic != keywords and (has_train_split or not topic or topic in all_components)

    heldout_files = [file for file in files if any(map(is_heldout_name, components_by_file[file]))]
    if len(heldout_files) == len(files):
        return files, []
    return sorted(set(files) - set(heldout_files)), sorted(heldout_files)


def _extract_path_keywords(relative_path: Path) -> list[frozenset[str]]:
    """Return the significant keywords of each component of `relative_path`, without the file's suffixes."""
    stem = re.sub(r"(\.[\w-]+)?\.(gz|bz2|zst|lz4)$|\.[\w-]+$", "", str(relative_path))
    return [frozenset(re.findall("[a-z]+", part.lower())) - _IGNORED_KEYWORDS for part in Path(stem).parts]
