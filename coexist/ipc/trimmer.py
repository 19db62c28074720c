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
    """The base of objects that keep memory for reuse."""

    def trim(self) -> bool:
        """Free what has been idle since the last trim, and return whether to trim again. Runs under `arenas.lock`."""
        raise NotImplementedError


#: Has the thread call an object's `trim` soon. It is native, for finalisers. A fork replaces it.
schedule = _scheduled.put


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
        _trim_after_interval({_scheduled.get()})  # With no variable here, nothing is kept alive between rounds.


def _trim_after_interval(batch: set[Trimmable]) -> None:
    """Wait, and then trim these objects and all that were scheduled meanwhile."""
    time.sleep(_INTERVAL_SECONDS)
    batch.update(_scheduled.get() for _ in range(_scheduled.qsize()))
    for trimmable in batch:
        with arenas.lock:
            if trimmable.trim():
                schedule(trimmable)


@lifecycle.hook(Phase.FORGET_PARENT)
def _forget_parent() -> None:
    global _scheduled, schedule, _thread
    _scheduled = queue.SimpleQueue()
    schedule = _scheduled.put
    _thread = None
