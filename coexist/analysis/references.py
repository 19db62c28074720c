"""What a function, class or value refers to directly."""

import functools
from collections.abc import Iterable, Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any

from coexist.analysis import graph, origins
from coexist.analysis.bytecode import facts_of
from coexist.analysis.graph import Part

_WRAPPERS = {
    MethodType: ("__self__", "__func__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset", "fdel"),
    functools.cached_property: ("func",),
}


def contents(value: Any) -> Iterator[Part]:
    """The parts of an instance, a container or a wrapped method."""
    if names := _WRAPPERS.get(type(value)):
        return ((".{}", name, getattr(value, name)) for name in names)
    return graph.parts(value)


def used_globals(function: FunctionType) -> dict[str, Any]:
    facts, found = facts_of(function.__code__), function.__globals__
    used = {name: found[name] for name in facts.globals if name in found}
    if facts.words is not None:  # It looks globals up by computed names, so send those that it may mean.
        affixes = tuple(word for word in facts.words if len(word) > 2)
        for name, value in list(found.items()):
            likely = isinstance(value, graph.CODE) and (name.startswith(affixes) or name.endswith(affixes))
            if not name.startswith("_") and (likely or name in facts.words or type(value) in graph.ATOMS):
                used[name] = value
    return used


def closure(function: FunctionType) -> dict[str, Any]:
    """The function's free variables, less those that are not yet assigned."""
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            found[name] = cell.cell_contents
        except ValueError:
            continue
    return found


def defaults(function: FunctionType) -> dict[str, Any]:
    positional = function.__code__.co_varnames[: function.__code__.co_argcount]
    paired = zip(reversed(positional), reversed(function.__defaults__ or ()), strict=False)
    return dict(paired) | (function.__kwdefaults__ or {})


def imported_modules(function: FunctionType) -> list[str]:
    return list(facts_of(function.__code__).imports(function.__globals__.get("__package__")))


def module_of(function: FunctionType) -> ModuleType | None:
    """The module that the function's globals belong to, which `functools.wraps` cannot disguise."""
    module = origins.loaded(function.__globals__.get("__name__"))
    return module if module is not None and origins.namespace(module) is function.__globals__ else None


def is_from_library(function: FunctionType) -> bool:
    module = module_of(function)
    return module is not None and origins.is_library(module.__name__)


def is_module(value: object) -> bool:
    return issubclass(type(value), ModuleType)


def module_name(module: ModuleType) -> str:
    return str(origins.namespace(module).get("__name__"))


def members(module: ModuleType, names: Iterable[str]) -> dict[str, Any]:
    found = origins.namespace(module)
    return {name: found[name] for name in names if name in found and not is_dunder(name)}


def is_dunder(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def defined_at(value: Any) -> tuple[str, str, int] | None:
    """Where importing finds `value`: a module, a name, and how many decorators lie over it there."""
    module, name = getattr(value, "__module__", None), getattr(value, "__qualname__", None)
    found: Any = origins.loaded(module) or None
    if found is None or not isinstance(name, str) or "<" in name:
        return None
    for step in name.split("."):
        found = getattr(found, step, None)
    for depth in range(10):
        if found is value:
            return str(module), name, depth
        found = getattr(found, "__wrapped__", None)
    return None
