"""Works out which frameworks a function needs by reading it, never by running it."""

import itertools
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from coexist import registry
from coexist.analysis import origins, references
from coexist.analysis.bytecode import facts_of
from coexist.analysis.graph import ATOMS, CODE

# Big data says nothing new, and a miss costs only the import of a guest.
_MOST_ITEMS = 1000
_MOST_OBJECTS = 20_000

_ANNOTATIONS = ("__annotations__", "__annotate_func__", "__annotations_cache__", "__dataclass_fields__")


def used_by(
    *roots: Any, is_available: Callable[[str], bool], reads_source: bool, every_method_of: Any = None
) -> tuple[str, ...]:
    """The frameworks that running `roots` would use, the most direct first.

    A method counts only if some code names it, so that two frameworks can share a class. A tensor
    decides only where no code does, since it would otherwise arrive converted. An import statement
    counts only if its framework `is_available`, since it may be a mere attempt. With `reads_source`,
    the user's modules that have not been imported count too, if nothing else does.
    """
    search = _Use(is_available)
    search.visit(roots)
    if isinstance(every_method_of, type):
        search.open(every_method_of, everything=True)
    search.run()
    hidden = origins.frameworks_behind(search.unimported) if reads_source and not search.found else []
    return tuple(search.found) or tuple(filter(is_available, hidden)) or tuple(search.hinted)[:1]


def reaches(cls: type, *roots: Any) -> bool:
    """Whether running `roots` may use an instance of `cls`."""
    search = _Use(lambda _: False)
    search.visit(roots)
    search.run()
    return any(type(value) is cls for value in search.seen.values())


def loaded_by(value: Any, frameworks: tuple[str, ...] | None) -> set[str]:
    """The other frameworks that a process running `frameworks` would import just to unpickle `value`."""
    if type(value) in ATOMS:
        return set()
    search = _Load(frameworks)
    search.visit([value])
    search.run()
    return set(search.found).difference(frameworks or ())


def any_other_imported(frameworks: tuple[str, ...]) -> bool:
    return any(a.imported() and a.backend() not in frameworks for a in registry.adapters().values())


class _Search:
    def __init__(self) -> None:
        self.found: dict[str, None] = {}
        self.hinted: dict[str, None] = {}
        self.seen: dict[int, Any] = {}
        self._queue: deque[Any] = deque()

    def visit(self, values: Iterable[Any]) -> None:
        for value in values:
            if type(value) not in ATOMS and id(value) not in self.seen:
                self.seen[id(value)] = value
                self._queue.append(value)

    def run(self) -> None:
        while self._queue:
            value = self._queue.popleft()
            cls = type(value)
            if cls is FunctionType:
                self.function(value)
            elif issubclass(cls, type):
                self.cls(value)
            elif issubclass(cls, ModuleType):
                self.module(value)
            elif cls is BuiltinFunctionType:
                self.note(value.__module__)
                self.visit([value.__self__])
            elif len(self.seen) < _MOST_OBJECTS:
                self.instance(value)

    def note(self, module: object) -> None:
        self.found.update(dict.fromkeys(sorted(origins.frameworks_of(module))))

    def instance(self, value: Any) -> None:
        owner = registry.owner_of(type(value))
        if owner is None:
            self.visit([type(value)])
            self.visit(part for _, _, part in itertools.islice(references.contents(value), _MOST_ITEMS))
        elif owner.is_tensor(value) or owner.plain(value) is not NotImplemented:
            self.hinted[owner.backend()] = None
        else:
            self.found[owner.backend()] = None
            self.visit([type(value)])

    def function(self, function: FunctionType) -> None:
        raise NotImplementedError

    def cls(self, cls: type) -> None:
        raise NotImplementedError

    def module(self, module: ModuleType) -> None:
        raise NotImplementedError


class _Use(_Search):
    def __init__(self, is_available: Callable[[str], bool]) -> None:
        super().__init__()
        self._is_available = is_available
        self.unimported: list[str] = []
        self._names: set[str] = set()
        self._unnamed: dict[str, list[Any]] = {}

    def function(self, function: FunctionType) -> None:
        if references.is_from_library(function):
            self.note(function.__globals__["__name__"])
        else:
            names = facts_of(function.__code__).names
            for name in names:
                self._names.add(name)
                self.visit(self._unnamed.pop(name, ()))
            reached = [*self._imported(function), *references.used_globals(function).values()]
            self.visit([*reached, *references.defaults(function).values()])
            self._open_modules([*reached, *references.closure(function).values()], names)
        self.visit(references.closure(function).values())

    def cls(self, cls: type) -> None:
        # A library calls its subclasses' methods by names that no code of the user's shows.
        packages = {str(base.__module__).partition(".")[0] for base in cls.__mro__}
        self.open(cls, everything=any(map(origins.is_library, packages - sys.stdlib_module_names)))

    def open(self, cls: type, everything: bool) -> None:
        for base in cls.__mro__:
            if origins.is_library(base.__module__):
                self.note(base.__module__)
                continue
            for name, member in list(vars(base).items()):
                if name in _ANNOTATIONS:
                    continue
                if everything or references.is_dunder(name) or name in self._names:
                    self.visit([member])
                else:
                    self._unnamed.setdefault(name, []).append(member)

    def module(self, module: ModuleType) -> None:
        if origins.is_library(name := references.module_name(module)):
            self.note(name)

    def _open_modules(self, values: list[Any], names: Iterable[str]) -> None:
        """Follow `models.build`. But `tf.nn` must not count as the `nn` that `models` imported."""
        modules = list(filter(references.is_module, values))
        for module in modules:
            if not origins.is_library(references.module_name(module)):
                for member in references.members(module, names).values():
                    if references.is_module(member):
                        modules += [] if member in modules else [member]
                    elif not (isinstance(member, CODE) and origins.is_library(member.__module__)):
                        self.visit([member])

    def _imported(self, function: FunctionType) -> Iterator[ModuleType]:
        for name in references.imported_modules(function):
            if module := origins.loaded(name):
                yield module
                continue
            self.unimported.append(name)
            if origins.is_library(name) or not origins.loaded(name.partition(".")[0]):
                self.found.update(dict.fromkeys(filter(self._is_available, origins.frameworks_of(name))))


class _Load(_Search):
    """Skips a function's globals and a class's attributes, each of which can be put off by itself."""

    def __init__(self, frameworks: tuple[str, ...] | None) -> None:
        super().__init__()
        self._frameworks = frameworks

    def function(self, function: FunctionType) -> None:
        self._source(function.__globals__.get("__name__"))
        if "<" in function.__qualname__ or not origins.is_library(function.__module__):
            self.visit([*references.defaults(function).values(), *references.closure(function).values()])

    def cls(self, cls: type) -> None:
        for base in cls.__mro__:
            self._source(base.__module__)

    def module(self, module: ModuleType) -> None:
        self._source(references.module_name(module))

    def _source(self, module: object) -> None:
        if not origins.travels_by_value(module, self._frameworks):
            self.note(module)
