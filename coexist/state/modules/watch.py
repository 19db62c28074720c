"""Tells quickly whether anything that was read for a call has changed since."""

import operator
from collections.abc import Callable, Sized
from operator import call, is_
from typing import Any


class Watch:
    """A list of reads with their results. They are repeated before every warm call, mostly in C."""

    def __init__(self) -> None:
        self._readers: list[Callable[[Any, Any], Any]] = []
        self._holders: list[Any] = []
        self._keys: list[Any] = []
        self._values: list[Any] = []
        self._containers: list[Sized] = []
        self._sizes: list[int] = []
        self._checks: list[Callable[[], object]] = []
        self._results: list[object] = []

    def item(self, holder: Any, key: Any) -> Any:
        """Return an item, and watch its identity."""
        return self._read(operator.getitem, holder, key)

    def attribute(self, holder: Any, name: str) -> Any:
        """Return an attribute, and watch its identity."""
        return self._read(getattr, holder, name)

    def size(self, container: Sized) -> None:
        """Watch a container's length."""
        self._containers.append(container)
        self._sizes.append(len(container))

    def result(self, check: Callable[[], object], result: object) -> None:
        """Watch that a function goes on giving an equal result."""
        self._checks.append(check)
        self._results.append(result)

    def is_current(self) -> bool:
        """Return whether every read still gives what it gave."""
        try:
            return (
                [*map(call, self._checks)] == self._results
                and (not self._sizes or [*map(len, self._containers)] == self._sizes)
                and (not self._keys or all(map(is_, map(call, self._readers, self._holders, self._keys), self._values)))
            )
        except Exception:  # Something has been deleted.
            return False

    def _read(self, reader: Callable[[Any, Any], Any], holder: Any, key: Any) -> Any:
        value = reader(holder, key)
        self._readers.append(reader)
        self._holders.append(holder)
        self._keys.append(key)
        self._values.append(value)
        return value
