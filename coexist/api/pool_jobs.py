"""A pool's jobs, on their way from multiprocess's methods to the workers, and their outcomes on the way back.

    `Pool.map` and the like -> `JobQueue.put` -> the feeder reads and packs -> `JobQueue.take`, by each worker's thread
    multiprocess's result objects <- the results' thread, which also runs callbacks <- `JobQueue.finish`

A job is what multiprocess calls a task: one call of `apply`, one item of `imap`, or one chunk.
"""

import contextlib
import contextvars
import functools
import operator
import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import multiprocess.pool

from coexist.api import pool_packing
from coexist.base import isolation, log, waits
from coexist.engine.calls import PackedCall
from coexist.engine.client import Client
from coexist.engine.staging import release
from coexist.worker import pool_jobs

#: As multiprocess makes them: the id of the result object, the index in it, the function, its args and its kwargs.
Task = tuple[int, int, Any, Any, Any]
#: Whether a job has succeeded, and its result or exception.
Outcome = tuple[bool, Any]

# Jobs that hold no shared memory are packed this many at a time, since waking the feeder costs more than one does.
_SMALL_JOBS_AHEAD = 64
_CHUNK_FUNCTIONS = {
    multiprocess.pool.mapstar: pool_jobs.map_chunk,
    multiprocess.pool.starmapstar: pool_jobs.starmap_chunk,
}


class Job(NamedTuple):
    """A packed call, and where its outcome belongs."""

    result_id: int
    position: int
    #: The user's function.
    function: Any
    call: PackedCall


class _Batch(NamedTuple):
    """The jobs of one call of a pool's method."""

    tasks: Iterable[Task]
    #: For `imap`, is told how many there have been.
    set_length: Callable[[int], None] | None
    context: contextvars.Context
    site: isolation.CallSite
    #: For `apply`, its one job in place of `tasks`.
    job: Job | None = None


class _Results(dict[int, Any]):
    """The result objects that are not complete, by id. They add and remove themselves."""

    def __setitem__(self, result_id: int, result: Any) -> None:
        # Ctrl-C could leave a standard condition locked, and so block the thread that sets results for ever.
        # Replacing it is safe here, since no other thread has the result yet.
        owner = result if isinstance(result, multiprocess.pool.IMapIterator) else result._event
        owner._cond = waits.Condition()
        super().__setitem__(result_id, result)


class InputReader:
    """Reads the user's iterables. As in a callback, the workers cannot end meanwhile, so `Lifetime` watches it."""

    def __init__(self) -> None:
        self.is_busy = False
        self._thread: threading.Thread | None = None

    @property
    def is_in_callback(self) -> bool:
        """Whether the code that asks is part of an iterable."""
        return threading.current_thread() is self._thread

    def read(self, tasks: Iterable[Task]) -> Iterator[Task]:
        """Yield the tasks, and be busy while each is fetched."""
        self._thread = threading.current_thread()
        self.is_busy = True
        for task in tasks:
            self.is_busy = False
            yield task
            del task
            self.is_busy = True
        self.is_busy = False


class JobQueue:
    """Takes the place of a multiprocess pool's `_taskqueue`, and of its task and result handlers.

    Args:
        source: The client that packs the jobs.
        count_workers: Returns their number, which is also how many packed jobs are kept ready.
    """

    def __init__(self, source: Client, count_workers: Callable[[], int]) -> None:
        self.results = _Results()
        self.reader = InputReader()
        self._source = source
        self._count_workers = count_workers
        #: The feeder packs more once fewer jobs than this are waiting.
        self._low_mark = 1
        self._batches: queue.SimpleQueue[_Batch | None] = queue.SimpleQueue()
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._room_wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._outcomes: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._is_abandoned = False
        self._feeder = threading.Thread(target=self._feed, name="coexist-pool-feeder", daemon=True)
        self.results_thread = threading.Thread(target=self._deliver, name="coexist-pool-results", daemon=True)
        self._feeder.start()
        self.results_thread.start()

    # For the pool.

    def put(self, item: tuple[Iterable[Task], Callable[[int], None] | None]) -> None:
        """Queue the jobs of one call of the pool. That of `apply` is packed now, before its arguments can change."""
        batch = _Batch(*item, contextvars.copy_context(), isolation.call_site())
        if isinstance(batch.tasks, list):
            [task] = batch.tasks
            batch = batch._replace(tasks=(), job=self._job_for(task, batch, may_wait=True))
        self._batches.put(batch)
        if self._is_abandoned:  # By another thread, meanwhile.
            self._fail_results()

    def close(self) -> None:
        """Have `take` return None once all jobs that have been queued are taken."""
        self._batches.put(None)

    def abandon(self) -> None:
        """Drop the jobs that have not begun, and end the wait for every result that is not complete."""
        self._is_abandoned = True
        self._batches.put(None)
        self._room_wakeups.put(None)
        self._jobs.put(None)
        self._outcomes.put(self._fail_results)

    def end(self) -> None:
        """End the results' thread, once it has delivered what it has."""
        self._outcomes.put(None)

    # For the workers' threads.

    def take(self) -> Job | None:
        """Wait for the next job that is still wanted. Return None if there will be no more."""
        while (job := self._jobs.get()) is not None:
            if self._jobs.qsize() < self._low_mark and self._room_wakeups.empty():
                self._room_wakeups.put(None)
            if self.is_wanted(job):
                return job
            release(job.call)
        self._jobs.put(None)  # For the other threads.
        return None

    def is_wanted(self, job: Job) -> bool:
        """Return whether anything can still receive the job's outcome."""
        return job.result_id in self.results and not self._is_abandoned

    def finish(self, job: Job, outcome: Outcome) -> None:
        """Pass on the outcome of a job that has been taken."""
        release(job.call)
        self._outcomes.put(functools.partial(self._set, job.result_id, job.position, outcome))

    # The feeder.

    def _feed(self) -> None:
        while (batch := self._batches.get()) is not None:
            if batch.job:
                self._queue(batch.job)
            else:
                batch.context.run(self._feed_batch, batch)
            del batch
        self._jobs.put(None)

    def _feed_batch(self, batch: _Batch) -> None:
        count = 0
        # multiprocess turns an exception of the user's iterable into a last job.
        for task in self.reader.read(batch.tasks):
            count += 1
            if self._is_abandoned or task[0] not in self.results:
                return
            job = self._job_for(task, batch, may_wait=False)
            extra = _SMALL_JOBS_AHEAD if job and _is_small(job.call) else 0
            if job:
                self._queue(job)
            del task, job
            if self._jobs.qsize() >= self._low_mark + extra:
                self._wait_for_room()
        if batch.set_length:
            self._outcomes.put(functools.partial(self._set_length, batch.set_length, count))

    def _wait_for_room(self) -> None:
        self._low_mark = self._count_workers()
        while self._jobs.qsize() >= self._low_mark and not self._is_abandoned:
            self._room_wakeups.get()

    def _queue(self, job: Job) -> None:
        if self._is_abandoned:
            release(job.call)
        else:
            self._jobs.put(job)

    def _job_for(self, task: Task, batch: _Batch, *, may_wait: bool) -> Job | None:
        """Pack a task. If that fails, pass the error on as its outcome, and return None."""
        result_id, position, function, args, kwargs = task
        try:
            if function is multiprocess.pool._helper_reraises_exception:
                raise args[0]
            runner: Callable[..., Any] = operator.call
            if function is multiprocess.pool.mapstar or function is multiprocess.pool.starmapstar:
                runner, (function, args) = _CHUNK_FUNCTIONS[function], args[0]
            call = pool_packing.pack(self._source, runner, function, tuple(args), dict(kwargs))
            if may_wait:
                self._source.shrink(call)
        except Exception as error:
            self._outcomes.put(functools.partial(self._set, result_id, position, (False, error)))
            return None
        return Job(result_id, position, function, call._replace(site=batch.site))

    # The results' thread.

    def _deliver(self) -> None:
        while (step := self._outcomes.get()) is not None:
            step()
            del step
        with contextlib.suppress(queue.Empty):
            while True:
                if job := self._jobs.get_nowait():
                    release(job.call)
        self._jobs.put(None)

    def _set(self, result_id: int, position: int, outcome: Outcome) -> None:
        if (result := self.results.get(result_id)) and not self._is_abandoned:
            with log.ignoring("completing a pool's result that has been given up", KeyError):
                result._set(position, outcome)

    def _set_length(self, set_length: Callable[[int], None], length: int) -> None:
        if not self._is_abandoned:
            set_length(length)

    def _fail_results(self) -> None:
        error = RuntimeError(
            "The pool was terminated before this job had ended. Call `close` and `join` to wait for it."
        )
        for result in filter(None, [self.results.pop(key, None) for key in list(self.results)]):
            result._pool = None
            if isinstance(result, multiprocess.pool.IMapIterator):
                with result._cond:
                    result._items.append((False, error))
                    result._length = result._index
                    result._cond.notify_all()
            else:
                result._success, result._value = False, error
                result._event.set()


def _is_small(call: PackedCall) -> bool:
    return call.is_cached and len(call.payloads[0].attachments) == 1  # That one is the function.
