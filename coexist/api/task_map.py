"""`Task.map`: reads its input a little ahead, submits a call for each item, and gives the results in order."""

import collections
import contextlib
import functools
import itertools
import math
import operator
import os
import queue
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from concurrent.futures import Future
from typing import Any, Self, TypeVar

from coexist.api import task_queue
from coexist.api.progress import Progress
from coexist.api.stream_sources import run_task
from coexist.api.task_queue import TaskFuture
from coexist.base import locks, signals, waits
from coexist.base.finalisers import Finaliser
from coexist.base.tracebacks import hide_own_frames
from coexist.engine import selection
from coexist.engine.packing import CallArgs
from coexist.engine.spec import WorkerSpec
from coexist.engine.task_calls import TaskCall
from coexist.state import settings
from coexist.worker import objects

T = TypeVar("T", covariant=True)

# For each call that can run at once: how many may be unfinished, and how many results may wait behind a slow call.
_CALLS_AHEAD = 2
_RESULTS_AHEAD = 32
_DROP_SECONDS = 15.0


class Results(Iterator[T]):
    """The results of `Task.map`, in order. A call's exception is raised in its place, and the next result follows.

    It is a context manager, and has the length of its input if that has one. Closing or dropping it stops the calls.
    """

    def __init__(self, function: Callable[..., T], spec: WorkerSpec, key: str, inputs: Sequence[Iterable[Any]]) -> None:
        self._sweep = _Sweep(function, spec, key, inputs)
        # It waits, so that the memory is free by the line after a `break`.
        Finaliser(self, waits.run_from_finaliser, self._sweep.close, _DROP_SECONDS)
        self._sweep.start()

    @hide_own_frames
    @signals.deferred
    def __next__(self) -> T:
        sweep = self._sweep
        try:
            future = sweep.next_future()
            if isinstance(future.exception(), StopIteration):  # It would end the loop without a word.
                raise RuntimeError("The function raised StopIteration.") from future.exception()
            result: T = future.result()
            return result
        finally:
            self = future = None  # type: ignore[assignment]  # An exception refers to this frame.

    @signals.deferred
    def close(self) -> None:
        """Stop the calls, and return once their processes have been reaped."""
        self._sweep.close()

    def __len__(self) -> int:
        if self._sweep.length is None:
            raise TypeError("These results have no length, because their input has none.")
        return self._sweep.length

    def __bool__(self) -> bool:
        return True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<coexist map of {self._sweep.describe()}>"


class _Sweep:
    """All of a map but the user's `Results`, which can thus be dropped while its futures refer to this.

    The input is read, and the calls are packed, only by the thread that asks for a result.
    """

    def __init__(
        self, function: Callable[..., Any], spec: WorkerSpec, key: str, inputs: Sequence[Iterable[Any]]
    ) -> None:
        if not inputs:
            raise TypeError("map takes an iterable for each of the function's arguments, and got none.")
        self.length = _shortest(inputs)
        self._function, self._spec, self._key = function, spec, key
        self._items: Iterator[tuple[Any, ...]] | None = signals.as_outside(zip, *inputs)
        # Drawn once, since how far ahead the input is read depends on timing.
        self._seeds = {} if spec.is_inline else settings.draw_seeds()
        self._futures: collections.deque[Future[Any]] = collections.deque()
        self._slots = 1
        self._submitted = self._ended = self._failed = 0
        self._running: set[int] = set()
        #: The numbers of the calls that have begun, with None, or have ended, with whether they failed.
        self._events: queue.SimpleQueue[tuple[int, bool | None]] = queue.SimpleQueue()
        self._turn = waits.LongLock()
        self._close_lock = locks.rlock()
        self._is_closed = False
        self._pid = os.getpid()
        self._progress = Progress(spec.name, self.length)

    def describe(self) -> str:
        """Say how far it has come."""
        state = "closed" if self._is_closed else f"{len(self._running)} running"
        return f"{self._spec.name}, {self._ended:,} ended, {state}"

    def start(self) -> None:
        """Submit the first calls."""
        with contextlib.ExitStack() as on_error:
            on_error.callback(self.close)
            if not self._spec.is_inline:
                self._read_ahead()
            on_error.pop_all()

    def next_future(self) -> Future[Any]:
        """Return the next call's future, once that is done."""
        if os.getpid() != self._pid:
            raise RuntimeError("These results belong to the parent of this process. Read them there.")
        with contextlib.ExitStack() as at_end, self._turn:
            at_end.callback(self.close)
            while not self._is_closed:
                self._count_events()
                self._read_ahead()
                with self._close_lock:
                    if not self._futures:
                        break
                    if self._futures[0].done():
                        at_end.pop_all()
                        return self._futures.popleft()
                with contextlib.suppress(queue.Empty):
                    self._count(*signals.allow(self._events.get, True, signals.SLICE_SECONDS))
            raise StopIteration

    def close(self) -> None:
        """Stop the calls, and read no more. Any thread may call this."""
        if os.getpid() != self._pid:
            return
        with self._close_lock:
            self._is_closed = True
            self._items = None
            futures = [each for each in self._futures if isinstance(each, TaskFuture)]
            self._futures.clear()
        try:
            self._count_events()
            self._running.clear()
            self._show()
            self._progress.close()
        finally:
            task_queue.stop(futures)

    def _read_ahead(self) -> None:
        while (items := self._items) is not None and self._has_room():
            try:
                args = signals.as_outside(next, items, None)
            except Exception as error:
                if signals.is_from_handler(error):
                    raise
                self._items = None
                self._add(_failed(error))  # It is raised in its place, after the results before it.
                continue
            if args is None:
                self._items = None
            else:
                self._add(self._submit(CallArgs(self._function, args)))

    def _has_room(self) -> bool:
        if self._spec.is_inline:
            return not self._futures
        slots = max(self._slots, len(self._running))
        return self._submitted - self._ended < _CALLS_AHEAD * slots and len(self._futures) < _RESULTS_AHEAD * slots

    def _submit(self, arguments: CallArgs) -> Future[Any]:
        try:
            self._seeds = settings.next_seeds(self._seeds)
            if objects.kind_of(self._function) is objects.Kind.GENERATOR:
                return _done(task_queue.stream(self._spec, self._key, arguments, self._seeds))
            if self._spec.is_inline:
                with contextlib.closing(TaskCall.pack(self._spec, self._key, arguments)) as call:
                    return _done(run_task(call))
            on_start = functools.partial(self._events.put, (self._submitted, None))
            future: TaskFuture[Any] = TaskFuture(self.length or math.inf, on_start)
            with contextlib.ExitStack() as on_error:
                on_error.callback(future.cancel)  # Which releases its packed call.
                self._slots = selection.count_slots(future.pack(self._spec, self._key, arguments, self._seeds))
                future.submit()
                on_error.pop_all()
            return future
        except Exception as error:
            return _failed(error)

    def _add(self, future: Future[Any]) -> None:
        # Not the future's own method, in which a signal's handler may raise.
        Future.add_done_callback(future, functools.partial(_report_end, self._events, self._submitted))
        self._submitted += 1
        with self._close_lock:
            self._futures.append(future)
        if self._is_closed:  # By another thread, meanwhile.
            self.close()

    def _count_events(self) -> None:
        with contextlib.suppress(queue.Empty):
            while True:
                self._count(*self._events.get_nowait())
        self._show()

    def _count(self, number: int, has_failed: bool | None) -> None:
        if has_failed is None:
            self._running.add(number)
        else:
            self._running.discard(number)
            self._ended += 1
            self._failed += has_failed

    def _show(self) -> None:
        self._progress.show(ended=self._ended, running=len(self._running), failed=self._failed)


def _shortest(inputs: Sequence[Iterable[Any]]) -> int | None:
    """Return the number of calls, or None if an input that has no length might end first."""
    lengths = []
    for each in inputs:
        if isinstance(each, Sized):
            with contextlib.suppress(TypeError, OverflowError):  # As from a pipeline whose source has no length.
                lengths.append(len(each))
                continue
        if not _is_endless(each):
            return None
    return min(lengths, default=None)


def _is_endless(iterable: Iterable[Any]) -> bool:
    if isinstance(iterable, itertools.repeat):
        return operator.length_hint(iterable, -1) < 0
    return isinstance(iterable, itertools.count)


def _done(result: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(result)
    return future


def _failed(error: Exception) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_exception(error)
    return future


def _report_end(events: "queue.SimpleQueue[tuple[int, bool | None]]", number: int, future: Future[Any]) -> None:
    if not future.cancelled():
        events.put((number, Future.exception(future, 0) is not None))
