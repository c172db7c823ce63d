"""Converts the values that cells compute to JSON data, which is all that leaves a REPL. It imports no package."""

import dataclasses
import datetime
import enum
import json
import math
import sys
from collections.abc import Callable, ItemsView, Iterable, Iterator, KeysView, Mapping, Sequence, Set, ValuesView
from decimal import Decimal
from fractions import Fraction
from typing import Any

_MAX_INTEGER_DIGITS = 4299
"""With its sign, a longer integer is past the limit of the host's JSON parser."""
_INTEGER_BOUND = 10**_MAX_INTEGER_DIGITS


def refuse_value(value: object) -> Any:
    raise TypeError(f"a {type(value).__name__} cannot leave the REPL: convert it to text, numbers, lists or dicts")


def convert_to_json(value: Any, convert_other: Callable[[Any], Any] = refuse_value) -> Any:
    """Return `value` as JSON data. `convert_other` gets each object of an unknown type, and returns a replacement."""

    def convert(item: Any) -> Any:  # A cell's tracebacks show this name.
        item_type = type(item)
        if item is None or item_type is str or item_type is float or item_type is bool:
            return item
        if item_type is int:
            return item if abs(item) < _INTEGER_BOUND else str(item)
        if item_type is list or item_type is tuple:
            return [convert(element) for element in item]
        if item_type is dict:
            return {convert_key(key): convert(element) for key, element in item.items()}
        simplified = _simplify_value(item)
        return convert(convert_other(item) if simplified is NotImplemented else simplified)

    def convert_key(key: Any) -> str:
        converted = convert(key)
        if isinstance(converted, list):
            return str(tuple(converted))
        return converted if isinstance(converted, str) else json.dumps(converted)

    return convert(value)


def _simplify_value(value: Any) -> Any:
    """Return a value that is one step closer to JSON data, or NotImplemented."""
    for package, simplify in _PACKAGE_SIMPLIFIERS.items():
        if package in sys.modules and (simplified := simplify(sys.modules[package], value)) is not NotImplemented:
            return simplified
    match value:
        case enum.Enum():
            return value.value
        case str():
            return str.__str__(value)
        case int():
            return int(value)
        case float():
            return float(value)
        case Fraction():
            return value.numerator if value.is_integer() else str(value)
        case Decimal():
            return _simplify_decimal(value)
        case complex():
            return str(value).strip("()")
        case datetime.date() | datetime.time():
            return value.isoformat()
        case datetime.timedelta():
            return str(value)
        case bytes() | bytearray() | type():
            return NotImplemented
        case Mapping():
            return dict(value)
        case Sequence() | KeysView() | ValuesView() | ItemsView() | Iterator():
            return list(value)
        case Set():
            return _sort_elements(value)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return NotImplemented


def _simplify_decimal(value: Decimal) -> int | float | str:
    if not value.is_finite() or value.adjusted() >= _MAX_INTEGER_DIGITS:
        return str(value)
    if value == value.to_integral_value():
        return int(value)
    return float(value) if Decimal(repr(float(value))) == value else str(value)


def _sort_elements(elements: Iterable[Any]) -> list[Any]:
    by_text = sorted(elements, key=str)
    try:
        return sorted(by_text)
    except TypeError:  # Mixed types and symbols have no order.
        return by_text


def _simplify_numpy(numpy: Any, value: Any) -> Any:
    if not isinstance(value, numpy.ndarray | numpy.generic):
        return NotImplemented
    if value.dtype.kind in "mM":  # `tolist` would return integers for nanosecond times.
        return value.astype(str).tolist()
    return (value.astype(float) if value.dtype.kind == "f" else value).tolist()


def _simplify_pandas(pandas: Any, value: Any) -> Any:
    if value is pandas.NA or value is pandas.NaT:
        return None
    if isinstance(value, pandas.DataFrame):
        has_labels = any(name is not None for name in value.index.names) or value.index.dtype.kind not in "iu"
        index_is_column = any(name in value.columns for name in value.index.names)
        return (value.reset_index() if has_labels and not index_is_column else value).to_dict("records")
    if isinstance(value, pandas.Series | pandas.Index | pandas.api.extensions.ExtensionArray):
        return list(value)
    return str(value) if isinstance(value, pandas.Period | pandas.Interval) else NotImplemented


def _simplify_sympy(sympy: Any, value: Any) -> Any:
    if isinstance(value, sympy.Integer):
        return int(value)
    if isinstance(value, sympy.Float):
        return _simplify_real(value)
    if value is sympy.true or value is sympy.false:
        return bool(value)
    if isinstance(value, sympy.MatrixBase | sympy.NDimArray):
        return value.tolist()
    if isinstance(value, sympy.FiniteSet) or value is sympy.EmptySet:
        return _sort_elements(value)
    if isinstance(value, sympy.Tuple):
        return list(value)
    return str(value) if isinstance(value, sympy.Basic) else NotImplemented


def _simplify_mpmath(mpmath: Any, value: Any) -> Any:
    return _simplify_real(value) if isinstance(value, mpmath.mpf) else NotImplemented


def _simplify_real(value: Any) -> float | str:
    """Return an arbitrary-precision number as a float, or as text if it is outside a float's range."""
    number = float(value)
    return number if math.isfinite(number) and (number != 0 or not value) else str(value)


_PACKAGE_SIMPLIFIERS = {
    "numpy": _simplify_numpy,
    "pandas": _simplify_pandas,
    "sympy": _simplify_sympy,
    "mpmath": _simplify_mpmath,
}
