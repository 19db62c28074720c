"""Clean-up from a finaliser, which may run inside any lock and so must not take one."""

import _thread
import contextlib
from collections.abc import Callable


def run_from_finaliser(action: Callable[[], object], patience: float = 0) -> None:
    """On a new thread, waiting that many seconds at most. `threading.Thread` would take locks of its own."""
    done = _thread.allocate_lock()
    done.acquire()

    def run() -> None:
        try:
            action()
        finally:
            done.release()

    with contextlib.suppress(RuntimeError):  # The interpreter is exiting.
        _thread.start_new_thread(run, ())
        done.acquire(timeout=patience)
