"""`Pool`: multiprocess's pool, with coexist's workers as its processes.

Its methods and result objects are multiprocess's own. They put their jobs on `_taskqueue` and register in `_cache`,
and `pool_jobs.JobQueue` takes the place of both.
"""

import dataclasses
import functools
import operator
import os
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Unpack

import multiprocess.pool
from multiprocess.pool import CLOSE, INIT, RUN, TERMINATE

from coexist.api.pool_workers import PoolWorker, PoolWorkers
from coexist.base import lifecycle, log, signals, waits
from coexist.base.finalisers import Finaliser
from coexist.base.lifecycle import Phase
from coexist.base.tracebacks import hide_own_frames
from coexist.config import inline, load_config
from coexist.config.options import INLINE, Options, TaskOptions
from coexist.engine.spec import RecyclePolicy, resolve_spec
from coexist.worker import pool_jobs

_DROP_SECONDS = 15.0

_Callback = Callable[[Any], object] | None

_pools: weakref.WeakSet[PoolWorkers] = weakref.WeakSet()


class Pool(multiprocess.pool.Pool):  # type: ignore[misc]
    """A `multiprocess.pool.Pool` whose processes are coexist's workers, spread over the GPUs.

    If a worker dies, only its job raises `WorkerDied`. docs/sweeps.md lists what else differs from the original.

    Args:
        processes: How many workers. By default as many as fit their budgets, or with none one for each core.
        initializer: Is called with `initargs` in each process, before its first job.
        initargs: They are sent as they are now.
        maxtasksperchild: Replace a process after this many jobs.
        sleep: As for `Worker`.
        **options: Those of `task`, for each worker.

    Raises:
        BudgetError: That many workers do not fit, or did not within `wait`.
        ConfigError: An option or the config file is wrong.

    Example:
        >>> with coexist.Pool(2) as pool:
        ...     pool.map(abs, [-1, -2, -3])
        [1, 2, 3]
    """

    __module__ = "coexist"
    _state = INIT

    @hide_own_frames
    @signals.deferred
    def __init__(
        self,
        processes: int | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        maxtasksperchild: int | None = None,
        *,
        sleep: bool | str | float | None = None,
        **options: Unpack[TaskOptions],
    ) -> None:
        _check_arguments(processes, initializer, maxtasksperchild)
        config = load_config()
        given = inline.settle(Options.parse({"sleep": sleep, **options}), config)
        arguments: Any = (given.mode == INLINE, given.setup, initializer, *(initargs if initializer else ()))
        given = dataclasses.replace(given, setup=functools.partial(pool_jobs.initialize, *arguments), is_warm=True)
        spec = resolve_spec("a Pool", given, config, RecyclePolicy(max_calls=maxtasksperchild))
        self._owner_pid = os.getpid()
        self._workers = PoolWorkers(spec, processes)
        self._taskqueue = self._workers.jobs
        self._cache = self._workers.jobs.results
        _pools.add(self._workers)
        Finaliser(self, _terminate_dropped, self._workers, self._owner_pid)
        try:
            self._workers.start(has_initializer=initializer is not None)
        except BaseException:
            self._workers.terminate()
            raise
        self._state = RUN

    def apply(self, func: Callable[..., Any], args: Iterable[Any] = (), kwds: Any = {}) -> Any:  # noqa: B006
        """Return `func(*args, **kwds)`, from a worker."""
        return self._wait_for(self.apply_async(func, args, kwds))

    def map(self, func: Callable[[Any], Any], iterable: Iterable[Any], chunksize: int | None = None) -> list[Any]:
        """Return a list of `func(item)` for each item."""
        results: list[Any] = self._wait_for(self.map_async(func, iterable, chunksize))
        return results

    def starmap(self, func: Callable[..., Any], iterable: Iterable[Any], chunksize: int | None = None) -> list[Any]:
        """Return a list of `func(*item)` for each item."""
        results: list[Any] = self._wait_for(self.starmap_async(func, iterable, chunksize))
        return results

    @signals.deferred
    def apply_async(
        self,
        func: Callable[..., Any],
        args: Iterable[Any] = (),
        kwds: Any = {},  # noqa: B006
        callback: _Callback = None,
        error_callback: _Callback = None,
    ) -> Any:
        """Queue `func(*args, **kwds)`, and return its `AsyncResult`."""
        return super().apply_async(func, args, kwds, _guarded(callback), _guarded(error_callback))

    imap = signals.deferred(multiprocess.pool.Pool.imap)
    imap_unordered = signals.deferred(multiprocess.pool.Pool.imap_unordered)

    @signals.deferred
    def close(self) -> None:
        """Take no more jobs, and let the workers end once those that are queued are done."""
        if self._state == RUN and os.getpid() == self._owner_pid:
            self._state = CLOSE
            self._workers.close()

    @signals.deferred
    def terminate(self) -> None:
        """Stop at once, and return when the workers have been reaped. Results that are not complete then raise."""
        self._state = TERMINATE
        if os.getpid() == self._owner_pid:
            self._workers.terminate()

    @signals.deferred
    def join(self) -> None:
        """Wait for the workers to end, after `close` or `terminate`."""
        if self._state == RUN:
            raise ValueError("Pool is still running")
        if os.getpid() == self._owner_pid:
            self._workers.has_ended.wait()
            if threading.current_thread() is not self._workers.jobs.results_thread:
                waits.join(self._workers.jobs.results_thread)

    def __repr__(self) -> str:
        size = self._processes if self._state != INIT else 0
        return f"<coexist.Pool state={self._state} pool_size={size}>"

    @property
    def _processes(self) -> int:
        return self._workers.count()

    @property
    @signals.deferred
    def _pool(self) -> list[PoolWorker]:
        return self._workers.with_processes()

    def _map_async(
        self,
        func: Callable[..., Any],
        iterable: Any,
        mapper: Any,
        chunksize: int | None = None,
        callback: _Callback = None,
        error_callback: _Callback = None,
    ) -> Any:
        self._check_running()
        if not hasattr(iterable, "__len__"):
            iterable = list(iterable)
        if chunksize is None:  # The original's rule, but there may be no workers yet.
            chunksize = -(-len(iterable) // (4 * self._processes))
        elif chunksize < 1 and len(iterable):  # The original would return a list of None.
            raise ValueError(f"Chunksize must be 1+, not {chunksize!r}")
        queue_jobs = signals.deferred(super()._map_async)
        return queue_jobs(func, iterable, mapper, chunksize, _guarded(callback), _guarded(error_callback))

    def _check_running(self) -> None:
        super()._check_running()
        if os.getpid() != self._owner_pid:
            raise RuntimeError("This pool belongs to the parent of this process. Make a new one here.")

    @hide_own_frames
    def _wait_for(self, result: Any) -> Any:
        try:
            return result.get()
        except KeyboardInterrupt:  # The caller gets no result with which to stop the jobs.
            if not result.ready():
                signals.deferred(self._workers.stop_jobs)(result._job)
            raise
        finally:
            del result  # An exception refers to this frame.


def _check_arguments(processes: Any, initializer: Any, maxtasksperchild: Any) -> None:
    """Raise what the original raises."""
    if processes is not None and operator.index(processes) < 1:
        raise ValueError("Number of processes must be at least 1")
    if maxtasksperchild is not None and (not isinstance(maxtasksperchild, int) or maxtasksperchild <= 0):
        raise ValueError("maxtasksperchild must be a positive int or None")
    if initializer is not None and not callable(initializer):
        raise TypeError("initializer must be a callable")


def _guarded(callback: _Callback) -> _Callback:
    """Wrap a callback, whose exception would otherwise leave its result, and all later ones, incomplete for ever."""
    if callback is None:
        return None

    def call(value: Any) -> None:
        try:
            callback(value)
        except BaseException:
            log.logger.exception("A pool's callback has raised an exception.")

    return call


def _terminate_dropped(workers: PoolWorkers, owner_pid: int) -> None:
    if os.getpid() == owner_pid and not workers.has_ended.is_set:
        waits.run_from_finaliser(workers.terminate, _DROP_SECONDS)


@lifecycle.hook(Phase.CLOSE_PIPELINES)
@signals.deferred
def _terminate_all() -> None:
    """Terminate the pools at exit, as multiprocess does."""
    for workers in list(_pools):
        workers.terminate()


@lifecycle.hook(Phase.FORGET_PARENT)
def _forget_parents_pools() -> None:
    _pools.clear()
