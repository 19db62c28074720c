"""Pickles the user's functions, classes and modules: by value where importing them would do harm."""

import abc
import builtins
import dataclasses
import enum
import functools
import itertools
import os
import pickle
import pkgutil
import types
import typing
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from types import FunctionType, ModuleType
from typing import Any

from coexist import registry
from coexist.capture import frameworks, identities, namespaces, origins, reach, rebuild
from coexist.capture.code import facts_of
from coexist.capture.namespaces import Deferred, Missing, Namespace, Stamp
from coexist.errors import TransferError
from coexist.transport.link import Constant, Parcel
from coexist.transport.pool import Pool
from coexist.transport.values import Call, Destination, ValuePickler

_CACHED = type(functools.cache(len))
_HEADER = ("__name__", "__package__", "__file__", "__path__")
_SKELETON = ("__module__", "__qualname__", "__slots__", "__orig_bases__", "__type_params__")
_NOT_SENT = (
    *("__dict__", "__weakref__", "__slotnames__", "_abc_impl", "__coexist_deliveries__", "__classdictcell__"),
    *("__annotations__", "__annotate_func__", "__annotations_cache__", "__abstractmethods__"),
)
_ENUM_MACHINERY = ("__new__", "__new_member__", "__init__")
_SENTINELS = {id(getattr(dataclasses, name)): name for name in ("MISSING", "KW_ONLY", "_HAS_DEFAULT_FACTORY")}

_serials = itertools.count()
_name_lists: weakref.WeakKeyDictionary[ModuleType, tuple[int, Constant]] = weakref.WeakKeyDictionary()

#: Reducers for the kinds of object that the layers above define.
Reducers = Mapping[type, Callable[[Any], Any]]


class CodePickler(ValuePickler):
    """`pack_late` packs a part of the value by itself, so that the receiver can put off opening it."""

    def __init__(
        self,
        pool: Pool,
        destination: Destination,
        reducers: Reducers,
        pack_late: Callable[[Any, str, Stamp], Parcel],
        stamp: Stamp | None,
    ) -> None:
        super().__init__(pool, destination)
        #: The last objects met. When pickling fails, the culprit is among them.
        self.recent: deque[Any] = deque(maxlen=32)
        self._reducers, self._pack_late = reducers, pack_late
        self._stamp = stamp or Stamp(next(_serials), late=False)
        self._theirs = None if destination.is_caller else destination.frameworks
        self._defers = not destination.is_caller and frameworks.any_other_imported(destination.frameworks)
        self._stand_ins: dict[int, Any] = {}

    def reducer_override(self, value: Any) -> Any:
        cls = type(value)
        if cls is Call:
            return value.reduced
        self.recent.append(value)
        if cls is FunctionType:
            return self._reduce_function(value)
        if issubclass(cls, type):
            return self._reduce_class(value)
        if issubclass(cls, ModuleType):
            return self._reduce_module(value)
        if reducer := self._reducers.get(cls):
            return reducer(value)
        if cls is dataclasses.Field and self._defers:
            return self._reduce_field(value)
        if cls is functools.cached_property:  # Python 3.11 puts a lock in it.
            return rebuild.cached_property, (value.func, value.attrname)
        if cls is weakref.WeakKeyDictionary or cls is weakref.WeakValueDictionary:  # As in `singledispatch`.
            return cls, (), None, None, iter(list(value.items()))
        if cls is object:
            return identities.sentinel, (identities.token_of_sentinel(value),)
        if id(value) in _SENTINELS:
            return getattr, (dataclasses, _SENTINELS[id(value)])
        if callable(value) and "__wrapped__" in getattr(value, "__dict__", ()):  # A decorated function.
            if (place := reach.defined_at(value)) and not self._by_value(place[0]):
                return rebuild.imported, place
            if cls is _CACHED:
                return rebuild.cached, (identities.token_of(value), value.__wrapped__, value.cache_parameters())
        return super().reducer_override(value)

    def _by_value(self, module: object) -> bool:
        return origins.travels_by_value(module, self._theirs)

    def _by_reference(self, value: Any) -> Any:
        """A reduction that does not copy the function or class, if there is one."""
        if not self._by_value(value.__module__) and (place := reach.defined_at(value)):
            return (rebuild.imported, place) if place[2] else NotImplemented
        going_home = self.destination.is_caller and identities.is_received(value)
        if going_home and (isinstance(value, type) or identities.is_top_level(value)):
            return rebuild.original, (identities.token_of(value), value.__qualname__)
        return None

    # Functions

    def _reduce_function(self, function: FunctionType) -> Any:
        if (reduced := self._by_reference(function)) is not None:
            return reduced
        facts = facts_of(function.__code__)
        variables = reach.closure(function)
        attributes = {
            "__name__": function.__name__,
            "__qualname__": function.__qualname__,
            "__module__": function.__module__,
            "__doc__": function.__doc__,
            "__defaults__": function.__defaults__,
            "__kwdefaults__": function.__kwdefaults__,
            "__annotations__": self._annotations(function),
            "__dict__": dict(function.__dict__),
        }
        steps = [Call(rebuild.fill_function, function, attributes, variables)]
        values: dict[str, Any] = {}
        if reach.is_from_library(function):
            home: Any = reach.module_of(function)
        else:
            home = self._namespace(function.__globals__, reach.module_of(function))
            used = reach.used_globals(function)
            absent = {name: Missing for name in facts.globals if name not in used and name not in vars(builtins)}
            values = self._bindings(used, facts.names, f"of {function.__qualname__}")
            steps.append(Call(Namespace.bind, home, values | absent, self._stamp, facts.augmented))
            imported = filter(None, map(origins.loaded, reach.imported_modules(function)))
            for module in (
                *variables.values(),
                *(m for m in imported if self._by_value(reach.module_name(m))),
            ):
                steps += self._members(module, facts.names, set())
            steps += self._publication(function)

        # A closure is a snapshot of its variables, so each message makes a new one.
        lasts = set(function.__code__.co_freevars) <= {"__class__"}
        cells = tuple(self._stand_in(cell, Call(rebuild.new_cell)) for cell in function.__closure__ or ())
        has_deferred = any(type(value) is _Late for value in values.values())
        token = identities.token_of(function) if lasts else None
        arguments = (token, self.attach(facts.constant), home, cells, has_deferred)
        return rebuild.function, arguments, steps, None, None, rebuild.then

    def _bindings(self, values: dict[str, Any], names: Iterable[str], owner: str) -> dict[str, Any]:
        bound = {}
        for name, value in values.items():
            members = self._members(value, names, set())
            whole = Call(rebuild.then, value, *members) if members else value
            bound[name] = self._late(whole, f"the global {name!r} {owner}") if self._loads_guest(value) else whole
        return bound

    def _members(self, module: Any, names: Iterable[str], seen: set[int]) -> list[Any]:
        """Steps that give a module those of its members and submodules that `names` may mean."""
        if not reach.is_module(module) or id(module) in seen:
            return []
        seen.add(id(module))
        name = reach.module_name(module)
        members = reach.members(module, names)
        submodules = [m for key, m in members.items() if m is origins.loaded(f"{name}.{key}") and m is not None]
        if not self._by_value(name):
            return [step for sub in submodules for step in (sub, *self._members(sub, names, seen))]
        others = {key: member for key, member in members.items() if not reach.is_module(member)}
        values = self._bindings(others, names, f"of module {name}")
        for key in members.keys() - others.keys():
            whole = Call(rebuild.then, members[key], *self._members(members[key], names, seen))
            values[key] = self._late(whole, f"{name}.{key}") if self._loads_guest(members[key]) else whole
        return [Call(Namespace.bind, self._namespace(origins.namespace(module), module), values, self._stamp)]

    def _publication(self, value: Any) -> list[Any]:
        """Steps that make a definition known as it is here: to the receiver's frameworks, and by its name."""
        steps = [
            Call(registration[0], value, *registration[1:])
            for adapter in registry.adapters().values()
            if adapter.imported() and adapter.backend() in self.destination.frameworks
            if (registration := adapter.registration(value))
        ]
        module = origins.loaded(value.__module__)
        if self.destination.is_caller or module is None or not self._by_value(value.__module__):
            return steps
        names = origins.namespace(module)
        if names.get(value.__qualname__) is not value:
            return steps
        return [*steps, Call(rebuild.publish, value, self._namespace(names, module), self._stamp)]

    # Guests

    def _loads_guest(self, value: Any) -> bool:
        return self._defers and bool(frameworks.loaded_by(value, self._theirs))

    def _late(self, value: Any, label: str) -> "_Late":
        try:
            data, attachments = self._pack_late(value, label, self._stamp._replace(late=True))
        except TransferError as error:
            return _Late(Deferred, b"", [], str(error))
        return _Late(Deferred, data, [self.attach(attachment) for attachment in attachments])

    def _annotation(self, annotation: Any) -> Any:
        """The annotation, or only its text if it names a guest."""
        leaves = [annotation]
        for leaf in leaves:
            leaves += leaf if isinstance(leaf, list) else typing.get_args(leaf)
            if self._loads_guest(typing.get_origin(leaf) or leaf):
                return annotation.__qualname__ if isinstance(annotation, type) else repr(annotation)
        return annotation

    def _annotations(self, value: Any) -> dict[str, Any]:
        try:
            annotations = dict(value.__annotations__)
        except NameError:  # From Python 3.14 they are evaluated only now.
            return {}
        return {name: self._annotation(found) for name, found in annotations.items()} if self._defers else annotations

    def _reduce_field(self, field: Any) -> Any:
        slots = {name: getattr(field, name) for name in type(field).__slots__}
        for name in ("default", "default_factory"):  # `__init__` has its own references to these.
            slots[name] = dataclasses.MISSING if self._loads_guest(slots[name]) else slots[name]
        return object.__new__, (type(field),), (None, slots | {"type": self._annotation(field.type)})

    # Classes

    def _reduce_class(self, cls: type) -> Any:
        if not cls.__flags__ & (1 << 9) or cls.__module__ == "builtins":  # Written in C.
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
        own["__annotations__"] = self._annotations(cls)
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
        for name, value in sorted(own.items(), key=lambda item: not reach.is_dunder(item[0])):
            late = name != "__dataclass_fields__" and self._loads_guest(value)
            sent = self._late(value, f"{cls.__qualname__}.{name}") if late else value
            steps.append(Call(rebuild.set_attribute, cls, name, sent, id(value), self._stamp))
        virtual = []
        if isinstance(cls, abc.ABCMeta):
            virtual = list(filter(None, (ref() for ref in abc._get_dump(cls)[0])))  # type: ignore[attr-defined]
            steps.append(Call(setattr, cls, "__abstractmethods__", cls.__abstractmethods__))
        steps += [Call(rebuild.finish_class, cls, virtual, members), *self._publication(cls)]
        return maker, arguments, steps, None, None, rebuild.then

    # Modules

    def _reduce_module(self, module: ModuleType) -> Any:
        if self.destination.is_caller and origins.loaded(reach.module_name(module)) is module:
            return pkgutil.resolve_name, (module.__name__,)
        if self._by_value(reach.module_name(module)):
            space = self._namespace(origins.namespace(module), module)
            if {"__file__", "__path__"} & vars(module).keys() or module.__name__ == "__main__":
                return getattr, (space, "module")
            everything = self._members(module, list(vars(module)), set())  # There is no file to fall back on.
            return getattr, (space, "module"), everything, None, None, rebuild.then
        getattr(module, "__file__", None)  # A lazy module, such as `tf.keras`, learns its real name.
        return pkgutil.resolve_name, (module.__name__,)

    def _namespace(self, names: dict[str, Any], module: ModuleType | None) -> Any:
        if id(names) in self._stand_ins:
            return self._stand_ins[id(names)][1]
        header = {key: names[key] for key in _HEADER if key in names}
        header.setdefault("__name__", "__main__")
        if "__path__" in header:
            header["__path__"] = list(header["__path__"])
        name = header["__name__"]
        if self.destination.is_caller:
            made = Call(namespaces.private, header)
        elif module is None or origins.loaded(name) is not module:
            made = Call(namespaces.lasting, _key_of(names), header)
        elif self._by_value(name):
            parent = origins.loaded(name.rpartition(".")[0])
            made = Call(namespaces.importable, header, self.attach(_names_in(module)), parent)
        else:
            made = Call(namespaces.lasting, name, header)
        return self._stand_in(names, made)

    def _stand_in(self, value: Any, stand_in: Any) -> Any:
        """The same stand-in each time, so that what shares `value` here shares its copy there."""
        return self._stand_ins.setdefault(id(value), (value, stand_in))[1]


class _Late(Call):
    """Loads as a `Deferred`."""


def _key_of(names: dict[str, Any]) -> bytes:
    """Identifies globals that are no module's, as under `exec`. Their `id` alone could be reused."""
    address, key = names.get("__coexist__", (None, b""))
    if address != id(names):
        key = os.urandom(8)
        names["__coexist__"] = (id(names), key)
    return bytes(key)


def _names_in(module: ModuleType) -> Constant:
    names = origins.namespace(module) if module.__name__ != "__main__" else {}  # That one never runs again.
    if module not in _name_lists or _name_lists[module][0] != len(names):
        _name_lists[module] = len(names), Constant(pickle.dumps(set(reach.members(module, list(names)))))
    return _name_lists[module][1]


def _enum_value(member: Any) -> tuple[Any, Any]:
    """Its value, and what it is as an instance of the type that is mixed in."""
    mixed = type(member)._member_type_
    return member.value, None if mixed is object else next(iter(getattr(member, "__getnewargs__", tuple)()), None)


def _without_sunders(names: Mapping[str, Any]) -> dict[str, Any]:
    """Less the `_names_` that `enum` keeps for itself."""
    reserved = {name for name in names if name[0] == name[-1] == "_" and not reach.is_dunder(name)}
    return {name: value for name, value in names.items() if name not in reserved - {"_missing_"}}
