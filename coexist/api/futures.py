"""A worker's calls, in order: each runs on the thread that made it, or on one thread that works off the queue."""

import contextlib
import queue
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from coexist.base import lifecycle, locks, waits
from coexist.base.lifecycle import Phase
from coexist.channels import transfers
from coexist.engine.calls import PackedCall
from coexist.engine.client import Client

SHUT_DOWN = "This worker has been shut down. Make a new one."

_queues: weakref.WeakSet["CallQueue"] = weakref.WeakSet()


class Call(Future[Any]):
    """Ctrl-C while it is awaited stops every call that this thread has given to its worker."""

    def __init__(self, calls: "CallQueue", job: PackedCall, keep_alive: object) -> None:
        super().__init__()
        self.thread = threading.current_thread()
        self._work: tuple[CallQueue, PackedCall, object] | None = (calls, job, keep_alive)
        #: Held until it is done. Waiting on it is quicker than on `Future`'s condition.
        self._latch = waits.Latch()
        self.add_done_callback(Call._let_go)  # type: ignore[arg-type]

    def run(self) -> None:
        work = self._work
        if self.set_running_or_notify_cancel() and work:
            try:
                with work[0].turn:
                    result = work[0].runner.run(work[1])
            except BaseException as error:
                self.set_exception(error)
                del self, work  # The exception refers to this frame.
            else:
                self.set_result(result)

    def result(self, timeout: float | None = None) -> Any:
        try:
            if (error := self.exception(timeout)) is not None:  # `Future` would pass over one that is falsy.
                raise error
            return self._result
        finally:
            self = error = None  # type: ignore[assignment]  # The exception refers to this frame.

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if work := self._work:
            if work[0].runner.station.running:
                work[0].refuse_to_reenter()
            try:
                self._latch.wait(timeout)
            except KeyboardInterrupt:
                work[0].stop(threading.current_thread())
                raise
        return super().exception(0)

    def _let_go(self) -> None:
        work, self._work = self._work, None
        if work:
            work[0].pending.pop(self).discard()
            self._latch.set()


class CallQueue:
    def __init__(self, runner: Client) -> None:
        self.runner = runner
        #: Held by whoever uses the runner.
        self.turn = locks.rlock()
        self.pending: dict[Call, PackedCall] = {}
        self._queue: queue.SimpleQueue[Call | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._starting, self._is_finished = locks.rlock(), False
        weakref.finalize(self, self._queue.put, None).atexit = False
        _queues.add(self)

    @property
    def in_callback(self) -> bool:
        """Whether this is the queue's own thread, which must not wait for itself."""
        return threading.current_thread() is self._thread

    @property
    def in_call(self) -> bool:
        """Whether this thread is in the middle of a call, and so has come here by a signal handler or a finaliser."""
        return self.runner.station.thread == threading.get_ident()

    def refuse_to_reenter(self) -> None:
        if self.in_call:
            raise RuntimeError(
                "A signal handler or a finaliser cannot wait for a worker while its thread is in a call of that "
                "worker. Set a flag there and make the call afterwards, or `submit` it."
            )

    def submit(self, job: PackedCall, keep_alive: object) -> Call:
        call = Call(self, job, keep_alive)
        self.pending[call] = job
        try:
            if self._is_finished:
                raise RuntimeError(SHUT_DOWN)
            if self._thread is None:
                self._start_thread()
            self._queue.put(call)
        except BaseException:
            call.cancel()
            raise
        return call

    def cancel_queued(self) -> None:
        for call in list(self.pending):
            call.cancel()

    def stop(self, thread: threading.Thread | None = None) -> None:
        """Cancel the calls of that thread, or of all. Interrupt the one that runs, and kill it if it goes on."""
        chosen = [(call, job) for call, job in list(self.pending.items()) if thread in (None, call.thread)]
        deadline = time.monotonic() + self.runner.station.patience.grace
        begun = [(call, job) for call, job in reversed(chosen) if not call.cancel()]
        if thread is None and (direct := self.runner.station.running):
            self._stop(direct, lambda: self.runner.station.running is not direct, deadline)
        for call, job in begun:
            self._stop(job, call.done, deadline)

    def _stop(self, job: PackedCall, has_ended: Callable[[], bool], deadline: float) -> None:
        station, grace = self.runner.station, deadline - time.monotonic()
        waits.interrupt_then_kill(
            lambda: station.interrupt(job), lambda: station.kill(job), has_ended, grace=grace, kill_timeout=1
        )

    def finish(self, error: BaseException | None) -> None:
        """Wait for the queue. `error` is what made this thread give up on the worker, if anything did."""
        self._is_finished = True
        try:
            with self._marked_inactive(error):
                waits.until_done(list(self.pending))
                self._queue.put(None)
                if self._thread:  # It may be in a callback.
                    self._thread.join()
        except KeyboardInterrupt:
            self.stop()
            raise

    def _marked_inactive(self, error: BaseException | None) -> contextlib.AbstractContextManager[None]:
        """From the channels of these calls, and of other workers' calls that these may wait for."""
        channels, others = self._channels(), [calls._channels() for calls in list(_queues)]
        while joined := [each for each in others if each & channels and not each <= channels]:
            channels = channels.union(*joined)
        return transfers.marked_inactive(channels, error)

    def _channels(self) -> set[bytes]:
        jobs = list(self.pending.values())
        given = {ticket.info.token for job in jobs for ticket in job.tickets}
        return given | self.runner.kept_channels if jobs else given

    def _start_thread(self) -> None:
        with self._starting:
            if self._thread is None:
                thread = threading.Thread(target=_work_off, args=(self._queue,), name="coexist-worker", daemon=True)
                thread.start()
                self._thread = thread


def _work_off(calls: queue.SimpleQueue[Call | None]) -> None:
    while call := calls.get():
        call.run()
        del call  # Or its result would stay until the next.


@lifecycle.hook(Phase.FINISH_QUEUES)
def _before_threads_are_joined() -> None:
    """At exit a queue is worked off, as any executor's is. But not after Ctrl-C, nor while it waits for this thread."""
    error = lifecycle.fatal_error()
    for calls in list(_queues):
        if isinstance(error, KeyboardInterrupt):
            calls.stop()
        elif calls.pending:
            with calls._marked_inactive(error):
                waits.until_done(list(calls.pending))


lifecycle.hook(Phase.FORGET_PARENT)(_queues.clear)
