"""Finds the script's classes and functions that a function may use without naming them.

It may list subclasses, ask a library for a plugin by its key, or load a file that names a class.
"""

import re
import sys
import weakref
from types import FunctionType
from typing import Any

from coexist import registry
from coexist.analysis import origins, references
from coexist.analysis.bytecode import facts_of
from coexist.pickling import registries

_LOADER = re.compile(r"load_model|deserialize|(model_)?from_(config|json)")

# For each class, the packages that took part in making it, and those of them that have registered it.
_makers: weakref.WeakKeyDictionary[type, set[str]] = weakref.WeakKeyDictionary()
_registrars: weakref.WeakKeyDictionary[type, set[str]] = weakref.WeakKeyDictionary()


class Finder:
    """Finds them for the functions in one pickle, to a worker with these frameworks. It makes each search once."""

    def __init__(self, frameworks: tuple[str, ...]) -> None:
        self._frameworks = frameworks
        self._searches: set[object] = set()

    def used_by(self, function: FunctionType) -> list[Any]:
        """Return the top-level definitions to send with a function of the user's."""
        names = facts_of(function.__code__).names
        packages = _libraries_of(function)
        lists_subclasses = "__subclasses__" in names
        loads = any(map(_LOADER.match, names)) if packages else False
        search = (id(function.__globals__), packages, lists_subclasses, loads)
        if not (packages or lists_subclasses) or search in self._searches:
            return []
        self._searches.add(search)
        # A framework's loader may look up what is registered with it, as Keras's does.
        adapters = registry.imported_frameworks() if loads else []

        def is_used(each: Any) -> bool:
            if any(adapter.registration(each) for adapter in adapters):
                return True
            if type(each) is FunctionType:
                return False
            return (lists_subclasses and each.__bases__ != (object,)) or _is_registered(each, packages)

        members = [*function.__globals__.values(), *vars(sys.modules["__main__"]).values()]
        kinds = (type, FunctionType) if adapters else type
        found = {id(each): each for each in members if issubclass(type(each), kinds)}.values()
        return [each for each in found if origins.travels_by_value(each.__module__, self._frameworks) and is_used(each)]


def _libraries_of(function: FunctionType) -> frozenset[str]:
    """Return the installed packages that the function's globals and imports come from, or are derived from."""
    modules = references.imported_modules(function)
    for value in references.used_globals(function).values():
        if references.is_module(value):
            modules.append(references.module_name(value))
        elif type(value) is FunctionType:
            modules.append(value.__module__)
        else:
            modules += [base.__module__ for base in (value if issubclass(type(value), type) else type(value)).__mro__]
    packages = {str(module).partition(".")[0] for module in modules} - sys.stdlib_module_names - {"numpy"}
    return frozenset(filter(origins.is_library, packages))


def _is_registered(cls: type, packages: frozenset[str]) -> bool:
    """Return whether the class is in a registry of one of these packages. Only a likely one is searched."""
    if cls not in _makers:
        _makers[cls] = registries.packages_behind(cls)
    if packages.isdisjoint(_makers[cls]):
        return False
    if cls not in _registrars:
        _registrars[cls] = set(map(registries.package_at, registries.of_class(cls)))
    return not packages.isdisjoint(_registrars[cls])


def in_script(name: str) -> Any:
    """Return the script's class or function of this name, or None. A worker asks for one that a pickle names."""
    value = vars(sys.modules["__main__"]).get(name)
    return value if issubclass(type(value), type | FunctionType) else None
