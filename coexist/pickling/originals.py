"""Keeps a function or class of the caller's alive for as long as a worker has a copy of it.

A worker returns such a copy by its token, perhaps long after a notebook has given the name to a new definition.

    caller: `collecting` notes each one in a call, and the client keeps them in its dict
    worker: `watch_copy` notices when a copy dies -- `report_dropped` --> `release` takes it out of that dict
"""

import contextlib
import contextvars
import gc
import weakref
from collections import deque
from collections.abc import Iterator
from typing import Any

from coexist.base import caller

#: Functions and classes, by their tokens.
Originals = dict[bytes, Any]

_collected: contextvars.ContextVar[Originals] = contextvars.ContextVar("collected_originals")
#: Whether a channel's item is being unpickled. Its writer keeps no originals, so such copies go back by value.
is_in_item = contextvars.ContextVar("is_in_item", default=False)

# The latest class under each name, and whether one that was still alive has been replaced since the last collection.
_latest: weakref.WeakValueDictionary[tuple[str, str], type] = weakref.WeakValueDictionary()
_has_replaced_class = False
# In a worker: the copies that are alive, and the tokens of those that have died.
_copies: weakref.WeakValueDictionary[bytes, Any] = weakref.WeakValueDictionary()
_dropped: deque[bytes] = deque()


@contextlib.contextmanager
def collecting(found: Originals) -> Iterator[Originals]:
    """Have what is pickled in this block added to `found`, and what a worker reports in it removed."""
    previous = _collected.set(found)
    try:
        yield found
    finally:
        _collected.reset(previous)


def collected() -> Originals:
    """Return the dict of the enclosing `collecting`, or one that nobody keeps."""
    return _collected.get({})


def note_definition(value: Any) -> None:
    """Record a top-level function or class that is sent, or has been received, for the first time."""
    global _has_replaced_class
    if isinstance(value, type):
        name = (value.__module__, value.__qualname__)
        _has_replaced_class |= name in _latest
        _latest[name] = value


def free_replaced_classes() -> None:
    """Collect garbage if a class has been replaced. A class refers to itself, so nothing else frees its attributes."""
    global _has_replaced_class
    if _has_replaced_class:
        _has_replaced_class = False
        gc.collect()


def watch_copy(token: bytes, copy: Any) -> None:
    """In a worker, begin to watch the copy of a top-level function or class, which has just been made."""
    if caller.is_reachable():
        note_definition(copy)
        _copies[token] = copy
        weakref.finalize(copy, _dropped.append, token).atexit = False


def report_dropped() -> None:
    """At the end of a call, let the caller drop the originals whose copies have died."""
    free_replaced_classes()
    tokens = [_dropped.popleft() for _ in range(len(_dropped))]
    if gone := [token for token in tokens if token not in _copies]:
        caller.tell(release, gone)


def release(tokens: list[bytes]) -> None:
    """In the caller, stop keeping these for the worker that has reported them."""
    for token in tokens:
        collected().pop(token, None)
