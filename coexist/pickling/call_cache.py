"""Lets a warm call reuse the pickle of a function that has not changed since the last call.

That is safe only if everything that the function reaches is an immutable value, a library's code, a little plain data,
or another such function or class. The cache keeps a snapshot of each, and checks it by identity before every call.
What it reaches in a module that the worker imports is checked by its `ModuleState`.

The worker's copy of that data may change too. So the pickle lists it, and the worker loads the pickle again if it has.
"""

import dataclasses
import functools
import operator
import types
from collections.abc import Callable, Hashable, Iterable, Sequence
from types import FunctionType
from typing import Any, NamedTuple, Protocol

import numpy as np

from coexist.analysis import detection, origins, references
from coexist.analysis.bytecode import facts_of
from coexist.base.log import logger
from coexist.errors import TransferError
from coexist.ipc.connection import Constant
from coexist.pickling import unnamed
from coexist.pickling.nested import Split

# How many other calls stay cached when one is added.
_MAX_KEPT = 16
_IMMUTABLE = frozenset({type(None), bool, int, float, complex, str, bytes, range})
_CONTAINERS = frozenset({dict, list, set})
# How many keys and items those may have in all.
_MAX_ITEMS = 512
# The types of functions and classes, which may be pickled by name.
_CODE_TYPES: Any = (type, FunctionType, types.BuiltinFunctionType, np.ufunc, type(np.sum))
# A class's records about itself, which nobody changes in place.
_CLASS_METADATA = (
    "__dict__",
    "__weakref__",
    "__slotnames__",
    "_abc_impl",
    "__abstractmethods__",
    "__annotations__",
    "__annotate_func__",
    "__annotations_cache__",
    "__classdictcell__",
)
# What `dataclass` and `namedtuple` add to a class, other than methods.
_RECORD_METADATA = ("__dataclass_fields__", "__dataclass_params__", "__orig_bases__", "_field_defaults")
# In a snapshot, the value of a global that does not exist.
_ABSENT = object()

_get_function_attributes = operator.attrgetter("__code__", "__defaults__", "__name__", "__qualname__", "__doc__")

#: A function that reads the parts of one function or class, and the parts that it gave when the call was cached.
Snapshot = tuple[Callable[[], tuple[Any, ...]], tuple[Any, ...]]


class ModuleState(Protocol):
    """The state of modules that a function's pickle carries."""

    @property
    def is_current(self) -> Callable[[], bool]:
        """A function that returns whether none of it has changed."""


class CachedPickle(NamedTuple):
    """What the worker finds in a cached call's constant."""

    function: Any
    #: The names of the keyword arguments, whose values come after the positional ones.
    keywords: tuple[str, ...]
    #: The worker's, which tensors arrive as.
    frameworks: tuple[str, ...]
    #: Those of the records in the arguments.
    classes: Sequence[type]
    #: The dicts, lists and sets that the function reaches.
    containers: Sequence[Any]


class CachedCall(NamedTuple):
    """A function's pickle, with the means to tell whether it is still valid."""

    #: The pickle, which each worker unpickles once.
    constant: Constant
    label: str
    #: The function or class. It is kept alive, so that its `id` can be a key.
    code: Any
    snapshots: list[Snapshot]
    #: What it reaches in the modules that the worker imports.
    module_state: ModuleState
    #: The classes of the records that it may be given, or None if it may be given no records and no tensors.
    classes: frozenset[type] | None
    #: The ids of the containers that it reaches. One that is also in an argument would arrive as two objects.
    container_ids: frozenset[int]

    def is_current(self) -> bool:
        """Return whether everything that the function reaches is still the very same object."""
        return are_current(self.snapshots) and self.module_state.is_current()


def are_current(snapshots: Iterable[Snapshot]) -> bool:
    """Return whether each of these still has the very same parts."""
    try:
        for read, cached_parts in snapshots:
            parts = read()
            if len(parts) != len(cached_parts) or not all(map(operator.is_, parts, cached_parts)):
                return False
    except ValueError:  # A closure's variable has been deleted.
        return False
    return True


def snapshot_of_container(container: Any) -> Snapshot:
    """Return the snapshot of a dict, a list or a set."""
    read = functools.partial(_read_dict if type(container) is dict else tuple, container)
    return read, read()


class CallCache:
    """The cached calls of one worker.

    Any call may rebind the worker's globals, so each call that is not found here must go through `add` or `clear`.
    """

    def __init__(self) -> None:
        #: By `key_of`. Other threads read this, so it is replaced, and never changed in place.
        self.calls: dict[Hashable, CachedCall] = {}

    def add(
        self,
        key: Hashable,
        code: Any,
        label: str,
        frameworks: tuple[str, ...],
        classes: frozenset[type] | None,
        arguments: Split | None,
        pack: Callable[[list[Any]], tuple[Constant, ModuleState]],
    ) -> bool:
        """Cache the pickle that `pack` makes, and return True, unless `code` reaches something that can change unseen.

        `code` is the user's function or class, and `frameworks` are the worker's. `classes` is as in `CachedCall`.
        `arguments` are the present call's, if they are nested. `pack` is given the `CachedPickle`'s containers.
        """
        collector = _SnapshotCollector(frameworks)
        try:
            collector.collect([code, *(classes or ())])
            ids = frozenset(collector.container_ids)
            if arguments and arguments.holds_any(ids):
                raise _NotCacheable("a container that is also in its arguments")
            constant, module_state = pack(collector.containers)
            cached = CachedCall(constant, label, code, collector.snapshots, module_state, classes, ids)
        except _NotCacheable as reason:
            logger.debug("Pickling %s for each call, since it reaches %s.", label, str(reason))
            return False
        except (RecursionError, TransferError):  # The uncached call will report any error, with its path.
            return False
        current = [(other_key, other) for other_key, other in list(self.calls.items()) if other.is_current()]
        self.calls = dict([*current[-_MAX_KEPT:], (key, cached)])
        return True

    def clear(self) -> None:
        """Forget every cached call."""
        self.calls = {}


def key_of(function: Any) -> Hashable:
    """Return the function's key in the cache.

    A lambda in a loop is a new function each time. If it has no state of its own, it shares the last one's key.
    """
    is_lambda = type(function) is FunctionType and function.__name__ == "<lambda>"
    if is_lambda and not (function.__closure__ or function.__defaults__ or function.__kwdefaults__ or vars(function)):
        return id(function.__code__), id(function.__globals__)
    return id(function)


class _NotCacheable(Exception):
    """Something could change without a snapshot showing it. The message says what."""


class _SnapshotCollector:
    """Visits all that a function or class reaches, and takes a snapshot of each function and class sent by value."""

    def __init__(self, frameworks: tuple[str, ...]) -> None:
        self.snapshots: list[Snapshot] = []
        self.containers: list[Any] = []
        #: Of those, and of the tuples and frozensets.
        self.container_ids: list[int] = []
        self._frameworks = frameworks
        self._seen: set[int] = set()
        self._by_value: list[Any] = []
        self._item_count = 0
        self._unnamed = unnamed.Finder(frameworks)

    def collect(self, roots: list[Any]) -> None:
        """Take the snapshots that cover these, or raise `_NotCacheable`."""
        self._visit_all(roots)
        # What is sent lazily has a pickle of its own, and so would get other copies than those that are listed.
        if self.containers and any(detection.loaded_by(each, self._frameworks) for each in self._by_value):
            raise _NotCacheable("both data that may change in place and another framework")

    def _visit(self, value: Any) -> None:
        cls = type(value)
        if cls in _IMMUTABLE or id(value) in self._seen:
            return
        self._seen.add(id(value))
        if cls is tuple or cls is frozenset:
            self.container_ids.append(id(value))
            self._visit_all(value)
        elif cls in _CONTAINERS:
            self.container_ids.append(id(value))
            self._visit_container(value)
        elif cls in (staticmethod, classmethod, property):
            self._visit_all([part for _, _, part in references.contents(value)])
        elif references.is_module(value):
            if origins.travels_by_value(references.module_name(value), self._frameworks):
                raise _NotCacheable(f"the module {references.module_name(value)}, which is sent by value")
        elif not isinstance(value, _CODE_TYPES):
            raise _NotCacheable(f"an instance of {cls.__qualname__}, which may change in place")
        elif not self._is_sent_by_value(value):
            if cls is types.BuiltinFunctionType and not references.is_module(value.__self__):
                raise _NotCacheable("a method of an object that may change in place")
        elif cls is FunctionType:
            self._visit_function(value)
        elif issubclass(cls, type):
            self._visit_class(value)
        else:
            raise _NotCacheable("an object that only poses as a function or class")

    def _visit_all(self, values: Iterable[Any]) -> None:
        for value in values:
            self._visit(value)

    def _visit_container(self, container: Any) -> None:
        self._item_count += 1 + len(container) * (2 if type(container) is dict else 1)
        if self._item_count > _MAX_ITEMS:
            raise _NotCacheable(f"more than {_MAX_ITEMS} keys and items of dicts, lists and sets")
        self.snapshots.append(snapshot_of_container(container))
        self.containers.append(container)
        _, parts = self.snapshots[-1]
        if not all(map(_is_data, parts)):
            raise _NotCacheable(f"a {type(container).__name__} with more in it than numbers and text")
        self._visit_all(parts)

    def _visit_class(self, cls: type) -> None:
        self._by_value.append(cls)
        generated = {id(member) for name, member in vars(cls).items() if _is_generated(cls, name, member)}
        read = types.MethodType(_read_class, cls)
        self.snapshots.append((read, parts := read()))
        self._visit_all(part for part in parts if id(part) not in generated)
        for field in getattr(cls, "__dataclass_fields__", {}).values():
            self._visit_all(each for each in (field.default, field.default_factory) if each is not dataclasses.MISSING)
        if issubclass(cls, tuple):
            self._visit_all(getattr(cls, "_field_defaults", {}).values())

    def _visit_function(self, function: FunctionType) -> None:
        self._by_value.append(function)
        facts = facts_of(function.__code__)
        if facts.dynamic_names is not None:
            raise _NotCacheable("code that calls `globals`, `eval` or `exec`")
        if "__subclasses__" in facts.names:
            raise _NotCacheable("code that lists subclasses")
        if facts.changes_outer_scope:
            raise _NotCacheable("code that deletes a global or changes a nonlocal variable")
        if references.is_from_library(function):
            raise _NotCacheable("a library's function that cannot be imported by its name")
        if any(map(self._is_module_sent_by_value, references.imported_modules(function))):
            raise _NotCacheable("an import of a module that is sent by value")
        parts = self._take_snapshot(_function_reader(function, tuple(facts.globals)))
        self._visit_all(self._unnamed.used_by(function))
        # An attribute that a call gives a function must last only for that call.
        if facts.sets_attributes and any(type(part) is FunctionType for part in parts):
            raise _NotCacheable("code that may set an attribute of a function")

    def _take_snapshot(self, read: Callable[[], tuple[Any, ...]]) -> tuple[Any, ...]:
        """Record the parts that `read` gives, visit them, and return them."""
        try:
            parts = read()
        except ValueError:
            raise _NotCacheable("a closure's variable that is not assigned") from None
        self.snapshots.append((read, parts))
        self._visit_all([part for part in parts if type(part) is not types.CodeType and part is not _ABSENT])
        return parts

    def _is_sent_by_value(self, value: Any) -> bool:
        if not isinstance(value, type | FunctionType):
            return False
        return origins.travels_by_value(value.__module__, self._frameworks) or not references.import_path(value)

    def _is_module_sent_by_value(self, name: str) -> bool:
        return origins.loaded(name) is not None and origins.travels_by_value(name, self._frameworks)


def _function_reader(function: FunctionType, used_names: tuple[str, ...]) -> Callable[[], tuple[Any, ...]]:
    """Return what reads the parts of a function that can be rebound. That runs in every warm call."""
    module_globals, cells = function.__globals__, function.__closure__

    def read() -> tuple[Any, ...]:
        parts: tuple[Any, ...] = _get_function_attributes(function)
        for name in used_names:
            parts += (module_globals.get(name, _ABSENT),)
        for cell in cells or ():
            parts += (cell.cell_contents,)
        if mapping := function.__kwdefaults__:
            parts += (*mapping, *mapping.values())
        if mapping := function.__dict__:
            parts += (*mapping, *mapping.values())
        return parts

    return read


def _read_class(cls: type) -> tuple[Any, ...]:
    """Return the parts of a class that can be rebound."""
    members = {name: value for name, value in vars(cls).items() if name not in _CLASS_METADATA}
    return (type(cls), *cls.__bases__, *members, *members.values())


def _read_dict(container: dict[Any, Any]) -> tuple[Any, ...]:
    return (*container, *container.values())


def _is_data(value: Any) -> bool:
    if type(value) is tuple or type(value) is frozenset:
        return all(map(_is_data, value))
    return type(value) in _IMMUTABLE or type(value) in _CONTAINERS


def _is_generated(cls: type, name: str, member: Any) -> bool:
    """Return whether `dataclass` or `namedtuple` has made this member of the class, from its fields alone."""
    if not (dataclasses.is_dataclass(cls) or (issubclass(cls, tuple) and "_fields" in vars(cls))):
        return False
    function = getattr(member, "__func__", member)
    function = getattr(function, "__wrapped__", function) if name == "__repr__" else function
    if type(function) is not FunctionType:
        return name in _RECORD_METADATA or type(member).__name__ in ("member_descriptor", "_tuplegetter")
    home = str(function.__globals__.get("__name__"))
    is_from_fields = function.__code__.co_qualname.startswith("__create_fn__") or home.startswith("namedtuple_")
    return is_from_fields or home in ("collections", "dataclasses")
