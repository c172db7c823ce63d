"""Constructs the task family that `tasks.family` names: a built-in family, or a user's class by its import path."""

import hashlib
import importlib.util
import inspect
import json
import os
import pkgutil
import re
import sys
from pathlib import Path
from typing import Any

from orchestrator.config import SourceConfig
from orchestrator.errors import UsageError
from orchestrator.tasks.protocol import Family

_BUILT_IN_FAMILIES = {
    "choice": "orchestrator.tasks.choice:Choice",
    "classify": "orchestrator.tasks.classify:Classify",
    "code": "orchestrator.tasks.code:Code",
    "demo": "orchestrator.tasks.demo:Demo",
    "interactive": "orchestrator.tasks.interactive:Interactive",
    "longdoc": "orchestrator.tasks.longdoc:LongDoc",
    "math": "orchestrator.tasks.math:Math",
    "qa": "orchestrator.tasks.qa:Qa",
    "reasoning_gym": "orchestrator.tasks.reasoning_gym:ReasoningGym",
    "research": "orchestrator.tasks.research:Research",
    "safes": "orchestrator.tasks.safes:Safes",
    "textcraft": "orchestrator.tasks.textcraft:TextCraft",
    "textworld": "orchestrator.tasks.textworld:TextWorld",
}
"""Import paths by the value of `tasks.family`, which runs and exported agents store."""


def load_family(source: SourceConfig, seed: int) -> Family:
    """Construct the family of `source`. A class that does not subclass `Family` is adapted to it."""
    family_class = _import_family_class(source.family)
    if issubclass(family_class, Family):
        family = family_class(source, seed)  # type: ignore[call-arg]
    else:
        from orchestrator.tasks.user_class import UserClassFamily  # imports pyarrow

        family = UserClassFamily(get_family_name(family_class.__name__), family_class, source)
    family.guide_key = _build_guide_key(source, family_class)
    return family


def get_family_name(family: str) -> str:
    """Return the default `Task.family` for a value of `tasks.family`: its last component, in snake case."""
    class_name = re.split("[.:]", family)[-1]
    return re.sub(r"(?<=.)(?=[A-Z])", "_", class_name).lower()


def import_object(name: str) -> Any:
    """Import `module.Name` or `file.py:Name`.

    The working directory, or the file's directory, is appended to `sys.path`, so that local modules can be imported.
    """
    file_name, _, attribute = name.rpartition(":")
    path = Path(file_name).expanduser().absolute() if file_name.endswith(".py") else None
    search_directory = str(path.parent) if path else os.getcwd()
    if search_directory not in sys.path:
        sys.path.append(search_directory)
    try:
        if path is None:
            return pkgutil.resolve_name(name)
        spec: Any = importlib.util.spec_from_file_location(f"r2orch_own_{path.stem}", path)
        module = importlib.util.module_from_spec(spec)
        sys.modules[spec.name] = module
        spec.loader.exec_module(module)
        return getattr(module, attribute)
    except (ImportError, AttributeError, ValueError, OSError, SyntaxError) as error:
        raise UsageError(f"cannot import {name}: {error}") from error


def _import_family_class(name: str) -> type:
    is_import_path = "." in name or ":" in name
    if name not in _BUILT_IN_FAMILIES and not is_import_path:
        raise UsageError(f"tasks.family: {name} is not one of {', '.join(_BUILT_IN_FAMILIES)}, nor file.py:Class")
    family_class = import_object(_BUILT_IN_FAMILIES.get(name, name))
    if not isinstance(family_class, type):
        raise UsageError(f"tasks.family: {name} must be a class, but its type is {type(family_class).__name__}")
    return family_class


def _build_guide_key(source: SourceConfig, family_class: type) -> str:
    """Return a key that changes with everything that the family's tool guide depends on.

    That is `closed_book` for a built-in family, and the module's source and the options for a user's class.
    """
    if source.family in _BUILT_IN_FAMILIES:
        return f"{source.family} closed_book" if source.options.get("closed_book") else source.family
    digest = hashlib.sha256(json.dumps(source.options, sort_keys=True, default=str).encode())
    if module_file := getattr(inspect.getmodule(family_class), "__file__", None):
        digest.update(Path(module_file).read_bytes())
    return f"{family_class.__name__} {digest.hexdigest()[:16]}"
