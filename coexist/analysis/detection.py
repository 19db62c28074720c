"""Works out which frameworks a function needs by reading it, never by running it.

Both searches here go breadth first through what a value refers to. One asks what *running* it would use, and the other
what merely *unpickling* it would import.
"""

import abc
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

# More data rarely shows another framework, and a miss costs only the import of a guest.
_MAX_ITEMS_PER_CONTAINER = 1000
_MAX_OBJECTS = 20_000

_ANNOTATIONS = ("__annotations__", "__annotate_func__", "__annotations_cache__", "__dataclass_fields__")


def used_by(
    *roots: Any, is_available: Callable[[str], bool], reads_source: bool, every_method_of: Any = None
) -> tuple[str, ...]:
    """Return the frameworks that running `roots` would use, the most direct first.

    A method counts only if some code names it, so that two frameworks can share a class. A tensor decides only where no
    code does, since it would otherwise arrive converted.

    Args:
        roots: Functions and values.
        is_available: Whether a framework is installed. An import statement counts only if so, since it may be a mere
            attempt.
        reads_source: Whether the user's modules that have not been imported count too, if no other code does.
        every_method_of: A class whose methods all count, named or not.
    """
    search = _UsageSearch(is_available)
    search.add(roots)
    if isinstance(every_method_of, type):
        search.add_members(every_method_of, even_unnamed=True)
    search.run()
    if search.found:
        return tuple(search.found)
    if reads_source:
        in_source = tuple(filter(is_available, origins.frameworks_in_source(search.unimported)))
        if in_source:
            return in_source
    return tuple(search.found_in_tensors)[:1]


def reaches(cls: type, *roots: Any) -> bool:
    """Return whether running `roots` may use an instance of `cls`."""
    return bool(instances(cls, *roots))


def instances(cls: type | tuple[type, ...], *roots: Any, every_method_of: Any = None) -> list[Any]:
    """Return the instances of `cls` that running `roots` may use. `every_method_of` is as for `used_by`."""
    search = _UsageSearch(is_available=lambda _: False)
    search.add(roots)
    if isinstance(every_method_of, type):
        search.add_members(every_method_of, even_unnamed=True)
    search.run()
    return [value for value in search.seen.values() if issubclass(type(value), cls)]


def loaded_by(value: Any, frameworks: tuple[str, ...] | None) -> set[str]:
    """Return the other frameworks that a process with `frameworks` would import just to unpickle `value`.

    None stands for the caller.
    """
    if type(value) in ATOMS:
        return set()
    search = _UnpicklingSearch(frameworks)
    search.add([value])
    search.run()
    return set(search.found).difference(frameworks or ())


def any_other_imported(frameworks: tuple[str, ...]) -> bool:
    """Return whether this process has imported a framework that is not one of these."""
    return any(adapter.backend() not in frameworks for adapter in registry.imported_frameworks())


class _Search(abc.ABC):
    """A breadth-first search for frameworks. Subclasses say where functions, classes and modules lead."""

    def __init__(self) -> None:
        #: The frameworks whose code or objects were met, in order.
        self.found: dict[str, None] = {}
        #: The frameworks whose tensors, or other values that can be converted, were met.
        self.found_in_tensors: dict[str, None] = {}
        #: Everything that was met, by `id`. Holding it keeps each `id` from being reused.
        self.seen: dict[int, Any] = {}
        self._queue: deque[Any] = deque()

    def add(self, values: Iterable[Any]) -> None:
        """Queue those of these values that have not been met."""
        for value in values:
            if type(value) not in ATOMS and id(value) not in self.seen:
                self.seen[id(value)] = value
                self._queue.append(value)

    def run(self) -> None:
        """Visit the queued values, and all that they lead to."""
        while self._queue:
            value = self._queue.popleft()
            cls = type(value)
            if cls is FunctionType:
                self._visit_function(value)
            elif issubclass(cls, type):
                self._visit_class(value)
            elif issubclass(cls, ModuleType):
                self._visit_module(value)
            elif cls is BuiltinFunctionType:
                self._record_import(value.__module__)
                self.add([value.__self__])
            elif len(self.seen) < _MAX_OBJECTS:
                self._visit_instance(value)

    def _record_import(self, module_name: object) -> None:
        """Record the frameworks that come with importing this module."""
        self.found.update(dict.fromkeys(sorted(origins.frameworks_of(module_name))))

    def _visit_instance(self, value: Any) -> None:
        owner = registry.owner_of(type(value))
        if owner is None:
            self.add([type(value)])
            self.add(part for _, _, part in itertools.islice(references.contents(value), _MAX_ITEMS_PER_CONTAINER))
        elif owner.is_tensor(value) or owner.plain(value) is not NotImplemented:
            self.found_in_tensors[owner.backend()] = None
        else:
            self.found[owner.backend()] = None
            self.add([type(value)])

    @abc.abstractmethod
    def _visit_function(self, function: FunctionType) -> None: ...

    @abc.abstractmethod
    def _visit_class(self, cls: type) -> None: ...

    @abc.abstractmethod
    def _visit_module(self, module: ModuleType) -> None: ...


class _UsageSearch(_Search):
    """Finds the frameworks that running some code would use."""

    def __init__(self, is_available: Callable[[str], bool]) -> None:
        super().__init__()
        #: The modules that import statements name, and that this process has not imported.
        self.unimported: list[str] = []
        self._is_available = is_available
        # The attribute names in the code met so far, and the members of classes that wait for theirs to appear.
        self._names: set[str] = set()
        self._unnamed_members: dict[str, list[Any]] = {}

    def add_members(self, cls: type, *, even_unnamed: bool) -> None:
        """Queue the special members of a class and those that code names. The rest wait until some code does."""
        for base in cls.__mro__:
            if origins.is_library(base.__module__):
                self._record_import(base.__module__)
                continue
            for name, member in list(vars(base).items()):
                if name in _ANNOTATIONS:
                    continue
                if even_unnamed or references.is_dunder(name) or name in self._names:
                    self.add([member])
                else:
                    self._unnamed_members.setdefault(name, []).append(member)

    def _visit_function(self, function: FunctionType) -> None:
        closure = references.closure(function).values()
        if references.is_from_library(function):
            self._record_import(function.__globals__["__name__"])
        else:
            names = facts_of(function.__code__).names
            for name in names:
                self._names.add(name)
                self.add(self._unnamed_members.pop(name, ()))
            reached = [*self._follow_imports(function), *references.used_globals(function).values()]
            self.add([*reached, *references.defaults(function).values()])
            self._add_module_members([*reached, *closure], names)
        self.add(closure)

    def _visit_class(self, cls: type) -> None:
        # A library calls its subclasses' methods by names that no code of the user's shows.
        packages = {str(base.__module__).partition(".")[0] for base in cls.__mro__}
        extends_library = any(map(origins.is_library, packages - sys.stdlib_module_names))
        self.add_members(cls, even_unnamed=extends_library)

    def _visit_module(self, module: ModuleType) -> None:
        name = references.module_name(module)
        if origins.is_library(name):
            self._record_import(name)

    def _add_module_members(self, values: list[Any], names: Iterable[str]) -> None:
        """Queue what `names` may mean in the user's modules among `values`, such as `models.build`.

        Library code there is left out, or `tf.nn` would count as the `nn` that `models` imported from PyTorch.
        """
        modules = list(filter(references.is_module, values))
        for module in modules:  # The list grows as submodules are found.
            if origins.is_library(references.module_name(module)):
                continue
            for member in references.members(module, names).values():
                if references.is_module(member):
                    if member not in modules:
                        modules.append(member)
                elif not (isinstance(member, CODE) and origins.is_library(member.__module__)):
                    self.add([member])

    def _follow_imports(self, function: FunctionType) -> Iterator[ModuleType]:
        """Yield the loaded modules that the function's import statements name, and record the others."""
        for name in references.imported_modules(function):
            if module := origins.loaded(name):
                yield module
                continue
            self.unimported.append(name)
            package = name.partition(".")[0]
            if origins.is_library(name) or not origins.loaded(package):
                available = filter(self._is_available, origins.frameworks_of(name))
                self.found.update(dict.fromkeys(available))


class _UnpicklingSearch(_Search):
    """Finds the frameworks that unpickling a value would import.

    It skips a function's globals and a class's attributes, each of which can be sent lazily by itself.
    """

    def __init__(self, frameworks: tuple[str, ...] | None) -> None:
        super().__init__()
        self._frameworks = frameworks

    def _visit_function(self, function: FunctionType) -> None:
        self._record_unless_by_value(function.__globals__.get("__name__"))
        if "<" in function.__qualname__ or not origins.is_library(function.__module__):
            self.add([*references.defaults(function).values(), *references.closure(function).values()])

    def _visit_class(self, cls: type) -> None:
        for base in cls.__mro__:
            self._record_unless_by_value(base.__module__)

    def _visit_module(self, module: ModuleType) -> None:
        self._record_unless_by_value(references.module_name(module))

    def _record_unless_by_value(self, module_name: object) -> None:
        if not origins.travels_by_value(module_name, self._frameworks):
            self._record_import(module_name)
