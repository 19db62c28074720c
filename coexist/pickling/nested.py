"""The fast path for nested values: built-in containers and the user's records, of numbers, text, arrays and tensors.

A *record* is a dataclass or a named tuple. `pickle` writes containers and text without asking any Python code, and
keeps their shared parts and cycles. All else is taken out, and travels as the items of a `fastpath` payload:

    {"x": tensor, "n": 1}  -->  items = [the tensor's array, the pickle of {"x": next buffer, "n": 1}]

No class is sent by value here. The receiver must have it already, or be able to import it.
"""

import dataclasses
import pickle
import weakref
from typing import Any, NamedTuple

import numpy as np

from coexist import registry
from coexist.adapter import DLPACK_DTYPES, Adapter
from coexist.analysis import origins, references
from coexist.ipc.connection import LARGE_PICKLE_BYTES, Payload
from coexist.ipc.pool import Pool
from coexist.pickling import fastpath, identities, instances, nesting, rebuild
from coexist.pickling.arrays import INLINE_BYTES
from coexist.pickling.values import Destination, identity

# The full pickler copies a long pickle less often, and its set-up then hardly counts.
_MAX_PICKLE_BYTES = 1 << 20
_NEXT_ITEM = pickle.PickleBuffer(bytearray())

_record_classes: weakref.WeakKeyDictionary[type, bool] = weakref.WeakKeyDictionary()


class Split(NamedTuple):
    """A value that has been taken apart. Its arrays have not been copied yet."""

    data: bytes
    #: The numbers, arrays and tensors that were taken out, in order.
    items: list[Any]
    arrays: list[fastpath.Found]
    #: The index and the adapter of each tensor that is still on a GPU.
    on_gpu: list[tuple[int, Adapter]]
    classes: list[type]
    #: Whether it has tensors or records, through which a function can reach code that it does not name.
    has_objects: bool
    #: The pickler's, which has every container in the value by its `id`.
    memo: Any

    def holds_any(self, ids: frozenset[int]) -> bool:
        """Return whether the value holds a container that has one of these ids."""
        return bool(ids) and not ids.isdisjoint(self.memo.copy())

    def pack(self, pool: Pool) -> Payload | None:
        """Return its payload. An error gives None, as in `fastpath.pack`."""
        found = list(self.arrays)
        try:
            for index, owner in self.on_gpu:
                found.append((index, owner.to_numpy(self.items[index]), owner.backend()))
            if len(self.data) >= LARGE_PICKLE_BYTES:
                found.append((len(self.items), np.frombuffer(self.data, np.uint8), ""))
            return fastpath.with_arrays([*self.items, self.data], found, fastpath.NESTED, pool)
        except (Exception, SystemExit):
            return None


def pack(value: Any, pool: Pool, destination: Destination) -> Payload | None:
    """Return the payload of a result or a channel's item, flat or nested, or None if it needs the full pickler."""
    if payload := fastpath.pack(value, pool, with_tensors=True):
        return payload
    parts = split(value, destination)
    return parts and parts.pack(pool)


def split(value: Any, destination: Destination) -> Split | None:
    """Take the value apart, or return None if it needs the full pickler."""
    file = _ShortFile()
    buffers: list[pickle.PickleBuffer] = []
    pickler = _Splitter(file, destination, buffers)
    try:
        with nesting.safe_recursion_limit():
            pickler.dump(value)
    except (Exception, SystemExit):
        return None
    if len(buffers) != len(pickler.items):  # The value has a `PickleBuffer` of its own.
        return None
    data = b"".join(file.chunks)
    return Split(
        data, pickler.items, pickler.arrays, pickler.on_gpu, pickler.classes, pickler.has_objects, pickler.memo
    )


class _NeedsFullPickler(Exception):
    """The value has a part that is not for this path."""


class _ShortFile:
    """Collects a pickle, and ends it once that is too long."""

    def __init__(self) -> None:
        self.chunks: list[bytes] = []
        self._size = 0

    def write(self, chunk: Any) -> None:
        self._size += len(chunk)
        if self._size > _MAX_PICKLE_BYTES:
            raise _NeedsFullPickler
        self.chunks.append(chunk)


class _Splitter(pickle.Pickler):
    """Pickles one value, and collects the fields of its `Split`."""

    def __init__(self, file: _ShortFile, destination: Destination, buffers: list[pickle.PickleBuffer]) -> None:
        super().__init__(file, 5, buffer_callback=buffers.append)
        self._destination = destination
        self.items: list[Any] = []
        self.arrays: list[fastpath.Found] = []
        self.on_gpu: list[tuple[int, Adapter]] = []
        self.classes: list[type] = []
        self.has_objects = False
        self._inline_bytes = 0

    def reducer_override(self, value: Any) -> Any:
        """Return the reduction of anything but a built-in container, text or number. `pickle` calls this."""
        cls = type(value)
        if value is identity or value is rebuild.original:
            return NotImplemented
        if cls is np.ndarray:
            self._add_array(value, "")
        elif cls in fastpath.NUMBERS:
            pass
        elif owner := registry.owner_of(cls):
            self._add_tensor(value, owner)
        elif issubclass(cls, type):
            return self._reduce_class(value)
        elif _is_record_class(cls) and instances.has_exact_pickle(value):
            return NotImplemented
        else:
            raise _NeedsFullPickler
        self.items.append(value)
        return identity, (_NEXT_ITEM,)

    def _add_array(self, array: Any, origin: str) -> None:
        if not fastpath.has_plain_dtype(array):
            raise _NeedsFullPickler
        if array.nbytes < INLINE_BYTES:
            self._inline_bytes += array.nbytes
            if self._inline_bytes > LARGE_PICKLE_BYTES:  # The full pickler uses a block, which queued calls can share.
                raise _NeedsFullPickler
        self.arrays.append((len(self.items), array, origin))

    def _add_tensor(self, tensor: Any, owner: Adapter) -> None:
        if not (owner.is_tensor(tensor) and self._loses_nothing(tensor, owner)):
            raise _NeedsFullPickler
        self.has_objects = True
        if not owner.on_gpu(tensor):
            self._add_array(owner.to_numpy(tensor), owner.backend())
        elif self._destination.is_caller and owner.dtype_name(tensor) in DLPACK_DTYPES:
            self.on_gpu.append((len(self.items), owner))  # It is copied only once the whole value has passed.
        else:
            raise _NeedsFullPickler

    def _loses_nothing(self, tensor: Any, owner: Adapter) -> bool:
        """Return whether the full pickler would send only the tensor's values too, and give no warning."""
        to = self._destination
        if to.is_caller:
            return True
        if owner.needs_gradient(tensor):
            return False
        if owner.backend() in to.frameworks:
            return owner.is_plain_tensor(tensor)
        return to.is_unknown or bool(to.frameworks)  # In a worker that has none, a tensor decides the framework.

    def _reduce_class(self, cls: type) -> Any:
        to = self._destination
        if to.is_unknown or not _is_record_class(cls):
            raise _NeedsFullPickler
        self.classes.append(cls)
        self.has_objects = True
        path = None if to.needs_by_value(cls.__module__) else references.import_path(cls)
        if path and not path.decorators:
            return NotImplemented
        if path or (to.is_caller and not identities.came_in_call(cls)):
            raise _NeedsFullPickler
        return rebuild.original, (identities.token_of(cls), cls.__qualname__)


def _is_record_class(cls: type) -> bool:
    """Return whether this is a dataclass or a named tuple of the user's, in which no library has a part."""
    if cls not in _record_classes:
        is_record = dataclasses.is_dataclass(cls) or (cls.__bases__ == (tuple,) and "_fields" in vars(cls))
        bases = [base for base in cls.__mro__ if base not in (object, tuple)]
        is_users = type(cls) is type and not any(origins.is_library(base.__module__) for base in bases)
        _record_classes[cls] = is_record and is_users and not any("__call__" in vars(base) for base in bases)
    return _record_classes[cls]
