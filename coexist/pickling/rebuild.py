"""Rebuilds, in the receiver, the functions and classes that `code` and `classes` have taken apart.

Pickles call the functions here. A function or class that is sent by value starts as a *skeleton*, so that its contents
can refer to it, and then *steps* fill it in. If its token is already known, the existing one is updated instead. An
original, which has come back to the process that defined it, is never changed.
"""

import abc
import contextlib
import enum
import functools
import linecache
import marshal
import pkgutil
import types
from collections.abc import Callable, Iterator
from typing import Any

from coexist.errors import TransferError
from coexist.ipc.connection import Constant
from coexist.pickling import identities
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
        self._sender_ids: dict[str, int] = {}

    def update_sender_id(self, name: str, sender_id: int) -> bool:
        """Record the `id` that the attribute's value has in the sender, and return whether it has changed."""
        has_changed = self._sender_ids.get(name) != sender_id
        self._sender_ids[name] = sender_id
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
    if metaclass.__name__ == "_TypedDictMeta":  # It accepts only the bases that a class statement shows.
        return _register_class(token, type.__new__(metaclass, name, bases, body))
    with _without_subclass_hooks(bases):
        cls = types.new_class(name, bases, {"metaclass": metaclass}, lambda namespace: namespace.update(body))
    return _register_class(token, cls)


def enum_skeleton(
    token: bytes, metaclass: Any, name: str, bases: tuple[type, ...], body: dict[str, Any], members: dict[str, Any]
) -> type:
    """Return the enum with this token, or a new one with its members and no methods yet."""
    known: type | None = identities.find(token)
    if known is not None:
        return known

    def new_member(cls: Any, values: tuple[Any, Any]) -> Any:
        value, mixed_in_value = values
        mixed_in = cls._member_type_
        member = object.__new__(cls) if mixed_in is object else mixed_in.__new__(cls, mixed_in_value)
        member._value_ = value
        return member

    # The user's own `__new__` and `__init__` took arguments that are gone. `finish_class` copies in what they set.
    namespace = metaclass.__prepare__(name, bases)
    for key, value in {**body, "__new__": new_member, "__init__": lambda *_: None}.items():
        namespace[key] = value
    for key, values in members.items():
        namespace[key] = (values,)  # `enum` passes a tuple's items as arguments.
    options = {"boundary": enum.KEEP} if issubclass(bases[-1], enum.Flag) else {}
    return _register_class(token, metaclass(name, bases, namespace, **options))


def set_attribute(cls: type, name: str, value: Any, sender_id: int, version: BindingVersion) -> None:
    """Give a class attribute the sender's value, unless it was assigned here. `sender_id` is the value's `id` there."""
    if version != CHANNEL_VERSION:
        identities.updated_by_this_call.add(cls)
    elif cls in identities.updated_by_this_call:  # The call's own definition takes precedence over a channel's.
        return
    if identities.is_original(cls):
        return
    tracker: _ClassTracker = vars(cls)[TRACKER_ATTRIBUTE]
    if not tracker.accepts(name, value, vars(cls), version):
        return

    has_changed = tracker.update_sender_id(name, sender_id)
    # A descriptor such as a `tf.function` holds state for each instance, which a fresh copy would lose.
    is_stateful = hasattr(type(value), "__get__") and not isinstance(value, _STATELESS_DESCRIPTORS)
    if is_stateful and not has_changed and name in vars(cls):
        return
    if type(value) is LazyValue:
        value = _LazyAttribute(cls, name, value)
    _bind_attribute(cls, name, value)


def finish_class(cls: Any, virtual_subclasses: list[type], enum_members: dict[str, dict[str, Any]]) -> None:
    """Register an abstract class's virtual subclasses, and set the attributes of an enum's members."""
    if identities.is_original(cls):
        return
    for subclass in virtual_subclasses:
        abc.ABCMeta.register(cls, subclass)
    for name, attributes in enum_members.items():
        vars(cls[name]).update(attributes)


def _register_class(token: bytes, cls: type) -> type:
    """Give a new class its tracker and its token, and return it."""
    tracker = _ClassTracker()
    for name, value in vars(cls).items():
        tracker.record(name, value)
    type.__setattr__(cls, TRACKER_ATTRIBUTE, tracker)
    identities.register_copy(token, cls)
    return cls


def _bind_attribute(cls: type, name: str, value: Any) -> None:
    type.__setattr__(cls, name, value)
    vars(cls)[TRACKER_ATTRIBUTE].record(name, vars(cls).get(name))


@contextlib.contextmanager
def _without_subclass_hooks(bases: tuple[type, ...]) -> Iterator[None]:
    """Disable the user's `__init_subclass__`. It has run in the sender, and what it did there is sent too."""
    rebuilt_ancestors = {cls for base in bases for cls in base.__mro__ if TRACKER_ATTRIBUTE in vars(cls)}
    hooks = {cls: vars(cls)["__init_subclass__"] for cls in rebuilt_ancestors if "__init_subclass__" in vars(cls)}
    for cls in hooks:
        type.__delattr__(cls, "__init_subclass__")
    try:
        yield
    finally:
        for cls, hook in hooks.items():
            type.__setattr__(cls, "__init_subclass__", hook)
