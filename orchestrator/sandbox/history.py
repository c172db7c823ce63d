"""The source of the cells that a node's process has run, for `inspect`, tracebacks and `finish(function)`."""

import ast
import inspect
import linecache
import traceback
from typing import Any

from orchestrator.sandbox.programs import DEFINITION_HINT, CellSource, extract_program


class CellHistory:
    def __init__(self, variables: dict[str, Any]) -> None:
        self._variables = variables
        self._cells: dict[str, CellSource] = {}
        """The cells that compiled, by file name."""
        self._get_module_file = inspect.getfile
        inspect.getfile = self._get_file  # type: ignore[assignment]

    def get_next_filename(self) -> str:
        return f"<cell {len(self._cells) + 1}>"

    def add_cell(self, code: str) -> None:
        filename = self.get_next_filename()
        self._cells[filename] = CellSource(code)
        linecache.cache[filename] = (len(code), None, [f"{line}\n" for line in code.split("\n")], filename)

    def record_error(self, error: BaseException) -> int | None:
        """Mark where the running cell stopped. Return the innermost line of a cell in the traceback."""
        frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
        frames = [(filename, line) for filename, line in frames if filename in self._cells]
        if not frames:
            return None
        filename, line = frames[0]
        self._cells[filename].completed_lines = line - 1
        return frames[-1][1]

    def extract_source(self, definition: object) -> str:
        """Return the program that defines a function or a class. For a method, it defines the method's class."""
        names = self._find_global_names(definition)
        program = extract_program(self._list_executed_cells(), names) if names else None
        if program is None:
            raise TypeError(DEFINITION_HINT)
        return program

    def _find_global_names(self, definition: object) -> list[str]:
        """Return the globals that are bound to `definition`. The name of its `def` or `class` statement is first."""
        names = [name for name, value in self._variables.items() if value is definition and name != "_"]
        top_level_name = getattr(definition, "__qualname__", "").partition(".")[0]
        is_method = not names and isinstance(self._variables.get(top_level_name), type)
        if top_level_name in names or is_method:
            return list(dict.fromkeys([top_level_name, *names]))
        return names

    def _list_executed_cells(self) -> list[CellSource]:
        """Return the cells so far. The running cell counts as completed up to the end of its current statement."""
        cells = list(self._cells.values())
        running_filename = next(reversed(self._cells))
        for frame, line in traceback.walk_stack(inspect.currentframe()):
            if frame.f_code.co_filename == running_filename and frame.f_code.co_name == "<module>":
                statements = ast.parse(cells[-1].code).body
                last_line = max(node.end_lineno or 0 for node in statements if node.lineno <= line)
                cells[-1] = CellSource(cells[-1].code, last_line)
        return cells

    def _get_file(self, value: Any) -> str:
        """Replace `inspect.getfile`, because a class records its module and its first line, but not its cell."""
        if isinstance(value, type) and value.__module__ == "__main__":
            for filename, cell in reversed(self._cells.items()):
                for node in ast.walk(ast.parse(cell.code)):
                    if isinstance(node, ast.ClassDef) and node.name == value.__name__:
                        first_line = node.decorator_list[0].lineno if node.decorator_list else node.lineno
                        if first_line == vars(value).get("__firstlineno__"):
                            return filename
        return self._get_module_file(value)
