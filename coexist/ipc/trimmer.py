"""The thread that returns idle shared memory to the system. It sleeps while there is none."""

import queue
import threading
import time

from coexist.base import lifecycle
from coexist.base.lifecycle import Phase
from coexist.ipc import arenas

_INTERVAL_SECONDS = 1.0

_scheduled: queue.SimpleQueue["Trimmable"] = queue.SimpleQueue()
_thread: threading.Thread | None = None


class Trimmable:
    """The base of objects that keep memory for reuse. A subclass implements `trim`, and calls `schedule_trim`."""

    _is_scheduled = False

    def trim(self) -> bool:
        """Free what has been idle since the last trim, and return whether to trim again. Runs under `arenas.lock`."""
        raise NotImplementedError

    def schedule_trim(self) -> None:
        """Have the trimmer call `trim` soon. This is safe in a finaliser."""
        if not self._is_scheduled:
            self._is_scheduled = True
            _scheduled.put(self)

    def mark_unscheduled(self) -> None:
        """Record that this object is no longer in the trimmer's queue."""
        self._is_scheduled = False


def start() -> None:
    """Start the thread, unless it is running.

    Call this under `arenas.lock` before any block can be released, since a finaliser cannot start a thread.
    """
    global _thread
    if _thread is None:
        _thread = threading.Thread(target=_run, name="coexist-trimmer", daemon=True)
        _thread.start()


def _run() -> None:
    while True:
        _trim_after_interval([_scheduled.get()])  # With no variable here, nothing is kept alive between rounds.


def _trim_after_interval(batch: list[Trimmable]) -> None:
    """Wait, and then trim these objects and all that were scheduled meanwhile."""
    time.sleep(_INTERVAL_SECONDS)
    while not _scheduled.empty():
        batch.append(_scheduled.get())
    for trimmable in batch:
        with arenas.lock:
            trimmable.mark_unscheduled()
            if trimmable.trim():
                trimmable.schedule_trim()


@lifecycle.hook(Phase.FORGET_PARENT)
def _forget_parent() -> None:
    global _scheduled, _thread
    _scheduled = queue.SimpleQueue()
    _thread = None
