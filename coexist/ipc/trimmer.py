"""A thread that gives idle shared memory back to the system. It sleeps while there is none."""

import queue
import threading
import time

from coexist.base import lifecycle
from coexist.base.lifecycle import Phase
from coexist.ipc import arenas

IDLE_SECONDS = 1.0

_due: queue.SimpleQueue["Tidied"] = queue.SimpleQueue()
_thread: threading.Thread | None = None


class Tidied:
    """Something that holds memory for reuse."""

    _scheduled = False

    def tidy(self) -> bool:
        """Give back what was idle since the last visit, and say whether to come again. Runs under the lock."""
        raise NotImplementedError

    def schedule_tidy(self) -> None:
        """Safe in a finaliser."""
        if not self._scheduled:
            self._scheduled = True
            _due.put(self)


def start() -> None:
    """Call this under the lock, before any block can die: a finaliser cannot start a thread."""
    global _thread
    if _thread is None:
        _thread = threading.Thread(target=_run, name="coexist-janitor", daemon=True)
        _thread.start()


def _run() -> None:
    while True:
        _visit([_due.get()])


def _visit(holders: list[Tidied]) -> None:
    time.sleep(IDLE_SECONDS)
    while not _due.empty():
        holders.append(_due.get())
    for holder in holders:
        with arenas.lock:
            holder._scheduled = False
            if holder.tidy():
                holder.schedule_tidy()


@lifecycle.hook(Phase.FORGET_PARENT)
def _forget_parent() -> None:
    global _due, _thread
    _due, _thread = queue.SimpleQueue(), None
