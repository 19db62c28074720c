"""What the futures of workers and of tasks have in common: waits that Ctrl-C can end safely, and `await`."""

import functools
import sys
import threading
from collections.abc import Callable, Generator
from concurrent.futures import Future
from concurrent.futures._base import FINISHED, LOGGER
from typing import Any, TypeVar

from coexist.base import coroutines, signals, waits
from coexist.base.tracebacks import hide_own_frames

T = TypeVar("T")


def is_of_asyncio_wait(callback: object) -> bool:
    """Return whether `asyncio.wait` has added the callback, as it would to one of its own futures."""
    return getattr(callback, "__module__", None) == "asyncio.tasks"


class BaseFuture(Future[T]):
    """The future of a submitted call. Ctrl-C in `result` stops every call that this thread has submitted."""

    def __init__(self) -> None:
        super().__init__()
        self._condition = waits.Condition()  # type: ignore[assignment]
        self.thread = threading.current_thread()
        self._done = waits.Latch()  # Waiting on this is quicker than on `Future`'s condition.
        Future.add_done_callback(self, BaseFuture._finish)  # type: ignore[arg-type]

    @hide_own_frames
    def result(self, timeout: float | None = None) -> T:
        try:
            if (error := self.exception(timeout)) is not None:  # `Future` would pass over one that is falsy.
                raise error
            return self._result  # type: ignore[return-value]
        finally:
            self = error = None  # type: ignore[assignment]  # The exception refers to this frame.

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if self._done.is_set and self._state == FINISHED:  # Nothing changes any more, so this needs no lock.
            return self._exception
        try:
            return self._wait_for_exception(timeout)
        finally:
            del self  # A handler's exception refers to this frame.

    @signals.deferred
    def cancel(self) -> bool:
        return super().cancel()

    def __await__(self) -> Generator[Any, None, T]:
        try:
            try:
                yield from coroutines.until_done(self).__await__()
            except sys.modules["asyncio"].CancelledError:
                self.abandon()
                raise
            if self.cancelled():
                raise sys.modules["asyncio"].CancelledError
            if (error := Future.exception(self, 0)) is not None:
                raise error
            return self._result  # type: ignore[return-value]
        finally:
            self = error = None  # type: ignore[assignment]  # The exception refers to this frame.

    @signals.deferred
    def add_done_callback(self, fn: Callable[[Future[T]], object]) -> None:
        if is_of_asyncio_wait(fn) and (loop := coroutines.running_loop()):
            fn = functools.partial(coroutines.call_on, loop, fn)  # That of `asyncio.wait` is not thread-safe.
        if not self.done():
            return super().add_done_callback(fn)
        try:
            signals.as_outside(fn, self)
        except Exception as error:
            if signals.is_from_handler(error):  # `Future` would only log this too.
                raise
            LOGGER.exception("exception calling callback for %r", self)

    def remove_done_callback(self, _fn: object) -> int:
        """Do nothing. `asyncio.wait` calls this, and its callback does no harm later."""
        return 0

    def abandon(self) -> None:
        """Cancel the call or, if it has begun, stop it. Do not wait."""
        raise NotImplementedError

    def fail_in_child(self) -> None:
        """In a forked child, end it with an error, and run none of the parent's callbacks."""
        Future.__init__(self)  # A thread that is not in this process may have held its lock.
        self._done.is_set = True
        self.set_exception(RuntimeError("This future belongs to the parent of this process. Read it there."))

    @signals.deferred
    def _wait_for_exception(self, timeout: float | None) -> BaseException | None:
        if not self._done.is_set:
            self._wait(timeout)
        return super().exception(0)

    def _wait(self, timeout: float | None) -> None:
        """Wait for `_done`, and stop this thread's calls at Ctrl-C."""
        raise NotImplementedError

    def _on_done(self) -> None:
        """Let go of what it needed until it was done or cancelled."""
        raise NotImplementedError

    def _finish(self) -> None:
        try:
            self._on_done()
        finally:  # Even at Ctrl-C, or another thread could wait for ever.
            self._done.set()
