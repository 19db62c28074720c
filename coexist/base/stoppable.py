"""Runs code that may block, in such a way that whoever waits for it can still give it up."""

import contextlib
import queue
import signal
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from coexist.base import waits

T = TypeVar("T")

_CHECK_SECONDS = 0.05
# Ends a blocking call on the main thread. SIGINT would also reach an event loop's handler, and SIGALRM is the user's.
_STOP_SIGNAL = getattr(signal, "SIGRTMIN", 0) + 8

# For each function that the main thread is running: whether it must stop.
_stop_flags: list[threading.Event] = []


class Stopped(BaseException):
    """The function was given up before it had ended."""


def run_on_main_thread(function: Callable[[], T], is_stopped: Callable[[], bool]) -> T:
    """Call the function, and raise `Stopped` in it once `is_stopped`, which another thread calls, says so."""
    must_stop = threading.Event()
    has_ended = waits.Latch()
    main_thread = threading.get_ident()

    def watch() -> None:
        while not has_ended.wait(_CHECK_SECONDS):
            if is_stopped():
                must_stop.set()
                signal.pthread_kill(main_thread, _STOP_SIGNAL)
                return

    signal.signal(_STOP_SIGNAL, _on_stop_signal)  # It stays, since a late signal would otherwise end the process.
    watcher = threading.Thread(target=watch, name="coexist-timeout", daemon=True)
    try:
        _stop_flags.append(must_stop)
        watcher.start()
        return function()
    finally:
        try:
            _stop_flags.remove(must_stop)
        finally:
            has_ended.set()
            watcher.join()


def _on_stop_signal(*_: object) -> None:
    for flag in _stop_flags:
        if flag.is_set():
            flag.clear()
            raise Stopped


class HelperThread:
    """Runs functions on one thread, since locks and database connections belong to a thread. It ends when dropped."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._jobs: queue.SimpleQueue[Any] | None = None
        self._end: Callable[[], object] = lambda: None

    def run(self, function: Callable[[], T], is_stopped: Callable[[], bool]) -> T:
        """Return the function's result, or raise `Stopped` and leave it running, once `is_stopped` says so."""
        if self._jobs is None:
            self._jobs = queue.SimpleQueue()
            self._end = weakref.finalize(self, self._jobs.put, None)
            threading.Thread(target=_run_jobs, args=(self._jobs,), name=self._name, daemon=True).start()
        future: Future[T] = Future()
        self._jobs.put((future, function))
        while not future.done():
            with contextlib.suppress(TimeoutError):
                future.exception(_CHECK_SECONDS)
            if not future.done() and is_stopped():
                self.close()
                raise Stopped
        return future.result()

    def close(self) -> None:
        """Have the thread end once it is idle. A later function gets a new one."""
        self._jobs = None
        self._end()


def _run_jobs(jobs: "queue.SimpleQueue[Any]") -> None:
    while job := jobs.get():
        waits.run_into(*job)
        del job  # Or its result would stay until the next.
