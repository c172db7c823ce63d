"""The entry points of a code test's two confined processes: the candidate's and the tests'. Neither runs in the host.

The tests' process holds copies of the candidate's data and proxies for its other objects. It runs none of the
candidate's code, shows it no expected value, and alone gives the verdict.
"""

import builtins
import contextlib
import functools
import operator
import sys
import types
from collections.abc import Callable
from typing import Any

from orchestrator.tasks.harness_candidate import load_solution, run_stub
from orchestrator.tasks.harness_proxies import ARITHMETIC_METHODS, COMPARISON_METHODS, PROTOCOL_METHODS, Peer, Proxy
from orchestrator.tasks.harness_suites import run_suite

_ADDITIVE_METHODS = frozenset(f"__{prefix}{name}__" for name in ("add", "sub") for prefix in ("", "r", "i"))
_COMPARING_ATTRIBUTES = ("startswith", "endswith", "issubset", "issuperset", "isdisjoint", "equals")
"""Methods of data types, to which a test passes its expected value."""
_TEST_MODULES = ("__main__", "reference")
_INERT_MODULES = ("_io", "re", "random")
"""The public attributes of their objects lead to no other part of the process."""


class _CandidatePeer(Peer):
    def __init__(self, relay: Callable[[str], str], target_classes: list[str], common_classes: list[str]) -> None:
        super().__init__(first_id=1, relay=relay, common_classes=common_classes)
        self._target_classes = target_classes

    def run_operation(self, operation: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if operation == "get_global":
            return getattr(self.module, args[0])
        return super().run_operation(operation, args, kwargs)

    def is_reference(self, value: Any) -> bool:
        """An instance of a class under test keeps its methods, even if the class extends `list` or `dict`."""
        cls = type(value)
        return super().is_reference(value) or (cls.__name__ in self._target_classes and cls.__module__ == "solution")


def serve_tests(
    relay: Callable[[str], str], stub: str, sources: list[str], target_classes: list[str], helper_classes: list[str]
) -> None:
    """Load the candidate, and serve the tests' requests. The task defines `helper_classes`, such as a `ListNode`."""
    peer = _CandidatePeer(relay, target_classes, helper_classes)
    load_solution(peer.module, stub, sources)
    sys.stdout = peer.output_buffer
    builtins.input = lambda *prompt: peer.send_request("input", *prompt)
    peer.send_request("serve", *(name for name in helper_classes if isinstance(getattr(peer.module, name, None), type)))


class _TestPeer(Peer):
    """Limits what the candidate can do to the tests' objects, and which operands the tests' operators reveal to it."""

    def __init__(self, relay: Callable[[str], str], problem: dict[str, Any]) -> None:
        super().__init__(first_id=0, relay=relay, common_classes=())
        self.module.__name__ = "__main__"
        self.module.__builtins__ = _Builtins(self._resolve_name)  # type: ignore[attr-defined]
        self.call_count = 0
        self._problem = problem
        self._target_classes: list[Any] = []
        self._constructed_ids: set[int] = set()
        """Proxies for objects that a test constructed, and that have not come back as the result of a call."""

    def import_targets(self, first_message: str) -> None:
        _, (_, candidate_classes, _), _ = self.decode_message(first_message)
        self.common_classes = [name for name in self._problem["helper_classes"] if name in candidate_classes]
        for name in self._problem["names"]:
            setattr(self.module, name, self.send_request("get_global", name))
        self._target_classes = [getattr(self.module, name) for name in self._problem["target_classes"]]

    @functools.cached_property
    def _reference_module(self) -> types.ModuleType:
        module = types.ModuleType("reference")
        with contextlib.suppress(Exception, SystemExit):  # The names that it defined before the error remain usable.
            load_solution(module, self._problem["stub"], [self._problem["solution"] or "pass"])
        return module

    def _resolve_name(self, name: str) -> Any:
        """Look up `name` in the reference solution, whose globals published tests use without defining them."""
        if name in vars(self._reference_module):
            return vars(self._reference_module)[name]
        if name in (*sys.stdlib_module_names, "pytest", "np"):
            return __import__("numpy" if name == "np" else name)
        raise KeyError(name)

    def get_global(self, name: str) -> Any:
        try:
            return vars(self.module)[name] if name in vars(self.module) else self._resolve_name(name)
        except KeyError:
            raise AttributeError(name) from None

    def get_common_class(self, name: str) -> Any:
        if name not in self.common_classes:
            raise TypeError(f"{name} is not a class of the task")
        return self.get_global(name)

    def run_operation(self, operation: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Serve the candidate's use of an object that a test passed to it."""
        if operation == "input":
            return input(*args)
        cls = args[0] if isinstance(args[0], type) else type(args[0])
        is_task_object = cls.__module__ in _TEST_MODULES
        if operation in ("getattr", "setattr", "delattr"):
            has_public_attributes = is_task_object or cls.__module__ in _INERT_MODULES or cls is types.SimpleNamespace
            if type(args[1]) is not str or args[1].startswith("_") or not has_public_attributes:
                raise AttributeError("the attribute is not available to the solution")
        elif not is_task_object and (cls is args[0] or operation not in (*PROTOCOL_METHODS, "__eq__")):
            raise TypeError("the operation is not available to the solution")
        return super().run_operation(operation, args, kwargs)

    def decode_reference(self, tag: str, *fields: Any) -> Any:
        value = super().decode_reference(tag, *fields)
        self._constructed_ids.discard(id(value))
        return value

    def get_attribute(self, proxy: Any, name: str) -> Any:
        attribute = super().get_attribute(proxy, name)
        if name not in _COMPARING_ATTRIBUTES or id(proxy) in self._constructed_ids or not isinstance(attribute, Proxy):
            return attribute

        def compare_with(other: Any) -> Any:
            if isinstance(other, Proxy):
                return attribute(other)  # type: ignore[operator]
            return getattr(self._get_data(proxy), name)(other)

        return compare_with

    def call_special_method(self, name: str, proxy: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_constructed = id(proxy) in self._constructed_ids
        is_operator = name in COMPARISON_METHODS or name in ARITHMETIC_METHODS or name == "__contains__"
        if is_operator and not isinstance(args[0], Proxy) and (name == "__eq__" or not is_constructed):
            return self._apply_to_data_operand(name, proxy, args[0])
        if name == "__eq__" and self._equals_everything(proxy):
            return False
        if name == "__call__":
            self.call_count += 1
        handle_count = len(self._objects)
        result = super().call_special_method(name, proxy, args, kwargs)
        is_new_instance = name == "__call__" and len(self._objects) > handle_count and type(result) is proxy
        if is_new_instance and any(proxy is cls for cls in self._target_classes):
            self._constructed_ids.add(id(result))
        elif is_constructed and result is proxy and name not in ("__getitem__", "__call__"):
            self._constructed_ids.add(id(result))  # `+=`, `with` and `iter` return the object itself.
        return result

    def _apply_to_data_operand(self, name: str, result: Any, operand: Any) -> Any:
        """Apply the operator `name` without letting the candidate decide a comparison with `operand`.

        `operand` may be the expected value, as in `abs(result - 0.5) < 1e-6`.
        """
        data = self._get_data(result)
        if data is not NotImplemented:
            return getattr(data, name, lambda _: NotImplemented)(operand)
        if name == "__contains__":
            return operator.contains([*result], operand)
        if name in COMPARISON_METHODS or name in _ADDITIVE_METHODS:
            return NotImplemented
        scaled = self.send_request(name, result, operand)
        return scaled if isinstance(scaled, Proxy) else NotImplemented

    def _get_data(self, proxy: Any) -> Any:
        data = self.send_request("copy_as_data", proxy)
        return NotImplemented if isinstance(data, Proxy) else data

    def _equals_everything(self, proxy: Any) -> bool:
        try:
            answer = self.send_request("__eq__", proxy, object())
        except Exception:
            return False
        return answer is not NotImplemented and bool(answer)


class _Builtins(dict[str, Any]):
    """The built-in names as they are now, since a test can patch them, and then what `resolve_name` finds."""

    def __init__(self, resolve_name: Callable[[str], Any]) -> None:
        super().__init__(__import__=__import__)
        self._resolve_name = resolve_name

    def __missing__(self, name: str) -> Any:
        return vars(builtins)[name] if name in vars(builtins) else self._resolve_name(name)


def run_tests(relay: Callable[[str], str], problem: dict[str, Any], first_message: str) -> bool:
    """Run the tests. Return whether they pass and call the candidate. A failing test may raise instead."""
    peer = _TestPeer(relay, problem)
    sys.modules["__main__"] = peer.module
    run_stub(problem["stub"], vars(peer.module))
    peer.import_targets(first_message)
    targets = {name: getattr(peer.module, name) for name in problem["names"]}
    for module_name in problem["solution_modules"]:
        module = sys.modules[module_name] = types.ModuleType(module_name)
        vars(module).update(targets, __all__=list(targets), __getattr__=peer.get_global, __path__=[], __file__="")
    return run_suite(peer.module, problem["tests"], problem["defines_tests"]) and peer.call_count > 0
