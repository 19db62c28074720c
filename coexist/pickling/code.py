"""Pickles the user's functions and classes: by value where importing them would do harm."""

import abc
import builtins
import dataclasses
import enum
import functools
import types
import typing
import weakref
from collections import deque
from collections.abc import Callable, Mapping
from types import FunctionType, ModuleType
from typing import Any

from coexist.analysis import origins, references
from coexist.analysis.bytecode import facts_of
from coexist.errors import TransferError
from coexist.ipc.pool import Pool
from coexist.pickling import arrays, generics, hints, identities, namespaces, rebuild
from coexist.pickling.namespaces import Deferred, Missing, Namespace, Stamp
from coexist.pickling.scopes import Late, PackLate, ScopePickler
from coexist.pickling.values import Call, Destination, ValuePickler

_CACHED = type(functools.cache(len))
_REBUILDERS = (rebuild.__name__, namespaces.__name__, ValuePickler.__module__, arrays.__name__)
_HEAP_TYPE = 1 << 9
_SKELETON = ("__module__", "__qualname__", "__slots__", "__orig_bases__", "__type_params__")
_NOT_SENT = (
    *("__dict__", "__weakref__", "__slotnames__", "_abc_impl", "__coexist_deliveries__", "__classdictcell__"),
    *("__annotations__", "__annotate_func__", "__annotations_cache__", "__abstractmethods__"),
)
_ENUM_MACHINERY = ("__new__", "__new_member__", "__init__")
_SENTINELS = {id(getattr(dataclasses, name)): name for name in ("MISSING", "KW_ONLY", "_HAS_DEFAULT_FACTORY")}

#: Reducers for the kinds of object that the layers above define.
Reducers = Mapping[type, Callable[[Any], Any]]


class CodePickler(ScopePickler):
    def __init__(
        self, pool: Pool, destination: Destination, reducers: Reducers, pack_late: PackLate, stamp: Stamp | None
    ) -> None:
        super().__init__(pool, destination, pack_late, stamp)
        #: The last objects met. When pickling fails, the culprit is among them.
        self.recent: deque[Any] = deque(maxlen=32)
        self._reducers = reducers
        self._generics = generics.Reducer()

    def reducer_override(self, value: Any) -> Any:
        cls = type(value)
        if cls is Call:
            return value.reduced
        if cls is FunctionType and value.__module__ in _REBUILDERS:  # Most of the functions in any pickle.
            return NotImplemented
        self.recent.append(value)
        if cls is FunctionType:
            return self._reduce_function(value)
        if issubclass(cls, type):
            return self._reduce_class(value)
        if issubclass(cls, ModuleType):
            return self._reduce_module(value)
        if cls is Deferred:
            return self._reduce_deferred(value)
        if reducer := self._reducers.get(cls):
            return reducer(value)
        if cls is dataclasses.Field and self._defers:
            return self._reduce_field(value)
        if cls is functools.cached_property:  # Python 3.11 puts a lock in it.
            return rebuild.cached_property, (value.func, value.attrname)
        if cls is weakref.WeakKeyDictionary or cls is weakref.WeakValueDictionary:  # As in `singledispatch`.
            return cls, (), None, None, iter(list(value.items()))
        if cls is object:
            return identities.kept, (identities.token_of_kept(value),)
        if cls in generics.KINDS and not self._is_importable(value):
            return self._generics.reduce(value, self._unless_guest) or super().reducer_override(value)
        if cls is typing.ForwardRef:
            return hints.reduce_forward_ref(value)
        if id(value) in _SENTINELS:
            return getattr, (dataclasses, _SENTINELS[id(value)])
        if callable(value) and "__wrapped__" in getattr(value, "__dict__", ()):  # A decorated function.
            if (place := references.defined_at(value)) and not self._by_value(place[0]):
                return rebuild.imported, place
            if cls is _CACHED:
                return rebuild.cached, (identities.token_of(value), value.__wrapped__, value.cache_parameters())
        return super().reducer_override(value)

    def _by_reference(self, value: Any) -> Any:
        """A reduction that does not copy the function or class, if there is one."""
        if not self._by_value(value.__module__) and (place := references.defined_at(value)):
            return (rebuild.imported, place) if place[2] else NotImplemented
        going_home = self.destination.is_caller and identities.is_received(value)
        if going_home and (isinstance(value, type) or identities.is_top_level(value)):
            return rebuild.original, (identities.token_of(value), value.__qualname__)
        return None

    # Type aliases and type parameters

    def _is_importable(self, value: Any) -> bool:
        module = origins.loaded(value.__module__) if hasattr(value, "__name__") else None
        found = module and origins.namespace(module).get(value.__name__)
        return found is value and not self._by_value(value.__module__)

    def _unless_guest(self, part: Any) -> Any:
        if self._annotation(part) is part:
            return part
        advice = "Name that one too in `framework=`, or use the type itself."
        return generics.Unavailable(TransferError(f"{part!r} belongs to another framework than the worker's. {advice}"))

    # Functions

    def _reduce_function(self, function: FunctionType) -> Any:
        if (reduced := self._by_reference(function)) is not None:
            return reduced
        facts = facts_of(function.__code__)
        variables = references.closure(function)
        attributes = {
            "__name__": function.__name__,
            "__qualname__": function.__qualname__,
            "__module__": function.__module__,
            "__doc__": function.__doc__,
            "__defaults__": function.__defaults__,
            "__kwdefaults__": function.__kwdefaults__,
            **hints.as_attribute(self._annotations(function)),
            "__dict__": dict(function.__dict__),
        }
        if parameters := getattr(function, "__type_params__", None):
            attributes["__type_params__"] = parameters
        steps = [Call(rebuild.fill_function, function, attributes, variables)]
        values: dict[str, Any] = {}
        if references.is_from_library(function):
            home: Any = references.module_of(function)
        else:
            home = self._namespace(function.__globals__, references.module_of(function))
            used = references.used_globals(function)
            unopened = namespaces.deferred_in(function.__globals__)
            values = {name: unopened[name] for name in facts.globals if name in unopened}
            values |= self._bindings(used, facts.names, f"of {function.__qualname__}")
            absent = {name: Missing for name in facts.globals if name not in values and name not in vars(builtins)}
            steps.append(Call(Namespace.bind, home, values | absent, self._stamp, facts.augmented))
            imported = filter(None, map(origins.loaded, references.imported_modules(function)))
            for module in (
                *variables.values(),
                *(m for m in imported if self._by_value(references.module_name(m))),
            ):
                steps += self._members(module, facts.names, set())
            steps += self._publication(function)

        # A closure is a snapshot of its variables, so each message makes a new one.
        lasts = set(function.__code__.co_freevars) <= {"__class__"}
        cells = tuple(self._stand_in(cell, Call(rebuild.new_cell)) for cell in function.__closure__ or ())
        has_deferred = any(type(value) in (Late, Deferred) for value in values.values())
        token = identities.token_of(function) if lasts else None
        arguments = (token, self.attach(facts.constant), home, cells, has_deferred)
        return rebuild.function, arguments, steps, None, None, rebuild.then

    # Classes

    def _reduce_field(self, field: Any) -> Any:
        slots = {name: getattr(field, name) for name in type(field).__slots__}
        for name in ("default", "default_factory"):  # `__init__` has its own references to these.
            slots[name] = dataclasses.MISSING if self._loads_guest(slots[name]) else slots[name]
        return object.__new__, (type(field),), (None, slots | {"type": self._annotation(field.type)})

    def _reduce_class(self, cls: type) -> Any:
        if not cls.__flags__ & _HEAP_TYPE or cls.__module__ == "builtins":  # Written in C.
            return super().reducer_override(cls)
        if (reduced := self._by_reference(cls)) is not None:
            return reduced
        own = dict(vars(cls), __qualname__=cls.__qualname__)
        body = {name: own.pop(name) for name in _SKELETON if name in own}
        if "__orig_bases__" in body and (typing.Generic not in cls.__mro__ or self._defers):
            body["__orig_bases__"] = tuple(base for base in body["__orig_bases__"] if self._annotation(base) is base)
        own = {
            name: value
            for name, value in own.items()
            if name not in _NOT_SENT and not isinstance(value, types.MemberDescriptorType)
        }
        own |= hints.as_attribute(self._annotations(cls))
        arguments: tuple[Any, ...] = (identities.token_of(cls), type(cls), cls.__name__, cls.__bases__, body)
        maker: Callable[..., type] = rebuild.skeleton
        members = {}
        if issubclass(cls, enum.Enum):
            maker = rebuild.enumeration
            arguments += ({name: _enum_value(member) for name, member in cls.__members__.items()},)
            members = {name: _without_sunders(vars(member)) for name, member in cls.__members__.items()}
            own = {k: v for k, v in _without_sunders(own).items() if k not in (*members, *_ENUM_MACHINERY)}

        # Special methods first: a later one's globals may hold an instance, which needs them to load.
        steps = []
        for name, value in sorted(own.items(), key=lambda item: not references.is_dunder(item[0])):
            late = name != "__dataclass_fields__" and self._loads_guest(value)
            sent = self._late(value, f"{cls.__qualname__}.{name}") if late else value
            steps.append(Call(rebuild.set_attribute, cls, name, sent, id(value), self._stamp))
        virtual = []
        if isinstance(cls, abc.ABCMeta):
            virtual = list(filter(None, (ref() for ref in abc._get_dump(cls)[0])))  # type: ignore[attr-defined]
            steps.append(Call(setattr, cls, "__abstractmethods__", cls.__abstractmethods__))
        steps += [Call(rebuild.finish_class, cls, virtual, members), *self._publication(cls)]
        return maker, arguments, steps, None, None, rebuild.then


def _enum_value(member: Any) -> tuple[Any, Any]:
    """Its value, and what it is as an instance of the type that is mixed in."""
    mixed = type(member)._member_type_
    return member.value, None if mixed is object else next(iter(getattr(member, "__getnewargs__", tuple)()), None)


def _without_sunders(names: Mapping[str, Any]) -> dict[str, Any]:
    """Less the `_names_` that `enum` keeps for itself."""
    reserved = {name for name in names if name[0] == name[-1] == "_" and not references.is_dunder(name)}
    return {name: value for name, value in names.items() if name not in reserved - {"_missing_"}}
