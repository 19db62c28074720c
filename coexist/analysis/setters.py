"""Finds the settings of libraries that have no adapter, by following the names in the user's code.

Code that says `lib.set_option` leads to that function, and `stores` tells where it keeps its arguments. Nothing shows
whether the call has run, and it need not: if it has not, those places hold the same as in a worker.
"""

import dis
import functools
import inspect
import re
import sys
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

from coexist import registry
from coexist.adapter import LibraryAdapter
from coexist.analysis import graph, origins, program, references, stores
from coexist.analysis.program import Unit
from coexist.analysis.stores import Effects, Place

# All that a function with such a name stores is a setting. Any other must do no more than store its argument.
_SETTER = re.compile(
    r"(set|(enable|disable|use|(re)?configure|(un)?register|update|add|install|switch|reset|(de)?activate)(_|[A-Z]|$))"
    r"|(.*_)?(config|context|options?|mode|seed|errstate)$"
)
# Such a name says by itself that a function changes a setting.
_SURE_SETTER = re.compile(r"(set|enable|disable)(_[a-z]|[A-Z])|seterr|(.*_)?seed$")
# Calling such a getter could start CUDA, make what it returns, or give every worker the same random numbers.
_NOT_TO_ASK = re.compile(r"(?i)device|gpu|cuda|stream|_lock|client|session|connection|pool|executor|state|seed|rng")
# Such a variable belongs to one process.
_NO_SETTING = re.compile(r"(?i)(^|_)(cached?|memo|lock|initiali[sz]ed|warned|logger|p?id|counter)$")
# The rest of the standard library has adapters, or state that belongs to one process.
_STANDARD_PACKAGES = ("calendar", "gettext", "shutil", "urllib", "xml")
_MAX_SHORT_CODE = 1000  # In bytes, which is some 25 lines.
_STORE_OPCODES = frozenset({dis.opmap["STORE_GLOBAL"], dis.opmap["STORE_ATTR"]})


class Variable(NamedTuple):
    """A place that holds a setting."""

    place: Place
    setter: str
    #: Whether the settings are the items or attributes of the object there.
    is_in_place: bool


class Pair(NamedTuple):
    """A setter that has a getter beside it."""

    place: Place
    setter: str
    getter: str
    #: The arguments that come first in a call of either, such as the name of an entry.
    key: tuple[str, ...] = ()


class Opaque(NamedTuple):
    """A setter whose effect cannot be read, such as one in C that has no getter."""

    place: Place
    setter: str


Finding = Variable | Pair | Opaque


def find(units: Iterable[Unit]) -> list[Finding]:
    """Return the settings that this code may make."""
    found: dict[Finding, None] = {}
    for unit in units:
        found |= dict.fromkeys(_error_handlers(unit))
        seen: set[int] = set()
        for name in sorted(unit.names):
            value = unit.globals.get(name)
            for module in (origins.loaded(name), value):
                found |= dict.fromkeys(_in_module(module, unit, seen))
            if type(value) is ContextVar and origins.loaded(unit.globals["__name__"]):
                found[Variable(Place(unit.globals["__name__"], (name,)), "set", is_in_place=True)] = None
    return [each for each in found if each.place.module != "__main__"]


def _error_handlers(unit: Unit) -> Iterator[Pair]:
    """Yield the handlers that the code gives to `codecs.register_error`. Python cannot list those that it has."""
    place = Place("codecs", ("register_error",))
    for code in (code for code in unit.codes if "register_error" in code.co_names):
        for following in (following for chain, following in program.chains(code) if chain[-1] == "register_error"):
            for load in [each for each in following if each.opname != "PUSH_NULL"][:1]:
                name = unit.globals.get(load.argval) if load.opname in ("LOAD_GLOBAL", "LOAD_NAME") else load.argval
                if type(name) is str:
                    yield Pair(place, "register_error", "lookup_error", (name,))


def _in_module(module: Any, unit: Unit, seen: set[int]) -> Iterator[Finding]:
    """Yield the settings that the module's members make, if the code names them."""
    if not references.is_module(module) or id(module) in seen:
        return
    seen.add(id(module))  # Not its name: transformers replaces itself in `sys.modules`, while a script has the old one.
    followed = _followed_setters(references.module_name(module).partition(".")[0])
    if followed is not None and unit.names.isdisjoint(followed):
        return
    for home, member in _members(module, unit.names):
        if references.is_module(member):
            yield from _in_module(member, unit, seen)
        elif type(member) not in graph.ATOMS:
            for place in _callables(home, member, unit):
                if followed is None or place.path[-1] in followed:
                    found = _made_by(place, is_listed=followed is not None)
                    yield from found if found and _means(unit, module, home.path[0], member) else ()


def _members(module: Any, names: frozenset[str]) -> Iterator[tuple[Place, Any]]:
    """Yield the module's members that have these names, with their places."""
    module_name = references.module_name(module)
    members = references.members(module, sorted(names))
    yield from ((Place(module_name, (name,)), member) for name, member in members.items())
    if "__getattr__" in origins.namespace(module):  # It is lazy, and may never keep the functions that it hands out.
        wanted = sorted(filter(_SETTER.match, names - members.keys()))
        for home in [each for each in list(sys.modules) if each.startswith(f"{module_name}.")]:
            for name, member in references.members(sys.modules[home], wanted).items() if origins.loaded(home) else ():
                if issubclass(type(member), FunctionType | type) and member.__module__ == home:
                    yield Place(home, (name,)), member


def _means(unit: Unit, module: Any, name: str, member: Any) -> bool:
    """Return whether the code may mean the module's member by this name, and not only some other object's."""
    if any(unit.globals.get(alias) is member for alias in unit.names):
        return True
    short_name = references.module_name(module).rpartition(".")[2]
    for code in (code for code in unit.codes if name in code.co_names):
        imports_locally = code.co_name != "<module>" and dis.opmap["IMPORT_NAME"] in code.co_code[::2]
        for chain in (chain for chain in _dotted_names(code) if name in chain):
            before = chain[: chain.index(name)]
            holder = unit.globals.get(chain[0])
            for step in before[1:]:
                holder = inspect.getattr_static(holder, step, None)
            if holder is module or before[-1:] == [short_name] or (imports_locally and chain[0] in code.co_varnames):
                return True
    return False


def _callables(place: Place, member: Any, unit: Unit) -> Iterator[Place]:
    """Yield the place of a module's member if it can be called, and of its methods that are named like setters."""
    if callable(member):
        yield place
    is_class = issubclass(type(member), type)
    for base in (member if is_class else type(member)).__mro__:
        for method in sorted(unit.names & vars(base).keys()):
            is_reachable = not is_class or type(vars(base)[method]) in (classmethod, staticmethod)
            if method in stores.MUTATORS and issubclass(type(member), dict | list | set):
                is_reachable = _says(unit, [place.path[-1], method])  # Nearly all code has these names.
            if is_reachable and (_SETTER.match(method) or method in stores.MUTATORS):
                yield place.child(method)


def _says(unit: Unit, ending: list[str]) -> bool:
    """Return whether a dotted name in the code ends with these two names."""
    codes = (code for code in unit.codes if set(ending).issubset(code.co_names))
    return any(chain[-2:] == ending for code in codes for chain in _dotted_names(code))


@functools.lru_cache(maxsize=64)
def _dotted_names(code: CodeType) -> list[list[str]]:
    return [chain for chain, _ in program.chains(code)]


@functools.cache
def _made_by(place: Place, is_listed: bool) -> list[Finding]:
    """Return the settings that a call of this function, method or class makes."""
    name, value, holder = place.path[-1], place.peek(), place.parent.peek()
    is_named_so = is_listed or bool(_SETTER.match(name))
    is_container = issubclass(type(holder), dict | list | set) and name in stores.MUTATORS
    if is_container or type(holder) is ContextVar:
        return [Variable(place.parent, name, is_in_place=True)]

    functions = [place]
    if issubclass(type(value), type):  # A context manager, perhaps.
        is_named_so |= inspect.getattr_static(value, "__enter__", None) is not None
        functions = [place.child("__init__"), place.child("__enter__")] if is_named_so else []
    elif hasattr(type(value), "__enter__") and is_named_so:  # As in `with lib.config(option=value)`.
        functions = [place.child("__call__"), place.child("__enter__")]
    found: list[Finding] = list(_pair_of(place))
    calls_native = stores.is_native(value)
    for effects in (Effects(each, with_helpers=is_named_so) for each in functions if is_named_so or _may_store(each)):
        calls_native |= effects.calls_native
        for store in effects.stores:
            is_setting = is_named_so or (store.is_direct and not effects.returns_value)
            if is_setting and not any(map(_NO_SETTING.search, store.place.path[-1:])):
                found.append(Variable(store.place, name, store.is_in_place))
    # A library's own generator is not copied, since every worker would draw the same numbers.
    is_seeding = is_generator(holder) or any(is_generator(each.place.peek()) for each in found)
    if (is_listed and not found) or (_SURE_SETTER.match(name) and (is_seeding or (calls_native and not found))):
        found.append(Opaque(place, name))
    return found


def _may_store(place: Place) -> bool:
    """Return whether the function is short, and assigns or names some data. It saves reading most sources."""
    function, _ = stores.function_at(place)
    if function is None or len(function.__code__.co_code) > _MAX_SHORT_CODE:
        return False
    code = function.__code__
    values = (function.__globals__.get(name) for name in code.co_names)
    is_data = (not (callable(each) or references.is_module(each) or type(each) in graph.ATOMS) for each in values)
    return not _STORE_OPCODES.isdisjoint(code.co_code[::2]) or any(is_data)


def _pair_of(place: Place) -> Iterator[Pair]:
    """Yield the setter with its getter, if it has one that takes no argument."""
    name = "seterr" if place.path[-1] == "errstate" else place.path[-1]
    subject = name.removeprefix("set").removeprefix("_")
    if not name.startswith("set") or not subject or _NOT_TO_ASK.search(name):
        return
    if inspect.isgeneratorfunction(stores.function_at(place)[0]):  # A context manager, which a call does not enter.
        return
    for getter in (f"g{name[1:]}", f"is_{subject}", f"is_{subject}_enabled", subject[0].lower() + subject[1:]):
        value = place.parent.child(getter).peek()
        if stores.is_native(value) or _takes_no_argument(value, is_method=len(place.path) > 1):
            yield Pair(place.parent.child(name), name, getter)
            return


def _takes_no_argument(value: Any, *, is_method: bool) -> bool:
    if type(value) not in (FunctionType, MethodType, classmethod, staticmethod):
        return False
    is_unbound = type(value) is classmethod or (is_method and type(value) is FunctionType)
    try:
        inspect.signature(value.__func__ if type(value) is classmethod else value).bind(*[None] * is_unbound)
    except TypeError:
        return False
    return True


def is_generator(value: Any) -> bool:
    """Return whether the value is a random generator of Python's or of NumPy's."""
    return any(str(base.__module__).startswith(("_random", "numpy.random")) for base in type(value).__mro__)


def _followed_setters(package: str) -> tuple[str, ...] | None:
    """Return the only setters to follow in the package, or None for all of them."""
    if package in sys.stdlib_module_names:
        return None if package in _STANDARD_PACKAGES else ()
    if package.startswith("coexist") or not origins.is_library(package):
        return ()
    if framework := registry.package_owners().get(package):
        return framework.followed_setters
    followed = None
    for adapter in (registry.library_adapter(each) for each in _entries_of(package) if each in sys.modules):
        hooks = ("read_settings", "prepare_worker")
        knows_settings = any(getattr(type(adapter), hook) is not getattr(LibraryAdapter, hook) for hook in hooks)
        if knows_settings or adapter.followed_setters is not None:
            followed = (*(followed or ()), *(adapter.followed_setters or ()))
    return followed


@functools.cache
def _entries_of(package: str) -> list[str]:
    return [module for module in registry.library_entries() if module.partition(".")[0] == package]
