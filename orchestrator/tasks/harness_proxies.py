"""Proxies for the functions, classes and objects of the other process of a code test. This never runs in the host.

The two peers take turns. While one waits for a reply it serves the other's requests, so callbacks work.
"""

import asyncio
import contextlib
import copy
import inspect
import io
import sys
import types
from collections.abc import Callable, Collection
from typing import Any

from orchestrator.tasks.harness_values import DATA_TYPES, ValueCodec, copy_as_data

_NUMERIC_OPERATORS = ("add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow")
_BITWISE_OPERATORS = ("and", "or", "xor", "lshift", "rshift")
ARITHMETIC_METHODS = frozenset(
    f"__{prefix}{name}__" for name in (*_NUMERIC_OPERATORS, *_BITWISE_OPERATORS) for prefix in ("", "r", "i")
)
COMPARISON_METHODS = frozenset(("__eq__", "__lt__", "__le__", "__gt__", "__ge__"))
PROTOCOL_METHODS = frozenset(
    f"__{name}__"
    for name in ("call", "iter", "next", "len", "bool", "str", "repr", "getitem", "contains", "enter", "exit")
)
_OTHER_METHODS = ("setitem", "delitem", "reversed", "neg", "pos", "abs", "invert", "round", "int", "float", "index")
_SPECIAL_METHODS = sorted(
    {*ARITHMETIC_METHODS, *COMPARISON_METHODS, *PROTOCOL_METHODS, "__format__", "__await__"}
    | {f"__{name}__" for name in _OTHER_METHODS}
)
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "getattr": getattr,
    "setattr": setattr,
    "delattr": delattr,
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "copy_as_data": copy_as_data,
    "__await__": lambda awaitable: asyncio.run(awaitable),
}
_CONTROL_FLOW_MODULES = ("unittest", "doctest", "bdb")
"""Their exceptions skip or stop a test."""
_MAX_PRINTED_CHARS = 1 << 20


class Proxy:
    """The base of every proxy for an instance."""


class ProxyClass(type):
    """The base of the metaclass of every proxy for a class."""


class Peer(ValueCodec):
    """One end of the remote procedure calls. `relay` sends a message to the other end, and returns its next one."""

    def __init__(self, first_id: int, relay: Callable[[str], str], common_classes: Collection[str]) -> None:
        super().__init__(first_id)
        self.module = types.ModuleType("solution")
        """The namespace of this side's code."""
        self.common_classes = common_classes
        self.output_buffer = io.StringIO()
        """What is written here is printed by the other side."""
        self._relay = relay
        self._objects: dict[int, Any] = {}
        """By handle: this side's exported objects, and its proxies for the other side's."""
        self._handles: dict[int, int] = {}
        """From `id(object)` to its handle."""
        self._remote_handles: set[int] = set()
        self._hashes: dict[int, int] = {}
        self._metaclass = self._make_metaclass()

    def send_request(self, operation: str, *args: Any, **kwargs: Any) -> Any:
        """Run `operation` in the other process, and return its result or raise its exception."""
        message_type, value = self._exchange_message("request", (operation, args, tuple(kwargs.items())))
        while message_type == "request":
            reply = self._serve_request(*value)
            del value  # This lets the reply release the arguments.
            message_type, value = self._exchange_message(*reply)
        if message_type == "return":
            return value
        if not isinstance(value, Exception) or (isinstance(value, StopIteration) and operation != "__next__"):
            raise RuntimeError("the call raised")  # StopIteration would end a test's loop silently.
        raise value

    def _exchange_message(self, message_type: str, value: Any) -> tuple[str, Any]:
        printed = self.output_buffer.getvalue()[:_MAX_PRINTED_CHARS]
        self.output_buffer.seek(0)
        self.output_buffer.truncate()
        reply = self._relay(self.encode_message([message_type, value, printed]))
        message_type, value, printed = self.decode_message(reply)
        if printed:
            sys.stdout.write(printed)
        return message_type, value

    def _serve_request(self, operation: str, args: tuple[Any, ...], kwargs: Any) -> tuple[str, Any]:
        try:
            return "return", self.run_operation(operation, args, dict(kwargs))
        except Exception as error:
            return "raise", error.with_traceback(None)

    def run_operation(self, operation: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if operation in _FUNCTIONS:
            return _FUNCTIONS[operation](*args)
        if operation not in _SPECIAL_METHODS:
            raise TypeError(f"unknown operation {operation}")
        return getattr(type(args[0]), operation)(*args, **kwargs)

    def call_special_method(self, name: str, proxy: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if name == "__exit__":
            args = (*args[:2], None)  # A traceback cannot be sent.
        return self.send_request(name, proxy, *args, **kwargs)

    def get_attribute(self, proxy: Any, name: str) -> Any:
        # Libraries probe for special attributes, and pytest for its marks and fixtures.
        if (name.startswith("__") and name != "__name__") or "pytest" in name or self.is_decoding:
            raise AttributeError(name)
        return self.send_request("getattr", proxy, name)

    def is_reference(self, value: Any) -> bool:
        return isinstance(value, Proxy | type | BaseException)

    def is_common_class(self, cls: type) -> bool:
        return cls.__name__ in self.common_classes and cls.__module__.partition(".")[0] not in sys.stdlib_module_names

    def get_common_class(self, name: str) -> Any:
        return getattr(self.module, name)

    def encode_reference(self, value: Any) -> list[Any]:
        if self._handles.get(id(value)) in self._remote_handles:
            return ["handle", self._handles[id(value)]]
        if isinstance(value, BaseException):
            fields = (type(value), value.args, str(value), tuple(vars(value).items()))
            return ["exception", self.encode_value(fields)]
        if isinstance(value, type):
            if _find_library_class(value.__module__, value.__name__) is value:
                return ["library_class", value.__module__, value.__name__]
            return ["common_class", value.__name__] if self.is_common_class(value) else self._describe_class(value)
        hash_value = None
        with contextlib.suppress(Exception):
            hash_value = hash(value)
        return ["object", self._export_object(value), self._describe_class(type(value)), hash_value]

    def _describe_class(self, cls: type) -> list[Any]:
        is_exception = issubclass(cls, BaseException)
        bases = [
            self.encode_reference(base) if is_exception else self._describe_class(base)
            for base in cls.__bases__
            if base is not object and issubclass(base, BaseException) == is_exception
        ]
        defined_names = set[str]().union(*map(vars, cls.__mro__))
        methods = [name for name in _SPECIAL_METHODS if name in defined_names]
        return ["class", self._export_object(cls), cls.__name__, bases, methods, is_exception]

    def _export_object(self, value: Any) -> int:
        if id(value) not in self._handles:
            self._register_object(next(self.ids), value)
        return self._handles[id(value)]

    def _register_object(self, handle: int, value: Any) -> None:
        self._objects[handle] = value
        self._handles[id(value)] = handle

    def decode_reference(self, tag: str, *fields: Any) -> Any:
        if tag == "common_class":
            return self.get_common_class(*fields)
        if tag == "library_class":
            return _find_library_class(*fields) or Exception
        if tag == "exception":
            return _build_exception(*self.decode_value(fields[0]))
        handle = fields[0]
        if handle not in self._objects:
            proxy = self._make_class(*fields[1:]) if tag == "class" else self._make_instance(*fields[1:])
            self._register_object(handle, proxy)
            self._remote_handles.add(handle)
        return self._objects[handle]

    def _make_instance(self, class_description: list[Any], hash_value: int | None) -> Any:
        cls = self.decode_value(class_description)
        if not isinstance(cls, ProxyClass):
            raise TypeError("a proxy needs a proxy class")
        proxy: Any = object.__new__(cls)  # type: ignore[arg-type]
        if hash_value is not None:
            self._hashes[id(proxy)] = int(hash_value)
        return proxy

    def _make_class(self, name: str, base_descriptions: list[Any], methods: list[str], is_exception: bool) -> type:
        bases = [self.decode_value(description) for description in base_descriptions]
        if is_exception:
            bases = [base for base in bases if issubclass(base, Exception)] or [Exception]
            return type(name, tuple(bases), {"__str__": _format_exception, "__test__": False})
        namespace: dict[str, Any] = {name: self._make_method(name) for name in _SPECIAL_METHODS if name in methods}
        namespace.update(
            __getattr__=lambda proxy, name: self.get_attribute(proxy, name),
            __setattr__=lambda proxy, name, value: self.send_request("setattr", proxy, name, value),
            __delattr__=lambda proxy, name: self.send_request("delattr", proxy, name),
            __copy__=lambda proxy: self.send_request("copy", proxy),
            __deepcopy__=lambda proxy, _: self.send_request("deepcopy", proxy),
            __hash__=lambda proxy: self._hashes.get(id(proxy), id(proxy)),
            __test__=False,
        )
        if name == "generator":
            namespace["__class__"] = types.GeneratorType  # `isinstance` and `inspect.isgenerator` read it.
        proxy_bases = tuple(base for base in bases if isinstance(base, ProxyClass))
        return self._metaclass(name, proxy_bases or (Proxy,), namespace)

    def _make_method(self, name: str) -> Callable[..., Any]:
        def call_method(proxy: Any, /, *args: Any, **kwargs: Any) -> Any:
            if self.is_decoding:  # A set is comparing two proxies, and no request can be sent during decoding.
                return NotImplemented
            return self.call_special_method(name, proxy, args, kwargs)

        def await_result(proxy: Any) -> Any:
            yield from ()
            return self.send_request("__await__", proxy)

        return await_result if name == "__await__" else call_method

    def _make_metaclass(self) -> Any:
        namespace: dict[str, Any] = {
            name: self._make_method(name) for name in ("__call__", "__iter__", "__len__", "__getitem__")
        }
        namespace.update(
            __getattr__=lambda cls, name: self.get_attribute(cls, name),
            __setattr__=lambda cls, name, value: self.send_request("setattr", cls, name, value),
            __bool__=lambda _: True,
        )
        return type("ProxyClass", (ProxyClass,), namespace)


def _find_library_class(module_name: str, name: str) -> type | None:
    """Return a data type, or an ordinary exception of a loaded library. Nothing else is looked up by name."""
    cls = vars(sys.modules[module_name]).get(name) if module_name in sys.modules else None
    package = module_name.partition(".")[0]
    is_library = package in (*sys.stdlib_module_names, "numpy", "pandas") and package not in _CONTROL_FLOW_MODULES
    if not (is_library and inspect.isclass(cls) and cls.__module__ == module_name and package != "__main__"):
        return None
    return cls if cls in DATA_TYPES or issubclass(cls, Exception) else None


def _build_exception(cls: Any, args: tuple[Any, ...], text: str, attributes: Any) -> Exception:
    if not issubclass(cls, Exception):
        return RuntimeError(text)
    error: Exception = cls.__new__(cls, *args)
    error.args = args
    vars(error).update(attributes, __message__=str(text))
    return error


def _format_exception(error: Exception) -> str:
    return vars(error).get("__message__") or Exception.__str__(error)
