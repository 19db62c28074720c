"""A worker's calls, in order: each runs on the thread that made it, or on one thread that works off the queue."""

import contextlib
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, cast

from coexist import shield
from coexist.api import waiting
from coexist.api.jobs import Job
from coexist.api.runner import Runner
from coexist.channels import tickets

_queues: weakref.WeakSet["Calls"] = weakref.WeakSet()


class Call(Future[Any]):
    """Ctrl-C while it is awaited stops every call that this thread has given to its worker."""

    def __init__(self, calls: "Calls") -> None:
        super().__init__()
        self._calls, self.thread = weakref.ref(calls), threading.current_thread()

    def result(self, timeout: float | None = None) -> Any:
        try:
            if (error := self.exception(timeout)) is not None:  # `Future` would pass over one that is falsy.
                raise error
            return super().result()
        finally:
            self = error = None  # type: ignore[assignment]  # The exception refers to this frame.

    def exception(self, timeout: float | None = None) -> BaseException | None:
        calls = self._calls()
        if calls and not self.done():
            calls.refuse_to_reenter()
        try:
            for nap in shield.naps(timeout):
                with contextlib.suppress(TimeoutError):
                    return super().exception(nap)
            raise TimeoutError
        except KeyboardInterrupt:
            if calls:
                calls.stop(threading.current_thread())
            raise


class Calls:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        #: Held by whoever uses the runner.
        self.turn = threading.RLock()
        self._pending: dict[Call, Job] = {}
        self._in_queue_thread = threading.local()
        self._queue = ThreadPoolExecutor(1, "coexist-worker", setattr, (self._in_queue_thread, "here", True))
        _queues.add(self)

    @property
    def in_callback(self) -> bool:
        """Whether this is the queue's own thread, which must not wait for itself."""
        return hasattr(self._in_queue_thread, "here")

    @property
    def in_call(self) -> bool:
        """Whether this thread is in the middle of a call, and so has come here by a signal handler or a finaliser."""
        return self._runner.thread == threading.get_ident()

    def refuse_to_reenter(self) -> None:
        if self.in_call:
            raise RuntimeError(
                "A signal handler or a finaliser cannot wait for a worker while its thread is in a call of that "
                "worker. Set a flag there and make the call afterwards, or `submit` it."
            )

    def must_queue(self) -> bool:
        # Going through the queue's thread costs more than the call itself, so do it only to keep the order.
        return bool(self._pending) and not self.in_callback

    def submit(self, job: Job, keep_alive: object) -> Call:
        call = Call(self)
        pending = self._pending
        pending[call] = job
        call.add_done_callback(lambda done: pending.pop(cast(Call, done)).discard())
        try:
            self._queue.submit(self._run, call, job, keep_alive)
        except BaseException:
            call.cancel()
            raise
        return call

    def cancel_queued(self) -> None:
        for call in list(self._pending):
            call.cancel()

    def stop(self, thread: threading.Thread | None = None) -> None:
        """Cancel the calls of that thread, or of all. Interrupt the one that runs, and kill it if it goes on."""
        chosen = [(call, job) for call, job in list(self._pending.items()) if thread in (None, call.thread)]
        deadline = time.monotonic() + self._runner.patience.grace
        begun = [(call, job) for call, job in reversed(chosen) if not call.cancel()]
        if thread is None and (direct := self._runner.running):
            self._stop(direct, lambda: self._runner.running is not direct, deadline)
        for call, job in begun:
            self._stop(job, call.done, deadline)

    def _stop(self, job: Job, has_ended: Callable[[], bool], deadline: float) -> None:
        runner = self._runner
        waiting.stop(lambda: runner.interrupt(job), lambda: runner.kill(job), has_ended, deadline - time.monotonic(), 1)

    def finish(self, error: BaseException | None) -> None:
        """Wait for the queue. `error` is what made this thread give up on the worker, if anything did."""
        try:
            with self._standing_aside(error):
                waiting.until_done(list(self._pending))
                self._queue.shutdown()
        except KeyboardInterrupt:
            self.stop()
            raise

    def _standing_aside(self, error: BaseException | None) -> contextlib.AbstractContextManager[None]:
        """From the channels of these calls, and of other workers' calls that these may wait for."""
        channels, others = self._channels(), [calls._channels() for calls in list(_queues)]
        while joined := [each for each in others if each & channels and not each <= channels]:
            channels = channels.union(*joined)
        return tickets.standing_aside(channels, error)

    def _channels(self) -> set[bytes]:
        jobs = list(self._pending.values())
        given = {ticket.stub.token for job in jobs for ticket in job.tickets}
        return given | self._runner.kept_channels if jobs else given

    def _run(self, call: Call, job: Job, _keep_alive: object) -> None:
        if call.set_running_or_notify_cancel():
            try:
                with self.turn:
                    result = self._runner.run(job)
            except BaseException as error:
                call.set_exception(error)
                del call, _keep_alive  # The exception refers to this frame.
            else:
                call.set_result(result)


def _before_threads_are_joined() -> None:
    """At exit a queue is worked off, as any executor's is. But not after Ctrl-C, nor while it waits for this thread."""
    error = getattr(sys, "last_value", None)
    for calls in list(_queues):
        if isinstance(error, KeyboardInterrupt):
            calls.stop()
        elif calls._pending:
            with calls._standing_aside(error):
                waiting.until_done(list(calls._pending))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_queues.clear)
with contextlib.suppress(RuntimeError):  # Imported by a thread while the interpreter exits.
    threading._register_atexit(_before_threads_are_joined)  # type: ignore[attr-defined]
