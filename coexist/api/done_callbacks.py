"""Runs the callbacks of a worker's futures in order, on a thread of their own, so that none can block its queue."""

import contextvars
import functools
from collections.abc import Callable

from coexist.base import lifecycle, log, waits
from coexist.base.lifecycle import Phase
from coexist.base.stoppable import HelperThread

#: How long the next call waits for a callback, and how long a shutdown waits for the last.
PATIENCE_SECONDS = 1.0
SHUTDOWN_SECONDS = 10.0

_current: contextvars.ContextVar["_Callback | None"] = contextvars.ContextVar("done_callback", default=None)
_unfinished: set["_Callback"] = set()


class _Callback:
    """One callback that is due, or is running."""

    def __init__(self, thread: HelperThread) -> None:
        self.thread = thread
        self.has_ended = waits.Latch()
        #: Set once it has ended, or has begun to wait for the queue.
        self.frees_queue = waits.Latch()
        _unfinished.add(self)

    def run(self, function: Callable[[], object]) -> None:
        token = _current.set(self)
        try:
            function()
        except BaseException:  # As `Future` does, but it would let a `SystemExit` end the thread.
            log.logger.exception("A future's callback has raised an exception.")
        finally:
            _current.reset(token)
            _unfinished.discard(self)
            self.has_ended.set()
            self.free_queue()

    def free_queue(self) -> None:
        if not self.frees_queue.is_set:
            self.frees_queue.set()


class DoneCallbacks:
    """The callbacks of one queue. Only the queue's thread calls `run`."""

    def __init__(self) -> None:
        self._thread = HelperThread("coexist-done-callback")
        self._last: _Callback | None = None

    @property
    def is_in_callback(self) -> bool:
        """Whether the code that asks is one of these callbacks."""
        callback = _current.get()
        return callback is not None and callback.thread is self._thread and not callback.has_ended.is_set

    def run(self, function: Callable[[], object], *, precedes_next_call: bool) -> None:
        """Queue a callback. If it is to precede the next call, wait a while, unless an earlier one still runs."""
        is_behind = self._last is not None and not self._last.has_ended.is_set
        callback = self._last = _Callback(self._thread)
        try:
            self._thread.submit(functools.partial(callback.run, function))
        except RuntimeError:  # No thread can be started, as when the interpreter is exiting.
            callback.run(function)
        if precedes_next_call and not is_behind:
            callback.frees_queue.wait(PATIENCE_SECONDS)

    def free_queue(self) -> None:
        """If this is a callback, let the queue go on now, since the callback is about to wait for it."""
        if self.is_in_callback and (callback := _current.get()):
            callback.free_queue()

    def finish(self) -> None:
        """Wait a while for the last callback, and warn if it goes on."""
        self._thread.close()
        last, self._last = self._last, None
        if last and not last.has_ended.wait(SHUTDOWN_SECONDS):
            log.warn(
                f"A future's callback is still running {SHUTDOWN_SECONDS:g} seconds after its worker has shut down. It "
                "goes on in the background, and the program waits for it at exit."
            )


def wait_for_all() -> None:
    """Wait for the callbacks of every queue that are due or running."""
    for callback in list(_unfinished):
        callback.has_ended.wait()


@lifecycle.hook(Phase.FORGET_PARENT)
def _forget_parents_callbacks() -> None:
    _unfinished.clear()
