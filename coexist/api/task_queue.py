"""The queue behind `Task.submit` and `Task.map`. It starts each call once there is memory, or a core, for it.

    submit --> a `_Line` for each kind of request --> its first call reserves, on a thread --> it runs on that thread
                                                      and only then does the next get one

So a program has one place in the host's queue for each kind, however many calls wait, and other programs get a turn
between any two. A call that waits costs no thread.
"""

import collections
import contextlib
import functools
import queue
import threading
import time
from collections.abc import Callable, Collection, Hashable
from typing import Any, TypeVar

from coexist.api.base_future import BaseFuture
from coexist.api.shared_wait import SharedWait
from coexist.api.stream_sources import Unopened, run_task
from coexist.api.streams import Stream
from coexist.base import coroutines, lifecycle, locks, signals, waits
from coexist.base.lifecycle import Phase
from coexist.engine import callbacks, selection, turns
from coexist.engine.base import Stop
from coexist.engine.client import STOP_SECONDS
from coexist.engine.inline import is_connected
from coexist.engine.packing import CallArgs
from coexist.engine.spec import WorkerSpec
from coexist.engine.task_calls import TaskCall
from coexist.errors import BudgetError
from coexist.state.settings import Seeds

T = TypeVar("T")

_POLL_SECONDS = 0.05
# How long a call that a callback has submitted waits for that callback to return, if it does not fit until then.
_CALLBACK_SECONDS = 1.0


class _Line:
    """The calls that have not begun, of all tasks that ask for the same. It lasts until they have all ended."""

    def __init__(self, kind: Hashable) -> None:
        self.kind = kind
        self.waiting: collections.OrderedDict[TaskFuture[Any], None] = collections.OrderedDict()
        #: Whether one of its calls has a thread, and has not begun.
        self.has_first = False
        self.submitted = 0
        self.unfinished = 0
        self.wait = SharedWait()


_lock = locks.rlock()
_lines: dict[Hashable, _Line] = {}
# Those that still hold anything, in the order of their submission.
_futures: dict["TaskFuture[Any]", None] = {}
# By engine, the calls that are running with no budget to limit their number.
_on_cores: collections.defaultdict[str, set["TaskFuture[Any]"]] = collections.defaultdict(set)
_core_wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()


class TaskFuture(BaseFuture[T]):
    """The future of one call of a task. It can be cancelled until it has its memory, and is done once that is free.

    Args:
        expected: For a call of `map`, how many calls that may have.
        on_start: Called on another thread when it begins to run.
    """

    def __init__(self, expected: float | None = None, on_start: Callable[[], object] = lambda: None) -> None:
        super().__init__()
        #: Whether it holds nothing any more. A cancelled future is done a moment before that.
        self.has_ended = waits.Latch()
        self.is_of_map = expected is not None
        self._expected = expected
        self._on_start = on_start
        self._call: TaskCall | None = None
        self._line: _Line | None = None
        self._has_thread = False
        self._submitted_at = 0.0

    def pack(self, spec: WorkerSpec, key: str, arguments: CallArgs, seeds: Seeds | None = None) -> WorkerSpec:
        """Pack its call. Return the spec, with the frameworks that the call has shown."""
        self._call = TaskCall.pack(
            spec, key, arguments, is_queued=True, seeds=seeds, count_cpu_sharers=self._count_cpu_sharers
        )
        return self._call.spec

    def submit(self) -> None:
        """Queue its call."""
        call = self._call
        assert call is not None
        is_inline = call.spec.is_inline
        takes_turn = is_inline and not (is_connected(call.call) or coroutines.is_in_coroutine())
        self._submitted_at = time.monotonic()
        with _lock:
            _futures[self] = None
            if is_inline or callbacks.is_in_any_callback():  # The calls ahead may be waiting for that callback.
                self._start_thread()
            else:
                self._join_line(call.spec)
        if takes_turn:
            turns.give_turn(self)

    def abandon(self) -> None:
        if not self.cancel():
            waits.run_in_thread(functools.partial(stop, [self]), "coexist-stop")

    def stop(self, how: Stop) -> None:
        """Interrupt or kill its call, and do not wait."""
        if call := self._call:
            call.stop(how)

    def grace(self) -> float:
        """Return the seconds between its interrupt and its kill."""
        call = self._call
        return call.spec.config.grace if call else 0

    def _wait(self, timeout: float | None) -> None:
        try:
            self._done.wait(timeout)
        except KeyboardInterrupt:
            thread = threading.current_thread()
            stop([each for each in list(_futures) if each.thread is thread and not each.is_of_map])
            raise

    def _on_done(self) -> None:
        if not self.cancelled():
            return
        with _lock:
            if self._has_thread:
                self.stop(Stop.INTERRUPT)
                return
            self._has_thread = True  # So that it never gets one.
            if self._line:
                del self._line.waiting[self]
        self.set_running_or_notify_cancel()  # `concurrent.futures.wait` counts it only after this.
        self._release()
        self._forget()

    def _count_cpu_sharers(self) -> int:
        """Count the calls that may run together. How many really do would let timing decide the results' rounding."""
        assert self._call is not None
        expected = self._expected or (self._line.submitted if self._line else 1)
        return int(min(expected, selection.count_slots(self._call.spec)))

    def _join_line(self, spec: WorkerSpec) -> None:
        request = spec.request
        budgets = request.auto.key if request.auto else tuple(request.budgets.values())
        kind = (spec.engine, budgets, request.device)
        line = self._line = _lines.setdefault(kind, _Line(kind))
        line.waiting[self] = None
        line.submitted += 1
        line.unfinished += 1
        if not line.has_first:
            _start_first(line)

    def _start_thread(self) -> None:
        assert self._call is not None
        self._has_thread = True
        context = self._call.call.context.copy()  # By which a notebook and a callback know the call as theirs.
        try:
            threading.Thread(target=context.run, args=(self._run,), name="coexist-task", daemon=True).start()
        except RuntimeError as error:  # No thread can be started.
            self._end_with(functools.partial(_raise, error))

    def _run(self) -> None:
        try:
            self._wait_for_turn()
        except BaseException as error:
            self._end_with(functools.partial(_raise, error))
        else:
            assert self._call is not None
            self._end_with(functools.partial(run_task, self._call))
        del self  # An exception refers to this frame.

    def _end_with(self, function: Callable[[], T]) -> None:
        """Let the next call go, run the function unless this one is cancelled, release all, and set the outcome."""
        if self._line:
            with _lock:
                _start_first(self._line)
        try:
            if self.set_running_or_notify_cancel():
                self._on_start()
                waits.run_into(self, functools.partial(self._run_and_release, function))
        finally:
            self._release()
            self._forget()
            del self, function  # An exception refers to this frame.

    def _run_and_release(self, function: Callable[[], T]) -> T:
        try:
            return function()
        finally:
            self._release()
            del self, function

    def _wait_for_turn(self) -> None:
        """Wait for its memory and, where no budget holds any, for a core."""
        call = self._call
        assert call is not None
        if self._line is None:
            return _reserve_from_callback(call)
        # A call with a channel may be needed by those that have the cores.
        needs_core = not call.has_channel
        if needs_core and not call.spec.request.has_budget:
            self._wait_for_core(call.spec)
            needs_core = False
        if not (self.cancelled() or self._line.wait.reserve(call, self._submitted_at)) and needs_core:
            self._wait_for_core(call.spec)

    def _wait_for_core(self, spec: WorkerSpec) -> None:
        cores, running = selection.count_cores(spec), _on_cores[spec.engine]
        while not self.cancelled():
            with _lock:
                if len(running) < cores:
                    running.add(self)
                    return
            with contextlib.suppress(queue.Empty):
                _core_wakeups.get(timeout=_POLL_SECONDS)

    def _release(self) -> None:
        call, self._call = self._call, None
        if call is None:
            return
        try:
            call.close()
        finally:
            with _lock:
                if self in _on_cores[call.spec.engine]:
                    _on_cores[call.spec.engine].remove(self)
                    if _core_wakeups.empty():
                        _core_wakeups.put(None)

    def _forget(self) -> None:
        with _lock:
            _futures.pop(self, None)
            if line := self._line:
                line.unfinished -= 1
                if not line.unfinished:
                    del _lines[line.kind]
        self.has_ended.set()


def stream(spec: WorkerSpec, key: str, arguments: CallArgs, seeds: Seeds | None = None) -> Stream[Any]:
    """Pack a call of a generator function now. It is queued when its first item is asked for, as its body would run."""
    future: TaskFuture[Any] = TaskFuture()
    future.pack(spec, key, arguments, seeds)
    return Stream(Unopened(spec.name, future, start=future.submit))


def stop(futures: Collection[TaskFuture[Any]]) -> None:
    """Cancel these calls, interrupt those that run, kill those that go on, and return once all is free."""
    for future in reversed(list(futures)):  # The last first, so that none starts while the others are cancelled.
        future.cancel()
    # A future's callback, or a call's own, may be what asks. It cannot wait for itself.
    is_waited_for = threading.current_thread().name == "coexist-task" or callbacks.is_in_any_callback()

    def unfinished() -> list[TaskFuture[Any]]:
        return [each for each in futures if each._call or not (is_waited_for or each.has_ended.is_set)]

    def send(how: Stop) -> None:
        for future in unfinished():
            future.stop(how)

    waits.interrupt_then_kill(
        functools.partial(send, Stop.INTERRUPT),
        functools.partial(send, Stop.KILL),
        lambda: not unfinished(),
        grace=max((future.grace() for future in futures), default=0),
        kill_timeout=_CALLBACK_SECONDS if is_waited_for else STOP_SECONDS,
    )


def _start_first(line: _Line) -> None:
    """Give the line's next call its thread. Call this under `_lock`."""
    line.has_first = bool(line.waiting)
    if line.waiting:
        future, _ = line.waiting.popitem(last=False)
        future._start_thread()


def _reserve_from_callback(call: TaskCall) -> None:
    """Reserve, which is refused if a task that holds the memory is waiting for the callback. That may soon return."""
    try:
        call.reserve()
    except BudgetError:
        deadline = time.monotonic() + _CALLBACK_SECONDS
        while callbacks.is_in_any_callback() and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        call.reserve()


def _raise(error: BaseException) -> Any:
    try:
        raise error
    finally:
        del error  # It refers to this frame.


@lifecycle.hook(Phase.FINISH_QUEUES)
@signals.deferred
def _finish_all() -> None:
    """Run what has been submitted, as any executor does at exit. After Ctrl-C, stop it instead."""
    try:
        while not isinstance(lifecycle.fatal_error(), KeyboardInterrupt):
            submitted = [future for future in list(_futures) if not future.is_of_map]
            if not submitted:
                return
            for future in submitted:  # Their callbacks may submit more.
                future.has_ended.wait()
    except KeyboardInterrupt:
        stop(list(_futures))
        raise
    stop(list(_futures))


@lifecycle.hook(Phase.CLOSE_PIPELINES)
@signals.deferred
def _stop_maps() -> None:
    """Stop the calls of the maps that nobody is left to read."""
    stop([future for future in list(_futures) if future.is_of_map])


@lifecycle.hook(Phase.FORGET_PARENT)
def _forget_parents_calls() -> None:
    while _futures:
        future, _ = _futures.popitem()
        future.fail_in_child()
    _lines.clear()
    _on_cores.clear()
