"""Notices, in a worker, a write to the copy of an array that it has read through a reference."""

import sys
import zlib
from typing import Any, NamedTuple

import numpy as np

from coexist import registry
from coexist.base import isolation, log


class _Copy(NamedTuple):
    array: Any
    checksum: int | None
    #: The class of the object that it was read from.
    source: str


#: By the `id` of the array or tensor. Any thread may add or remove one.
watched: dict[int, _Copy] = {}


def watch(array: Any, source: str) -> Any:
    """Begin to watch an array or tensor that has just arrived, and return it."""
    watched[id(array)] = _Copy(array, checksum(array), source)
    return array


def forget(value: Any) -> None:
    """Stop watching the value, since it is being assigned in the caller, as by `ref.weights += 1`."""
    watched.pop(id(value), None)


def check_unused() -> None:
    """Check and drop the copies that nothing else refers to."""
    for key, copy in watched.copy().items():
        if _count(copy) <= _UNUSED:
            _check(key)


def check_all() -> None:
    """Check and drop every copy, at the end of a call."""
    for key in list(watched):
        _check(key)


def _check(key: int) -> None:
    copy = watched.pop(key, None)
    if copy is not None and checksum(copy.array) != copy.checksum:
        isolation.warn(
            f"wrote to an array of {copy.source}",
            f"The function changed an array that it had read from the caller's {copy.source}, but that was a copy, so "
            "the caller's is as it was. Assign it back, as in `ref.weights = weights`, or pass the array itself with "
            "`coexist.by_reference`.",
        )


def checksum(array: Any) -> int | None:
    """Return a checksum of the values of an array or a tensor, or None if they cannot be read."""
    with log.ignoring("reading the values of an array", Exception):
        owner = registry.owner_of(type(array))
        values = np.asarray(array if owner is None else owner.to_numpy(array))
        return zlib.crc32(values.ravel("K").view(np.uint8).data)
    return None


def _count(copy: _Copy) -> int:
    return sys.getrefcount(copy.array)


_UNUSED = _count(_Copy(object(), None, ""))
