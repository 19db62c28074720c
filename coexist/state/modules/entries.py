"""Gives each of the caller's objects a key, by which a worker knows it from one call to the next."""

import itertools
import weakref
from typing import Any

from coexist.base import locks

_lock = locks.rlock()
_keys = itertools.count()
_by_id: weakref.WeakValueDictionary[int, "Entry"] = weakref.WeakValueDictionary()
_by_key: weakref.WeakValueDictionary[int, "Entry"] = weakref.WeakValueDictionary()


class Entry:
    """Keeps an object alive, so that no other can take its `id` and be mistaken for it."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self.key = next(_keys)
        #: The entries of its parts when each was last described. They last while calls reach only its other parts.
        self.parts: dict[Any, Entry | None] = {}


def of(value: Any) -> Entry:
    """Return the value's entry, which lasts as long as something refers to it."""
    with _lock:
        entry = _by_id.get(id(value))
        if entry is None:
            entry = Entry(value)
            _by_id[id(value)] = _by_key[entry.key] = entry
        return entry


def fetch(keys: list[int]) -> list[Any]:
    """Return the objects with these keys. A worker runs this in its caller."""
    return [_by_key[key].value for key in keys]
