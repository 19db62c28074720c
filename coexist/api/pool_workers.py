"""A pool's workers, and the threads that give them its jobs.

With memory="auto", all workers have one budget, from the largest peak of the functions so far. A job whose function
has no peak, or that has outgrown the budget, runs alone as a task's call does. The workers are then made anew.
"""

import contextlib
import dataclasses
import functools
import itertools
import queue
import threading
from collections import deque
from typing import Any

from coexist.api.pool_jobs import Job, JobQueue
from coexist.base import locks, log, signals, waits
from coexist.broker.queueing import NEVER_QUEUE
from coexist.config.units import Auto
from coexist.engine import learning, selection
from coexist.engine.base import Stop
from coexist.engine.calls import PackedCall
from coexist.engine.client import STOP_SECONDS, Client
from coexist.engine.inline import client_class
from coexist.engine.packing import CallArgs, CallPacker
from coexist.engine.spec import WorkerSpec, with_memory
from coexist.engine.staging import StagedClient, release
from coexist.engine.task_calls import Outcome, TaskCall
from coexist.errors import BudgetError, TransferError

_FEWER = "Ask for fewer, or leave `processes` out to get as many as fit."


class PoolWorker:
    """One of a pool's workers, with what programs commonly read from multiprocess's."""

    def __init__(self, client: Client) -> None:
        self.client = client
        #: The job that it is running.
        self.job: Job | None = None
        #: Whether it has tried to start a process.
        self.has_started = False

    @property
    def pid(self) -> int | None:
        """The id of its present process, if it has one."""
        return self.client.pid

    def is_alive(self) -> bool:
        """Return whether it has a process now."""
        return self.pid is not None


class PoolWorkers:
    """Runs the jobs of one pool. It does not refer to the `Pool`, which can thus be dropped."""

    def __init__(self, spec: WorkerSpec, processes: int | None) -> None:
        self._processes = 1 if spec.is_inline else processes
        self._packer = CallPacker({})
        #: It packs every job. Unless that is inline, it runs none.
        self._source = client_class(spec)(spec, packer=self._packer)
        self._setup: PackedCall | None = None
        self.workers: list[PoolWorker] = []
        # The last to have worked is taken first, since it is the likeliest to be awake. Each has an item in the queue.
        self._idle: deque[PoolWorker] = deque()
        self._idle_count: queue.SimpleQueue[None] = queue.SimpleQueue()
        #: Held while a job waits for a worker, or runs alone.
        self._assigning = waits.LongLock()
        self._lock = locks.rlock()
        self._thread_count = 0
        self._is_closed = False
        self._stop = Stop.NO
        self._threads: list[threading.Thread] = []
        #: The job that is running alone, with its call.
        self._alone: tuple[Job, TaskCall] | None = None
        # With memory="auto": the peak that the workers' budget is for, and the keys of the functions that it covers.
        self._is_learned = spec.request.auto is not None and not spec.is_inline
        self._peak = 0
        self._covered: set[str] = set()
        self.has_ended = waits.Latch()
        self.jobs = JobQueue(self._source, self.count)

    def count(self) -> int:
        """Return the number of workers or, while there are none, the number that is expected."""
        return len(self.workers) or self._processes or selection.count_slots(self._source.spec)

    def start(self, *, has_initializer: bool) -> None:
        """Reserve now, unless the first job has yet to show what for. After any exception, call `terminate`."""
        with contextlib.ExitStack() as at_end:
            self._count_thread()
            at_end.callback(self._end_thread)
            if has_initializer:
                self._pack_setup()
            spec = self._source.spec
            # A table in the config file may apply, once the framework is known.
            is_decided = spec.frameworks or (not spec.config.tables and (has_initializer or spec.request.has_budget))
            if is_decided and not self._is_learned:
                self._add_workers(spec, starts_now=bool(spec.frameworks or has_initializer))
            else:
                self._start_thread()

    def with_processes(self) -> list[PoolWorker]:
        """Return the workers, once each has started. Before the first job, they cannot know their framework."""
        with self._lock:
            if self._is_closed or self._stop or self._is_learned:
                return list(self.workers)
            self._count_thread()
        with contextlib.ExitStack() as at_end:
            at_end.callback(self._end_thread)
            at_end.enter_context(self._assigning)
            if not self.workers:
                self._add_workers(self._source.spec)
            while any(not (each.job or each.has_started) for each in self.workers):
                worker = self._take_idle()
                at_end.callback(self._put_back, worker)
                if not worker.has_started:
                    self._start_process(worker)
        return list(self.workers)

    def close(self) -> None:
        """Let the workers end once the queued jobs are done."""
        self._is_closed = True
        for worker in list(self.workers):
            worker.client.lifetime.end_soon()
        self.jobs.close()

    def terminate(self) -> None:
        """Drop the queued jobs, kill the workers that are busy, and return once all have been reaped."""
        self._stop = Stop.KILL
        self.jobs.abandon()
        kill = functools.partial(self._signal, Stop.KILL)
        waits.interrupt_then_kill(kill, kill, lambda: self.has_ended.is_set, grace=0, kill_timeout=STOP_SECONDS)

    def stop_jobs(self, result_id: int) -> None:
        """Give up one call of the pool, and interrupt its jobs. The workers of any that go on are killed."""

        def have_ended() -> bool:
            alone = self._alone
            jobs = [alone and alone[0], *(worker.job for worker in self.workers)]
            return not any(job and job.result_id == result_id for job in jobs)

        self.jobs.results.pop(result_id, None)
        waits.interrupt_then_kill(
            functools.partial(self._signal, Stop.INTERRUPT, result_id),
            functools.partial(self._signal, Stop.KILL, result_id),
            have_ended,
            grace=self._source.spec.config.grace,
            kill_timeout=1,
        )

    def _signal(self, how: Stop, result_id: int | None = None) -> None:
        for worker in list(self.workers):
            running, job = worker.client.running, worker.job
            if running and (result_id is None or (job and job.result_id == result_id)):
                worker.client.stop(running, how)
        if (alone := self._alone) and result_id in (None, alone[0].result_id):
            alone[1].stop(how)

    def _pack_setup(self) -> None:
        if self._setup is None and not self._source.spec.is_inline:
            try:
                self._setup = self._source.pack_setup()
            except TransferError as error:
                error.add_note(
                    "In a Pool, `setup` includes the initializer, and its args[3] is the first of `initargs`."
                )
                raise
        if self._setup and self._setup.transfers:
            raise TransferError("A Channel has one reader and one writer, so it cannot go to each worker of a Pool.")

    # Workers.

    def _new_client(self, spec: WorkerSpec) -> Client:
        if spec.is_inline:
            return self._source
        with self._lock:
            self._pack_setup()
        return StagedClient(spec, self._source, self._setup, self._take_seeds, self._count_cpu_sharers)

    def _take_seeds(self) -> dict[str, int]:
        with self._lock:
            return self._packer.take_seeds()

    def _count_cpu_sharers(self) -> int:
        return len(self.workers)

    def _add_workers(self, spec: WorkerSpec, *, starts_now: bool = False) -> None:
        """Reserve for all the workers, or for none."""
        clients: list[Client] = []
        wanted = self._processes
        with contextlib.ExitStack() as on_failure:
            while wanted is None or len(clients) < wanted:
                client = self._new_client(spec.with_request(spreads=True))
                on_failure.callback(client.close)
                client.lifetime.watch(self.jobs.reader)
                is_optional = bool(clients) and (self._processes is None or self._is_learned)
                try:
                    is_limited = client.reserve(lambda: self._stop, NEVER_QUEUE if is_optional else None)
                except BudgetError as error:
                    if is_optional:
                        client.close()
                        break
                    if clients:
                        error.add_note(f"Only {len(clients)} of the pool's {wanted} workers fit. {_FEWER}")
                    raise
                clients.append(client)
                if not is_limited:
                    wanted = wanted or selection.count_cores(spec)
            on_failure.pop_all()
        self.workers = list(map(PoolWorker, clients))
        for worker in self.workers:
            if self._is_closed:
                worker.client.lifetime.end_soon()
            if starts_now:
                self._start_thread(worker)
            else:
                self._put_back(worker)
        for _ in range(len(self.workers) - len(self._threads)):
            self._start_thread()

    def _close_workers(self) -> None:
        """Wait until every worker is idle, and end them."""
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(setattr, self, "workers", [])
            for _ in self.workers:
                cleanup.callback(self._take_idle().client.close)

    def _take_idle(self, job: Job | None = None) -> PoolWorker:
        signals.allow(self._idle_count.get)
        worker = self._idle.pop()
        worker.job = job
        return worker

    def _put_back(self, worker: PoolWorker) -> None:
        self._idle.append(worker)
        self._idle_count.put(None)

    # Threads.

    def _count_thread(self) -> None:
        with self._lock:
            self._thread_count += 1

    def _start_thread(self, new: PoolWorker | None = None) -> None:
        thread = threading.Thread(target=self._serve, args=(new,), name="coexist-pool", daemon=True)
        self._threads.append(thread)
        self._count_thread()
        try:
            thread.start()
        except RuntimeError:  # No thread can be started.
            self._end_thread()
            raise

    def _serve(self, new: PoolWorker | None) -> None:
        try:
            if new:
                self._start_process(new)
                self._put_back(new)
            while job := self.jobs.take():
                self._serve_one(job)
                del job
        finally:
            self._end_thread()

    def _end_thread(self) -> None:
        """Count a thread out. The last ends the workers."""
        with self._lock:
            self._thread_count -= 1
            if self._thread_count:
                return
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self.has_ended.set)
            cleanup.callback(self.jobs.end)
            cleanup.callback(self._packer.close)
            cleanup.callback(self._source.close)
            if self._setup:
                cleanup.callback(release, self._setup)
            for worker in self.workers:
                cleanup.callback(worker.client.close)

    def _start_process(self, worker: PoolWorker) -> None:
        """Start the worker's process, which runs the initializer, by a call that does nothing."""
        try:
            call = self._source.pack(CallArgs(tuple), "the initializer")
            if not self._stop:
                worker.client.run(call._replace(is_counted=False))
        except BaseException as error:
            if not self._stop:
                name = self._source.spec.name
                log.logger.warning("A worker of %s did not start, and its first job tries again: %s", name, repr(error))
        finally:
            worker.has_started = True

    # Jobs.

    def _serve_one(self, job: Job) -> None:
        worker = None
        try:
            if self._is_learned:
                result = self._run_with_learned_budget(job)
            else:
                result = self._run(job, worker := self._assign(job))
        except BaseException as error:
            self.jobs.finish(job, (False, error))
        else:
            self.jobs.finish(job, (True, result))
        del job  # An exception refers to this frame.
        if worker:
            # As in the original, a process that has ended is replaced at once, and not when the next job is waiting.
            if self._source.spec.recycle.max_calls and not (self._is_closed or worker.is_alive()):
                self._start_process(worker)
            self._put_back(worker)

    def _assign(self, job: Job) -> PoolWorker:
        with self._assigning:
            if not self.workers:
                self._add_workers(self._source.spec)
            return self._take_idle(job)

    def _run(self, job: Job, worker: PoolWorker) -> Any:
        client = worker.client
        try:
            if not self.jobs.is_wanted(job):
                return None
            if not (client is self._source or self._packer.is_still_cached(job.call)):
                self._packer.clear_cache()  # It may rebind the worker's globals, after later jobs have been packed.
            return client.run(job.call)
        finally:
            worker.job, worker.has_started = None, True
            self._source.adopt_frameworks(client.spec.frameworks)

    def _run_with_learned_budget(self, job: Job) -> Any:
        key = learning.key_of(job.function, self._source.spec.options)
        earlier: Outcome | None = None
        outgrown, peak_then = 0, 0
        try:
            for retries in itertools.count():
                with self._assigning:
                    is_sized = (self.workers and key in self._covered) or self._resize_for(key)
                    # It runs beside the others again only if another job has raised the budget meanwhile.
                    if earlier and (retries > 1 or self._peak <= peak_then):
                        return self._run_alone(job, key, learning.enlarged(Auto(key=key), outgrown), earlier)
                    if not is_sized:
                        return self._run_alone(job, key, Auto(key=key))
                    worker, peak_then = self._take_idle(job), self._peak
                if earlier:
                    log.logger.warning("%s", learning.describe_retry(job.call.label, outgrown))
                try:
                    earlier = Outcome.of(functools.partial(self._run, job, worker))
                    usage = worker.client.usage
                finally:
                    self._put_back(worker)
                if job.call.transfers or not (usage.needed_more and self.jobs.is_wanted(job)):
                    return earlier.get()
                outgrown = usage.cap
        finally:
            earlier = None  # An exception refers to this frame.

    def _resize_for(self, key: str) -> bool:
        """Give the pool workers whose budget covers this function's peak, and return whether it has one."""
        peak = selection.largest_peak(self._source.spec, key)
        if peak is None and selection.has_gpus(self._source.spec):
            return False
        if not self.workers or (peak or 0) > self._peak:
            self._close_workers()
            self._peak = max(self._peak, peak or 0)
            self._add_workers(with_memory(self._source.spec, Auto(default_peak=self._peak)))
        self._covered.add(key)
        return True

    def _run_alone(self, job: Job, key: str, auto: Auto, earlier: Outcome | None = None) -> Any:
        """End the workers, and run the job in a fresh process that is measured."""
        self._close_workers()
        self._covered.clear()
        spec = with_memory(self._source.spec, auto).with_request(is_warm=False, sleep=None)
        spec = dataclasses.replace(spec, options=dataclasses.replace(spec.options, is_warm=None, sleep=None))
        with contextlib.closing(TaskCall(spec, key, self._new_client, job.call)) as call:
            try:
                self._alone = job, call
                return call.run(earlier) if self.jobs.is_wanted(job) else None
            finally:
                self._alone = None
