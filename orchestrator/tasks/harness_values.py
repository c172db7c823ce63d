"""Copies values between the two processes of a code test. This module runs in those processes, never in the host.

Data is rebuilt from the receiver's own types, so the sender cannot attach behaviour to a copy. A mutable value stays
shared: each message carries the changes to those that both sides still hold, so mutation and identity are preserved.
"""

import collections
import datetime
import enum
import itertools
import json
import numbers
import pathlib
import sys
import zoneinfo
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from decimal import Decimal
from fractions import Fraction
from typing import Any

_JSON_TYPES = frozenset((type(None), bool, int, float, str))
_DICT_VIEWS: dict[type, str] = {type({}.keys()): "keys", type({}.values()): "values", type({}.items()): "items"}


def _read_datetime(value: datetime.datetime) -> list[Any]:
    return [value.isoformat(), getattr(value.tzinfo, "key", None), value.fold]


def _build_datetime(text: str, zone_key: str | None, fold: int) -> datetime.datetime:
    value = datetime.datetime.fromisoformat(text).replace(fold=fold)
    return value.replace(tzinfo=zoneinfo.ZoneInfo(zone_key)) if zone_key else value


def _build_time(text: str, fold: int) -> datetime.time:
    return datetime.time.fromisoformat(text).replace(fold=fold)


# A subclass precedes its base. Each entry is a type, a function that gives its parts, and one that takes them.
_IMMUTABLE_TYPES: dict[str, tuple[type, Callable[[Any], Iterable[Any]], Callable[..., Any]]] = {
    "tuple": (tuple, tuple.__iter__, lambda *items: items),
    "int": (int, lambda value: [int.__int__(value)], int),
    "float": (float, lambda value: [float.__float__(value)], float),
    "str": (str, lambda value: [str.__str__(value)], str),
    "frozenset": (frozenset, list, lambda *items: frozenset(items)),
    "bytes": (bytes, lambda value: [value.hex()], bytes.fromhex),
    "complex": (complex, lambda value: [value.real, value.imag], complex),
    "decimal": (Decimal, lambda value: [str(value)], Decimal),
    "fraction": (Fraction, lambda value: value.as_integer_ratio(), Fraction),
    "range": (range, lambda value: [value.start, value.stop, value.step], range),
    "slice": (slice, lambda value: [value.start, value.stop, value.step], slice),
    "datetime": (datetime.datetime, _read_datetime, _build_datetime),
    "date": (datetime.date, lambda value: [value.isoformat()], datetime.date.fromisoformat),
    "time": (datetime.time, lambda value: [value.isoformat(), value.fold], _build_time),
    "timedelta": (
        datetime.timedelta,
        lambda value: [value.days, value.seconds, value.microseconds],
        datetime.timedelta,
    ),
    "timezone": (datetime.timezone, lambda value: [value.utcoffset(None)], datetime.timezone),
    "zone": (zoneinfo.ZoneInfo, lambda value: [value.key], zoneinfo.ZoneInfo),
    "path": (pathlib.PurePath, lambda value: [str(value)], pathlib.Path),
    "not_implemented": (type(NotImplemented), lambda _: [], lambda: NotImplemented),
}
_MUTABLE_TYPES: dict[str, type] = {
    cls.__name__: cls for cls in (list, set, bytearray, collections.deque, collections.Counter, collections.OrderedDict)
} | {"defaultdict": collections.defaultdict, "dict": dict}
DATA_TYPES = (bool, type(None), object, *(entry[0] for entry in _IMMUTABLE_TYPES.values()), *_MUTABLE_TYPES.values())


class ValueCodec(ABC):
    """One side's encoder and decoder. A subclass decides what becomes of objects that are not data."""

    def __init__(self, first_id: int) -> None:
        self.ids = itertools.count(first_id, 2)
        """One side's ids are even and the other's are odd, so they never collide."""
        self.is_decoding = False
        self._shared: dict[int, Any] = {}
        self._shared_ids: dict[int, int] = {}
        """From `id(value)` to its key in `_shared`."""
        self._snapshots: dict[int, str] = {}
        self._new_headers: list[list[Any]] = []

    @abstractmethod
    def is_reference(self, value: Any) -> bool:
        """Return whether `value` is sent by reference even if it is an instance of a data type."""

    @abstractmethod
    def encode_reference(self, value: Any) -> list[Any]: ...

    @abstractmethod
    def decode_reference(self, tag: str, *fields: Any) -> Any: ...

    @abstractmethod
    def is_common_class(self, cls: type) -> bool:
        """Return whether both sides define a class with the name of `cls`, so that its instances are copied."""

    @abstractmethod
    def get_common_class(self, name: str) -> Any: ...

    def encode_message(self, payload: list[Any]) -> str:
        encoded_payload = self._encode_items(payload)
        changes = self._collect_changes()
        headers = self._new_headers
        self._new_headers = []
        # A value that only `_shared` holds has two references: that one, and the argument.
        released = [self._release_value(key) for key in list(self._shared) if sys.getrefcount(self._shared[key]) <= 2]
        return json.dumps([headers, changes, encoded_payload, released])

    def decode_message(self, message: str) -> list[Any]:
        headers, changes, payload, released = json.loads(message)
        self.is_decoding = True
        try:
            for key, *header in headers:
                self._share_value(key, self._create_mutable(*header))
            # An instance gets its attributes before a set or a dict hashes it.
            for key, text in sorted(changes, key=lambda change: isinstance(self._shared[change[0]], set | dict)):
                _write_items(self._shared[key], self._decode_items(json.loads(text)))
            values = self._decode_items(payload)
        finally:
            self.is_decoding = False
        for key in set(released):
            self._release_value(key)
        for key, _ in changes:
            if key in self._shared:
                self._snapshots[key] = self._take_snapshot(key)
        return values

    def _collect_changes(self) -> list[tuple[int, str]]:
        changes = []
        keys = list(self._shared)
        header_count = len(self._new_headers)
        for key in keys:  # The list grows during the loop, so a long linked list needs no recursion.
            snapshot = self._take_snapshot(key)
            if snapshot != self._snapshots.get(key):
                self._snapshots[key] = snapshot
                changes.append((key, snapshot))
            keys += [header[0] for header in self._new_headers[header_count:]]
            header_count = len(self._new_headers)
        return changes

    def _take_snapshot(self, key: int) -> str:
        return json.dumps(self._encode_items(_read_items(self._shared[key])))

    def _share_value(self, key: int, value: Any) -> None:
        self._shared[key] = value
        self._shared_ids[id(value)] = key

    def _release_value(self, key: int) -> int:
        self._shared_ids.pop(id(self._shared.pop(key)), None)
        self._snapshots.pop(key, None)
        return key

    def _encode_items(self, items: Iterable[Any]) -> list[Any]:
        return [item if type(item) in _JSON_TYPES else self.encode_value(item) for item in items]

    def _decode_items(self, items: list[Any]) -> list[Any]:
        return [item if type(item) in _JSON_TYPES else self.decode_value(item) for item in items]

    def encode_value(self, value: Any) -> list[Any]:
        if id(value) in self._shared_ids:
            return ["shared", self._shared_ids[id(value)]]
        if self.is_reference(value):
            return self.encode_reference(value)
        if header := self._get_mutable_header(value):
            key = next(self.ids)
            self._share_value(key, value)
            self._new_headers.append([key, *header])
            return ["shared", key]
        tag, parts = self._split_immutable(value)
        return [tag, *self._encode_items(parts)] if tag else self.encode_reference(value)

    def _split_immutable(self, value: Any) -> tuple[str, Iterable[Any]]:
        cls = type(value)
        if isinstance(value, enum.Enum) and self.is_common_class(cls):
            return "enum", [cls.__name__, value.value]
        if isinstance(value, tuple) and hasattr(cls, "_fields"):
            return "namedtuple", [cls.__name__, " ".join(cls._fields), self.is_common_class(cls), *value]
        if cls in _DICT_VIEWS:
            return "view", [_DICT_VIEWS[cls], *itertools.chain.from_iterable(value.mapping.items())]
        if (numpy := sys.modules.get("numpy")) and isinstance(value, numpy.generic) and value.dtype.kind in "biufcmM":
            return "numpy_scalar", [value.dtype.str, value.tobytes()]
        for tag, (base, read_parts, _) in _IMMUTABLE_TYPES.items():
            if isinstance(value, base):
                return tag, read_parts(value)
        if isinstance(value, numbers.Integral):  # SymPy's integers, for example.
            return "int", [int(value)]
        if isinstance(value, numbers.Rational):
            return "fraction", [int(value.numerator), int(value.denominator)]
        if (uuid := sys.modules.get("uuid")) and isinstance(value, uuid.UUID):
            return "uuid", [value.hex]
        return "", []

    def decode_value(self, encoded: list[Any]) -> Any:
        tag, *fields = encoded
        if tag == "shared":
            return self._shared[fields[0]]
        if tag in _IMMUTABLE_TYPES:
            _, _, build_value = _IMMUTABLE_TYPES[tag]
            return build_value(*self._decode_items(fields))
        if tag == "enum":
            name, value = self._decode_items(fields)
            return self.get_common_class(name)(value)
        if tag == "namedtuple":
            name, field_names, is_common, *items = self._decode_items(fields)
            if is_common:
                return self.get_common_class(name)._make(items)
            tuple_class: Any = collections.namedtuple(name, field_names, rename=True)  # type: ignore[misc]
            return tuple_class._make(items)
        if tag == "view":
            name, *items = self._decode_items(fields)
            mapping = dict(itertools.batched(items, 2, strict=True))
            return {"keys": mapping.keys, "values": mapping.values, "items": mapping.items}[name]()
        if tag == "numpy_scalar":
            dtype, data = self._decode_items(fields)
            return __import__("numpy").frombuffer(data, str(dtype))[0]
        if tag == "uuid":
            return __import__("uuid").UUID(*fields)
        return self.decode_reference(tag, *fields)

    def _get_mutable_header(self, value: Any) -> list[Any] | None:
        """Return the arguments of `_create_mutable` for an empty value like `value`, if it is mutable data."""
        if isinstance(value, collections.deque):
            return ["deque", value.maxlen]
        if isinstance(value, collections.defaultdict):
            return ["defaultdict", getattr(value.default_factory, "__name__", "")]
        for name, cls in _MUTABLE_TYPES.items():
            if isinstance(value, cls):
                return [name]
        if (numpy := sys.modules.get("numpy")) and isinstance(value, numpy.ndarray):
            return ["ndarray", value.shape, value.dtype.str]
        if (pandas := sys.modules.get("pandas")) and isinstance(value, pandas.DataFrame | pandas.Series):
            return ["pandas", value.ndim]
        is_common_instance = self.is_common_class(type(value)) and hasattr(value, "__dict__")
        if is_common_instance and not isinstance(value, tuple | enum.Enum):
            return ["instance", type(value).__name__]
        return None

    def _create_mutable(self, name: str, *options: Any) -> Any:
        if name == "deque":
            return collections.deque(maxlen=options[0])
        if name == "defaultdict":
            factories: tuple[Any, ...] = tuple(DATA_TYPES)
            return collections.defaultdict(next((cls for cls in factories if cls.__name__ == options[0]), None))
        if name == "ndarray":
            return __import__("numpy").zeros(options[0], str(options[1]))
        if name == "pandas":
            return __import__("pandas").DataFrame() if options[0] == 2 else __import__("pandas").Series()
        if name == "instance":
            return object.__new__(self.get_common_class(options[0]))
        return _MUTABLE_TYPES[name]()


def copy_as_data(value: Any) -> Any:
    """Return an instance of a subclass of a built-in type as that type, and NotImplemented for any other object."""
    data_types: tuple[Any, ...] = (int, float, tuple, frozenset, list, set, dict, collections.deque)
    for cls in data_types:
        if isinstance(value, cls):
            return cls(value)
    return str.__str__(value) if isinstance(value, str) else NotImplemented


def _read_items(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return itertools.chain.from_iterable(value.items())
    if isinstance(value, list | set | bytearray | collections.deque):
        return value
    if (numpy := sys.modules.get("numpy")) and isinstance(value, numpy.ndarray):
        return value.ravel().tolist() if value.dtype.hasobject else [numpy.asarray(value).tobytes()]
    if (pandas := sys.modules.get("pandas")) and isinstance(value, pandas.DataFrame | pandas.Series):
        return _read_table(pandas, value)
    return _read_items(vars(value))


def _write_items(value: Any, items: list[Any]) -> None:
    if isinstance(value, dict):
        value.clear()
        for key, item in itertools.batched(items, 2, strict=True):
            value[key] = item
    elif isinstance(value, set):
        value.clear()
        value.update(items)
    elif isinstance(value, list | bytearray | collections.deque):
        value.clear()
        value.extend(items)
    elif (numpy := sys.modules.get("numpy")) and isinstance(value, numpy.ndarray):
        flat = numpy.fromiter(items, object) if value.dtype.hasobject else numpy.frombuffer(items[0], value.dtype)
        value[...] = flat.reshape(value.shape)
    elif (pandas := sys.modules.get("pandas")) and isinstance(value, pandas.DataFrame | pandas.Series):
        value.__init__(_build_table(pandas, value.ndim, *items))
    else:
        _write_items(vars(value), items)


def _read_table(pandas: Any, table: Any) -> list[Any]:
    def read_array(array: Any) -> tuple[Any, ...]:
        return str(array.dtype), *(None if item is pandas.NA or item is pandas.NaT else item for item in array)

    def read_index(index: Any) -> tuple[Any, ...]:
        return tuple(index.names), *(read_array(index.get_level_values(level)) for level in range(index.nlevels))

    if table.ndim == 1:
        return [read_index(table.index), table.name, read_array(table)]
    return [read_index(table.index), read_index(table.columns), *(read_array(column) for _, column in table.items())]


def _build_table(pandas: Any, dimension_count: int, index: Any, labels: Any, *columns: Any) -> Any:
    def build_array(dtype: str, *items: Any) -> Any:
        return pandas.Series(list(items), dtype=str(dtype))

    def build_index(names: Any, *levels: Any) -> Any:
        if len(levels) == 1:
            return pandas.Index(build_array(*levels[0]), name=names[0])
        return pandas.MultiIndex.from_arrays([build_array(*level) for level in levels], names=names)

    if dimension_count == 1:
        series = build_array(*columns[0]).set_axis(build_index(*index))
        series.name = labels
        return series
    row_index = build_index(*index)
    frame = pandas.DataFrame(dict(enumerate(build_array(*column) for column in columns)), index=range(len(row_index)))
    return frame.set_axis(row_index).set_axis(build_index(*labels), axis=1)
