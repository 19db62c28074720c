"""Reads, in the caller, the settings that `analysis.setters` has found in libraries that have no adapter."""

import itertools
import logging
import re
import sys
from collections.abc import Iterator, Mapping, MutableMapping
from contextvars import ContextVar
from types import FunctionType, MemberDescriptorType
from typing import Any, NamedTuple

from coexist.adapter import LibraryAdapter
from coexist.analysis import graph, program, references, setters
from coexist.analysis.setters import Finding, Opaque, Pair, Variable
from coexist.state import packed
from coexist.state.packed import Unsendable

# Of a larger table only the last items are sent, which are the ones that the script has added.
_MAX_ITEMS = 200
_MAX_DEPTH = 3
#: The value of a setting that does not exist.
LOST = "coexist: no such setting"
# Such a setter adds an entry to a table, and may refuse to do so twice.
_REGISTRAR = re.compile("register|add|install")


class Item(NamedTuple):
    """A step to an item of a mapping."""

    key: Any


class Accessors(NamedTuple):
    """A step to a value that is read and written by calling functions with these names."""

    getter: str
    setter: str
    #: The arguments that come first in a call of either.
    key: tuple[str, ...] = ()


class Path(tuple[Any, ...]):
    """A setting's key, which is the steps to it from its module.

    A step is an attribute's name, an `Item`, `Accessors`, or None for the value of a `ContextVar`.
    """

    def __str__(self) -> str:
        steps = (step.setter if type(step) is Accessors else step for step in self if step is not None)
        return "".join(f"[{step.key!r}]" if type(step) is Item else f".{step}" for step in steps).removeprefix(".")

    def read(self, module: str) -> Any:
        """Return the value at the end of the path, or `LOST`."""
        value: Any = sys.modules[module]
        try:
            for step in self:
                if step is None:
                    value = value.get()
                elif type(step) is Item:
                    value = value.get(step.key, LOST)
                else:
                    value = getattr(value, step.getter)(*step.key) if type(step) is Accessors else getattr(value, step)
        except Exception:
            return LOST
        return value


class WorkersCode:
    """What the code that one worker runs sets for itself."""

    def __init__(self, setup: Any) -> None:
        self.names_in_setup = program.names_in(setup)
        #: Those in its functions too.
        self.names = set(self.names_in_setup)
        #: By module and path, the first value of each setting that `setup` makes again, until the script changes it.
        self._first_values: dict[tuple[str, Path], Any] = {}

    def leaves_to_setup(self, module: str, path: Path, value: Any) -> bool:
        """Return whether a setting that `setup` makes is as the script first had it, and so is not to be sent."""
        if not packed.is_same(value, self._first_values.setdefault((module, path), packed.snapshot(value))):
            self._first_values[module, path] = object()
            return False
        return True


class FoundSettings(LibraryAdapter):
    """Reads the settings of one module."""

    lost = LOST

    def __init__(self, module: str, findings: list[Finding], workers_code: WorkersCode) -> None:
        super().__init__(module)
        self._findings = findings
        self._workers_code = workers_code
        self._calls = {each: program.Calls(each.setter) for each in findings if type(each) is Opaque}
        #: The settings whose setters the worker calls too. They need no warning if they cannot be sent.
        self.repeated: set[Path] = set()

    def settings_key(self) -> object:
        key = []
        for each in self._findings:
            table = Path(each.place.path).read(self.name)
            key.append(table if type(table) is dict else list(self._read(each)))  # A dict is quick to compare whole.
        return key

    def read_settings(self) -> dict[Any, Any]:
        found: dict[Path, Any] = {}
        code = self._workers_code
        for each in self._findings:
            # A setter may refuse a second call, or ignore it. But one that takes an option's name may be given another.
            takes_name = type(each) is Variable and each.is_in_place and not _REGISTRAR.match(each.setter)
            is_for_setup = each.setter in code.names_in_setup and not takes_name
            for path, value in self._read(each):
                if not (is_for_setup and code.leaves_to_setup(self.name, path, value)):
                    found[path] = value
                if each.setter in code.names:
                    self.repeated.add(path)
        return found

    def _read(self, finding: Finding) -> Iterator[tuple[Path, Any]]:
        path = Path(finding.place.path)
        match finding:
            case Opaque() if self._calls[finding].have_run():
                yield path, Unsendable("coexist cannot copy what that function has set.")
            case Pair(_, setter, getter, key):
                path = Path((*path[:-1], Accessors(getter, setter, key)))
                yield from self._leaves(path, path.read(self.name), depth=0)
            case Variable(_, setter, is_in_place):
                for leaf in self._leaves(path, path.read(self.name), _MAX_DEPTH if is_in_place else 0):
                    # The library registers its own functions and classes as it imports them.
                    if not (is_in_place and _REGISTRAR.match(setter) and self._is_own_code(leaf[1])):
                        yield leaf

    def _leaves(self, path: Path, value: Any, depth: int) -> Iterator[tuple[Path, Any]]:
        """Yield the settings in a value, down to this depth, each with its path."""
        if hasattr(type(value), "acquire") or isinstance(value, logging.Logger) or setters.is_generator(value):
            return  # Each process has its own.
        parts = self._parts(value, is_root=depth == _MAX_DEPTH) if depth else None
        if parts is None and value is not LOST:
            yield path, dict(value) if depth and isinstance(value, dict) else value
        for step, part in parts or ():
            is_opened = step is not None and (type(step) is str or type(part) is dict)
            yield from self._leaves(Path((*path, step)), part, depth - 1 if is_opened else 0)

    def _parts(self, value: Any, *, is_root: bool) -> list[tuple[Any, Any]] | None:
        """Return the steps into a value that is changed in place, with where they lead. None if it is sent whole."""
        if type(value) is ContextVar:
            return [(None, value.get(LOST))]
        if references.is_module(value) and is_root:
            return [
                (name, each) for name, each in vars(value).items() if type(each) in graph.ATOMS and name[:2] != "__"
            ]
        if isinstance(value, MutableMapping) and (is_root or type(value) is dict):
            items = list(itertools.islice(value.items(), max(0, len(value) - _MAX_ITEMS), None))
            return [(Item(key), item) for key, item in items] if packed.is_plain([key for key, _ in items]) else None
        is_part = self._is_own(type(value)) and not callable(value) and not hasattr(type(value), "__members__")
        if (is_root or is_part) and (attributes := _attributes(value)) is not None:
            members = ((name, each) for name, each in attributes.items() if name[:2] != "__")
            return [each for each in members if not (isinstance(value, type) and hasattr(each[1], "__get__"))]
        return None

    def _is_own(self, definition: Any) -> bool:
        return str(definition.__module__).partition(".")[0] in (*self.modules, "types")

    def _is_own_code(self, value: Any) -> bool:
        is_definition = isinstance(value, type) or (type(value) is FunctionType and not value.__closure__)
        return is_definition and self._is_own(value)


def _attributes(value: Any) -> Mapping[str, Any] | None:
    """Return an object's own attributes, or None if it can have none."""
    slots = [name for name, member in vars(type(value)).items() if type(member) is MemberDescriptorType]
    if isinstance(value, type) or not hasattr(type(value), "__slots__"):
        return getattr(value, "__dict__", None)
    return {name: getattr(value, name) for name in slots if hasattr(value, name)} | getattr(value, "__dict__", {})
