"""Follows the names in a call's code, to find the members of the user's modules that it may use."""

import sys
from collections.abc import Callable, Iterator
from types import FunctionType, ModuleType
from typing import Any

from coexist.analysis import assignments, origins, program, references
from coexist.analysis.bytecode import facts_of
from coexist.state import packed

# Code with one of these names can read a member without naming it.
_DYNAMIC = frozenset({"getattr", "hasattr", "setattr", "vars", "dir", "__dict__", "eval", "getmembers"})
_IMPORTERS = frozenset({"import_module", "__import__", "modules"})
# Code with one of these names may use a module that only data names, as a pickle or a Hydra config does.
_LOADERS = _IMPORTERS - {"modules"} | {"instantiate", "locate", "resolve_name", "load", "loads", "load_model"}
_MAX_PLAIN_ITEMS = 100


class Reach:
    """The code that a call may run, and the modules that it may look into."""

    def __init__(self, is_imported: Callable[[object], bool]) -> None:
        """`is_imported` tells whether a module is one of the user's that the worker imports. Only those count."""
        self._is_imported = is_imported
        #: The attribute names in that code.
        self.names: set[str] = set()
        self._codes: dict[int, tuple[FunctionType, bool]] = {}
        # The modules that the code has as values, and the names that functions read from their own globals.
        self._modules: dict[int, ModuleType] = {}
        self._globals: dict[ModuleType, dict[str, None]] = {}
        self._assigned: dict[ModuleType, list[str]] = {}

    def add_module(self, module: ModuleType) -> None:
        """Count the members of this module that any of the code names."""
        self._modules[id(module)] = module

    def add_global(self, module: ModuleType, name: str) -> None:
        """Count one member of this module."""
        self._globals.setdefault(module, {})[name] = None

    def add_assigned(self, module: ModuleType, name: str) -> None:
        """Count a member that the script assigns, if it is plain, in case the worker comes to import its module."""
        self._assigned.setdefault(module, []).append(name)

    def add_function(self, function: FunctionType, *, is_called: bool) -> None:
        """Count what this function names. Unless it `is_called`, it runs only if other code names it."""
        if id(function) in self._codes and not is_called:
            return
        self._codes[id(function)] = (function, is_called)
        facts = facts_of(function.__code__)
        self.names.update(facts.names)
        for name in (*references.imported_modules(function), *_imported_by_text(function)):
            while name:
                if (imported := origins.loaded(name)) and not origins.is_library(name):
                    self.add_module(imported)
                name = name.rpartition(".")[0]
        if (module := references.module_of(function)) and self._is_imported(module.__name__):
            names = [*facts.globals, *_assigned_globals(function)]
            if facts.dynamic_names is not None:
                names += function.__globals__
            self._globals.setdefault(module, {}).update(dict.fromkeys(names))

    def members(self) -> Iterator[tuple[ModuleType, list[str]]]:
        """Yield each module that is reached so far, with the names of the members that count. Some may be absent."""
        is_dynamic = self.is_dynamic()
        for module in dict.fromkeys([*self._globals, *self._modules.values()]):
            if not self._is_imported(references.module_name(module)):
                continue
            names = list(self._globals.get(module, ()))
            if id(module) in self._modules:
                # A library that is given the module, as `wandb.config.update` is, reads its plain values.
                members = list(origins.namespace(module).items())
                names += [name for name, value in members if is_dynamic or _is_setting(value)]
                names += sorted(self.names)
            yield module, [name for name in names if name.isidentifier() and not references.is_dunder(name)]

    def spare_members(self) -> Iterator[tuple[ModuleType, list[str]]]:
        """Like `members`, for the plain values that the call may use by a way which its code does not show."""
        found: dict[ModuleType, Any] = dict(self._assigned)
        if not _LOADERS.isdisjoint(self.names):
            found |= {each: origins.namespace(each) for each in map(origins.loaded, program.own_modules()) if each}
        for module in self._modules.values():  # A function may import one that would otherwise go by value.
            if self._globals and not self._is_imported(references.module_name(module)):
                found[module] = origins.namespace(module)
        for module, names in found.items():
            if not origins.travels_by_value(references.module_name(module), None):
                members = references.members(module, list(names))
                yield module, [name for name, value in members.items() if _is_setting(value)]

    def is_dynamic(self) -> bool:
        """Return whether the code may read a member without naming it."""
        return not _DYNAMIC.isdisjoint(self.names)

    def called(self) -> set[tuple[str, int]]:
        """Return the `location` of each code object that the call may run."""
        functions = [each for each, is_called in self._codes.values() if is_called or self._is_named(each.__name__)]
        return {assignments.location(code) for each in functions for code in program.nested(each.__code__)}

    def _is_named(self, name: str) -> bool:
        return name in self.names or name.startswith(("__", "<")) or name in ("forward", "call")


def _is_setting(value: Any) -> bool:
    is_small = type(value) not in (dict, list, tuple, set, frozenset) or len(value) <= _MAX_PLAIN_ITEMS
    return is_small and packed.is_plain(value, depth=3)


def _assigned_globals(function: FunctionType) -> Iterator[str]:
    for code in filter(assignments.may_assign, program.nested(function.__code__)):
        yield from (each.root for each in assignments.statements_of(code).assignments if not each.is_local)


def _imported_by_text(function: FunctionType) -> list[str]:
    """Return the modules that strings name, in a function that says `importlib.import_module` or the like."""
    if _IMPORTERS.isdisjoint(facts_of(function.__code__).names):
        return []
    texts = [each for code in program.nested(function.__code__) for each in code.co_consts if type(each) is str]
    prefixes = tuple(text for text in texts if text.endswith("."))
    return [name for name in list(sys.modules) if name in texts or name.startswith(prefixes)]
