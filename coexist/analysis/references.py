"""Lists what one function, module or value refers to directly."""

import functools
from collections.abc import Iterable, Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from coexist.analysis import graph, origins
from coexist.analysis.bytecode import facts_of
from coexist.analysis.graph import Part

#: The attributes in which each kind of wrapped method holds its contents.
WRAPPERS = {
    MethodType: ("__self__", "__func__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset", "fdel"),
    functools.cached_property: ("func",),
}
_MAX_DECORATORS = 10


class ImportPath(NamedTuple):
    """Where importing finds a function or class."""

    module: str
    qualname: str
    #: How many decorators wrap it there.
    decorators: int


def contents(value: Any) -> Iterator[Part]:
    """Yield the parts of an instance, a container or a wrapped method."""
    if names := WRAPPERS.get(type(value)):
        return ((".{}", name, getattr(value, name)) for name in names)
    return graph.parts(value)


def used_globals(function: FunctionType) -> dict[str, Any]:
    """Return the globals that the function reads. If it computes their names, include those that it may mean."""
    facts = facts_of(function.__code__)
    all_globals = function.__globals__
    used = {name: all_globals[name] for name in facts.globals if name in all_globals}
    if facts.dynamic_names is None:
        return used

    affixes = tuple(word for word in facts.dynamic_names if len(word) > 2)  # As in `globals()["build_" + name]`.
    for name, value in list(all_globals.items()):
        if name.startswith("_"):
            continue
        matches_affix = isinstance(value, graph.CODE) and (name.startswith(affixes) or name.endswith(affixes))
        if matches_affix or name in facts.dynamic_names or type(value) in graph.ATOMS:
            used[name] = value
    return used


def closure(function: FunctionType) -> dict[str, Any]:
    """Return the function's free variables, except those that are not yet assigned."""
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            found[name] = cell.cell_contents
        except ValueError:
            continue
    return found


def defaults(function: FunctionType) -> dict[str, Any]:
    """Return the function's default arguments, by the names of their parameters."""
    positional = function.__code__.co_varnames[: function.__code__.co_argcount]
    paired = zip(reversed(positional), reversed(function.__defaults__ or ()), strict=False)
    return dict(paired) | (function.__kwdefaults__ or {})


def imported_modules(function: FunctionType) -> list[str]:
    """Return the names of the modules that import statements inside the function may load."""
    return list(facts_of(function.__code__).imports(function.__globals__.get("__package__")))


def module_of(function: FunctionType) -> ModuleType | None:
    """Return the module that the function's globals belong to, which `functools.wraps` cannot disguise."""
    module = origins.loaded(function.__globals__.get("__name__"))
    return module if module is not None and origins.namespace(module) is function.__globals__ else None


def has_only_operators(function: Any) -> bool:
    """Return whether this is a function that names nothing, and so can only apply operators to its arguments."""
    if type(function) is not FunctionType or function.__closure__ or function.__defaults__ or function.__kwdefaults__:
        return False
    return not facts_of(function.__code__).names


def is_from_library(function: FunctionType) -> bool:
    """Return whether the function's globals are those of a library's module."""
    module = module_of(function)
    return module is not None and origins.is_library(module.__name__)


def is_users_code(value: Any) -> bool:
    """Return whether this is a function, class or module of the user's."""
    if type(value) is FunctionType:
        return not origins.is_library(value.__globals__.get("__name__"))
    if is_module(value):
        return not origins.is_library(module_name(value))
    return issubclass(type(value), type) and not origins.is_library(value.__module__)


def is_coexists(value: Any) -> bool:
    """Return whether this is one of coexist's own functions, which `functools.wraps` cannot disguise."""
    return type(value) is FunctionType and str(value.__globals__.get("__name__")).startswith("coexist.")


def users_code_in(value: Any) -> Any:
    """Return the user's function, class or module that the value is, or that it wraps as a decorator. Else None."""
    for _ in range(_MAX_DECORATORS):
        if issubclass(type(value), graph.CODE) and is_users_code(value):
            return value
        if not callable(value) or issubclass(type(value), type):
            break
        value = origins.namespace(value).get("__wrapped__") if type(value).__dictoffset__ else None
    return None


def is_module(value: object) -> bool:
    """Return whether this is a module. Unlike `isinstance`, this runs none of a lazy object's code."""
    return issubclass(type(value), ModuleType)


def module_name(module: ModuleType) -> str:
    """Return the module's name, without loading a lazy module."""
    return str(origins.namespace(module).get("__name__"))


def members(module: ModuleType, names: Iterable[str]) -> dict[str, Any]:
    """Return the module's members that have one of these names, except special ones such as `__name__`."""
    found = origins.namespace(module)
    return {name: found[name] for name in names if name in found and not is_dunder(name)}


def is_dunder(name: str) -> bool:
    """Return whether the name is a special one, such as `__init__`."""
    return name.startswith("__") and name.endswith("__")


def import_path(value: Any) -> ImportPath | None:
    """Return where importing finds this very function or class, or None if it does not."""
    module = getattr(value, "__module__", None)
    qualname = getattr(value, "__qualname__", None)
    found: Any = origins.loaded(module) or None
    if found is None or not isinstance(qualname, str) or "<" in qualname:
        return None
    for name in qualname.split("."):
        found = getattr(found, name, None)
    if _is_patch(found, module):  # A fresh import would find the function that it wraps.
        return None
    for decorators in range(_MAX_DECORATORS):
        if found is value:
            return ImportPath(str(module), qualname, decorators)
        found = getattr(found, "__wrapped__", None)
    return None


def _is_patch(value: Any, module: object) -> bool:
    """Return whether this is the script's function, or any of the user's in a library, named after another's."""
    if type(value) is not FunctionType or (home := value.__globals__.get("__name__")) == module:
        return False
    if origins.is_library(module):
        return not origins.is_library(home) and origins.loaded(home) is not None
    return bool(home == "__main__")
