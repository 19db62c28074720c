"""Reads one object's own state, so that two readings show whether it has changed. `snapshots` applies this in depth.

A reading has a bounded size: only a sample is taken of a large container or array.
"""

import enum
import functools
import io
import itertools
import sys
import types
import weakref
import zlib
from collections import OrderedDict, deque
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from coexist import registry
from coexist.adapter import sample
from coexist.analysis import graph, origins, references
from coexist.ipc.shared import shared_block_of
from coexist.pickling import files, memmaps
from coexist.pickling.reference_proxy import is_reference
from coexist.worker import own_state

#: The usual size above which an array is only sampled, and the value that asks for all of it to be read.
SAMPLE_BYTES = 64 << 10
ALL_BYTES = -1

_MAX_ITEMS = 2048
_SEQUENCES = (list, tuple, deque)
# Their objects stand for something outside the call, or are not meant to be read.
_UNWATCHED_PACKAGES = ("coexist", "logging", "multiprocess", "multiprocessing", "pathlib", "threading", "_thread")
# A base class from one of these adds no state of its own.
_STATELESS_MODULES = ("abc", "builtins", "collections.abc", "typing")
_GENERATOR_STATES = ("getstate", "get_state")


class Kind(enum.Enum):
    """How an object is read."""

    UNWATCHED = enum.auto()
    #: A function, method or class. Its parts are its variables, or what it wraps.
    CODE = enum.auto()
    ARRAY = enum.auto()
    TENSOR = enum.auto()
    MODEL = enum.auto()
    #: A container, or an instance of a class that is all the user's own.
    PLAIN = enum.auto()
    #: An instance of a library's class, or of a subclass of one.
    LIBRARY = enum.auto()


class Name(str):
    """The key of an attribute or a variable, as opposed to that of an item."""

    __slots__ = ()


class Reading(NamedTuple):
    """An object's state, without that of its parts."""

    #: Anything that compares unequal after a change that the parts do not show.
    summary: Any = None
    keys: Sequence[Any] = ()
    parts: Sequence[Any] = ()


class ClassFacts(NamedTuple):
    """What is known about the instances of one class."""

    kind: Kind
    #: Whether the class itself is the user's.
    is_users: bool
    #: The names in the methods that the user wrote.
    user_names: frozenset[str]
    #: Whether it is a container, whose items a library would keep in private attributes.
    is_sized: bool


_facts: weakref.WeakKeyDictionary[type, ClassFacts] = weakref.WeakKeyDictionary()
# A weak table is slow to read.
_COMMON_FACTS = {
    cls: ClassFacts(kind, is_users=False, user_names=frozenset(), is_sized=True)
    for cls, kind in {dict: Kind.PLAIN, list: Kind.PLAIN, tuple: Kind.PLAIN, np.ndarray: Kind.ARRAY}.items()
}


def facts_of(value: Any) -> ClassFacts:
    """Return the facts about the value's class."""
    cls = type(value)
    facts = _COMMON_FACTS.get(cls) or _facts.get(cls)
    if facts is None:
        users = [base for base in cls.__mro__ if not origins.is_library(base.__module__)]
        methods = [each for base in users for each in vars(base).values() if type(each) is types.FunctionType]
        names = frozenset(name for method in methods for name in names_in(method.__code__))
        is_sized = hasattr(cls, "__len__") or hasattr(cls, "__setitem__")
        facts = _facts[cls] = ClassFacts(_kind_of(value, users), cls in users, names, is_sized)
    return facts


def read(value: Any, kind: Kind, sample_bytes: int) -> Reading:
    """Return the value's state. An array that is larger than `sample_bytes` is sampled."""
    if type(value) is dict and len(value) <= _MAX_ITEMS:
        return Reading(len(value), list(value), list(value.values()))
    if kind is Kind.ARRAY:
        return read_array(value, sample_bytes)
    if kind is Kind.CODE:
        parts = _parts_of_code(value).items()
        return _named(None, {key: part for key, part in parts if not own_state.has(value, key, part)})
    if kind is Kind.TENSOR or kind is Kind.MODEL:
        owner = registry.owner_of(type(value))
        assert owner is not None
        if kind is Kind.TENSOR:
            return _named(owner.tensor_fingerprint(value), owner.hidden_parts(value))
        return _named(owner.fingerprint(value), graph.attributes(value) | owner.hidden_parts(value))
    if kind is Kind.LIBRARY:
        for library in registry.libraries_of(type(value)):
            if (fingerprint := library.fingerprint(value)) is not None:
                return Reading(fingerprint)
    return _read_instance(value, sample_bytes)


def read_array(array: Any, sample_bytes: int = SAMPLE_BYTES) -> Reading:
    """Return the state of a NumPy array. One whose memory the caller shares has none."""
    if is_shared(array):
        return Reading()
    mask = getattr(array, "mask", None)
    array = np.asarray(array)
    if array.dtype == object:
        indices = range(0, array.size, array.size // _MAX_ITEMS + 1)
        return Reading(array.shape, indices, array.flat[:: indices.step].tolist())
    if sample_bytes == ALL_BYTES:
        is_in_memory_order = array.flags.forc and not array.dtype.hasobject
        content: object = zlib.crc32(array.ravel("K").view(np.uint8) if is_in_memory_order else array.tobytes())
    else:
        content = sample(array, sample_bytes)
    return Reading((array.shape, content, sample(mask) if isinstance(mask, np.ndarray) else None))


def is_shared(array: Any) -> bool:
    """Return whether the caller sees a write to this NumPy array."""
    return bool(shared_block_of(array)) or memmaps.is_shared(array)


def codes_in(code: types.CodeType) -> list[types.CodeType]:
    """Return the code object, and those that are nested in it."""
    codes = [code]
    for each in codes:  # The list grows.
        codes += [constant for constant in each.co_consts if type(constant) is types.CodeType]
    return codes


@functools.lru_cache(maxsize=1024)
def names_in(code: types.CodeType) -> tuple[str, ...]:
    """Return the names of the globals, attributes and modules in some code. This is much quicker than decoding it."""
    return tuple(dict.fromkeys(name for each in codes_in(code) for name in each.co_names))


def _kind_of(value: Any, user_classes: list[type]) -> Kind:
    cls = type(value)
    if is_reference(value):
        return Kind.UNWATCHED
    if issubclass(cls, np.ndarray):
        return Kind.ARRAY
    if issubclass(cls, types.ModuleType | enum.Enum | np.generic | np.dtype | types.CodeType):
        return Kind.UNWATCHED
    if issubclass(cls, (*graph.CODE, types.MethodWrapperType, staticmethod, classmethod, property, functools.partial)):
        return Kind.CODE
    if str(cls.__module__).partition(".")[0] in _UNWATCHED_PACKAGES and cls is not files.ReadOnlyCopy:
        return Kind.UNWATCHED
    owner = registry.owner_of(cls)
    if owner and owner.is_tensor(value):
        return Kind.TENSOR
    if owner and owner.is_model(value):
        return Kind.MODEL
    is_plain = all(base in user_classes or base.__module__ in _STATELESS_MODULES for base in cls.__mro__)
    if is_plain and (user_classes or not hasattr(cls, "__get__")):
        return Kind.PLAIN
    # A library's descriptor, such as a compiled function or a table's column, is part of the program and not its data.
    return Kind.CODE if hasattr(cls, "__get__") else Kind.LIBRARY


def _named(summary: Any, parts: dict[str, Any]) -> Reading:
    return Reading(summary, list(map(Name, parts)), list(parts.values())) if parts else Reading(summary)


# Data


def _read_instance(value: Any, sample_bytes: int) -> Reading:
    cls = type(value)
    length, keys, items = _read_items(value)
    if cls is dict or cls in _SEQUENCES:
        return Reading(length, keys, items)
    attributes = graph.attributes(value) | _native_state(value)
    summary = (length, _content(value, sample_bytes))
    return Reading(summary, [*keys, *map(Name, attributes)], [*items, *attributes.values()])


def _read_items(value: Any) -> Reading:
    """Return a built-in container's length, and some of its items. No method of a subclass runs."""
    cls = type(value)
    if issubclass(cls, dict):
        length = dict.__len__(value)
        return Reading(length, _ends_of(dict.keys(value), length), _ends_of(dict.values(value), length))
    if issubclass(cls, set):
        members = list(itertools.islice(set.__iter__(value), _MAX_ITEMS))
        return Reading(set.__len__(value), members, [None] * len(members))
    base: Any
    for base in _SEQUENCES:
        if issubclass(cls, base):
            length = base.__len__(value)
            step = length // _MAX_ITEMS + 1
            if base is deque:
                return Reading(length, range(0, length, step), list(deque.__iter__(value))[::step])
            return Reading(length, range(0, length, step), base.__getitem__(value, slice(None, None, step)))
    return Reading()


def _ends_of(view: Any, length: int) -> list[Any]:
    if length <= _MAX_ITEMS:
        return list(view)
    return [*itertools.islice(view, _MAX_ITEMS // 2), *itertools.islice(reversed(view), _MAX_ITEMS // 2)]


def _content(value: Any, sample_bytes: int) -> Any:
    """Return a sample of what a buffer holds. Its position is left out, since reading it loses nothing."""
    cls = type(value)
    if cls is files.ReadOnlyCopy:
        return value.is_partly_read()
    if issubclass(cls, io.StringIO | io.BytesIO):
        content = None if value.closed else value.getvalue()
        return content and (len(content), content[:: len(content) // sample_bytes + 1])
    if issubclass(cls, OrderedDict):  # Its order is not that of the dict beneath it.
        return list(itertools.islice(OrderedDict.__iter__(value), _MAX_ITEMS))
    if cls is bytearray or cls.__module__ == "array":
        return len(value), sample(np.frombuffer(value, np.uint8), sample_bytes)
    return None


def _native_state(value: Any) -> dict[str, Any]:
    """Return the state that a random generator, or an iterator that is written in C, keeps outside its attributes."""
    cls = type(value)
    if cls.__name__.endswith(("Random", "RandomState", "Generator")) and not facts_of(value).is_users:
        if cls.__module__.startswith("numpy.") and hasattr(value, "bit_generator"):
            return {"bit_generator()": (value.bit_generator.state, getattr(value.bit_generator, "_seed_seq", None))}
        for name in _GENERATOR_STATES:
            if hasattr(cls, name):
                return {f"{name}()": getattr(value, name)()}
    if cls.__module__.startswith("numpy.random.") and hasattr(value, "state"):  # A seed sequence or a bit generator.
        return {"state": value.state}
    is_native_iterator = hasattr(cls, "__next__") and cls.__module__ in ("builtins", "itertools", "collections")
    if is_native_iterator and "__reduce__" in vars(cls):
        return {"__reduce__()": value.__reduce__()[1:]}
    return {}


# Code


def _parts_of_code(value: Any) -> dict[str, Any]:
    if type(value) is types.FunctionType:
        return _variables_of(value)
    if isinstance(value, type):
        return _members_of(value)
    if isinstance(value, types.MethodType | types.BuiltinMethodType | types.MethodWrapperType):
        if _is_function_of_library(value):
            return {}
        return {"__self__": value.__self__, "__func__": getattr(value, "__func__", None)}
    parts = {str(key): part for _, key, part in references.contents(value)}
    is_standard = type(value).__module__ in ("builtins", "functools")
    return parts if is_standard else {"__wrapped__": parts.get("__wrapped__")}


def _is_function_of_library(method: Any) -> bool:
    """Return whether this is a module's function that happens to be a bound method, as `random.shuffle` is."""
    module = sys.modules.get(type(method.__self__).__module__)
    return module is not None and vars(module).get(method.__name__) is method


def _variables_of(function: types.FunctionType) -> dict[str, Any]:
    """Return what a function of the user's can reach by name. Of a library's, return only the code that it wraps."""
    variables = references.closure(function) if function.__closure__ else {}
    if references.is_from_library(function):
        wrapped = {name: each for name, each in (variables | vars(function)).items() if isinstance(each, graph.CODE)}
        return {name: each for name, each in wrapped.items() if not own_state.CACHE_NAME.search(name)}
    if function.__defaults__ or function.__kwdefaults__:
        variables |= references.defaults(function)
    variables |= {f"{function.__name__}.{name}": value for name, value in vars(function).items()}
    names = names_in(function.__code__)
    variables = {name: function.__globals__[name] for name in names if name in function.__globals__} | variables
    imported = {name: sys.modules[name] for name in names if name in sys.modules}  # Perhaps in its own body.
    return variables | _members_of_modules((imported | variables).items(), names, seen=set())


def _members_of_modules(candidates: Iterable[tuple[str, Any]], names: Sequence[str], seen: set[int]) -> dict[str, Any]:
    """Return, as in `config.RATE`, the members with these names of those candidates that are the user's modules."""
    found: dict[str, Any] = {}
    for prefix, module in candidates:
        if references.is_module(module) and id(module) not in seen:
            seen.add(id(module))
            if not origins.is_library(references.module_name(module)):
                members = {f"{prefix}.{name}": each for name, each in references.members(module, names).items()}
                found |= members | _members_of_modules(members.items(), names, seen)
    return found


def _members_of(cls: type) -> dict[str, Any]:
    """Return the methods and attributes of a class of the user's, but for the records that libraries keep there."""
    if origins.is_library(cls.__module__):
        return {}
    members = {
        f"{cls.__name__}.{name}": value
        for name, value in vars(cls).items()
        if type(value) is types.FunctionType or not name[0] == name[-1] == "_"
    }
    return members | {base.__name__: base for base in cls.__bases__}
