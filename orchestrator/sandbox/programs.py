"""Extracts a self-contained program for a function or class from the cells that a node has run.

The program is a backward slice of the cells' top-level statements, in their original order. Nothing is executed.
"""

import ast
import dis
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any

DEFINITION_HINT = "to pass a function or a class, define it by name at the top level of a cell"
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_IMPORTS = (ast.Import, ast.ImportFrom)
_UNCONDITIONAL_BINDINGS = (*_DEFINITIONS, *_IMPORTS, ast.Assign, ast.AnnAssign, ast.TypeAlias)
_MAIN_GUARD = "__name__ == '__main__'"
_MUTATING_FUNCTIONS = ("heap", "insort", "setattr", "shuffle")
"""Prefixes of the standard functions that change their first argument."""
_INTERPRETER_SETTINGS = ("setrecursionlimit", "set_int_max_str_digits")

type _Read = tuple[str, int, int]
"""A global's name, the position at which it is read, and the position at which its value is called."""


@dataclass
class CellSource:
    code: str
    completed_lines: int = sys.maxsize
    """The statements that end within this many lines have run."""


@dataclass(frozen=True)
class _Statement:
    node: ast.stmt
    text: str
    bound_names: frozenset[str]
    mutated_names: frozenset[str]
    """Globals whose items or attributes it assigns, or whose methods it calls for their effect."""
    immediate_reads: frozenset[str]
    deferred_reads: frozenset[str]
    """Globals that the functions it defines read when they are called."""
    deferred_writes: frozenset[str]


def extract_program(cells: Sequence[CellSource], names: Sequence[str]) -> str | None:
    """Return the source that defines `names[0]` and its aliases `names[1:]`, or None if no cell defines it."""
    statements = [statement for cell in cells for statement in _parse_cell(cell, names[0])]
    program_slice = _Slice(statements, names[0])
    if all(isinstance(statements[index].node, _IMPORTS) for index in program_slice.find_bindings(names[0])):
        return None
    program_slice.add_name(names[0])
    for alias in names[1:]:
        if all(isinstance(statements[index].node, ast.Assign) for index in program_slice.find_bindings(alias)):
            program_slice.add_name(alias)
    program_slice.add_setup_calls()
    return program_slice.format_program()


class _Slice:
    """A position is an index into `statements`, and stands for the state just before that statement runs."""

    def __init__(self, statements: list[_Statement], target: str) -> None:
        self._statements = statements
        self._target = target
        self._end = len(statements)
        self._selected: set[int] = set()
        self._visited: set[_Read] = set()

    def find_bindings(self, name: str, position: int | None = None) -> list[int]:
        """Return the statements that can have bound `name` at `position`, latest first."""
        indices = []
        for index in reversed(range(self._end if position is None else position)):
            statement = self._statements[index]
            if name in statement.bound_names:
                indices.append(index)
                # `import a.b` does not supersede `import a.c`.
                if isinstance(statement.node, _UNCONDITIONAL_BINDINGS) and f"import {name}." not in statement.text:
                    break
        return indices

    def add_name(self, name: str) -> None:
        self._add_reads([(name, self._end, self._end)])

    def add_setup_calls(self) -> None:
        """Add calls such as `build_table()`, which write a global that the program reads, and interpreter settings."""
        for index in reversed(range(self._end)):
            node = self._statements[index].node
            sets_decimal_context = isinstance(node, ast.Assign) and "getcontext()." in ast.unparse(node.targets[0])
            if sets_decimal_context:
                self._add_reads(self._select_statement(index, index))
            if not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)):
                continue
            callee = ast.unparse(node.value.func)
            required_names = {name for name, _, _ in self._visited}
            writes_required_name = callee not in required_names and any(
                self._statements[binding].deferred_writes & required_names
                and self._target not in self._statements[binding].deferred_reads
                for binding in self.find_bindings(callee, index)
            )
            if writes_required_name or callee.endswith(_INTERPRETER_SETTINGS):
                self._add_reads(self._select_statement(index, index))

    def format_program(self) -> str:
        texts = [statement.text for statement in self._statements]
        header = list(dict.fromkeys(text for text in texts if text.startswith("from __future__ ")))
        if ("asyncio", self._end, self._end) in self._visited and not self.find_bindings("asyncio"):
            header.append("import asyncio")  # It is predefined in a cell.
        body = [texts[index] for index in sorted(self._selected) if texts[index] not in header]
        return "\n\n".join([*header, *body]) + "\n"

    def _add_reads(self, pending: list[_Read]) -> None:
        """Select the statements on which the reads in `pending` depend, transitively."""
        while pending:
            read = pending.pop()
            if read in self._visited:
                continue
            self._visited.add(read)
            name, position, call_position = read
            bindings = self.find_bindings(name, position)
            for index in [*bindings, *self._find_mutations(name, bindings, position)]:
                pending += self._select_statement(index, call_position)

    def _find_mutations(self, name: str, bindings: list[int], position: int) -> Iterator[int]:
        if not bindings or name == "sys":  # `sys.stdin = io.StringIO(...)` only sets up a test.
            return
        is_data = not isinstance(self._statements[bindings[0]].node, (*_DEFINITIONS, *_IMPORTS))
        for index in range(bindings[-1] + 1, position):
            statement = self._statements[index]
            # A method call on a module, a class or a function is a test of it, such as `doctest.testmod()`.
            if name in statement.mutated_names and (is_data or isinstance(statement.node, (ast.Assign, *_DEFINITIONS))):
                yield index

    def _select_statement(self, index: int, call_position: int) -> list[_Read]:
        """Add a statement to the slice, and return its reads."""
        self._selected.add(index)
        statement = self._statements[index]
        reads = [(name, index, called) for name in statement.immediate_reads for called in (index, call_position)]
        return reads + [(name, call_position, call_position) for name in statement.deferred_reads]


def _parse_cell(cell: CellSource, target: str) -> Iterator[_Statement]:
    lines = cell.code.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    nodes: list[ast.stmt] = []
    for node in ast.parse(cell.code).body:
        if isinstance(node, ast.If) and ast.unparse(node.test) == _MAIN_GUARD:
            nodes += node.body
        else:
            nodes.append(node)
    for node in nodes:
        if (node.end_lineno or 0) > cell.completed_lines:
            return
        if isinstance(node, _DEFINITIONS) and node.col_offset == 0:  # Its comments and layout are kept.
            first_line = node.decorator_list[0].lineno if node.decorator_list else node.lineno
            while node.decorator_list and not lines[first_line - 1].startswith("@"):
                first_line -= 1
            yield _analyze_statement(node, "\n".join(lines[first_line - 1 : node.end_lineno]))
        else:
            stripped = ast.fix_missing_locations(_TestRemover(target).visit(node))
            yield _analyze_statement(stripped, ast.unparse(stripped))


class _TestRemover(ast.NodeTransformer):
    """Replaces assertions, prints and calls of `target` with `pass`, except inside functions and classes."""

    def __init__(self, target: str) -> None:
        self._test_names = {target, "print", "finish"}

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, _DEFINITIONS):
            return node
        if isinstance(node, ast.Assert):
            return ast.Pass()
        if isinstance(node, ast.Expr):
            callees = [call.func for call in ast.walk(node) if isinstance(call, ast.Call)]
            if any(isinstance(callee, ast.Name) and callee.id in self._test_names for callee in callees):
                return ast.Pass()
        return self.generic_visit(node)


def _analyze_statement(node: ast.stmt, text: str) -> _Statement:
    code = compile(ast.Module([node], []), "<statement>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    bound_names = _collect_operands(code, "STORE_NAME", "STORE_GLOBAL")
    if isinstance(node, ast.ImportFrom) and node.names[0].name == "*":
        module = sys.modules.get(node.module or "")
        bound_names |= set(getattr(module, "__all__", dir(module)))
    immediate_reads = _collect_operands(code, "LOAD_NAME", "LOAD_GLOBAL")
    deferred_reads: set[str] = set()
    deferred_writes: set[str] = set()
    for nested in _walk_nested_code(code):
        deferred_reads |= _collect_operands(nested, "LOAD_GLOBAL", "LOAD_FROM_DICT_OR_GLOBALS")
        deferred_writes |= _collect_operands(nested, "STORE_GLOBAL")
        # Only a class body has these instructions, and it runs when the class is defined.
        immediate_reads |= _collect_operands(nested, "LOAD_NAME") - _collect_operands(nested, "STORE_NAME")
        deferred_reads |= _collect_operands(nested, "LOAD_NAME") & _collect_operands(nested, "STORE_NAME")
    mutated_names = _collect_mutated_names(node)
    if isinstance(node, _DEFINITIONS):
        deferred_writes |= mutated_names & deferred_reads
        # `@dispatcher.register` changes `dispatcher`.
        mutated_names = {_get_root_name(decorator) for decorator in node.decorator_list if _is_registration(decorator)}
    else:
        immediate_reads |= deferred_reads  # A generator expression or a sort key runs immediately.
    return _Statement(
        node=node,
        text=text,
        bound_names=frozenset(bound_names),
        mutated_names=frozenset(mutated_names & immediate_reads),
        immediate_reads=frozenset(immediate_reads),
        deferred_reads=frozenset(deferred_reads),
        deferred_writes=frozenset(deferred_writes),
    )


def _collect_operands(code: CodeType, *operations: str) -> set[str]:
    return {instruction.argval for instruction in dis.get_instructions(code) if instruction.opname in operations}


def _walk_nested_code(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _walk_nested_code(constant)


def _collect_mutated_names(statement: ast.stmt) -> set[str]:
    names = set()
    for node in ast.walk(statement):
        if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            names.add(_get_root_name(node))
        elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            if isinstance(node.value.func, ast.Attribute):
                names.add(_get_root_name(node.value.func))
            if node.value.args and ast.unparse(node.value.func).rpartition(".")[2].startswith(_MUTATING_FUNCTIONS):
                names.add(_get_root_name(node.value.args[0]))
    return names


def _is_registration(decorator: ast.expr) -> bool:
    return ".register" in ast.unparse(decorator)


def _get_root_name(node: ast.expr) -> str:
    """Return `a` for `a.b[0].c()`, and "" for an expression that does not start with a name."""
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else ""
