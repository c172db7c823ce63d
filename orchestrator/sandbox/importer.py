"""Imports packages in a zygote or a node's process, neither of which can list the site-packages directory."""

import ast
import contextlib
import importlib
import importlib.util
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

_WARM_UP_CODE = {
    "numpy": "import numpy.fft, numpy.ma, numpy.random; m = numpy.eye(128); numpy.linalg.inv(m @ m); str(m)",
    "pandas": "f = pandas.DataFrame({'a': ['x'], 'b': [1]}); str(f.groupby('a').sum()); str(f.merge(f).describe())",
    "pytest": "import _pytest.config, pdb, unittest.mock; _pytest.config.get_config()",
    "sympy": "x = sympy.Symbol('x'); str(sympy.solve(x**2 - 2)); sympy.simplify(sympy.integrate(sympy.sin(x) / 2))",
}
"""Common operations, whose first use imports further modules or allocates buffers."""
_SKIPPED_SUBMODULES = ("test", "tests", "conftest", "setup", "benchmarks", "examples", "__main__", "f2py")


class PackageFinder:
    """A meta path finder for exactly the modules that the host located."""

    def __init__(self, modules: Mapping[str, str], data_paths: Sequence[str]) -> None:
        self._modules = modules
        self._data_paths = data_paths

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if (location := self._modules.get(name)) is None:
            return None
        if not location:
            return ModuleSpec(name, None, is_package=True)
        is_module_file = location.endswith((".py", ".so"))
        return importlib.util.spec_from_file_location(name, location if is_module_file else f"{location}/__init__.py")

    def find_distributions(self, context: Any) -> Iterator[Any]:
        """Yield the matching distributions to `importlib.metadata`, as when a package reads its version."""
        from importlib.metadata import PathDistribution

        prefix = f"{context.name.replace('-', '_').replace('.', '_').lower()}-" if context.name else ""
        for path in map(Path, self._data_paths):
            if path.suffix == ".dist-info" and path.name.lower().startswith(prefix):
                yield PathDistribution(path)

    def list_paths(self) -> list[Path]:
        return [Path(path) for path in (*self._modules.values(), *self._data_paths) if path]

    def run_imports(self, code: str) -> None:
        """Run the statements of `code` that import a package, and bind nothing. The cell itself reports errors."""
        with contextlib.suppress(SyntaxError, ValueError, RecursionError, MemoryError):
            for node in ast.walk(ast.parse(code)):
                if isinstance(node, ast.Import):
                    for alias in node.names:
                        self._import_module(alias.name, [])
                elif isinstance(node, ast.ImportFrom) and node.module:
                    self._import_module(node.module, [alias.name for alias in node.names])

    def _import_module(self, name: str, attributes: list[str]) -> None:
        if name.partition(".")[0] in self._modules:
            with contextlib.suppress(Exception, SystemExit):
                __import__(name, fromlist=attributes)


def preload_packages(names: Sequence[str], may_open_files: bool) -> None:
    """Import `names` in a zygote. Unless its nodes `may_open_files`, import every submodule too."""
    sys.dont_write_bytecode = False  # Otherwise each node that imports a package later would compile it again.
    for name in names:
        with contextlib.suppress(Exception):  # A cell that imports it gets the error.
            module = importlib.import_module(name)
            exec(_WARM_UP_CODE.get(name, ""), {name: module})
            if not may_open_files:
                _import_submodules(module, depth=sys.maxsize)
            elif name not in _WARM_UP_CODE:
                _import_submodules(module, depth=1)
    sys.dont_write_bytecode = True


def _import_submodules(package: Any, depth: int) -> None:
    import pkgutil

    if depth == 0:
        return
    for submodule in pkgutil.iter_modules(getattr(package, "__path__", [])):
        if submodule.name not in _SKIPPED_SUBMODULES:
            with contextlib.suppress(Exception, SystemExit):  # It may need an optional dependency.
                _import_submodules(importlib.import_module(f"{package.__name__}.{submodule.name}"), depth - 1)


def list_shared_libraries() -> list[Path]:
    """Return the system's shared libraries and the loader's cache, which importing an extension module can open."""
    mapped_files = {line.rpartition(" ")[2] for line in Path("/proc/self/maps").read_text().splitlines()}
    directories = {os.path.dirname(path) for path in mapped_files if ".so." in path}
    directories |= {f"{sys.base_prefix}/lib", *os.environ.get("LD_LIBRARY_PATH", "").split(":")}
    libraries = [Path("/etc/ld.so.cache")]
    for directory in directories:
        with contextlib.suppress(OSError), os.scandir(directory) as entries:
            libraries += [Path(entry) for entry in entries if _is_versioned_library(entry)]
    return libraries


def _is_versioned_library(entry: os.DirEntry[str]) -> bool:
    """Return whether `entry` has a soname such as `libz.so.1`, by which the dynamic loader opens a library."""
    stem, _, version = entry.name.partition(".so.")
    return stem.startswith("lib") and version.count(".") <= 1 and version[:1].isdigit() and entry.is_file()
