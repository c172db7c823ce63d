"""Locates, in the host, the files of the packages that cells may import and of their dependencies."""

import functools
import importlib.metadata
import importlib.util
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from packaging.requirements import Requirement

from orchestrator.errors import UsageError

DEFAULT_PACKAGES = ("numpy", "pandas", "sympy")


@dataclass(frozen=True)
class PackageFiles:
    modules: dict[str, str] = field(default_factory=dict)
    """The file or directory of each import name, or "" for a namespace package."""
    data_paths: list[str] = field(default_factory=list)
    """Bundled shared libraries and distribution metadata."""


def is_installed(name: str) -> bool:
    return name.isidentifier() and importlib.util.find_spec(name) is not None


def check_installed(names: Sequence[str], setting: str = "sandbox.packages") -> None:
    for name in names:
        if not is_installed(name):
            raise UsageError(
                f"{setting}: no package is imported as {name!r}; "
                "install it, and give its top-level import name (sklearn, not scikit-learn)"
            )


@functools.cache
def locate_packages(names: tuple[str, ...]) -> PackageFiles:
    """Return the files of the packages with the import names `names`, and of their transitive dependencies."""
    files = PackageFiles()
    pending_distributions: list[str] = []
    for name in names:
        spec = importlib.util.find_spec(name)
        if spec is None or name in sys.stdlib_module_names:
            continue
        if spec.origin:  # An editable install lists none of its files.
            files.modules[name] = str(Path(spec.origin).parent if spec.submodule_search_locations else spec.origin)
        if any(importlib.metadata.distributions(name=name)):
            pending_distributions.append(name)
        else:
            pending_distributions += importlib.metadata.packages_distributions().get(name, [])
    visited_distributions = set()
    while pending_distributions:
        name = pending_distributions.pop()
        if name in visited_distributions:
            continue
        visited_distributions.add(name)
        distribution = next(iter(importlib.metadata.distributions(name=name)), None)
        if distribution is not None:
            _add_distribution(files, distribution)
            pending_distributions += _list_dependencies(distribution)
    return files


def _list_dependencies(distribution: importlib.metadata.Distribution) -> Iterator[str]:
    for line in distribution.requires or []:
        if "extra ==" in line:
            continue
        requirement = Requirement(line)
        if requirement.marker is None or requirement.marker.evaluate():
            yield requirement.name


def _add_distribution(files: PackageFiles, distribution: importlib.metadata.Distribution) -> None:
    # `distribution.files` would stat each of several thousand files.
    record = distribution.read_text("RECORD") or distribution.read_text("top_level.txt") or ""
    paths = [line.partition(",")[0] for line in record.splitlines()]
    _add_entries(files, Path(str(distribution.locate_file(""))), "", paths)


def _add_entries(files: PackageFiles, directory: Path, prefix: str, relative_paths: Sequence[str]) -> None:
    """Add the entries of `directory` that `relative_paths` are in. Other distributions can share a namespace."""
    for entry in sorted({path.partition("/")[0] for path in relative_paths} - {"", "..", "__pycache__"}):
        path = directory / entry
        name = prefix + entry.partition(".")[0]
        if entry.endswith((".py", ".so")) or (path / "__init__.py").exists():
            files.modules.setdefault(name, str(path))
        elif entry.isidentifier() and path.is_dir():
            files.modules.setdefault(name, "")
            nested_paths = [nested.partition("/")[2] for nested in relative_paths if nested.startswith(f"{entry}/")]
            _add_entries(files, path, f"{name}.", nested_paths)
        else:
            files.data_paths.append(str(path))
