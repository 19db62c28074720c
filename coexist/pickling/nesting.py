"""Python 3.11's pickler overflows the C stack once a script has raised the recursion limit far enough."""

import contextlib
import sys
from collections.abc import Iterator

from coexist.base import locks

#: A level of containers takes two or three of these.
_SAFE_LIMIT = 5000

_lock = locks.lock()
_lowered_from: list[int] = []  # One entry for each pickler at work.


def recursion_limit() -> int:
    """As the script has set it."""
    return next(iter(_lowered_from), None) or sys.getrecursionlimit()


def within_the_stack() -> contextlib.AbstractContextManager[None]:
    at_risk = sys.version_info < (3, 12) and recursion_limit() > _SAFE_LIMIT
    return _lowered() if at_risk else contextlib.nullcontext()


@contextlib.contextmanager
def _lowered() -> Iterator[None]:
    with _lock:
        _lowered_from.append(recursion_limit())
    try:
        with contextlib.suppress(RecursionError):  # This thread is deeper than that already.
            sys.setrecursionlimit(_SAFE_LIMIT)
        yield
    finally:
        with _lock:
            if len(_lowered_from) == 1:
                sys.setrecursionlimit(_lowered_from[0])
            _lowered_from.pop()
