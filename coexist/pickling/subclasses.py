"""Pickles instances of subclasses of arrays and scalars, whose own pickles change their class, value or attributes."""

import enum
from collections.abc import Callable
from types import BuiltinFunctionType
from typing import Any

import numpy as np

from coexist.analysis import graph, origins
from coexist.base import log
from coexist.errors import TransferError

#: A class that defines one of these has a pickle of its own.
PICKLING_METHODS = ("__reduce_ex__", "__reduce__", "__getstate__", "__setstate__")

_WITH_EXACT_PICKLES = (np.memmap, np.void)
_IMMUTABLE = (int, float, complex, str, bytes, tuple, frozenset)


def reduce_numpy(value: Any) -> Any:
    """Return a reduction for an array or scalar, or `NotImplemented` if its own pickle is exact or is its author's."""
    cls = type(value)
    if type(vars(cls).get("__new__")) is BuiltinFunctionType:  # It is a plain array or scalar.
        return NotImplemented
    if isinstance(value, _WITH_EXACT_PICKLES) or cls.__name__ in ("MaskedConstant", "mvoid"):
        return NotImplemented
    others = [base for base in cls.__mro__[:-1] if not base.__module__.startswith(("numpy", "builtins", "ml_dtypes"))]
    if any(name in vars(base) for base in others for name in PICKLING_METHODS):
        return NotImplemented
    attributes = graph.attributes(value)
    if isinstance(value, np.generic):
        return new, (cls, native_arguments(value)), attributes, None, None, set_attributes
    array = np.ndarray.view(value, np.ndarray)
    if array.dtype.type is np.record:  # A plain array cannot be given that dtype again.
        array = array.view((np.void, array.dtype))
    # NumPy 1 and 2 have these in different modules.
    sent_class = cls.__name__ if cls.__module__.startswith("numpy") and getattr(np, cls.__name__, None) is cls else cls
    return _view, (array, sent_class), attributes, None, None, set_attributes


def converts_its_value(cls: type) -> bool:
    """Return whether the class is immutable, and its pickle passes the value to a `__new__` of the user's own."""
    base = native_base(cls)
    if base not in _IMMUTABLE and base.__module__ not in ("datetime", "decimal"):
        return False
    own = [vars(each) for each in cls.__mro__ if not origins.is_library(each.__module__)]
    if isinstance(cls, enum.EnumType) or any(members.keys() & {"__reduce__", "__reduce_ex__"} for members in own):
        return False
    return any("__new__" in members and "_fields" not in members for members in own)  # A named tuple's is exact.


def native_base(cls: type) -> Any:
    """Return the nearest base whose instances are made in C."""
    return next(base for base in cls.__mro__ if isinstance(vars(base).get("__new__"), BuiltinFunctionType))


def native_arguments(value: Any) -> tuple[Any, ...]:
    """Return the arguments with which `new` makes an immutable value again, or raise `TransferError`."""
    base = native_base(type(value))
    if base is object:
        return ()
    if isinstance(value, np.generic):
        reduction: Any = np.generic.__reduce__(value)  # It gives the plain scalar.
        return (reduction[0](*reduction[1]),)
    if hasattr(base, "__getnewargs__"):
        return tuple(base.__getnewargs__(value))
    if base.__hash__ is not None and "__reduce__" in vars(base):
        return tuple(base.__reduce__(value)[1])
    raise TransferError(f"Its values are instances of {base.__name__}. Define it in a module of its own.")


# In the receiver


def new(cls: type, arguments: tuple[Any, ...]) -> Any:
    """Return an instance with no attributes, without running any of the class's Python code."""
    return native_base(cls).__new__(cls, *arguments)


def remake(cls: type, native: tuple[Any, ...], make: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """Return what the usual pickle makes, which may be an interned instance, unless that fails or changes the value."""
    with log.ignoring(f"running the constructor of {cls.__qualname__}", Exception):
        value = make(*arguments)
        if type(value) is cls and native_arguments(value) == native:
            return value
    return new(cls, native)


def set_attributes(value: Any, attributes: dict[str, Any]) -> None:
    """Put back what `graph.attributes` found in the instance's `__dict__` and slots."""
    for name, attribute in attributes.items():
        slot = next((vars(base)[name] for base in type(value).__mro__ if name in vars(base)), None)
        if type(slot).__name__ == "member_descriptor":
            slot.__set__(value, attribute)  # type: ignore[union-attr]
        else:
            vars(value)[name] = attribute


def _view(array: Any, cls: type | str) -> Any:
    return array.view(getattr(np, cls) if isinstance(cls, str) else cls)
