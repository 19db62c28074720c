"""Sends an array that writes to a file, such as an `np.memmap`, as its place in that file, which the receiver maps too.

A receiver that cannot map the same file, as on another machine, gets a copy.
"""

import functools
import mmap
import os
import weakref
from typing import Any, NamedTuple

import numpy as np

from coexist.adapter import Array, address_of
from coexist.base import caller, log
from coexist.errors import TransferError

# A caller sends no spare copy of a larger array, since a worker that needs one can ask for it.
_MAX_SPARE_COPY_BYTES = 1 << 20


class _Mapping(NamedTuple):
    """A shared, writable mapping of a file."""

    path: str
    #: Tells this file from any other that has had its path, on any machine.
    identity: tuple[Any, ...]
    #: The address that the file's first byte would have.
    origin: int


class FileView(NamedTuple):
    """Where an array's bytes are in a file."""

    path: str
    identity: tuple[Any, ...]
    #: That of the first element.
    offset: int
    strides: tuple[int, ...]
    is_memmap: bool


_mappings: weakref.WeakKeyDictionary[mmap.mmap, _Mapping | None] = weakref.WeakKeyDictionary()


def view_of(array: Array) -> FileView | None:
    """Return the array's place in its file, or None unless a write to it reaches a file that still has its name."""
    mapping = _mapping_of(array)
    if mapping is None or _identify(mapping.path) != mapping.identity:
        return None
    offset = address_of(array) - mapping.origin
    return FileView(mapping.path, mapping.identity, offset, array.strides, isinstance(array, np.memmap))


def is_shared(array: Array) -> bool:
    """Return whether a write to the array reaches a file."""
    return _mapping_of(array) is not None


def needs_spare_copy(array: Array) -> bool:
    """Return whether the array's bytes should be sent as well, in case the receiver cannot map its file."""
    return array.nbytes <= _MAX_SPARE_COPY_BYTES or caller.is_reachable()


def rebuild(view: FileView, shape: tuple[int, ...], dtype: Any, spare_copy: Array | None) -> Array:
    """Return an array over the file or, if that cannot be mapped here, a copy."""
    with log.ignoring(f"mapping {view.path}", OSError):
        return _map(view, shape, dtype)
    if spare_copy is None:
        if not caller.is_reachable():
            raise TransferError(f"Its file {view.path} has gone, or is on another machine. Send `np.array(x)`.")
        spare_copy = caller.ask(_read, view, shape, dtype)
    return spare_copy.view(np.memmap) if view.is_memmap else spare_copy


def _read(view: FileView, shape: tuple[int, ...], dtype: Any) -> Array:
    """Return a copy of the array. This runs in the caller."""
    try:
        return np.array(_map(view, shape, dtype))
    except OSError:
        raise TransferError(f"Its file {view.path} has gone. Keep it until then, or send `np.array(x)`.") from None


def _map(view: FileView, shape: tuple[int, ...], dtype: Any) -> Array:
    if _identify(view.path) != view.identity:
        raise FileNotFoundError(view.path)
    whole = np.memmap(view.path, np.uint8, "r+")
    array: Any = np.ndarray.__new__(np.memmap, shape, dtype, whole, view.offset, view.strides)
    vars(array).update(vars(whole), offset=view.offset)
    return array if view.is_memmap else np.asarray(array)


def _mapping_of(array: Array) -> _Mapping | None:
    base: Any = array.base
    while isinstance(base, np.ndarray | memoryview):
        base = base.obj if isinstance(base, memoryview) else base.base
    if not isinstance(base, mmap.mmap) or not array.flags.writeable:
        return None
    if base not in _mappings:
        _mappings[base] = _find_mapping(address_of(np.frombuffer(base, np.uint8)))
    return _mappings[base]


def _find_mapping(address: int) -> _Mapping | None:
    """Ask the kernel what is mapped there. A memmap's own `filename` may be absent, or now be another file's."""
    with open("/proc/self/maps", "rb") as lines:
        for line in lines:
            start, end = (int(each, 16) for each in line.partition(b" ")[0].split(b"-"))
            if start <= address < end:
                _, permissions, offset, _, _, *names = os.fsdecode(line).rstrip("\n").split(maxsplit=5)
                identity = _identify(names[0]) if names and permissions.endswith("s") else None
                return None if identity is None else _Mapping(names[0], identity, start - int(offset, 16))
    return None


def _identify(path: str) -> tuple[Any, ...] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return _machine(), status.st_dev, status.st_ino


@functools.cache
def _machine() -> str:
    with log.ignoring("reading the kernel's boot id", OSError), open("/proc/sys/kernel/random/boot_id") as file:
        return file.read()
    return os.uname().nodename
