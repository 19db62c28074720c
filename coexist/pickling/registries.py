"""Sends the entries that a class or an object has in the registries of modules that the receiver imports.

A *registry* is a container in a module's globals, or in a class, object or closure there. A class's hooks and
decorators, or an object's constructor, have added to it in the sender. They do not run in the receiver, whose copy
lacks the entry.
"""

import copyreg
import functools
import gc
import sys
import weakref
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from coexist import registry as adapters
from coexist.analysis import graph, origins, references
from coexist.base import log
from coexist.pickling import class_hooks, hook_uses

_WEAK = (weakref.WeakKeyDictionary, weakref.WeakValueDictionary, weakref.WeakSet)
_MAPPINGS = (dict, weakref.WeakKeyDictionary, weakref.WeakValueDictionary)
_CONTAINERS = (dict, list, set, *_WEAK)
_CONSTRUCTORS = ("__new__", "__init__", "__post_init__")
# A larger container, inside an entry, is taken for data.
_MAX_PARTS = 1000

#: Registries by their locations, which `hook_uses` explains.
Registries = dict[str, Any]


class Entry(NamedTuple):
    """An item of a registry."""

    location: str
    #: Its key, or None in a list or a set.
    key: Any
    value: Any

    @property
    def module(self) -> str:
        """The module that has the registry."""
        return self.location.partition(":")[0]


class _IdOf:
    """Stands for a key that is the `id` of the object that is sent."""


# Classes


def of_class(cls: type) -> Registries:
    """Return the registries that have an entry for the class, in the packages that made it or that its hooks use."""
    found = {"copyreg:dispatch_table": copyreg.dispatch_table}
    for package in packages_behind(cls):
        modules = [name for name in list(sys.modules) if name.partition(".")[0] == package]
        found |= _registries_in(filter(None, map(origins.loaded, modules)))
    known = set(map(id, found.values()))
    for owner in class_hooks.owners_of_hooks(cls):
        for location, value in hook_uses.of(owner).items():
            if issubclass(type(value), _CONTAINERS) and id(value) not in known and _is_searched(package_at(location)):
                known.add(id(value))
                found[location] = value
    return {location: each for location, each in found.items() if entries_of_class(cls, {location: each})}


def entries_of_class(cls: type, registries: Registries) -> list[Entry]:
    """Return the entries that hold the class or have its name, and its instances that are kept under a name."""
    names = _names_of(cls)

    def is_for_class(part: Any, depth: int) -> bool:
        return part in names if type(part) is str else _holds(part, cls, depth)

    def is_entry(key: Any, item: Any) -> bool:
        return is_for_class(key, 1) or _holds(item, cls) or (type(key) is str and type(item) is cls)

    entries = []
    for location, registry in registries.items():
        if isinstance(registry, _MAPPINGS):
            items = list(_plain_type(registry).items(registry))
            entries += [Entry(location, *item) for item in items if is_entry(*item)]
        else:
            items = list(_plain_type(registry).__iter__(registry))
            entries += [Entry(location, None, item) for item in items if is_for_class(item, 2)]
    return entries


def packages_behind(cls: type) -> set[str]:
    """Return the packages of the class's bases, metaclasses, descriptors and decorators, which may have registered it.

    A framework is large and keeps caches of classes, so it counts only if it has a hook.
    """
    modules = [base.__module__ for base in cls.__mro__]
    for value in list(vars(cls).values()):
        if hasattr(type(value), "__set_name__"):
            modules.append(type(value).__module__)
        elif type(value) is FunctionType:
            modules.append(value.__globals__.get("__name__", ""))
    packages = set(map(_package, modules)).difference(adapters.package_owners())
    packages |= {_package(owner.__module__) for owner in class_hooks.owners_of_hooks(cls)}
    return set(filter(_is_searched, packages))


def _holds(value: Any, target: object, depth: int = 2) -> bool:
    """Return whether the value is the class, or holds it as a bound method or a record does. An instance does not."""
    cls = type(value)
    if value is target:
        return True
    if not depth or cls is target or cls in graph.ATOMS or issubclass(cls, type | ModuleType):
        return False
    if cls is FunctionType:
        return any(part is target for part in references.closure(value).values())
    parts = gc.get_referents(value)
    return len(parts) < _MAX_PARTS and any(_holds(part, target, depth - 1) for part in parts)


# Instances


def of_constructor(cls: type) -> Registries:
    """Return the libraries' registries that the class's constructors name, or the functions that those call.

    Lists and plain sets are left out. A warm worker would keep each call's copy of the object in them.
    """
    bases = [base for base in cls.__mro__ if _is_searched(_package(base.__module__))]
    functions = _functions_named(_CONSTRUCTORS, map(vars, cls.__mro__))
    for function in list(functions):
        functions += _functions_named(hook_uses.names_in(function.__code__), [function.__globals__, *map(vars, bases)])

    found: Registries = {}
    for function in set(filter(references.is_from_library, functions)):
        module = references.module_of(function)
        if module is not None and _is_searched(_package(module.__name__)):
            found |= _registries_in([module], hook_uses.names_in(function.__code__), bases)
    return {location: each for location, each in found.items() if isinstance(each, (dict, *_WEAK))}


def entries_of_instance(value: Any, registries: Registries) -> Iterator[Entry]:
    """Yield the entries for this object, by its identity or by its own name, and those for its class."""
    cls: Any = type(value)
    for location, registry in registries.items():
        plain = _plain_type(registry)
        if plain in (weakref.WeakSet, weakref.WeakKeyDictionary):
            if cls.__hash__ is object.__hash__ and cls.__weakrefoffset__ and value in registry:
                is_set = plain is weakref.WeakSet
                yield Entry(location, None, value) if is_set else Entry(location, value, registry[value])
            continue
        get = functools.partial(plain.get, registry)
        if cls.__weakrefoffset__ and (item := get(id(value))) is not None:
            yield Entry(location, _IdOf, item)
        for key in graph.attributes(value).values():
            if type(key) in (str, int) and key != id(value) and get(key) is value:
                yield Entry(location, key, value)
        for key in _names_of(cls):
            if (item := get(key)) is not None and item is not cls:
                yield Entry(location, key, item)


def _functions_named(names: Iterable[str], scopes: Iterable[Any]) -> list[FunctionType]:
    members = [scope[name] for scope in scopes for name in names if name in scope]
    functions = [each.__func__ if type(each) in (classmethod, staticmethod) else each for each in members]
    functions += [vars(each).get("__wrapped__") for each in functions if type(each) is FunctionType]
    return [each for each in functions if type(each) is FunctionType]


# Both


def _registries_in(
    modules: Iterable[ModuleType], names: set[str] | None = None, classes: Iterable[type] = ()
) -> Registries:
    """Return the registries in the modules and the classes. With `names`, they must be among those, or in one."""
    scopes: list[tuple[str, Any]]
    scopes = [(f"{references.module_name(module)}:", origins.namespace(module)) for module in modules]
    scopes += [(f"{cls.__module__}:{cls.__qualname__}.", vars(cls)) for cls in classes if references.import_path(cls)]
    found: dict[int, tuple[str, Any]] = {}
    for prefix, members in scopes:
        for name, value in _members(members, names):
            if issubclass(type(value), type):
                parts = _members(vars(value), names) if prefix == f"{value.__module__}:" else []
            elif issubclass(type(value), graph.CODE) or not _is_searched(_package(type(value).__module__)):
                parts = []
            else:
                parts = _members(graph.attributes(value), None)
            for path, each in [(name, value), *((f"{name}.{key}", part) for key, part in parts)]:
                if issubclass(type(each), _CONTAINERS):
                    found.setdefault(id(each), (prefix + path, each))
    return dict(found.values())


def _members(members: Any, names: set[str] | None) -> list[tuple[str, Any]]:
    """Return the members that have these names, or any but special ones."""
    keys = list(members) if names is None else [name for name in names if name in members]
    return [(key, members.get(key)) for key in keys if type(key) is str and not references.is_dunder(key)]


def _names_of(cls: type) -> tuple[str, ...]:
    return cls.__name__, f"{cls.__module__}.{cls.__qualname__}", type.__repr__(cls)


def package_at(location: str) -> str:
    """Return the package that a location is in."""
    return _package(location.partition(":")[0])


def _package(module: object) -> str:
    return str(module).partition(".")[0]


def _is_searched(package: str) -> bool:
    return package not in sys.stdlib_module_names and package not in ("__main__", "coexist", "coexist_adapters")


def _plain_type(registry: Any) -> Any:
    """Return the standard type of a registry. A subclass's own methods may load entries, or change their keys."""
    return next(each for each in (OrderedDict, *_CONTAINERS) if isinstance(registry, each))


# In the receiver


def add(owner: Any, entries: list[Entry], may_replace: bool = True) -> None:
    """Put the entries of this class or object in their registries. Another version of a library may lack one."""
    for location, key, value in entries:
        with log.ignoring(f"adding to the registry {location}", ImportError, AttributeError):
            registry = hook_uses.resolve(location)
            plain = _plain_type(registry)
            if key is _IdOf:
                key = id(owner)
                weakref.finalize(owner, plain.pop, registry, key, None)
            if issubclass(plain, _MAPPINGS):
                if may_replace or not plain.__contains__(registry, key):
                    plain.__setitem__(registry, key, value)
            elif plain is not list:
                plain.add(registry, value)
            elif not any(item == value if type(item) is str else _holds(item, owner) for item in registry):
                plain.append(registry, value)
