"""Runs code that may block, in such a way that whoever waits for it can still give it up."""

import contextlib
import math
import queue
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from coexist.base import lifecycle, locks, signals, waits
from coexist.base.finalisers import Finaliser
from coexist.base.lifecycle import Phase

T = TypeVar("T")

_CHECK_SECONDS = 0.05

_lock = locks.rlock()  # Also held while a function is checked, so that none is checked after its end.
_watched: list["_Watched"] = []
_is_watching = False


class Stopped(BaseException):
    """The function was given up before it had ended."""


class _Watched:
    """A function that the main thread is running."""

    def __init__(self, is_stopped: Callable[[], bool], first_check: float) -> None:
        self._is_stopped = is_stopped
        self._next_check = first_check
        self._must_stop = False
        self._has_ended = False

    def check(self) -> None:
        """Signal the main thread, once, if the function must stop."""
        if time.monotonic() >= self._next_check and not self._has_ended and self._is_stopped():
            self._next_check = math.inf
            self._must_stop = True
            signal.pthread_kill(threading.main_thread().ident or 0, signals.STOP_CALLBACK)

    def stop_if_due(self) -> None:
        if self._must_stop and not self._has_ended:
            self._must_stop = False
            raise Stopped

    def run(self, function: Callable[[], T]) -> T:
        try:
            with _lock:
                _watched.append(self)
                _start_watching()
            return function()
        finally:
            self._has_ended = True  # First, since the signal can land in any function call.
            with _lock, contextlib.suppress(ValueError):
                _watched.remove(self)


def run_on_main_thread(function: Callable[[], T], is_stopped: Callable[[], bool], grace: float) -> T:
    """Call the function. After `grace` seconds, raise `Stopped` in it once `is_stopped` says so on another thread."""
    return _Watched(is_stopped, time.monotonic() + grace).run(function)


def _start_watching() -> None:
    global _is_watching
    if not _is_watching:
        # It stays, since a late signal would otherwise end the process.
        signal.signal(signals.STOP_CALLBACK, _on_stop_signal)
        with contextlib.suppress(RuntimeError):  # The interpreter is exiting.
            threading.Thread(target=_watch, name="coexist-watcher", daemon=True).start()
            _is_watching = True


def _watch() -> None:
    """Check the functions until there are none. Many short ones in a row thus share one thread."""
    global _is_watching
    while True:
        time.sleep(_CHECK_SECONDS)
        with _lock:
            if not _watched:
                _is_watching = False
                return
            for watched in _watched:
                watched.check()


def _on_stop_signal(*_: object) -> None:
    for watched in _watched:
        watched.stop_if_due()


class HelperThread:
    """Runs functions on one thread, since locks and database connections belong to a thread. It ends when dropped."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._jobs: queue.SimpleQueue[Any] | None = None
        self._end: Callable[[], object] = lambda: None

    def submit(self, function: Callable[[], T]) -> Future[T]:
        """Queue the function, and return the future of its outcome."""
        if self._jobs is None:
            jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
            threading.Thread(target=_run_jobs, args=(jobs,), name=self._name, daemon=True).start()
            self._jobs = jobs
            self._end = Finaliser(self, jobs.put, None)
        future: Future[T] = Future()
        self._jobs.put((future, function))
        return future

    def run(self, function: Callable[[], T], is_stopped: Callable[[], bool]) -> T:
        """Return the function's result, or raise `Stopped` and leave it running, once `is_stopped` says so."""
        future = self.submit(function)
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


@lifecycle.hook(Phase.FORGET_PARENT)
def _forget_parents_watcher() -> None:
    global _is_watching
    _is_watching = False
    _watched.clear()
