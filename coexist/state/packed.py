"""Puts a library's setting into a form that can be compared and sent, whatever objects it holds."""

import contextlib
import dataclasses
import functools
import re
from types import FunctionType
from typing import Any

import numpy as np

from coexist.analysis import origins, references
from coexist.base import isolation
from coexist.errors import TransferError
from coexist.ipc.connection import Constant, Payload
from coexist.ipc.pool import Pool
from coexist.pickling import code, payloads
from coexist.pickling.bindings import BindingVersion
from coexist.pickling.values import Destination

_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
_SEQUENCES = frozenset({list, tuple, set, frozenset})
_MAX_DEPTH = 8  # It ends the recursion in a container that holds itself.


@dataclasses.dataclass(frozen=True)
class Unsendable:
    """Takes the place of a setting that cannot be sent, so that only a worker which needs it warns."""

    reason: str = dataclasses.field(compare=False)
    #: The value's type, if it holds none of the user's code, and so may be the library's own default.
    library_type: str = ""
    #: Whether the worker's own code makes this setting too.
    is_repeated: bool = False


class Packed:
    """A setting's pickle. It is unpickled only by a worker that has imported the library."""

    def __init__(self, payload: Payload, version: BindingVersion, packages: set[str | None]) -> None:
        self._data, attachments = payloads.detached(payload)
        # A worker with another NumPy must be able to unpickle this object.
        self._attachments = [each if isinstance(each, Constant) else each.tobytes() for each in attachments]
        self.version = version
        #: The libraries whose functions and classes it holds.
        self.packages = frozenset(filter(None, packages))
        #: If so, the pickle can change while the value stays the same object, as when a function's global does.
        self.has_user_code = None in packages

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Packed) and self._contents() == other._contents()

    def load(self) -> Any:
        """Unpickle the value."""
        parts: list[Any] = [
            np.frombuffer(each, np.uint8).copy() if isinstance(each, bytes) else each for each in self._attachments
        ]
        return Payload(self._data, parts).load()

    def _contents(self) -> list[bytes]:
        return [self._data, *(each.data if isinstance(each, Constant) else each for each in self._attachments)]


def pack(value: Any, frameworks: tuple[str, ...], earlier: Packed | None = None) -> Any:
    """Return a copy of a plain value, and for any other a `Packed` or an `Unsendable`.

    `earlier` is an earlier result for the same value, which is returned if it still holds.
    """
    if is_plain(value):
        return snapshot(value)
    if earlier is not None and _pickle(value, frameworks, earlier.version) == earlier:
        return earlier
    return _pickle(value, frameworks, BindingVersion(next(code.message_serials), is_lazy=True))


def is_plain(value: Any, depth: int = _MAX_DEPTH) -> bool:
    """Return whether the value is made only of numbers, text and the built-in containers."""
    cls = type(value)
    if cls in _ATOMS:
        return True
    if not depth or not (cls is dict or cls in _SEQUENCES):
        return False
    return all(is_plain(part, depth - 1) for part in list(value.items() if cls is dict else value))


def snapshot(value: Any, depth: int = _MAX_DEPTH) -> Any:
    """Copy the built-in containers in a value, and nothing else, so that `is_same` can tell later if they changed."""
    cls = type(value)
    if cls is dict and depth:
        return {key: snapshot(item, depth - 1) for key, item in list(value.items())}
    if cls in _SEQUENCES and depth:
        return cls([snapshot(item, depth - 1) for item in list(value)])
    return value


def is_same(first: Any, second: Any) -> bool:
    """Return whether the values are one object, or equal. Those that refuse to be compared, as arrays do, are not."""
    try:
        return [first] == [second]
    except Exception:
        return False


def type_name(value: Any) -> str:
    """Return the full name of the value's type."""
    return f"{type(value).__module__}.{type(value).__qualname__}"


class _Pickler(code.CodePickler):
    """Adds to `packages` the library of each function, class or instance that it meets, or None for the user's."""

    def __init__(self, packages: set[str | None], *args: Any) -> None:
        super().__init__(*args)
        self._packages = packages

    def reducer_override(self, value: Any) -> Any:
        if type(value) is FunctionType:
            module, is_users = value.__globals__.get("__name__"), not references.is_from_library(value)
        else:  # A class that is written in C may name a module that does not exist.
            module = (value if isinstance(value, type) else type(value)).__module__
            is_users = origins.loaded(module) is not None and not origins.is_library(module)
        self._packages.add(None if is_users else str(module).partition(".")[0])
        return super().reducer_override(value)


def _pickle(value: Any, frameworks: tuple[str, ...], version: BindingVersion) -> Packed | Unsendable:
    packages: set[str | None] = set()
    with contextlib.ExitStack() as cleanup:
        pool = Pool()
        cleanup.callback(pool.abandon)
        cleanup.enter_context(isolation.collecting(None))  # The function may never use this value.
        pickler = functools.partial(_Pickler, packages)
        try:
            payload = payloads.pack(value, pool, Destination(frameworks), {"it": value}, None, version, pickler)
            return Packed(payload, version, packages)
        except TransferError as error:
            cause = re.split(r"(?<=\)\.) |\n", str(error))[0]  # Its advice is for a function's own values.
            return Unsendable(cause, "" if None in packages else type_name(value))
