"""Spares a warm call the pickling of a function that has not changed since the last one.

That is safe only while all that the function reaches is the very same immutable value, library or such a function.
"""

import functools
import operator
import types
from collections.abc import Callable, Hashable, Mapping
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from coexist.analysis import origins, references
from coexist.analysis.bytecode import facts_of
from coexist.errors import TransferError
from coexist.ipc.connection import Constant

_MOST = 16
_IMMUTABLE = frozenset({type(None), bool, int, float, complex, str, bytes, range})
_BY_NAME: Any = (type, FunctionType, types.BuiltinFunctionType, np.ufunc, type(np.sum))
# A class's records about itself, which nobody changes in place.
_ABOUT_CLASS = (
    *("__dict__", "__weakref__", "__slotnames__", "_abc_impl", "__abstractmethods__"),
    *("__annotations__", "__annotate_func__", "__annotations_cache__"),
)
_OF_FUNCTION = operator.attrgetter("__code__", "__defaults__", "__name__", "__qualname__", "__doc__")


class _Changeable(Exception):
    pass


class CachedCall(NamedTuple):
    #: The pickle, which each worker opens once.
    constant: Constant
    label: str
    #: Kept, so that its `id` can be a key.
    code: Any
    #: Ways to read a part again, each with what it gave.
    readings: list[tuple[Callable[[], tuple[Any, ...]], tuple[Any, ...]]]

    def is_current(self) -> bool:
        try:
            for read, then in self.readings:
                now = read()
                if len(now) != len(then) or not all(map(operator.is_, now, then)):
                    return False
        except ValueError:  # A closure's variable has been deleted.
            return False
        return True


class CallCache:
    """Of one worker. Any call may rebind the worker's globals, so each other one must go through `add` or `clear`."""

    def __init__(self) -> None:
        self.known: dict[Hashable, CachedCall] = {}

    def add(
        self, key: Hashable, code: Any, label: str, frameworks: tuple[str, ...], pack: Callable[[], Constant]
    ) -> bool:
        """False if `code`, a function or class, reaches something that can change unseen."""
        inventory = _Survey(frameworks)
        try:
            inventory.visit(code)
            repeat = CachedCall(pack(), label, code, inventory.readings)
        except (_Changeable, RecursionError, TransferError):  # The usual way has more to say of the last.
            return False
        current = [(other, repeat) for other, repeat in list(self.known.items()) if repeat.is_current()]
        self.known = dict([*current[-_MOST:], (key, repeat)])
        return True

    def clear(self) -> None:
        self.known = {}


def key_of(function: Any) -> Hashable:
    """A lambda in a loop is a new function each time, but with nothing of its own it is as good as the last."""
    is_lambda = type(function) is FunctionType and function.__name__ == "<lambda>"
    if is_lambda and not (function.__closure__ or function.__defaults__ or function.__kwdefaults__ or vars(function)):
        return id(function.__code__), id(function.__globals__)
    return id(function)


class _Survey:
    def __init__(self, frameworks: tuple[str, ...]) -> None:
        self.readings: list[tuple[Callable[[], tuple[Any, ...]], tuple[Any, ...]]] = []
        self._frameworks = frameworks
        self._seen: set[int] = set()

    def visit(self, value: Any) -> None:
        cls = type(value)
        if cls in _IMMUTABLE or id(value) in self._seen:
            return
        self._seen.add(id(value))
        if cls is tuple or cls is frozenset:
            self._visit_all(value)
        elif cls in (staticmethod, classmethod, property):
            self._visit_all([part for _, _, part in references.contents(value)])
        elif references.is_module(value):
            _require(origins.is_library(references.module_name(value)))
        elif not isinstance(value, _BY_NAME):
            raise _Changeable
        elif not self._travels_by_value(value):
            _require(cls is not types.BuiltinFunctionType or references.is_module(value.__self__))
        elif cls is FunctionType:
            self._visit_function(value)
        else:
            _require(issubclass(cls, type))
            self._watch(functools.partial(_members, value))

    def _travels_by_value(self, value: Any) -> bool:
        if not isinstance(value, type | FunctionType):
            return False
        return origins.travels_by_value(value.__module__, self._frameworks) or not references.defined_at(value)

    def _visit_function(self, function: FunctionType) -> None:
        facts = facts_of(function.__code__)
        _require(facts.words is None and not facts.unbinds and not references.is_from_library(function))
        _require(not any(map(self._is_own_module, references.imported_modules(function))))
        parts = self._watch(functools.partial(_parts, function, function.__globals__, tuple(facts.globals)))
        # An attribute that a call gives a function lasts only for that call.
        _require(not (facts.sets_attributes and any(type(part) is FunctionType for part in parts)))

    def _is_own_module(self, name: str) -> bool:
        return origins.loaded(name) is not None and origins.travels_by_value(name, self._frameworks)

    def _watch(self, read: Callable[[], tuple[Any, ...]]) -> tuple[Any, ...]:
        try:
            parts = read()
        except ValueError:
            raise _Changeable from None
        self.readings.append((read, parts))
        self._visit_all([part for part in parts if type(part) is not types.CodeType and part is not _ABSENT])
        return parts

    def _visit_all(self, values: Any) -> None:
        for value in values:
            self.visit(value)


_ABSENT = object()


def _parts(function: FunctionType, names: Mapping[str, Any], used: tuple[str, ...]) -> tuple[Any, ...]:
    parts: tuple[Any, ...] = _OF_FUNCTION(function)
    if used:
        parts += tuple([names.get(name, _ABSENT) for name in used])
    if function.__closure__:
        parts += tuple([cell.cell_contents for cell in function.__closure__])
    for named in (function.__kwdefaults__, function.__dict__):
        if named:
            parts += (*named, *named.values())
    return parts


def _members(cls: type) -> tuple[Any, ...]:
    own = {name: value for name, value in vars(cls).items() if name not in _ABOUT_CLASS}
    return (type(cls), *cls.__bases__, *own, *own.values())


def _require(condition: bool) -> None:
    if not condition:
        raise _Changeable
