"""Finds the files that a user's class is made of: its module, the local modules it imports, and the data they name.

The search reads source text and runs nothing. A file that no string in that source or in `tasks.options` names, as
a path, a directory or a pattern, is left out, so that an export never copies unrelated files.
"""

import ast
import hashlib
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from orchestrator.config import SourceConfig
from orchestrator.runtime.files import list_visible_files

_MAX_NAME_CHARS = 200
_OUTPUT_MARKERS = ("run.json", "evaluation.json", "agent.json")


def find_class_files(module_path: Path, options: Iterable[object] = ()) -> list[Path]:
    """Return `module_path` and the files that it depends on, all of which lie under its directory."""
    root = module_path.parent
    files = {module_path}
    for option in options:
        if isinstance(option, str) and "*" not in option:
            files.update(_find_named_files(root, option))
    pending_modules = [module_path]
    while pending_modules:
        module = pending_modules.pop()
        for node in _iterate_nodes(ast.parse(module.read_bytes())):
            new_modules = set(_find_imported_files(root, module, node)) - files
            pending_modules += new_modules
            files |= new_modules
            if pattern := _get_path_pattern(node):
                files.update(_find_named_files(module.parent, pattern))
    return sorted(files)


def hash_class_files(source: SourceConfig) -> str:
    """Return a digest of the user's code and data behind `source`, which is constant for a built-in family."""
    digest = hashlib.sha256()
    for name in (source.family, source.options.get("make")):
        if isinstance(name, str) and (module_path := find_module_path(name)):
            for path in find_class_files(module_path, source.options.values()):
                with path.open("rb") as file:
                    hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()


def find_module_path(name: str) -> Path | None:
    """Return the source file of `file.py:Name` or `module.Name`, which has been imported before."""
    module_name = name.rpartition(":" if ":" in name else ".")[0]
    if module_name.endswith(".py"):
        return Path(module_name).expanduser().absolute()
    file = getattr(sys.modules.get(module_name), "__file__", None)
    return Path(file) if file and file.endswith(".py") else None


def _iterate_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """Yield the nodes under `node`, but not the pieces of an f-string, which are not complete paths."""
    yield node
    for child in ast.iter_child_nodes(node):
        if not (isinstance(node, ast.JoinedStr) and isinstance(child, ast.Constant)):
            yield from _iterate_nodes(child)


def _find_imported_files(root: Path, module: Path, node: ast.AST) -> Iterator[Path]:
    if isinstance(node, ast.Import):
        directory = root
        names = [alias.name for alias in node.names]
    elif isinstance(node, ast.ImportFrom) and node.level <= len(module.relative_to(root).parts):
        directory = module.parents[node.level - 1] if node.level else root
        names = [f"{node.module or ''}.{alias.name}".strip(".") for alias in node.names]
    else:
        return
    for name in names:
        path = directory
        for part in name.split("."):
            path /= part
            yield from filter(Path.is_file, (path.with_suffix(".py"), path / "__init__.py"))


def _get_path_pattern(node: ast.AST) -> str | None:
    """Return a string literal, or an f-string with `*` for each of its fields."""
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        return node.value
    if isinstance(node, ast.JoinedStr):
        return "".join(str(part.value) if isinstance(part, ast.Constant) else "*" for part in node.values)
    return None


def _find_named_files(directory: Path, pattern: str) -> Iterator[Path]:
    """Yield the files under `directory` that `pattern` matches, except hidden files, which may hold secrets.

    A pattern without a literal suffix or directory is ignored, because it would match everything.
    """
    pattern = pattern.rpartition("://")[2].removeprefix("*/").lstrip("/")  # as in f"sqlite:///{HERE}/shop.db"
    parts = Path(pattern).parts
    if not 0 < len(pattern) <= _MAX_NAME_CHARS or not pattern.isprintable() or not parts:
        return
    has_literal_part = "*" not in parts[0] or Path(pattern).suffix[1:].isalnum()
    if not has_literal_part or "**" in pattern or any(part.startswith(".") for part in parts):
        return
    for path in directory.glob(pattern) if "*" in pattern else [directory / pattern]:
        if path.is_dir():
            yield from _find_data_files(path)
        elif path.is_file() and not path.name.startswith("."):
            yield path


def _find_data_files(directory: Path) -> list[Path]:
    """Return the files under `directory`, except those of runs, evaluations and exports.

    A string such as "runs" may name such a directory by coincidence.
    """
    files = list_visible_files(directory)
    output_directories = {file.parent for file in files if file.name in _OUTPUT_MARKERS}
    return [file for file in files if "__pycache__" not in file.parts and output_directories.isdisjoint(file.parents)]
