"""A cache of one value, for state that is checked before every call and seldom changes."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Memo(Generic[T]):
    """Keeps the result of a slow function until a key that is cheap to compare has changed."""

    def __init__(self, compute: Callable[[], T]) -> None:
        self._compute = compute
        # The key and its result, in one field so that another thread never sees a mismatched pair.
        self._cached: tuple[Any, T] | None = None

    def get(self, key: Any) -> T:
        """Return the result for this key, which is a list or a dict. It is copied, so it may be a live one."""
        cached = self._cached
        if cached is None or cached[0] != key:
            cached = (key.copy(), self._compute())
            self._cached = cached
        return cached[1]
