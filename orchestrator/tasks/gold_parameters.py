"""Finds the constructor parameters of a user's class that only scoring needs, so that a new question can omit them."""

import ast
import inspect
import textwrap
import typing
from typing import Any

from orchestrator.tasks.columns import ANSWER_COLUMNS

_SCORING_METHODS = ("score", "solution")
_GOLD_NAMES = (*ANSWER_COLUMNS, "gold", "expected", "reference", "solution")


def build_gold_placeholders(family_class: type) -> dict[str, Any]:
    """Return an empty value for each required parameter that is named as an answer, or is read only to score."""
    scoring_names = _find_scoring_only_parameters(family_class)
    return {
        name: _build_empty_value(parameter.annotation)
        for name, parameter in inspect.signature(family_class).parameters.items()
        if parameter.default is parameter.empty and (name.lower() in _GOLD_NAMES or name in scoring_names)
    }


def _find_scoring_only_parameters(family_class: type) -> set[str]:
    """Return the parameters that flow only into attributes which nothing but `score` and `solution` reads."""
    try:
        definition = ast.parse(textwrap.dedent(inspect.getsource(family_class)))
    except OSError, TypeError:
        return set()
    methods = {
        node.name: node for node in ast.walk(definition) if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
    }
    other_methods = [method for name, method in methods.items() if name not in _SCORING_METHODS]
    used_attributes = {"goal", "context"}
    for method in other_methods:
        used_attributes |= _find_loaded_attributes(method)
    parameters = set(inspect.signature(family_class).parameters)
    if "__init__" not in methods:  # a dataclass, whose fields are its parameters
        return parameters - used_attributes
    for statement in methods["__init__"].body:
        for target, value in _split_assignment(statement):
            is_scoring_attribute = isinstance(target, ast.Attribute) and target.attr not in used_attributes
            if not is_scoring_attribute:
                parameters -= {node.id for node in ast.walk(value) if isinstance(node, ast.Name)}
    return parameters


def _find_loaded_attributes(node: ast.AST) -> set[str]:
    return {
        child.attr for child in ast.walk(node) if isinstance(child, ast.Attribute) and isinstance(child.ctx, ast.Load)
    }


def _split_assignment(statement: ast.stmt) -> list[tuple[ast.expr | None, ast.AST]]:
    """Return each target with its value. Any other statement is a value without a target."""
    match statement:
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if len(targets) == len(values):
            return list(zip(targets, values, strict=True))
        case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.expr() as value):
            return [(target, value)]
    return [(None, statement)]


def _build_empty_value(annotation: Any) -> Any:
    """Return the empty value of a built-in type, or else "0", which `int()`, `float()` and `json.loads()` accept."""
    value_type = typing.get_origin(annotation) or annotation
    return value_type() if value_type in (int, float, bool, list, dict, tuple, set) else "0"
