"""Runs a stage with replicas, or with on_error="skip". Its items pass through the caller, still packed.

    inbox ==> the feeder --jobs--> a thread for each replica --results--> the emitter ==> outbox, in the jobs' order

So the caller knows which item each process has, and still has that item after a crash.
"""

import contextlib
import dataclasses
import functools
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from coexist.api.group import SHORT_GRACE
from coexist.api.replicas import Replicas
from coexist.api.skipped import SkipLog
from coexist.api.stage import Stage
from coexist.base import locks, waits
from coexist.channels.channel import Channel
from coexist.channels.closing import READER, WRITER, close_reason, writer_has_gone
from coexist.engine.base import Stop
from coexist.engine.client import STOP_SECONDS, Client
from coexist.errors import WorkerDied
from coexist.ipc.connection import Payload
from coexist.ipc.pool import Pool
from coexist.pickling import flat
from coexist.protocol.meters import Meter
from coexist.worker.stages import WrongCount

# For each replica, how many jobs may be under way. With one, a replica would be idle behind a slower job.
_JOBS_AHEAD = 4


class _Stopped(BaseException):
    """Ends a thread's work, since the stage is ending."""


@dataclasses.dataclass(eq=False)
class _Job:
    """One item or batch."""

    #: The number of its first item.
    index: int
    inputs: list[Payload]
    #: What the emitter has yet to do for it: put a result, or record a skipped item.
    steps: deque[Callable[[], object]] = dataclasses.field(default_factory=deque)
    is_done: bool = False
    error: BaseException | None = None


class FedStage:
    """Gives a stage's items to its replicas, and passes their results on in order.

    `future` ends as a stage's process would, once the replicas have been reaped.
    """

    def __init__(self, stage: Stage, replicas: Replicas, inbox: Channel, outbox: Channel, meter: Meter) -> None:
        self.replicas = replicas
        self.skipped = SkipLog(replicas.name)
        self._stage = stage
        self._inbox, self._outbox = inbox, outbox
        self._meter = meter
        self._pool = Pool()
        self._restorer = flat.Restorer(self._pool)
        self._grace = 0.0
        self._start = 0.0
        # The condition guards all that follows.
        self._changed = threading.Condition(locks.rlock())
        #: Those that have not been emitted, and those of them that no replica has taken.
        self._jobs: deque[_Job] = deque()
        self._untaken: deque[_Job] = deque()
        self._has_read_all = False
        self._is_stopped = False
        self._threads: list[waits.ThreadFuture[None]] = []
        self.future = waits.run_in_thread(self._run, "coexist-stage")

    def stop(self, grace: float) -> None:
        """Have it end, and do not wait. Its replicas are killed `grace` seconds after their interrupt."""
        with self._changed:
            self._grace = grace
            self._is_stopped = True
            self._changed.notify_all()

    def _wait_for(self, condition: Callable[[], object]) -> None:
        """Wait, with the lock held, until the condition holds."""
        self._changed.wait_for(lambda: self._is_stopped or condition())
        if self._is_stopped:
            raise _Stopped

    def _notify(self, *_: object) -> None:
        with self._changed:
            self._changed.notify_all()

    def _start_thread(self, function: Callable[[], None]) -> None:
        self._threads.append(waits.run_in_thread(function, "coexist-stage"))
        self._threads[-1].add_done_callback(self._notify)

    # The emitter.

    def _run(self) -> None:
        failure = None
        try:
            for client in self.replicas.clients:
                self._start_thread(functools.partial(self._serve, client))
            self._start_thread(self._feed)
            with contextlib.suppress(_Stopped):
                while self._emit_next():
                    pass
        except BaseException as error:
            self._meter.has_failed = True
            failure = error
            raise
        finally:
            reason = close_reason(self.replicas.name, failure)
            del failure  # It refers to this frame.
            self.stop(self._grace or min(self.replicas.grace, SHORT_GRACE))
            self._outbox._handle(WRITER).close(WRITER, reason)
            self._inbox._handle(READER).close(READER, reason)
            self._end_threads()

    def _emit_next(self) -> bool:
        """Take the next step of the oldest job. Return False once there are no more, and all threads have ended."""
        with self._changed:
            self._wait_for(self._may_emit)
            job = self._jobs[0] if self._jobs else None
            if job is None or not (job.steps or job.is_done):
                self._raise_threads_failure()
                return False
            step = job.steps.popleft() if job.steps else None
            if step is None:
                self._jobs.popleft()
            self._changed.notify_all()
        if step is not None:
            step()
        elif job.error is not None:
            raise job.error
        else:
            self._count(len(job.inputs))
        return True

    def _may_emit(self) -> bool:
        if self._jobs and (self._jobs[0].steps or self._jobs[0].is_done):
            return True
        # The feeder's failure comes after the items that it has read, and a replica's at once.
        has_failed = any(each.done() and each.exception() for each in self._threads[:-1])
        return has_failed or all(each.done() for each in self._threads)

    def _raise_threads_failure(self) -> None:
        for each in self._threads:
            if each.done():
                each.result()

    def _put(self, flattened: Sequence[Any]) -> None:
        try:
            writer = self._outbox._writer()
            for payload in self._restorer.restore(flattened):
                writer.put(payload, timeout=None)
        except (BrokenPipeError, WorkerDied):  # The neighbour's own failure is the one to report.
            raise _Stopped from None
        self._meter.blocked, self._meter.host_bytes = writer.seconds_waited, writer.host_bytes

    def _count(self, items: int) -> None:
        meter = self._meter
        meter.items += items
        meter.starved = max(0, time.monotonic() - self._start - meter.busy - meter.blocked)

    def _end_threads(self) -> None:
        def signal(how: Stop) -> None:
            for client in self.replicas.clients:
                if call := client.running:
                    client.stop(call, how)

        try:
            waits.interrupt_then_kill(
                functools.partial(signal, Stop.INTERRUPT),
                functools.partial(signal, Stop.KILL),
                lambda: all(each.done() for each in self._threads),
                grace=self._grace,
                kill_timeout=1 if self.replicas.is_inline else STOP_SECONDS,
            )
        finally:
            self._threads = []
            self._jobs.clear()
            self._untaken.clear()
            self._pool.abandon()
            self.replicas.close()

    # The feeder.

    def _feed(self) -> None:
        index = 0
        try:
            while inputs := self._read_batch():
                with self._changed:
                    self._jobs.append(_Job(index, inputs))
                    self._untaken.append(self._jobs[-1])
                    index += len(inputs)
                    del inputs
                    self._changed.notify_all()
                    self._wait_for(lambda: len(self._jobs) < _JOBS_AHEAD * len(self.replicas.clients))
        finally:
            self._has_read_all = True

    def _read_batch(self) -> list[Payload]:
        inputs: list[Payload] = []
        try:
            while len(inputs) < (self._stage.batch or 1):
                inputs.append(self._inbox._reader().get_packed())
        except Exception as error:
            if not writer_has_gone(error):
                raise
        return inputs

    # Each replica's thread.

    def _serve(self, client: Client) -> None:
        try:
            self.replicas.start(client)
            self._start = self._start or time.monotonic()
            self._meter.is_set_up = True
            while job := self._take():
                try:
                    self._run_job(client, job)
                except BaseException as error:
                    job.error = error
                job.is_done = True
                self._notify()
                del job
        finally:
            if not self.replicas.is_inline:
                client.close()  # Now, so that all end at the same time.

    def _take(self) -> _Job | None:
        with self._changed:
            self._wait_for(lambda: self._untaken or self._has_read_all)
            return self._untaken.popleft() if self._untaken else None

    def _run_job(self, client: Client, job: _Job) -> None:
        error = self._attempt(client, job, job.inputs)
        if error is None:
            return
        for offset, payload in enumerate(job.inputs):
            if len(job.inputs) > 1:  # One bad item must not cost its batch.
                error = self._attempt(client, job, [payload])
            if error is not None:
                self._add_step(job, functools.partial(self.skipped.add, job.index + offset, payload, error))

    def _attempt(self, client: Client, job: _Job, inputs: list[Payload]) -> BaseException | None:
        """Run the stage on these inputs, and pass on its results. Return an error that may be skipped."""
        self.replicas.start(client)
        results = self.replicas.apply(client, inputs)
        try:
            while (flattened := self._timed(results)) is not None:
                self._add_step(job, functools.partial(self._put, flattened))
        except Exception as error:
            if self._stage.on_error != "skip" or self._is_stopped or isinstance(error, WrongCount):
                raise
            return error
        return None

    def _timed(self, results: Any) -> Any:
        """Return the next of the results, and count the time for it as a share of the stage's."""
        start = time.monotonic()
        try:
            return next(results, None)
        finally:
            with self._changed:
                self._meter.busy += (time.monotonic() - start) / len(self.replicas.clients)

    def _add_step(self, job: _Job, step: Callable[[], object]) -> None:
        with self._changed:
            self._wait_for(lambda: len(job.steps) < max(self._outbox.capacity, len(job.inputs)))
            job.steps.append(step)
            self._changed.notify_all()
