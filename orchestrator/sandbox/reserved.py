"""Keeps `finish`, `launch_subagent` and the tools callable, whatever a cell binds to their names."""

import ast
from collections.abc import Callable, Mapping
from typing import Any

_RESOLVER = "__resolve_callee__"


class ReservedNames:
    """A variable may shadow a reserved name and keeps its value, but a call of that name reaches the original."""

    def __init__(self, functions: Mapping[str, Callable[..., Any]], variables: dict[str, Any]) -> None:
        self._functions = functions
        self._variables = variables
        variables.update(functions)
        variables[_RESOLVER] = self._resolve_callee

    def rewrite_cell(self, module: ast.Module, code: str) -> None:
        """Route calls of reserved names through the resolver, and let a failed import of them pass."""
        if not any(name in code for name in self._functions):
            return
        for node in list(ast.walk(module)):
            if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id in self._functions:
                resolver = ast.copy_location(ast.Name(_RESOLVER, ast.Load()), node.func)
                name = ast.copy_location(ast.Constant(node.func.id), node.func)
                node.func = ast.copy_location(ast.Call(resolver, [name, node.func], []), node.func)
        for index, statement in enumerate(module.body):
            if isinstance(statement, ast.Import | ast.ImportFrom) and all(
                alias.name in self._functions and alias.asname is None for alias in statement.names
            ):
                handler = ast.ExceptHandler(ast.Name("ImportError", ast.Load()), None, [ast.Pass()])
                guarded = ast.copy_location(ast.Try([statement], [handler], [], []), statement)
                module.body[index] = ast.fix_missing_locations(guarded)

    def restore_functions(self) -> str:
        """Undo a cell's deletion or redefinition of reserved functions. Return the notice to add to its output."""
        notice = ""
        for name, function in self._functions.items():
            value = self._variables.setdefault(name, function)
            if value is not function and callable(value):
                self._variables[name] = function
                notice += f"`{name}` is predefined and has been restored: call it without defining or importing it.\n"
        return notice

    def _resolve_callee(self, name: str, value: Any) -> Any:
        return value if callable(value) else self._functions[name]
