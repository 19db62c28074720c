"""Runs the functions of a launch in partition mode: all at once in one worker, on a thread each."""

import math
import queue
import threading
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any

from coexist.base import cuda, signals, waits
from coexist.channels.transfers import CallHandles
from coexist.protocol.messages import ThreadSpec


def run_together(
    functions: Sequence[Callable[[], Any]], specs: Sequence[ThreadSpec], call_handles: Sequence[CallHandles]
) -> tuple[Any, ...]:
    """Run each function on a thread of its own, and return their results in order.

    Raise the first failure or, in a pipeline, that of the stage furthest downstream. Other threads may then still be
    running, so the process must be ended.
    """
    if len(functions) > 1:
        cuda.mark_process_shared()
    outcomes: queue.SimpleQueue[tuple[int, Any]] = queue.SimpleQueue()
    failures: dict[int, BaseException] = {}  # In the order in which they happened.

    def run(index: int) -> None:
        result = None
        try:
            result = call_handles[index].run(functions[index])
        except BaseException as error:
            failures[index] = error  # Before its channels close, which gives other functions secondary errors.
        call_handles[index].release(failures.get(index))
        outcomes.put((index, result))

    start = time.monotonic()
    clock = waits.Clock()
    for index, spec in enumerate(specs):
        threading.Thread(target=run, args=(index,), name=spec.label, daemon=True).start()

    results: dict[int, Any] = {}
    while running := [spec for index, spec in enumerate(specs) if index not in results]:
        first_due = min(running, key=_timeout_of)
        seconds_left = _timeout_of(first_due) - clock.since(start)
        try:
            index, result = outcomes.get(timeout=max(0, min(seconds_left, signals.SLICE_SECONDS)))
        except queue.Empty:
            if seconds_left > 0:
                continue
            raise waits.timed_out(first_due.label, _timeout_of(first_due)) from None
        results[index] = result
        failed = _failure_to_raise(list(failures), ended=results, specs=specs)
        if failed is not None:
            raise failures[failed]
    return tuple(results[index] for index in range(len(specs)))


def _timeout_of(spec: ThreadSpec) -> float:
    return spec.timeout or math.inf


def _failure_to_raise(failed: list[int], ended: Collection[int], specs: Sequence[ThreadSpec]) -> int | None:
    """Return the index of the function whose failure should be raised now, or None to go on waiting."""
    if not failed:
        return None
    if not specs[failed[0]].defers_failure:
        return failed[0]
    furthest = max(failed)
    if all(index in ended for index in range(furthest, len(specs))):
        return furthest
    return None
