"""Tokens by which a function or class that is sent by value is the same object each time, in both directions.

The process that defined it has the *original*, and gives it a random token. Each receiver registers its *copy* under
the same token.
"""

import os
import weakref
from collections.abc import Callable
from typing import Any

from coexist.base import locks
from coexist.pickling import originals

#: In a worker, the classes that the current call has brought up to date.
updated_by_this_call: weakref.WeakSet[type] = weakref.WeakSet()

_TOKEN_BYTES = 12

_lock = locks.lock()
_tokens: weakref.WeakKeyDictionary[Any, bytes] = weakref.WeakKeyDictionary()
_objects: weakref.WeakValueDictionary[bytes, Any] = weakref.WeakValueDictionary()
_originals: weakref.WeakSet[Any] = weakref.WeakSet()
_copies_from_channels: weakref.WeakSet[Any] = weakref.WeakSet()
# Objects that take no weak reference by their tokens, and their tokens by their `id`.
_permanent_objects: dict[bytes, Any] = {}
_permanent_tokens: dict[int, bytes] = {}


def token_of(value: Any) -> bytes:
    """Return the value's token. A value that has none yet becomes an original."""
    with _lock:
        if value not in _tokens:
            token = _tokens[value] = os.urandom(_TOKEN_BYTES)
            _objects[token] = value
            _originals.add(value)
            if is_top_level(value):
                originals.note_definition(value)
        if value in _originals and is_top_level(value):
            originals.collected()[_tokens[value]] = value
        return _tokens[value]


def register_copy(token: bytes, value: Any) -> None:
    """Record that the value is this process's copy of the object with that token."""
    with _lock:
        _tokens[value] = token
        _objects[token] = value
    if originals.is_in_item.get():
        _copies_from_channels.add(value)
    if is_top_level(value):
        originals.watch_copy(token, value)


def find(token: bytes) -> Any:
    """Return this process's object with that token, or None."""
    return _objects.get(token)


def find_or_make(token: bytes, make: Callable[[], Any]) -> Any:
    """Return this process's object with that token. If there is none, make a copy and register it."""
    value = find(token)
    if value is None:
        value = make()
        register_copy(token, value)
    return value


def is_original(value: Any) -> bool:
    """Return whether this is the original, which no copy that comes back may change."""
    return value in _originals


def is_copy(value: Any) -> bool:
    """Return whether this was received from another process."""
    return value in _tokens and value not in _originals


def came_in_call(value: Any) -> bool:
    """Return whether this is a copy that a call has brought, and not a channel."""
    return is_copy(value) and value not in _copies_from_channels


def is_top_level(value: Any) -> bool:
    """Return whether this has a name, and was not defined inside a function."""
    return "<" not in getattr(value, "__qualname__", "<")


def permanent_token_of(value: object) -> bytes:
    """Return the token of a bare `object()` or a type alias. These take no weak reference, so they never die."""
    with _lock:
        token = _permanent_tokens.setdefault(id(value), os.urandom(_TOKEN_BYTES))
        _permanent_objects[token] = value
        return token


def permanent(token: bytes, make: Callable[[], Any] = object) -> Any:
    """Return the object with this permanent token, making it the first time."""
    candidate = _permanent_objects[token] if token in _permanent_objects else make()
    with _lock:
        value = _permanent_objects.setdefault(token, candidate)  # Another thread may have been first.
        _permanent_tokens[id(value)] = token
        return value
