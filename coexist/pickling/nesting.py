"""Limits how deeply a pickled value may be nested.

Python 3.11's pickler overflows the C stack once a script has raised the recursion limit far enough, so there the limit
is lowered while a pickler runs.
"""

import contextlib
import sys
from collections.abc import Iterator

from coexist.base import locks

# These releases have a low limit on recursion in C, which no setting raises.
MAX_LEVELS = 450 if (3, 12) <= sys.version_info[:3] < (3, 12, 3) else 1000
TOO_DEEP = (
    f"It is nested too deeply: 200 levels always pass, and up to {MAX_LEVELS:,} with a higher "
    "`sys.setrecursionlimit`. Flatten it."
)

# Each level of containers takes two or three levels of recursion.
_SAFE_LIMIT = 5000

_NO_CHANGE = contextlib.nullcontext()

_lock = locks.lock()
# The script's own limit, once for each pickler that is running with the lower one.
_saved_limits: list[int] = []


def recursion_limit() -> int:
    """Return the recursion limit that the script has set, even while it is lowered."""
    return next(iter(_saved_limits), None) or sys.getrecursionlimit()


def safe_recursion_limit() -> contextlib.AbstractContextManager[None]:
    """Return a context manager in which a pickler raises `RecursionError` before it overflows the stack."""
    at_risk = sys.version_info < (3, 12) and recursion_limit() > _SAFE_LIMIT
    return _lowered_limit() if at_risk else _NO_CHANGE


@contextlib.contextmanager
def _lowered_limit() -> Iterator[None]:
    with _lock:
        _saved_limits.append(recursion_limit())
    try:
        with contextlib.suppress(RecursionError):  # This thread is deeper than that already.
            sys.setrecursionlimit(_SAFE_LIMIT)
        yield
    finally:
        with _lock:
            if len(_saved_limits) == 1:
                sys.setrecursionlimit(_saved_limits[0])
            _saved_limits.pop()
