"""Tokens by which a function or class that travels by value is the same one each time, in both directions."""

import os
import weakref
from collections.abc import Callable
from typing import Any

from coexist.base import locks

#: In a worker, the classes that the present call has brought up to date.
of_this_call: weakref.WeakSet[type] = weakref.WeakSet()

_lock = locks.lock()
_tokens: weakref.WeakKeyDictionary[Any, bytes] = weakref.WeakKeyDictionary()
_objects: weakref.WeakValueDictionary[bytes, Any] = weakref.WeakValueDictionary()
_made_here: weakref.WeakSet[Any] = weakref.WeakSet()
# A worker may return these by token long after a notebook has redefined their names.
_kept: list[Any] = []
_permanent: dict[bytes, Any] = {}
_permanent_tokens: dict[int, bytes] = {}


def token_of(value: Any) -> bytes:
    with _lock:
        if value not in _tokens:
            token = _tokens[value] = os.urandom(12)
            _objects[token] = value
            _made_here.add(value)
            if is_top_level(value):
                _kept.append(value)
        return _tokens[value]


def adopt(token: bytes, value: Any) -> None:
    with _lock:
        _tokens[value] = token
        _objects[token] = value


def find(token: bytes) -> Any:
    return _objects.get(token)


def is_made_here(value: Any) -> bool:
    """Whether this is the original, which no copy that comes back may change."""
    return value in _made_here


def is_received(value: Any) -> bool:
    return value in _tokens and value not in _made_here


def is_top_level(value: Any) -> bool:
    return "<" not in getattr(value, "__qualname__", "<")


def token_of_kept(value: object) -> bytes:
    """For what takes no weak reference, and so is kept for good: a bare `object()`, or a type alias."""
    with _lock:
        token = _permanent_tokens.setdefault(id(value), os.urandom(12))
        _permanent[token] = value
        return token


def kept(token: bytes, make: Callable[[], Any] = object) -> Any:
    """The object of that token, which is made the first time."""
    made = _permanent[token] if token in _permanent else make()
    with _lock:
        found = _permanent.setdefault(token, made)
        _permanent_tokens[id(found)] = token
        return found
