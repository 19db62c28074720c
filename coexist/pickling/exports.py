"""Keeps, in the caller, the objects that its workers have references to.

An *export* is such an object with its key. It can be used while some *scope* holds it: that of a call, of a created
object, or of `setup`. It leaves them all sooner once the workers have dropped every reference that they were sent.
"""

import contextlib
import contextvars
import os
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from coexist.base import locks
from coexist.errors import Error

_KEY_BYTES = 12

_lock = locks.rlock()
_by_key: weakref.WeakValueDictionary[bytes, "Export"] = weakref.WeakValueDictionary()
_by_id: weakref.WeakValueDictionary[int, "Export"] = weakref.WeakValueDictionary()
_collector: contextvars.ContextVar["Collector | None"] = contextvars.ContextVar("export_collector", default=None)


class ExpiredReference(Error, ReferenceError):
    """A worker has used a reference after the end of what it was given to."""


class Export:
    """An object of this process that may be sent by reference. It is also the target of the object's local proxies."""

    def __init__(self, obj: Any) -> None:
        self.obj = obj
        self.key = os.urandom(_KEY_BYTES)
        self.scopes: weakref.WeakSet[Scope] = weakref.WeakSet()
        self._sent_count = 0

    def __str__(self) -> str:
        return type(self.obj).__qualname__

    def mark_sent(self, scopes: Iterable["Scope"]) -> None:
        """Count a reference that is about to be sent, and keep the object for as long as any of these scopes lasts."""
        with _lock:
            self._sent_count += 1
            for scope in list(scopes):
                scope.add(self)

    def release(self, count: int) -> None:
        """Count references that a worker has dropped."""
        with _lock:
            self._sent_count -= count
            if self._sent_count <= 0:
                for scope in list(self.scopes):
                    scope.remove(self)

    def known_class(self) -> type:
        cls: type = self.obj.__class__
        return cls

    def attribute(self, _proxy: object, name: str) -> Any:
        return getattr(self.obj, name)

    def apply(self, proxy: object, action: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = action(self.obj, *args, **kwargs)
        return proxy if result is self.obj else result

    def fetch(self, action: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return action(self.obj, *args, **kwargs)


class Scope:
    """Holds exports until it is closed or dropped."""

    def __init__(self, siblings: "weakref.WeakSet[Scope]") -> None:
        """`siblings` are the scopes of the same worker, which this joins."""
        self._exports: set[Export] = set()
        with _lock:
            siblings.add(self)

    def add(self, export: Export) -> None:
        with _lock:
            self._exports.add(export)
            export.scopes.add(self)

    def remove(self, export: Export) -> None:
        with _lock:
            self._exports.discard(export)
            export.scopes.discard(self)

    def share_with(self, other: "Scope") -> None:
        """Have the other scope hold all that this one holds now."""
        with _lock:
            for export in list(self._exports):
                other.add(export)

    def close(self) -> None:
        """Let go of every export."""
        with _lock:
            exports = list(self._exports)  # So that no object's finaliser runs under the lock.
            for export in exports:
                self.remove(export)


class Collector:
    """Gathers the exports of one call while that is packed."""

    def __init__(self, siblings: "weakref.WeakSet[Scope]") -> None:
        #: None unless the call has any.
        self.scope: Scope | None = None
        #: Those of the created objects in the call, each of which may keep a reference.
        self.keepers: list[Scope] = []
        self._siblings = siblings

    def add(self, export: Export) -> None:
        self.scope = self.scope or Scope(self._siblings)
        export.mark_sent([self.scope])


@contextlib.contextmanager
def collecting(siblings: "weakref.WeakSet[Scope]") -> Iterator[Collector]:
    """Let what is packed in this block send references to the worker that has these scopes."""
    collector = Collector(siblings)
    token = _collector.set(collector)
    try:
        yield collector
    finally:
        _collector.reset(token)
    if collector.scope:
        for keeper in collector.keepers:
            collector.scope.share_with(keeper)


def current_collector() -> Collector | None:
    """Return the collector of the call that this thread is packing, if it is packing one."""
    return _collector.get()


def close_all(scopes: "weakref.WeakSet[Scope]") -> None:
    """Close the scopes of a worker that has ended."""
    with _lock:
        remaining = list(scopes)
    for scope in remaining:
        scope.close()


def export_of(obj: Any) -> Export:
    """Return the object's export: the same one each time, for as long as anyone has it."""
    with _lock:
        export = _by_id.get(id(obj))
        if export is None:
            export = _by_id[id(obj)] = Export(obj)
            _by_key[export.key] = export
        return export


def is_exported(obj: Any) -> bool:
    """Return whether a worker may have a reference to this object."""
    return id(obj) in _by_id


def find(key: bytes) -> Export:
    """Return the export that a worker's reference names, or raise if no scope holds it any more."""
    export = _by_key.get(key)
    if export is None or not export.scopes:
        raise ExpiredReference(
            "This reference to an object of the caller has expired, since the call or the created object that got it "
            "has ended. Pass it with `by_reference` to each call that uses it, to `Worker.create`, or to `setup=`."
        )
    return export


def release(dropped: Iterable[tuple[bytes, int]]) -> None:
    """Count the references that a worker has dropped, given as keys with their counts."""
    for key, count in dropped:
        if export := _by_key.get(key):
            export.release(count)
