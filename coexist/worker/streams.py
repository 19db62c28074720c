"""Keeps the generators that calls have returned, and the functions that a caller sends to take their items.

    a call returns a generator -> `keep` -> `Opened` -> the caller's `Stream`, which calls `advance` for each item

Each item is a call of its own. So nothing is made ahead, and other calls run between any two items.
"""

import dataclasses
import functools
import os
from collections.abc import Callable, Generator
from types import GeneratorType
from typing import Any, NamedTuple

from coexist.base import isolation, log
from coexist.errors import WorkerDied
from coexist.worker.own_settings import OwnSettings


class End:
    """Takes the place of an item once there are no more."""


@dataclasses.dataclass
class Opened:
    """Takes the place of a generator that the worker has kept."""

    key: int
    name: str
    #: In the caller, what keeps the objects that the generator was given by reference.
    scope: object = None
    #: In the caller, whether its call is known to have had only numbers, text and arrays.
    has_plain_arguments: bool = False


class Watched(NamedTuple):
    """A generator, and what runs each of its steps in order to warn of the writes that they lose."""

    generator: Generator[Any, Any, Any]
    run_step: Callable[[Callable[[], Any]], Any] | None = None


#: The types of the results that `keep` takes.
KINDS = frozenset({GeneratorType, Watched})


class _Kept:
    """A generator, with the identity of its function for warnings, and its own settings."""

    def __init__(self, watched: Watched) -> None:
        self.generator, self.run_step = watched
        self.identity = isolation.running
        self.settings = OwnSettings()

    def __del__(self) -> None:
        self.settings.run(functools.partial(delattr, self, "generator"))  # Its `finally` may undo those settings.


by_key: dict[int, _Kept] = {}


def keep(result: Any) -> Opened:
    """Keep a generator until it ends, is closed or is released."""
    key = int.from_bytes(os.urandom(7))  # No later process may have the same.
    kept = by_key[key] = _Kept(result if type(result) is Watched else Watched(result))
    return Opened(key, getattr(kept.generator, "__qualname__", "a generator"))


def advance(key: int) -> Any:
    """Return the generator's next item, or `End`. After that, or any exception, it is no longer kept."""
    if key not in by_key:
        raise WorkerDied("This stream's generator went with the process that held it. Call its function again.")
    kept = by_key.pop(key)
    isolation.running = kept.identity
    step = functools.partial(next, kept.generator, End)
    item = kept.settings.run(functools.partial(kept.run_step, step) if kept.run_step else step)
    if item is not End:
        by_key[key] = kept
    return item


def close(key: int) -> None:
    """Close the generator, if it is still kept."""
    if kept := by_key.pop(key, None):
        kept.settings.run(kept.generator.close)


def close_all() -> None:
    """Close the generators that are left, as the worker ends."""
    for key in list(by_key):
        with log.ignoring("closing a generator at exit", Exception):
            close(key)
