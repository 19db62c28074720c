"""Waiting for calls that run on other threads, and stopping them."""

import time
from collections.abc import Callable, Collection
from concurrent.futures import Future, wait
from typing import Any

from coexist import shield

_POLL_SECONDS = 0.005


def until_done(futures: Collection[Future[Any]]) -> None:
    for nap in shield.naps():
        wait(futures, nap)
        if all(future.done() for future in futures):  # `wait` passes over one that was cancelled in a queue.
            return


def stop(
    interrupt: Callable[[], None], kill: Callable[[], None], has_ended: Callable[[], bool], grace: float, limit: float
) -> None:
    """Interrupt for `grace` seconds, then kill for `limit`. A call may be between two steps, so both are repeated."""
    try:
        _repeat(interrupt, has_ended, grace)
    finally:  # Also at a second Ctrl-C.
        _repeat(kill, has_ended, limit)


def _repeat(action: Callable[[], None], has_ended: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not has_ended() and time.monotonic() < deadline:
        action()
        time.sleep(_POLL_SECONDS)
