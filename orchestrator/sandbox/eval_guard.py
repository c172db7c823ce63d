"""Restricts what a library's scorer may `eval`, so that an answer can neither name the gold nor forge its score."""

import builtins
import dis
import sys
from types import CodeType
from typing import Any

_FORBIDDEN_BUILTINS = frozenset(vars(builtins)) - {"abs", "max", "min", "pow", "round", "sum"}
_FORBIDDEN_OPERATIONS = frozenset({"LOAD_ATTR", "MAKE_FUNCTION"})


def install_eval_guard() -> None:
    """Restrict code that is compiled from a string to literals and operators. SymPy's parser may also use its names."""
    sys.addaudithook(_check_event)


def _check_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event != "exec":
        return
    code = arguments[0]
    if not isinstance(code, CodeType) or not code.co_filename.startswith("<"):
        return
    calling_package = str(sys._getframe(1).f_globals.get("__name__")).partition(".")[0]
    if calling_package in sys.stdlib_module_names:  # It imports modules, and generates dataclasses and named tuples.
        return
    forbidden_names = set(code.co_names)
    if calling_package == "sympy":
        forbidden_names &= _FORBIDDEN_BUILTINS
    if forbidden_names or any(operation.opname in _FORBIDDEN_OPERATIONS for operation in dis.get_instructions(code)):
        raise ValueError("an evaluated answer may use no variable, attribute or function definition")
