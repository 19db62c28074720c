"""Rebuilds, in the receiver, the functions and classes that travel by value."""

import abc
import contextlib
import enum
import functools
import pkgutil
import types
from collections.abc import Iterator
from typing import Any

from coexist.errors import TransferError
from coexist.pickling import identities
from coexist.pickling.namespaces import FROM_A_CHANNEL, Deferred, Deliveries, Namespace, Stamp

_PLAIN_DESCRIPTORS = (types.FunctionType, property, staticmethod, classmethod, functools.cached_property)

# Kept on the class itself: its methods refer to it, so a weak table would keep it alive for ever.
_RECORD = "__coexist_deliveries__"


def imported(module: str, name: str, decorators: int) -> Any:
    value = pkgutil.resolve_name(f"{module}:{name}")
    for _ in range(decorators):
        value = value.__wrapped__
    return value


def original(token: bytes, name: str) -> Any:
    value = identities.find(token)
    if value is None:
        raise TransferError(f"{name} no longer exists in the caller. Define it at the top level.")
    return value


def then(value: Any, *_steps: Any) -> Any:
    """`value`, once the steps that follow it in the pickle have been taken."""
    return value


def new_cell() -> types.CellType:
    return types.CellType()


def function(token: bytes | None, code: Any, home: Any, cells: tuple[Any, ...], has_deferred: bool) -> Any:
    if has_deferred:
        home.allow_deferred()
    names = home.globals if isinstance(home, Namespace) else vars(home)
    known = identities.find(token) if token else None
    if known is not None and (identities.is_made_here(known) or _is_current(known, code.value, names)):
        return known
    made = types.FunctionType(code.value, names, closure=cells or None)
    if token:
        identities.adopt(token, made)
    return made


def _is_current(known: Any, code: types.CodeType, names: dict[str, Any]) -> bool:
    return known.__code__ is code and known.__globals__ is names and known.__builtins__ is names["__builtins__"]


def fill_function(made: Any, attributes: dict[str, Any], variables: dict[str, Any]) -> None:
    if not identities.is_made_here(made):
        for name, value in attributes.items():
            setattr(made, name, value)
        for name, cell in zip(made.__code__.co_freevars, made.__closure__ or (), strict=True):
            if name in variables:
                cell.cell_contents = variables[name]


def cached(token: bytes, wrapped: Any, options: dict[str, Any]) -> Any:
    known = identities.find(token)
    if known is None:
        identities.adopt(token, known := functools.lru_cache(**options)(wrapped))
    return known


def skeleton(token: bytes, meta: type, name: str, bases: tuple[type, ...], body: dict[str, Any]) -> type:
    """A class with no methods yet, so that they can refer to it."""
    known: type | None = identities.find(token)
    if known is not None:
        return known
    made: type
    if meta.__name__ == "_TypedDictMeta":  # It accepts only the bases that a class statement shows.
        made = type.__new__(meta, name, bases, body)
    else:
        with _without_subclass_hooks(bases):
            made = types.new_class(name, bases, {"metaclass": meta}, lambda namespace: namespace.update(body))
    return _register(token, made)


@contextlib.contextmanager
def _without_subclass_hooks(bases: tuple[type, ...]) -> Iterator[None]:
    """The user's `__init_subclass__` has run in the sender, and what it did there comes along."""
    ancestors = {cls for base in bases for cls in base.__mro__ if _RECORD in vars(cls)}
    hooks = {cls: vars(cls)["__init_subclass__"] for cls in ancestors if "__init_subclass__" in vars(cls)}
    for cls in hooks:
        type.__delattr__(cls, "__init_subclass__")
    try:
        yield
    finally:
        for cls, hook in hooks.items():
            type.__setattr__(cls, "__init_subclass__", hook)


def enumeration(
    token: bytes, meta: Any, name: str, bases: tuple[type, ...], body: dict[str, Any], members: dict[str, Any]
) -> type:
    known: type | None = identities.find(token)
    if known is not None:
        return known

    def member(cls: Any, value: Any) -> Any:
        made = object.__new__(cls) if cls._member_type_ is object else cls._member_type_.__new__(cls, value[1])
        made._value_ = value[0]
        return made

    # The user's own `__new__` and `__init__` took arguments that are gone; their results are copied in later.
    namespace = meta.__prepare__(name, bases)
    for key, value in {**body, "__new__": member, "__init__": lambda *_: None}.items():
        namespace[key] = value
    for key, value in members.items():
        namespace[key] = (value,)
    boundary = {"boundary": enum.KEEP} if issubclass(bases[-1], enum.Flag) else {}
    return _register(token, meta(name, bases, namespace, **boundary))


def _register(token: bytes, cls: type) -> type:
    record = _ClassDeliveries()
    record.delivered.update(vars(cls))
    type.__setattr__(cls, _RECORD, record)
    identities.adopt(token, cls)
    return cls


class _ClassDeliveries(Deliveries):
    def __init__(self) -> None:
        super().__init__()
        self.sources: dict[str, int] = {}


class _LateAttribute:
    """A class attribute that opens its deferred value when it is first read."""

    def __init__(self, cls: type, name: str, value: Deferred) -> None:
        self._cls, self._name, self._value = cls, name, value

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        value = self._value.open()
        _deliver(self._cls, self._name, value)
        return value.__get__(instance, owner) if hasattr(type(value), "__get__") else value


def set_attribute(cls: type, name: str, value: Any, source: int, stamp: Stamp) -> None:
    """`source` is the identity of the sender's value."""
    record: Any = vars(cls).get(_RECORD)
    if stamp != FROM_A_CHANNEL:
        identities.of_this_call.add(cls)
    elif cls in identities.of_this_call:
        return
    if identities.is_made_here(cls) or not record.accepts(name, value, vars(cls), stamp):
        return
    # A descriptor such as a `tf.function` holds state for each instance, which a fresh copy would lose.
    stateful = hasattr(type(value), "__get__") and not isinstance(value, _PLAIN_DESCRIPTORS)
    if not (stateful and record.sources.get(name) == source and name in vars(cls)):
        record.sources[name] = source
        _deliver(cls, name, _LateAttribute(cls, name, value) if type(value) is Deferred else value)


def _deliver(cls: type, name: str, value: Any) -> None:
    type.__setattr__(cls, name, value)
    vars(cls)[_RECORD].delivered[name] = vars(cls).get(name)


def finish_class(cls: Any, virtual_subclasses: list[type], members: dict[str, dict[str, Any]]) -> None:
    if not identities.is_made_here(cls):
        for subclass in virtual_subclasses:
            abc.ABCMeta.register(cls, subclass)
        for name, attributes in members.items():
            vars(cls[name]).update(attributes)


def publish(value: Any, home: Namespace, stamp: Stamp) -> None:
    """Let plain `pickle`, as in `torch.save(model)`, find a top-level class or function by its name."""
    if value.__qualname__ not in home.globals:
        home.bind({value.__qualname__: value}, stamp)


def cached_property(function: Any, name: str) -> Any:
    made = functools.cached_property(function)
    made.attrname = name
    return made
