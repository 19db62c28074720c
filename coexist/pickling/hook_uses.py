"""Follows the names in a class hook's code, to the registries and the native functions that it may use.

Each value comes with its *location*, by which another process finds its own: "module:name.attribute", where a step in
angle brackets is a variable of a closure.
"""

import inspect
import pkgutil
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, MethodType
from typing import Any

from coexist.analysis import graph, origins, references
from coexist.pickling import class_hooks

# How many functions deep the names are followed, counting the hook.
_MAX_DEPTH = 4
_METHODS = (MethodType, classmethod, staticmethod)


def of(owner: type) -> dict[str, Any]:
    """Return, by location, what the hooks of this base or metaclass name, and what the functions among that name."""
    root = f"{owner.__module__}:{owner.__qualname__}"
    # Each function with its location, the location and the value of its `self` or `cls`, and its depth.
    queue: list[tuple[str, Any, str, Any, int]]
    queue = [(f"{root}.{name}", hook, root, owner, 1) for name, hook in class_hooks.hooks_of(owner).items()]
    found: dict[str, Any] = {}
    seen = set()
    for location, function, self_location, self, depth in queue:  # The list grows as functions are found.
        function = function.__func__ if type(function) in _METHODS else function
        if type(function) is not FunctionType or (id(function), id(self)) in seen or depth > _MAX_DEPTH:
            continue
        seen.add((id(function), id(self)))
        names = names_in(function.__code__)
        values = [(*each, "", None) for each in _variables(location, function, names)]
        values += [(self_location, self, "", None)] if self is not None else []
        opened = set()
        for place, value, holder_place, holder in values:  # So does this one, as attributes are found.
            found.setdefault(place, value)
            queue.append((place, value, holder_place, None if references.is_module(holder) else holder, depth + 1))
            if id(value) not in opened:
                opened.add(id(value))
                values += [(*each, place, value) for each in _attributes(place, value, names)]
    return found


def resolve(location: str) -> Any:
    """Return this process's value at the location, or raise `ImportError` or `AttributeError`."""
    module, _, path = location.partition(":")
    value = pkgutil.resolve_name(f"{module}:")
    for step in filter(None, path.split(".")):
        if not step.startswith("<"):
            value = getattr(value, step)
        elif (value := references.closure(getattr(value, "__func__", value)).get(step[1:-1])) is None:
            raise AttributeError(step)
    return value


def names_in(code: CodeType) -> set[str]:
    """Return the names of the globals and attributes in the code, and in the code that is nested in it."""
    return set(code.co_names).union(*(names_in(each) for each in code.co_consts if type(each) is CodeType))


def _variables(location: str, function: FunctionType, names: set[str]) -> Iterator[tuple[str, Any]]:
    """Yield the function's free variables, and the globals and modules that it names."""
    for name, value in references.closure(function).items():
        if name != "__class__":
            yield _located(f"{location}.<{name}>", value)
    module = references.module_of(function)
    if module is not None and not class_hooks.is_standard(module.__name__):
        yield f"{module.__name__}:", module
        for name in filter(origins.loaded, sorted(names - function.__globals__.keys())):  # It may import these.
            yield f"{name}:", sys.modules[name]


def _attributes(location: str, value: Any, names: Iterable[str]) -> Iterator[tuple[str, Any]]:
    """Yield those of the value's attributes that have these names, without running any of its code."""
    if references.is_module(value):
        members = (
            {} if class_hooks.is_standard(references.module_name(value)) else references.members(value, sorted(names))
        )
    elif type(value) is FunctionType:
        members = {name: vars(value)[name] for name in sorted(vars(value).keys() & names)}
    elif not class_hooks.is_standard((value if issubclass(type(value), type) else type(value)).__module__):
        scopes = value.__mro__ if issubclass(type(value), type) else type(value).__mro__
        known = set(graph.attributes(value)).union(*map(vars, scopes))
        wanted = [name for name in sorted(known.intersection(names)) if not references.is_dunder(name)]
        members = {name: inspect.getattr_static(value, name, None) for name in wanted}
    else:
        members = {}
    for name, member in members.items():
        yield _located(location + name if location.endswith(":") else f"{location}.{name}", member)


def _located(location: str, value: Any) -> tuple[str, Any]:
    """Return the value with its location in the module that defines it, if it is a global there."""
    if references.is_module(value):
        return f"{references.module_name(value)}:", value
    if type(value) is FunctionType:
        home, name = references.module_of(value), value.__name__
        if home is not None and origins.namespace(home).get(name) is value:
            return f"{home.__name__}:{name}", value
    return location, value
