"""Waiting for calls that run on other threads, and stopping them."""

import contextlib
import queue
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future
from typing import Any

from coexist.base import signals

_POLL_SECONDS = 0.005


def until_done(futures: Collection[Future[Any]]) -> None:
    until(lambda: all(future.done() for future in futures), futures)


def until(condition: Callable[[], object], futures: Collection[Future[Any]], timeout: float | None = None) -> None:
    """It is asked whenever a future ends. Not `concurrent.futures.wait`, where Ctrl-C can leave their locks held."""
    bell: queue.SimpleQueue[None] = queue.SimpleQueue()
    with signals.defer_sigint():
        for future in futures:
            future.add_done_callback(lambda _: bell.put(None))
        for nap in signals.wait_slices(timeout):
            if condition():
                return
            with contextlib.suppress(queue.Empty):
                signals.allow_sigint(lambda seconds: bell.get(timeout=seconds), nap)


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
