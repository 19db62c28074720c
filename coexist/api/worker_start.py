"""Starts a `Worker` that is made in a coroutine, where a wait for memory or for Ray would block the event loop."""

import functools
from collections.abc import Callable

from coexist.api.futures import CallQueue
from coexist.base import log
from coexist.broker.queueing import NEVER_QUEUE, WouldQueue
from coexist.config.options import LOCAL
from coexist.engine.base import Stop, never_stop


def without_blocking(queue: CallQueue, worker: Callable[[], object]) -> None:
    """Reserve now if that needs no wait, and otherwise on the queue's thread. `worker` is a weak reference."""
    if queue.client.spec.engine == LOCAL:
        try:
            return queue.client.start(never_stop, NEVER_QUEUE)
        except WouldQueue:
            pass
    queue.put(functools.partial(_start, queue, worker))


def _start(queue: CallQueue, worker: Callable[[], object]) -> None:
    def stop() -> Stop:
        return Stop.KILL if queue.is_closed or worker() is None else Stop.NO

    with queue.turn:
        with log.ignoring("starting a worker, which its first call will try again", Exception):
            if not stop():
                queue.client.start(stop)
        if worker() is None:  # Its finaliser may have run before there was anything to close.
            queue.client.close()
