"""Partition mode: several functions at once in one worker, a thread each."""

import math
import queue
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from coexist.base import cuda, waits
from coexist.channels.transfers import CallHandles
from coexist.protocol.messages import ThreadSpec


def run_together(
    calls: Sequence[Callable[[], Any]], thread_specs: Sequence[ThreadSpec], call_handles: Sequence[CallHandles]
) -> Any:
    """Raises the first failure or, in a chain, the one furthest on. Threads may run on, so then end the process."""
    cuda.is_process_shared |= len(calls) > 1
    outcomes: queue.SimpleQueue[tuple[int, Any]] = queue.SimpleQueue()
    failures: dict[int, BaseException] = {}

    def run(index: int) -> None:
        result = None
        try:
            result = call_handles[index].run(calls[index])
        except BaseException as error:
            failures[index] = error  # Before its channels close, and other functions fail of that.
        call_handles[index].release(failures.get(index))
        outcomes.put((index, result))

    start = time.monotonic()
    for index, lane in enumerate(thread_specs):
        threading.Thread(target=run, args=(index,), name=lane.label, daemon=True).start()
    results: dict[int, Any] = {}
    while running := [lane for index, lane in enumerate(thread_specs) if index not in results]:
        first = min(running, key=lambda lane: lane.timeout or math.inf)
        left = start + (first.timeout or math.inf) - time.monotonic()
        try:
            index, results[index] = outcomes.get(timeout=max(0, min(left, threading.TIMEOUT_MAX)))
        except queue.Empty:
            raise waits.timed_out(first.label, first.timeout or 0) from None
        if failed := list(failures):
            if not thread_specs[failed[0]].defers_failure:
                raise failures[failed[0]]
            if results.keys() >= set(range(max(failed), len(thread_specs))):
                raise failures[max(failed)]
    return tuple(results[index] for index in range(len(thread_specs)))
