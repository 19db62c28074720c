"""`Reference`: the proxy that `by_reference` returns, and that a worker gets. It passes each operation to its target.

Python looks special methods up on the type, and libraries test for them, as `callable` does. So there is a subclass
for each set of them, and a proxy has only those that its object has.
"""

import contextlib
import copy
import functools
import inspect
import operator
import os
from collections.abc import Callable
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, ModuleType
from typing import Any, Protocol

import numpy as np

from coexist.analysis.references import is_dunder
from coexist.base.tracebacks import hide_own_frames
from coexist.errors import RemoteError, TransferError

# Whoever finds an instance of one of these goes on to read its code, so a proxy never passes for one.
_CODE = (type, FunctionType, BuiltinFunctionType, MethodType, ModuleType, functools.partial)
# Any other special name is a probe for a protocol, whose answer would mean nothing in another process.
_SPECIAL_ATTRIBUTES = ("__name__", "__qualname__", "__dict__")


class Target(Protocol):
    """What a proxy stands for: an object of this process, or of its caller."""

    def known_class(self) -> type:
        """Return the object's class or, if this process does not have that, the nearest base that it has."""

    def attribute(self, proxy: "Reference", name: str) -> Any:
        """Return an attribute of the object."""

    def apply(self, proxy: "Reference", action: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Return `action(obj, *args, **kwargs)`, or the proxy if that is the object itself."""

    def fetch(self, action: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Return `action(obj, *args, **kwargs)` as a value of this process, and never as a proxy."""


class Reference:
    """Stands for an object that stays in the caller. It has no public attribute, which would hide the object's."""

    __slots__ = ("__weakref__", "_coexist_target")

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # `isinstance` reads this.
        cls = target_of(self).known_class()
        return type(self) if cls is object or issubclass(cls, _CODE) else cls

    @hide_own_frames
    def __getattr__(self, name: str) -> Any:
        if name == "__signature__":  # Libraries read a callback's parameters to decide what to pass it.
            with contextlib.suppress(TypeError, ValueError, TransferError):
                return target_of(self).fetch(inspect.signature)
        if is_dunder(name) and name not in _SPECIAL_ATTRIBUTES:
            raise AttributeError(name)
        return target_of(self).attribute(self, name)

    @hide_own_frames
    def __setattr__(self, name: str, value: Any) -> None:
        target_of(self).apply(self, setattr, name, value)

    @hide_own_frames
    def __delattr__(self, name: str) -> None:
        target_of(self).apply(self, delattr, name)

    def __dir__(self) -> list[str]:
        return list(target_of(self).fetch(dir))

    def __repr__(self) -> str:
        try:
            return str(target_of(self).fetch(repr))
        except (ReferenceError, RuntimeError):  # It has expired, or this process cannot reach the caller.
            return f"<coexist reference to {target_of(self)}, out of reach>"

    def __str__(self) -> str:
        return str(target_of(self).fetch(str))

    def __format__(self, spec: str) -> str:
        return str(target_of(self).fetch(format, spec))

    def __copy__(self) -> Any:
        return self if _is_code(self) else target_of(self).fetch(copy.copy)

    def __deepcopy__(self, _memo: object) -> Any:
        return self if _is_code(self) else target_of(self).fetch(copy.deepcopy)

    def __reduce_ex__(self, _protocol: object) -> Any:
        """Pickle a copy of the object, as for a checkpoint. coexist's own pickler does not come here."""
        return operator.getitem, ([target_of(self).fetch(itself)], 0)


def make(target: Target, special_names: frozenset[str]) -> Any:
    """Return a new proxy that has these special methods."""
    proxy = object.__new__(_subclass_with(special_names))
    # In a cell, so that no search of a call's values, as for frameworks, finds the object.
    object.__setattr__(proxy, "_coexist_target", CellType(target))
    return proxy


def target_of(proxy: Reference) -> Any:
    """Return the proxy's `Target`."""
    return object.__getattribute__(proxy, "_coexist_target").cell_contents


def is_reference(value: object) -> bool:
    """Return whether this is a proxy. It runs none of the value's code."""
    return issubclass(type(value), Reference)


def special_names_of(cls: type) -> frozenset[str]:
    """Return the special methods that the class defines, and that a proxy can pass on."""
    members: dict[str, Any] = {}
    for base in reversed(cls.__mro__[:-1]):
        members |= vars(base)
    return frozenset(name for name in _SPECIAL_METHODS if members.get(name) is not None)


def itself(value: Any) -> Any:
    """Return the value."""
    return value


def _is_code(proxy: Reference) -> bool:
    """Return whether the object is of a kind that `copy` returns as it is."""
    return bool(target_of(proxy).fetch(_has_type, (type, FunctionType, BuiltinFunctionType)))


def _has_type(value: Any, classes: tuple[type, ...]) -> bool:
    return issubclass(type(value), classes) or (is_reference(value) and _is_code(value))


@functools.cache
def _subclass_with(special_names: frozenset[str]) -> type[Reference]:
    members = {name: hide_own_frames(_SPECIAL_METHODS[name]) for name in special_names}
    return type("Reference", (Reference,), {"__slots__": (), "__module__": __name__, **members})


def _applying(action: Callable[..., Any], *first: Any) -> Callable[..., Any]:
    return lambda self, /, *args, **kwargs: target_of(self).apply(self, action, *first, *args, **kwargs)


def _fetching(action: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, /, *args, **kwargs: target_of(self).fetch(action, *args, **kwargs)


def _reflected(value: Any, operation: Callable[..., Any], other: Any) -> Any:
    return operation(other, value)


def _to_array(value: Any, dtype: Any = None, copy: bool | None = None) -> Any:
    return np.array(value, dtype) if copy else np.asarray(value, dtype)


def _enter(manager: Any) -> Any:
    return type(manager).__enter__(manager)


def _exit(manager: Any, error: BaseException | None) -> Any:
    if error is None:
        return type(manager).__exit__(manager, None, None, None)
    return type(manager).__exit__(manager, type(error), error, error.__traceback__)


def _exit_with_any_error(self: Reference, _kind: object, error: BaseException | None, _traceback: object) -> Any:
    try:
        return target_of(self).fetch(_exit, error)
    except TransferError:  # The block must end, even if its exception cannot travel.
        if error is None:
            raise
        return target_of(self).fetch(_exit, RemoteError(f"{type(error).__name__}: {error}"))


_BINARY = ("add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow", "lshift", "rshift", "and", "or", "xor")
_OPERATORS = (
    *("call", "getitem", "setitem", "delitem", "eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "abs", "invert"),
    *_BINARY,
    *(f"i{name}" for name in _BINARY),
)
_CONVERSIONS: tuple[Any, ...] = (len, bool, hash, int, float, complex, bytes, round, operator.index, os.fspath)

_SPECIAL_METHODS: dict[str, Callable[..., Any]] = {
    **{f"__{name}__": _applying(getattr(operator, f"__{name}__")) for name in _OPERATORS},
    **{f"__r{name}__": _applying(_reflected, getattr(operator, f"__{name}__")) for name in _BINARY},
    **{f"__{action.__name__}__": _fetching(action) for action in _CONVERSIONS},
    "__contains__": _fetching(operator.contains),
    "__array__": _fetching(_to_array),
    "__iter__": _applying(iter),
    "__next__": _applying(next),
    "__reversed__": _applying(reversed),
    "__enter__": _applying(_enter),
    "__exit__": _exit_with_any_error,
}
