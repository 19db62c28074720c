"""The globals, in the receiver, of functions that travel by value."""

import builtins
import importlib.machinery
import importlib.util
import sys
from collections import deque
from collections.abc import Callable, Container, Mapping
from types import ModuleType
from typing import Any, NamedTuple

from coexist.analysis import origins
from coexist.analysis.graph import CODE
from coexist.errors import TransferError
from coexist.ipc.connection import Payload

_namespaces: dict[object, "Namespace"] = {}


class Missing:
    """The value of a name that the sender does not have."""


class Stamp(NamedTuple):
    """Which message a value came in, and whether that part of it was opened late."""

    serial: int
    late: bool


#: From a channel's writer, whose messages are in no order with the caller's.
FROM_A_CHANNEL = Stamp(-1, late=False)


class Deferred:
    """A value that would load a guest framework, and so stays packed until it is used."""

    def __init__(self, data: bytes, attachments: list[Any], refusal: str = "") -> None:
        self.payload, self.refusal = Payload(data, attachments), refusal

    def open(self) -> Any:
        if self.refusal:
            raise TransferError(self.refusal)
        return self.payload.open()


class Deliveries:
    """Decides whether a name takes the sender's value: not once it has been assigned on this side."""

    def __init__(self) -> None:
        self.delivered: dict[str, Any] = {}
        self.assigned: set[str] = set()
        self._serials: dict[str, int] = {}
        self._empty: dict[str, bool] = {}

    def accepts(self, name: str, value: Any, present: Mapping[str, Any], stamp: Stamp) -> bool:
        if name not in present:
            self.assigned.discard(name)
        elif present[name] is not self.delivered.get(name, Missing):
            self.assigned.add(name)
        if name in self.assigned or (stamp.late and stamp.serial <= self._serials.get(name, -1)):
            return False
        self._serials[name] = stamp.serial
        # A container that is still empty in the sender is this side's to fill, as a cache is.
        empty = isinstance(value, dict | list | set | deque) and not value
        was_empty, self._empty[name] = self._empty.get(name), empty
        return not (empty and was_empty and type(present.get(name)) is type(value))


class _LateBuiltins(dict[str, Any]):
    """Python looks here for a global that is absent, which is the moment to open a deferred one."""

    def __init__(self, load: Callable[[str], Any], deferred: Mapping[str, Deferred]) -> None:
        super().__init__(vars(builtins))
        self._load, self.deferred = load, deferred

    def __missing__(self, name: str) -> Any:
        return self._load(name)


class Namespace:
    """Stands for one of the sender's modules, and holds those of its globals that have been needed."""

    def __init__(self, header: dict[str, Any]) -> None:
        self.module = ModuleType(header["__name__"])
        self.globals = vars(self.module)
        self.globals.update(header, __builtins__=vars(builtins), __getattr__=self._attribute)
        #: The names that the sender's module has.
        self.names: Container[str] = ()
        self._deliveries = Deliveries()
        self._deferred: dict[str, Deferred] = {}
        self._original: ModuleType | None = None
        origins.stand_ins.add(self.module)

    def allow_deferred(self) -> None:
        """Functions made from now on can have deferred globals, and look up all globals a little slower."""
        if not isinstance(self.globals["__builtins__"], _LateBuiltins):
            self.globals["__builtins__"] = _LateBuiltins(self._open, self._deferred)

    def bind(self, values: Mapping[str, Any], stamp: Stamp, augmented: Container[str] = ()) -> None:
        for name, value in values.items():
            if not self._deliveries.accepts(name, value, self.globals, stamp):
                continue
            self._deferred.pop(name, None)
            if value is Missing or type(value) is Deferred:
                self.globals.pop(name, None)
                self._deliveries.delivered.pop(name, None)
            else:
                self.globals[name] = self._deliveries.delivered[name] = value
            if type(value) is Deferred:
                self._deferred[name] = value
                self.allow_deferred()
                self.globals["__builtins__"].pop(name, None)
            elif name in augmented and hasattr(type(value), "__iadd__"):
                self._deliveries.assigned.add(name)  # `total += x` will assign the very same object.

    def _open(self, name: str) -> Any:
        if name not in self._deferred:
            return vars(builtins)[name]
        value = self.globals[name] = self._deliveries.delivered[name] = self._deferred[name].open()
        self._deferred.pop(name, None)
        return value

    def _attribute(self, name: str) -> Any:
        if name in self._deferred:
            return self._open(name)
        # No code showed that this name would be needed, so only running the module can supply it.
        file = self.globals.get("__file__")
        if name in self.names and self._original is None and file:
            spec = importlib.util.spec_from_file_location(self.module.__name__, file)
            assert spec is not None and spec.loader is not None
            self._original = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(self._original)
        if name not in self.names or self._original is None:
            raise AttributeError(f"module {self.module.__name__!r} has no attribute {name!r}")
        return getattr(self._original, name)


def deferred_in(names: Mapping[str, Any]) -> Mapping[str, Deferred]:
    """Those of these globals that have come, and have not been opened."""
    found = names.get("__builtins__")
    return found.deferred if isinstance(found, _LateBuiltins) else {}


def release_all() -> None:
    """As at an interpreter's exit, so that open files are flushed and closed."""
    for space in _namespaces.values():
        space._deliveries.delivered.clear()
        space.globals.update({name: None for name, value in space.globals.items() if _is_data(name, value)})


def _is_data(name: str, value: Any) -> bool:
    return not (name.startswith("__") or isinstance(value, CODE))


def private(header: dict[str, Any]) -> Namespace:
    """For a function that comes back to the caller, whose own globals it must not touch."""
    return Namespace(header)


def lasting(key: object, header: dict[str, Any]) -> Namespace:
    if key not in _namespaces:
        _namespaces[key] = Namespace(header)
    return _namespaces[key]


def importable(header: dict[str, Any], names: Any, parent: ModuleType | None) -> Namespace:
    """A namespace that `import` and `pickle` find in place of the module."""
    name = header["__name__"]
    space = lasting(name, header)
    space.names = names.value
    if name not in sys.modules or (name == "__main__" and sys.modules[name] in origins.stand_ins):
        sys.modules[name] = space.module
        if name == "__main__":  # Without a spec, `multiprocessing` would run the script again in its children.
            space.module.__spec__ = importlib.machinery.ModuleSpec(name, None)
        if parent is not None:
            vars(parent).setdefault(name.rpartition(".")[2], space.module)
    return space
