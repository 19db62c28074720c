"""Partition mode: several functions at once in one worker, a thread each."""

import math
import queue
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from coexist.process.messages import Lane


def run_together(calls: Sequence[Callable[[], Any]], lanes: Sequence[Lane]) -> tuple[Any, ...]:
    """Raises the first failure at once. The other threads run on, so the process must then be ended."""
    outcomes: queue.SimpleQueue[tuple[int, Any, BaseException | None]] = queue.SimpleQueue()

    def run(index: int) -> None:
        try:
            outcomes.put((index, calls[index](), None))
        except BaseException as error:
            outcomes.put((index, None, error))

    start = time.monotonic()
    for index, lane in enumerate(lanes):
        threading.Thread(target=run, args=(index,), name=lane.what, daemon=True).start()
    results: dict[int, Any] = {}
    while running := [lane for index, lane in enumerate(lanes) if index not in results]:
        first = min(running, key=lambda lane: lane.timeout or math.inf)
        left = start + (first.timeout or math.inf) - time.monotonic()
        try:
            index, results[index], error = outcomes.get(timeout=max(0, min(left, threading.TIMEOUT_MAX)))
        except queue.Empty:
            raise timed_out(first.what, first.timeout or 0) from None
        if error is not None:
            raise error
    return tuple(results[index] for index in range(len(lanes)))


def timed_out(what: str, timeout: float) -> TimeoutError:
    return TimeoutError(f"{what} took more than timeout={timeout:g} seconds, and was stopped.")
