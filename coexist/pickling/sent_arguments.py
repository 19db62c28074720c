"""Notices, in the caller, that a callback has changed one of its arguments, which are copies of the worker's."""

import io
import pickle
import types
from typing import Any, NamedTuple

from coexist.analysis import graph, origins
from coexist.base import isolation, log
from coexist.pickling import exports, fetched_arrays
from coexist.pickling.sharing import is_array

_CONTAINERS = frozenset({list, tuple, dict, set})
_IMMUTABLE = graph.ATOMS - {bytearray}


class WithWarning(NamedTuple):
    """Unpickles as the result of a callback that has changed an argument, and warns of that."""

    result: Any
    callback: str

    def __reduce__(self) -> tuple[Any, ...]:
        return _warn, (self.result, self.callback)


class _StatePickler(pickle.Pickler):
    """Writes the contents of plain data, and only the identity of the rest, so that no code of theirs runs."""

    def persistent_id(self, value: Any) -> Any:
        cls = type(value)
        if cls in graph.ATOMS:
            return None
        if exports.is_exported(value):  # It is the caller's own.
            return id(value)
        if cls in _CONTAINERS:
            return None
        if is_array(value):
            return id(value), fetched_arrays.checksum(value)
        if issubclass(cls, dict):
            return id(value), dict.copy(value)
        is_data = cls is types.SimpleNamespace or not (callable(value) or origins.is_library(cls.__module__))
        return id(value), getattr(value, "__dict__", None) if is_data else None


def state_of(arguments: tuple[Any, ...]) -> bytes:
    """Return bytes that differ once any of the arguments has been changed."""
    if not _IMMUTABLE.issuperset(map(type, arguments)):
        with log.ignoring("reading the arguments of a callback", Exception):
            _StatePickler(file := io.BytesIO(), protocol=5).dump(arguments)
            return file.getvalue()
    return b""


def _warn(result: Any, callback: str) -> Any:
    isolation.warn(
        f"{callback} changed an argument",
        f"{callback}, which ran in the caller, changed one of its arguments. That was a copy, so the function does not "
        "see the change. Return the new value, or keep the object in the caller and pass it with "
        "`coexist.by_reference`.",
    )
    return result
