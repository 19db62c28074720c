"""Runs work on other threads, waits for it in ways that survive Ctrl-C, and stops it."""

import _thread
import contextlib
import functools
import operator
import queue
import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future
from typing import Any, TypeVar

from coexist.base import locks, signals

_POLL_SECONDS = 0.005
# A thread that waits in slices is not away for this long, unless its process is suspended.
_LONGEST_GAP_SECONDS = 0.5

T = TypeVar("T")

#: Returns the seconds until it should be called again, or raises `TimeoutError`.
Countdown = Callable[[], float]


class Latch:
    """A flag that is set once. Unlike `threading.Event`, it has no lock that Ctrl-C or a finaliser can deadlock on."""

    __slots__ = ("_gate", "is_set")

    def __init__(self) -> None:
        self.is_set = False
        self._gate = _thread.allocate_lock()
        self._gate.acquire()

    def set(self) -> None:
        """Wake all who wait. Call this only once."""
        self.is_set = True
        self._gate.release()

    def wait(self, timeout: float | None = None) -> bool:
        """Wait until the flag is set, and return whether it is."""
        for seconds in signals.wait_slices(timeout):
            if self.is_set:
                break
            signals.allow(self._pass_gate, seconds)
        return self.is_set

    def _pass_gate(self, seconds: float) -> None:
        if self._gate.acquire(True, seconds):
            self._gate.release()


class Condition:
    """A `threading.Condition` that a signal handler's exception cannot leave locked, or unlocked inside its block.

    It replaces the standard one in futures and in a pool's results, which the user's main thread waits on.
    """

    # The lock's own methods, with no Python frame in between.
    __enter__ = property(operator.attrgetter("_lock.__enter__"))
    __exit__ = property(operator.attrgetter("_lock.__exit__"))
    acquire = property(operator.attrgetter("_lock.acquire"))
    release = property(operator.attrgetter("_lock.release"))

    def __init__(self) -> None:
        self._lock = locks.unregistered_rlock()
        self._waiters: list[Latch] = []

    @signals.deferred
    def wait(self, timeout: float | None = None) -> bool:
        """Release the lock, which must be held once, until notified. Return False if the time ran out."""
        self._waiters.append(waiter := Latch())
        self._lock.release()
        try:
            waiter.wait(timeout)
        finally:
            self._lock.acquire()
            if not waiter.is_set:
                self._waiters.remove(waiter)
        return waiter.is_set

    def notify(self) -> None:
        """Wake the thread that has waited longest, if any."""
        if self._waiters:
            self._waiters.pop(0).set()

    def notify_all(self) -> None:
        """Wake all who wait."""
        while self._waiters:
            self.notify()


class LongLock:
    """A reentrant lock that may be held for the length of a call. Signal handlers run while a thread waits for it."""

    def __init__(self) -> None:
        self._lock = locks.rlock()

    def __enter__(self) -> None:
        if not self._lock.acquire(False):
            acquire(self._lock)

    def __exit__(self, _kind: object, _error: object, _traceback: object) -> None:
        self._lock.release()


class Clock:
    """Measures time for a timeout. Read it in every slice of a wait, since it leaves out long gaps between readings.

    Those are when this process was suspended, and so were the workers that it has on a GPU.
    """

    def __init__(self) -> None:
        self._last_reading = time.monotonic()
        self._gaps: list[tuple[float, float]] = []

    def since(self, start: float) -> float:
        """Return the seconds that have passed since this moment of `time.monotonic`."""
        now = time.monotonic()
        if now - self._last_reading > _LONGEST_GAP_SECONDS:
            self._gaps.append((self._last_reading + signals.SLICE_SECONDS, now))
        self._last_reading = now
        return now - start - sum(end - max(begin, start) for begin, end in self._gaps if end > start)


class ThreadFuture(Future[T]):
    """The outcome of a function that has a thread to itself."""

    def __init__(self, function: Callable[[], T], name: str) -> None:
        super().__init__()
        self.thread = threading.Thread(target=run_into, args=(self, function), name=name, daemon=True)


def run_in_thread(function: Callable[[], T], name: str) -> ThreadFuture[T]:
    """Start the function on a new daemon thread, and return the future of its outcome."""
    future = ThreadFuture(function, name)
    future.thread.start()
    return future


def run_into(future: Future[T], function: Callable[[], T]) -> None:
    """Call the function, and give its result or its exception to the future."""
    try:
        result = function()
    except BaseException as error:
        future.set_exception(error)
        del future, function  # The exception refers to this frame.
    else:
        future.set_result(result)


def run_from_finaliser(action: Callable[[], object], wait_seconds: float = 0) -> None:
    """Run the action on a new thread, since a finaliser may run inside any lock and so must take none."""
    done = _thread.allocate_lock()  # Not a `Latch`, which would let a deferred Ctrl-C into the finaliser, and lose it.
    done.acquire()

    def run() -> None:
        try:
            action()
        finally:
            done.release()

    try:
        _thread.start_new_thread(run, ())  # `threading.Thread` would take locks of its own.
    except RuntimeError:  # The interpreter is exiting.
        return
    try:
        done.acquire(timeout=wait_seconds)
    except BaseException as error:  # Only a signal handler raises here.
        signals.raise_after_finaliser(error)


def acquire(lock: Any, timeout: float | None = None) -> bool:
    """Take a lock that may be held for long, and return whether that was in time. Handlers run while it waits."""
    return lock.acquire(False) or _wait_in_slices(functools.partial(lock.acquire, True), timeout)


def join(thread: threading.Thread, timeout: float | None = None) -> bool:
    """Wait for a thread, and return whether it has ended. A handler's exception inside `join` would mark it so."""

    def has_ended(seconds: float) -> bool:
        thread.join(seconds)
        return not thread.is_alive()

    return _wait_in_slices(has_ended, timeout)


@signals.deferred
def until(condition: Callable[[], object], futures: Collection[Future[Any]], timeout: float | None = None) -> None:
    """Wait until the condition holds, checking it whenever one of the futures ends.

    In `concurrent.futures.wait`, Ctrl-C can leave the futures' locks held.
    """
    wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()
    for future in futures:
        future.add_done_callback(lambda _: wakeups.put(None))
    for seconds in signals.wait_slices(timeout):
        if condition():
            return
        with contextlib.suppress(queue.Empty):
            signals.allow(wakeups.get, True, seconds)


def interrupt_then_kill(
    interrupt: Callable[[], object],
    kill: Callable[[], object],
    has_ended: Callable[[], bool],
    *,
    grace: float,
    kill_timeout: float,
) -> None:
    """Stop some work: interrupt it for `grace` seconds, then kill it for up to `kill_timeout`.

    The work may be between two steps, where neither reaches it, so each is repeated until it has ended.
    """
    try:
        _repeat(interrupt, has_ended, grace, functools.partial(signals.allow, time.sleep))
    finally:  # Also at a second Ctrl-C.
        _repeat(kill, has_ended, kill_timeout, time.sleep)


def countdown(timeout: float, error: Callable[[], TimeoutError]) -> Countdown:
    """Make a countdown that starts at its first call, and raises `error()` once `timeout` has passed."""
    start = functools.cache(time.monotonic)
    clock = Clock()

    def seconds_left() -> float:
        if (seconds := timeout - clock.since(start())) < 0:
            raise error()
        return seconds

    return seconds_left


def timed_out(label: str, timeout: float) -> TimeoutError:
    """Make the error for a function that has passed its `timeout`."""
    return TimeoutError(f"{label} took more than timeout={timeout:g} seconds, and was stopped.")


def _repeat(
    action: Callable[[], object], has_ended: Callable[[], bool], seconds: float, sleep: Callable[[float], None]
) -> None:
    deadline = time.monotonic() + seconds
    while not has_ended() and time.monotonic() < deadline:
        action()
        sleep(_POLL_SECONDS)


def _wait_in_slices(wait: Callable[[float], bool], timeout: float | None) -> bool:
    """Repeat a wait that no exception may cut short, until it succeeds. Handlers run between its slices."""
    for seconds in signals.wait_slices(timeout):
        if wait(seconds):
            return True
        signals.run_pending()
    return False
