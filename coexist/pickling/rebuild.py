"""Rebuilds, in the receiver, the functions and classes that `code` and `classes` have taken apart.

Pickles call the functions here. A function or class that is sent by value starts as a *skeleton*, so that its contents
can refer to it, and then *steps* fill it in. If its token is already known, the existing one is updated instead. An
original, which has come back to the process that defined it, is never changed.
"""

import abc
import functools
import linecache
import marshal
import pkgutil
import types
from collections.abc import Callable
from typing import Any

from coexist.analysis.references import is_dunder
from coexist.errors import TransferError
from coexist.ipc.connection import Constant
from coexist.pickling import class_hooks, identities
from coexist.pickling.bindings import CHANNEL_VERSION, BindingTracker, BindingVersion, LazyValue
from coexist.pickling.namespaces import Namespace

#: Where a rebuilt class keeps its tracker. Its methods refer to it, so a weak table would keep it alive for ever.
TRACKER_ATTRIBUTE = "__coexist_bindings__"

_STATELESS_DESCRIPTORS = (types.FunctionType, property, staticmethod, classmethod, functools.cached_property)


# Steps


def with_steps(make: Callable[..., Any], arguments: tuple[Any, ...], steps: list[Any]) -> tuple[Any, ...]:
    """Return, in the sender, a reduction that calls `make(*arguments)`, memoises the result, and runs the steps."""
    # The steps are its state, and unpickling them runs them. That leaves nothing for the state setter to do.
    return make, arguments, steps, None, None, after_steps


def after_steps(value: Any, *_steps: Any) -> Any:
    """Return `value`. The steps have already run, as they were unpickled."""
    return value


# By reference


def imported(module: str, qualname: str, decorators: int) -> Any:
    """Import a function or class, and unwrap that many decorators from it."""
    value = pkgutil.resolve_name(f"{module}:{qualname}")
    for _ in range(decorators):
        value = value.__wrapped__
    return value


def original(token: bytes, qualname: str) -> Any:
    """Return the caller's own function or class, of which a worker has returned its copy."""
    value = identities.find(token)
    if value is None:
        raise TransferError(f"{qualname} no longer exists in the caller. Define it at the top level.")
    return value


# Functions


def code_object(marshalled: bytes, source: list[str]) -> types.CodeType:
    """Return a code object. `source` is its file's lines, if they are in no real file."""
    code: types.CodeType = marshal.loads(marshalled)
    if source:
        linecache.cache[code.co_filename] = (sum(map(len, source)), None, source, code.co_filename)
    return code


def new_cell() -> types.CellType:
    """Return an empty cell, for one variable of a closure."""
    return types.CellType()


def function_skeleton(
    token: bytes | None, code: Constant, scope: Any, cells: tuple[types.CellType, ...], has_lazy_globals: bool
) -> Any:
    """Return the function with this token, or a new one. `scope` is the `Namespace` or module with its globals."""
    if has_lazy_globals:
        scope.allow_lazy_globals()  # A function takes its builtins when it is made.
    module_globals = scope.globals if isinstance(scope, Namespace) else vars(scope)
    known = identities.find(token) if token else None
    if known is not None and (identities.is_original(known) or _is_current(known, code.value, module_globals)):
        return known
    function = types.FunctionType(code.value, module_globals, closure=cells or None)
    if token:
        identities.register_copy(token, function)
    return function


def _is_current(function: Any, code: types.CodeType, module_globals: dict[str, Any]) -> bool:
    return (
        function.__code__ is code
        and function.__globals__ is module_globals
        and function.__builtins__ is module_globals["__builtins__"]
    )


def fill_function(function: Any, attributes: dict[str, Any], closure: dict[str, Any]) -> None:
    """Set a function's attributes, and the variables of its closure."""
    if identities.is_original(function):
        return
    for name, value in attributes.items():
        setattr(function, name, value)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        if name in closure:
            cell.cell_contents = closure[name]


def lru_cached(token: bytes, function: Any, options: dict[str, Any]) -> Any:
    """Return the function under `functools.lru_cache`. It is made once, so that its cache lasts between calls."""
    return identities.find_or_make(token, lambda: functools.lru_cache(**options)(function))


def cached_property(function: Any, name: str) -> Any:
    """Return a `functools.cached_property` that already knows its name."""
    descriptor = functools.cached_property(function)
    descriptor.attrname = name
    return descriptor


def bind_own_name(definition: Any, namespace: Namespace, version: BindingVersion) -> None:
    """Let plain `pickle`, as in `torch.save(model)`, find a top-level class or function by its name."""
    if definition.__qualname__ not in namespace.globals:
        namespace.bind({definition.__qualname__: definition}, version)


# Classes


class _ClassTracker(BindingTracker):
    """Tracks the attributes of one rebuilt class."""

    def __init__(self) -> None:
        super().__init__()
        self._last_stamps: dict[str, object] = {}

    def update_stamp(self, name: str, stamp: object) -> bool:
        """Record the stamp that the attribute's value has in the sender, and return whether it has changed."""
        has_changed = self._last_stamps.get(name) != stamp
        self._last_stamps[name] = stamp
        return has_changed


class _LazyAttribute:
    """A class attribute that replaces itself with its lazy value when it is first read."""

    def __init__(self, cls: type, name: str, lazy: LazyValue) -> None:
        self._cls = cls
        self._name = name
        self._lazy = lazy

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        value = self._lazy.load()
        _bind_attribute(self._cls, self._name, value)
        return value.__get__(instance, owner) if hasattr(type(value), "__get__") else value


def class_skeleton(token: bytes, metaclass: type, name: str, bases: tuple[type, ...], body: dict[str, Any]) -> type:
    """Return the class with this token, or a new one with no methods yet."""
    cls: type | None = identities.find(token)
    if cls is not None:
        return cls
    try:
        return track_class(token, class_hooks.create(metaclass, name, bases, body))
    except (AttributeError, TypeError) as error:  # A metaclass in native code may need the class's body.
        raise TransferError(f"{name} cannot be made again ({error}). Define it in a module of its own.") from error


def set_attribute(cls: type, name: str, value: Any, stamp: object, version: BindingVersion) -> None:
    """Give a class attribute the sender's value, unless it was assigned here. `stamp` is its `stamp_of` there."""
    if version != CHANNEL_VERSION:
        identities.updated_by_this_call.add(cls)
    elif cls in identities.updated_by_this_call:  # The call's own definition takes precedence over a channel's.
        return
    if identities.is_original(cls):
        return
    tracker: _ClassTracker = vars(cls)[TRACKER_ATTRIBUTE]
    # `__annotations__` and the like are new objects in each pickle.
    if not tracker.accepts(name, value, vars(cls), version, None if is_dunder(name) else stamp):
        return

    has_changed = tracker.update_stamp(name, stamp)
    # A descriptor such as a `tf.function` holds state for each instance, which a fresh copy would lose.
    is_stateful = hasattr(type(value), "__get__") and not isinstance(value, _STATELESS_DESCRIPTORS)
    if is_stateful and not has_changed and name in vars(cls):
        return
    if type(value) is LazyValue:
        value = _LazyAttribute(cls, name, value)
    _bind_attribute(cls, name, value)


def remove_attributes(cls: type, names: set[str], version: BindingVersion) -> None:
    """Delete the attributes that the sender once sent, and that are no longer among its `names`."""
    if version != CHANNEL_VERSION and not identities.is_original(cls):
        for name in vars(cls)[TRACKER_ATTRIBUTE].removed(names, vars(cls), version):
            class_hooks.delete(cls, name)


def add_virtual_subclasses(cls: Any, subclasses: list[type]) -> None:
    """Repeat the calls of an abstract class's `register`."""
    if not identities.is_original(cls):
        for subclass in subclasses:
            abc.ABCMeta.register(cls, subclass)


def track_class(token: bytes, cls: type) -> type:
    """Give a new class its tracker and its token, and return it."""
    tracker = _ClassTracker()
    for name, value in vars(cls).items():
        tracker.record(name, value)
    class_hooks.assign(cls, TRACKER_ATTRIBUTE, tracker)
    identities.register_copy(token, cls)
    return cls


def _bind_attribute(cls: type, name: str, value: Any) -> None:
    class_hooks.assign(cls, name, value)
    vars(cls)[TRACKER_ATTRIBUTE].record(name, vars(cls).get(name))
