"""Completes an object's own pickle with what that would lose: attributes that it leaves out, and registrations.

An author leaves an attribute out on purpose when it is a cache or belongs to the process, and then the pickling methods
name it or rebuild it. That is respected, except for hooks. What is sent is the state that the author did not know of.
"""

import copyreg
import dis
import functools
import re
import weakref
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

from coexist import registry
from coexist.adapter import LibraryAdapter
from coexist.analysis import graph, origins, references
from coexist.base import isolation
from coexist.pickling import rebuild, registries, subclasses
from coexist.pickling.trials import Trials, is_plain
from coexist.pickling.values import CallOnLoad, Destination

_HOOK_NAME = re.compile(r"hooks?$|callbacks?$|listeners?$|observers?$|subscribers?$")
_PROCESS_NAME = re.compile(r"(^|_)(pid|fd|fileno|handle|ptr|pointer|address|ident)($|_)")
_STORE_ATTR = dis.opmap["STORE_ATTR"]
_FUNCTION_TYPES = (FunctionType, MethodType, functools.partial)
_COLLECTIONS = (dict, list, set, tuple)


class _ClassFacts(NamedTuple):
    """What is to be done for the instances of one class."""

    #: The attributes that its pickle leaves out on purpose, if it leaves them out. None if it has the default pickle.
    known_names: frozenset[str] | None
    registries: dict[str, Any]
    has_adapter: bool
    converts_its_value: bool


_facts: weakref.WeakKeyDictionary[type, _ClassFacts | None] = weakref.WeakKeyDictionary()


class InstanceReducer:
    """Reduces, for one pickle, the objects that no adapter reduces."""

    def __init__(self, destination: Destination, trials: Trials) -> None:
        self._destination = destination
        self._trials = trials
        # By `id`, the objects whose left-out attributes are sent.
        self._owners: dict[int, Any] = {}

    def reduce(self, value: Any) -> Any:
        """Return the object's own reduction with the steps that complete it, or `NotImplemented` if it needs none."""
        cls = type(value)
        facts = _cached_facts_of(cls)
        if facts is None:
            return NotImplemented
        if self._trials.is_owner(value):
            return object, ()

        steps = list(_adapter_steps(value)) if facts.has_adapter else []
        if facts.registries and (entries := self._entries_of(value, facts.registries)):
            steps.append((registries.add, entries, not self._destination.may_be_caller))
        attributes = graph.attributes(value) if facts.known_names is not None else {}
        if not (steps or attributes or facts.converts_its_value):
            return NotImplemented
        reduction = value.__reduce_ex__(5)
        if not isinstance(reduction, tuple):  # It goes by its name.
            return reduction
        if attributes and (left_out := self._left_out(value, attributes, reduction, facts.known_names or frozenset())):
            self._owners[id(value)] = value
            steps.insert(0, (_add_attributes, left_out))
        if facts.converts_its_value:
            reduction = (subclasses.remake, (cls, subclasses.native_arguments(value), *reduction[:2]), *reduction[2:])
        if not steps:
            return reduction
        make, arguments, state, list_items, dict_items, set_state = (*reduction, None, None, None, None)[:6]
        # The state is set before the rest is unpickled, since that may name what `__setstate__` patches.
        calls = [CallOnLoad(_set_state, value, state, set_state), CallOnLoad(_run_steps, value, cls, steps)]
        return make, arguments, calls, list_items, dict_items, rebuild.after_steps

    def reduce_weak_reference(self, reference: weakref.ref[Any]) -> Any:
        """Reduce a weak reference from an attribute to its owner. The target of any other might not stay alive."""
        target = reference()
        is_to_owner = id(target) in self._owners or self._trials.is_owner(target)
        return (weakref.ref, (target,)) if is_to_owner and reference.__callback__ is None else NotImplemented

    def _can_send(self, part: Any, owner: Any) -> bool:
        return not self._trials.guests.is_imported_by(part) and self._trials.can_pack(part, owner)

    def _entries_of(self, value: Any, found: dict[str, Any]) -> list[registries.Entry]:
        return [entry for entry in registries.entries_of_instance(value, found) if self._can_send(entry.value, value)]

    def _left_out(
        self, value: Any, attributes: dict[str, Any], reduction: tuple[Any, ...], known_names: frozenset[str]
    ) -> dict[str, Any]:
        """Return those of the attributes that the reduction lacks and that are to be sent."""
        state = reduction[2] if len(reduction) > 2 and type(reduction[2]) is dict else {}
        missing = {name: part for name, part in attributes.items() if name not in state or state[name] is not part}
        carried = set(_contents(reduction[1:3], depth=4)) if missing else set()
        candidates = {}
        for name, part in missing.items():
            if name in state:
                is_lost = _is_empty(state[name]) and _are_hooks(name, part)
            else:
                is_carried = name in carried or (type(part) not in graph.ATOMS and id(part) in carried)
                is_lost = not is_carried and (_are_hooks(name, part) or _is_unknown(value, name, part, known_names))
            if is_lost:
                candidates[name] = part

        sent = {name: part for name, part in candidates.items() if self._can_send(part, value)}
        for name in candidates.keys() - sent.keys():
            if _are_hooks(name, candidates[name]) and not self._trials.is_running():
                attribute = f"{type(value).__qualname__}.{name}"
                isolation.warn(
                    attribute,
                    f"What is in {attribute} cannot be pickled, so the object is sent without it. Add it inside the "
                    "function, or build the object there, or with `Worker.create`.",
                )
        return sent


def has_library_hook(cls: type, name: str) -> bool:
    """Return whether the adapter of a library that the class comes from overrides this method."""
    return any(getattr(type(each), name) is not getattr(LibraryAdapter, name) for each in registry.libraries_of(cls))


def has_exact_pickle(value: Any) -> bool:
    """Return whether the object's own pickle is all that an `InstanceReducer` would send."""
    facts = _cached_facts_of(type(value))
    if facts is None:
        return True
    # A frozen dataclass with slots has a `__getstate__` that gives all its fields.
    is_generated = getattr(type(value).__getstate__, "__module__", "") == "dataclasses"
    sent = getattr(value, "__dataclass_fields__", {}) if is_generated else {}
    may_leave_out = facts.known_names is not None and graph.attributes(value).keys() - sent.keys()
    return not (may_leave_out or facts.registries or facts.has_adapter or facts.converts_its_value)


def _cached_facts_of(cls: type) -> _ClassFacts | None:
    try:
        return _facts[cls]
    except KeyError:
        facts = _facts[cls] = _facts_of(cls)
        return facts


def _facts_of(cls: type) -> _ClassFacts | None:
    if cls in copyreg.dispatch_table or issubclass(cls, BaseException):
        return None
    has_adapter = bool(registry.owner_of(cls)) or has_library_hook(cls, "after_load")
    facts = _ClassFacts(
        _known_names(cls), registries.of_constructor(cls), has_adapter, subclasses.converts_its_value(cls)
    )
    return None if facts == (None, {}, False, False) else facts


def _known_names(cls: type) -> frozenset[str] | None:
    """Return the names that the author of the class's pickle knew of, or None if that is the default one.

    They are the names in the pickling methods, the private ones and, in a library, those that the class assigns.
    """
    authors = [base for base in cls.__mro__[:-1] if any(name in vars(base) for name in subclasses.PICKLING_METHODS)]
    has_room = cls.__dictoffset__ or (hasattr(cls, "__slots__") and not origins.is_library(cls.__module__))
    if not authors or not has_room:
        return None
    known = {base for author in authors for base in author.__mro__}
    # A `__reduce__` builds the object in a way of its own, which allows for its package's subclasses.
    for author in authors:
        if vars(author).keys() & {"__reduce__", "__reduce_ex__"} and origins.is_library(author.__module__):
            if registry.owner_of(author):
                return None
            package = author.__module__.partition(".")[0]
            known |= {base for base in cls.__mro__ if base.__module__.partition(".")[0] == package}
    names: set[str] = set()
    for base in known:
        is_library = origins.is_library(base.__module__)
        for name, member in list(vars(base).items()):
            is_about_pickling = name in subclasses.PICKLING_METHODS or isinstance(member, _COLLECTIONS)
            for word, is_assigned in [(name, True), *_words_in(member)]:
                if is_about_pickling or word.startswith("_") or (is_library and is_assigned):
                    names.add(word)
    return frozenset(names)


def _words_in(member: Any) -> Iterator[tuple[str, bool]]:
    """Yield each name and string in a class's member, with whether it is the name of an attribute that is assigned."""
    cls = type(member)
    if cls is str:
        yield member, False
    elif cls is CodeType:
        code = member.co_code  # `dis` would take a third of a second for a class of pandas.
        assigned = {index for operation, index in zip(code[::2], code[1::2], strict=True) if operation == _STORE_ATTR}
        yield from ((name, index % 256 in assigned) for index, name in enumerate(member.co_names))
        yield from _words_in(member.co_consts)
    elif cls is FunctionType:
        yield from _words_in((member.__code__, vars(member).get("__wrapped__")))
    elif cls in (tuple, list, set, frozenset, classmethod, staticmethod, property, functools.cached_property):
        for _, _, part in references.contents(member):
            yield from _words_in(part)


def _contents(value: Any, depth: int) -> Iterator[str | int]:
    """Yield the `id` of each part of a reduction, and the keys of its dictionaries."""
    yield id(value)
    if depth and isinstance(value, dict):
        yield from (key for key in dict.keys(value) if type(key) is str)
        yield from map(id, dict.values(value))
        if depth > 2 and len(value) < 10:  # The attributes may be under a key of their own.
            yield from (each for part in dict.values(value) if type(part) is dict for each in _contents(part, 1))
    elif depth > 1 and type(value) is tuple:
        for item in value:
            yield from _contents(item, depth - 1)


def _is_unknown(value: Any, name: str, part: Any, known_names: frozenset[str]) -> bool:
    """Return whether the pickle's author did not know of this attribute, or it replaces one of the methods."""
    if type(part) is int and _PROCESS_NAME.search(name):
        return False
    member = getattr(type(value), name, None)
    if type(member) is FunctionType:
        return type(part) is FunctionType or _is_users_callable(part)
    is_cached = hasattr(type(member), "__get__") and not hasattr(type(member), "__set__")
    return name not in known_names and not is_cached


def _are_hooks(name: str, part: Any) -> bool:
    """Return whether this is a collection of the user's functions, or is named as hooks are and holds functions."""
    if not isinstance(part, _COLLECTIONS):
        return _is_users_callable(part) and bool(_HOOK_NAME.search(str(name)))
    items = list(part.values() if isinstance(part, dict) else part)
    if not items or not all(map(callable, items)):
        return False
    if any(map(_is_users_callable, items)):
        return "cache" not in str(name)
    return bool(_HOOK_NAME.search(str(name))) and all(type(item) in _FUNCTION_TYPES for item in items)


def _is_users_callable(value: Any) -> bool:
    if type(value) in (MethodType, functools.partial):
        return _is_users_callable(value.__func__ if type(value) is MethodType else value.func)
    if type(value) is FunctionType:
        return not references.is_from_library(value)
    return callable(value) and not origins.is_library(type(value).__module__)


def _is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, _COLLECTIONS) and not value)


def _adapter_steps(value: Any) -> Iterator[tuple[Any, ...]]:
    for adapter in (registry.owner_of(type(value)), *registry.libraries_of(type(value))):
        if adapter is not None and (step := adapter.after_load(value)):
            yield step


# In the receiver


def _set_state(value: Any, state: Any, set_state: Callable[[Any, Any], None] | None) -> None:
    """Set the object's state as `pickle` would."""
    if state is None:
        pass
    elif set_state is not None:
        set_state(value, state)
    elif hasattr(value, "__setstate__"):
        value.__setstate__(state)
    else:
        attributes, slots = state if isinstance(state, tuple) and len(state) == 2 else (state, None)
        subclasses.set_attributes(value, {**(attributes or {}), **(slots or {})})


def _run_steps(value: Any, cls: type, steps: list[tuple[Any, ...]]) -> None:
    if type(value) is cls:  # A reduction may give something else in the object's place.
        for function, *arguments in steps:
            function(value, *arguments)


def _add_attributes(value: Any, attributes: dict[str, Any]) -> None:
    """Set the attributes, except where the object's own pickle has rebuilt one that is more than plain data."""
    current = graph.attributes(value)
    lost = {name: part for name, part in attributes.items() if _is_empty(current.get(name)) or is_plain(current[name])}
    subclasses.set_attributes(value, lost)
