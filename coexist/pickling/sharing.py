"""Decides which parts of a result go back to a worker as copies, after it has used a reference.

A copy is exact if the object cannot change, or if nothing in the caller still refers to it, as with a list that a
method has just built. Anything else goes as another reference, so that `ref.history.append(x)` reaches the caller's
list. Python's reference counts tell the two apart. No framework takes a proxy for an array or a tensor, so those are
copied in any case, and `fetched_arrays` watches the shared ones.
"""

import datetime
import enum
import gc
import numbers
import pathlib
import re
import sys
import uuid
from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any

import numpy as np

from coexist import registry
from coexist.analysis import references
from coexist.analysis.graph import ATOMS, CODE
from coexist.base import log

_IMMUTABLE_ATOMS = ATOMS - {bytearray}
_IMMUTABLE = (
    *(type, str, bytes, frozenset, slice, type(...), type(NotImplemented), numbers.Number, enum.Enum, re.Pattern),
    *(np.generic, np.dtype, pathlib.PurePath, uuid.UUID, datetime.date, datetime.time, datetime.timedelta),
    datetime.tzinfo,
)


class Splitter:
    """Replaces the parts of a result of which a copy would not be exact."""

    def __init__(self, replace: Callable[[Any], Any], always_stays: Callable[[Any], bool]) -> None:
        """`replace` returns what is sent in the place of such a part."""
        self._replace = replace
        self._always_stays = always_stays

    def split(self, items: Iterable[Any], *, are_shared: bool = False) -> list[Any]:
        """Return what to send for each item. One is shared if anything but their container refers to it."""
        return [self._split_one(item, are_shared or count > _ONE_OWNER) for item, count in _with_counts(items)]

    def _split_one(self, value: Any, is_shared: bool) -> Any:
        cls = type(value)
        if _is_immutable(value):
            return value
        if is_array(value):
            return self._replace(value) if is_shared or _has_shared_base(value) else value
        if cls is tuple or (issubclass(cls, tuple) and hasattr(cls, "_make")):
            return tuple.__new__(cls, self.split(value, are_shared=is_shared))
        if is_shared:
            return self._replace(value)
        if cls is list:
            return self.split(value)
        if cls is dict:
            return dict(zip(value, self.split(value.values()), strict=True))
        return value if self._is_self_contained(value) else self._replace(value)

    def _is_self_contained(self, root: Any) -> bool:
        """Return whether an object that is not shared can be pickled, and holds nothing that is."""
        unshared = [root]
        for value in unshared:  # The list grows as parts are found.
            if self._always_stays(value):
                return False
            if _is_table_or_model(value):  # What these share is their library's own.
                continue
            if _is_active(type(value)):
                return False
            for part, count in _with_counts(gc.get_referents(value)):
                if _is_constant(part) or is_array(part):
                    continue
                if count > _ONE_OWNER + 1:  # The list of referents is one more.
                    return False
                unshared.append(part)
        return all(map(_has_pickle, unshared))


def is_array(value: Any) -> bool:
    """Return whether this is an array or a tensor."""
    owner = registry.owner_of(type(value))
    return issubclass(type(value), np.ndarray) or (owner is not None and owner.is_tensor(value))


def _has_shared_base(array: Any) -> bool:
    """Return whether this is a NumPy view of an array that something else refers to."""
    if not (isinstance(array, np.ndarray) and isinstance(array.base, np.ndarray)):
        return False
    [(_, count)] = _with_counts([array.base])
    return count > _ONE_OWNER + 1  # The list is one more.


def _is_immutable(value: Any) -> bool:
    cls = type(value)
    if cls in _IMMUTABLE_ATOMS or issubclass(cls, _IMMUTABLE):
        return True
    owner = registry.owner_of(cls)
    return owner is not None and owner.plain(value) is not NotImplemented


def _is_constant(value: Any) -> bool:
    return all(map(_is_constant, value)) if type(value) is tuple else _is_immutable(value)


def _is_table_or_model(value: Any) -> bool:
    owner = registry.owner_of(type(value))
    return hasattr(type(value), "__array__") or (owner is not None and owner.is_model(value))


def _is_active(cls: type) -> bool:
    """Return whether its instances are there for what they do, which must happen in the caller."""
    members = [member for base in cls.__mro__ for member in vars(base).items()]
    return any(name in ("__enter__", "__del__") or _uses_outer_state(name, member) for name, member in members)


def _uses_outer_state(name: str, method: Any) -> bool:
    """Return whether this is a method of the user's that names a mutable global, or such a variable of a closure."""
    is_generated = references.is_dunder(name) and name != "__call__"  # It may be, as by `dataclass`.
    if type(method) is not FunctionType or is_generated or references.is_from_library(method):
        return False
    outer = references.used_globals(method) | references.closure(method)
    return not all(isinstance(each, CODE) or _is_constant(each) or is_array(each) for each in outer.values())


def _has_pickle(value: Any) -> bool:
    with log.ignoring("asking whether a result can be copied", Exception):
        value.__reduce_ex__(5)
        return True
    return False


def _with_counts(items: Iterable[Any]) -> list[tuple[Any, int]]:
    return [(item, sys.getrefcount(item)) for item in items]


# What `_with_counts` gives for an item that only its container refers to. It depends on the version of Python.
_ONE_OWNER = max(count for box in [[object()]] for _, count in _with_counts(box))
