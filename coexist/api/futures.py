"""A worker's calls, in order: each runs on the thread that made it, or on one thread that works off the queue."""

import contextlib
import functools
import os
import queue
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

from coexist.api import batches, done_callbacks
from coexist.api.base_future import BaseFuture, is_of_asyncio_wait
from coexist.api.done_callbacks import DoneCallbacks
from coexist.base import isolation, lifecycle, locks, signals, waits
from coexist.base.finalisers import Finaliser
from coexist.base.lifecycle import Phase
from coexist.channels import transfers
from coexist.engine.calls import Followers, PackedCall
from coexist.engine.client import Client, stop_calls
from coexist.errors import WorkerDied

SHUT_DOWN = "This worker has been shut down. Make a new one."
_IN_CALL = (
    "A signal handler or a finaliser cannot wait for a worker while its thread is in a call of that worker. Set a flag "
    "there and make the call afterwards, or `submit` it."
)
# With fewer calls ahead of it, what a call could share with them is not worth a comparison.
_SHORTEST_BACKLOG = 2
_INTERRUPT_SECONDS = 0.01

T = TypeVar("T")

_queues: weakref.WeakSet["CallQueue"] = weakref.WeakSet()


class _ThreadState(threading.local):
    #: On the thread of a queue, that queue's.
    callbacks: DoneCallbacks | None = None
    #: Whether it holds its queue's turn between two calls of a batch.
    is_in_batch = False


_this_thread = _ThreadState()


class _Pending(NamedTuple):
    """What a future needs until it is done, and must not keep afterwards."""

    queue: "CallQueue"
    call: PackedCall
    #: Turns the call's result into the user's. It also keeps alive the `Worker`, which the user may have dropped.
    finish: Callable[[Any], Any]

    def run(self, followers: Followers) -> Any:
        try:
            return self.finish(self.queue.run_in_turn(self.call, followers))
        finally:
            del self  # An exception refers to this frame.


class CallFuture(BaseFuture[T]):
    """The future of a call that has been submitted to a worker."""

    def __init__(self, pending: _Pending) -> None:
        super().__init__()
        self._pending: _Pending | None = pending
        self._has_begun: bool | None = None
        #: Its call, for as long as that may go in a batch.
        self.batchable = pending.call if batches.can_be_batched(pending.call) else None

    def add_done_callback(self, fn: Callable[[Future[T]], object]) -> None:
        if not is_of_asyncio_wait(fn):
            fn = functools.partial(_call_back, fn)
            self._leave_out_of_batches()  # The callback comes before the next call.
        super().add_done_callback(fn)

    def cancel(self) -> bool:
        if self._done.is_set:
            return self.cancelled()
        self._leave_out_of_batches()
        return super().cancel()

    def __await__(self) -> Generator[Any, None, T]:
        if pending := self._pending:
            pending.queue.refuse_to_wait_for_itself()
        return super().__await__()

    def abandon(self) -> None:
        """Cancel the call, or interrupt it. It is never killed, since the worker's objects would go with it."""
        if (pending := self._pending) and not self.cancel():
            waits.run_in_thread(functools.partial(self._interrupt, pending.queue.client, pending.call), "coexist-stop")

    def _interrupt(self, client: Client, call: PackedCall) -> None:
        while not self._done.is_set:  # Between two steps an interrupt may miss it.
            if not client.is_preparing:
                client.interrupt(call)
            self._done.wait(_INTERRUPT_SECONDS)

    def fail_in_child(self) -> None:
        self._pending = None
        super().fail_in_child()

    def begin(self) -> bool:
        """Mark it as running unless it is cancelled, and return whether it is running. This may be repeated."""
        if self._has_begun is None:
            self._has_begun = True  # First, for a finaliser that cancels it meanwhile.
            self._has_begun = self.set_running_or_notify_cancel()
        return self._has_begun

    def run(self, followers: Followers = ()) -> None:
        """Run the call on this thread, once it has begun."""
        if self._pending:
            waits.run_into(self, functools.partial(self._pending.run, followers))
        del self  # An exception refers to this frame, as the caller of one in its traceback.

    def fail_as_lost(self) -> None:
        """Fail the call, which its process had begun in a batch when it ended. It must not run a second time."""
        if pending := self._pending:
            pending.queue.keep_turn_for_batch()
            label = pending.call.label
            self.set_exception(WorkerDied(f"The worker ended after it had begun {label}, and the result is lost."))

    def run_in_queue(self, ahead: "deque[_Step]") -> None:
        """Run the call on its queue's thread, unless it is cancelled, and perhaps some that are next in `ahead`."""
        pending = self._pending
        batcher = pending and pending.queue.batcher
        del pending  # It keeps the worker alive, and an exception refers to this frame.
        if batcher:
            batcher.run(self, ahead)
        else:
            self.begin()  # It has been cancelled, and this tells `concurrent.futures.wait`.
        del self

    @signals.deferred
    def _leave_out_of_batches(self) -> None:
        if pending := self._pending:
            pending.queue.batcher.leave_out(self)

    def _wait(self, timeout: float | None) -> None:
        if pending := self._pending:
            pending.queue.refuse_to_wait_for_itself()
            pending.queue.callbacks.free_queue()
            try:
                self._done.wait(timeout)
            except KeyboardInterrupt:
                pending.queue.stop(threading.current_thread())
                raise

    def _on_done(self) -> None:
        pending = self._pending
        self._pending = self.batchable = None
        if pending:
            pending.queue.forget(self)


#: What a queue's thread is given: a future to run, a function to call, or None to end.
_Step = CallFuture[Any] | Callable[[], object] | None
_Queue = queue.SimpleQueue[_Step]


class CallQueue:
    """Keeps the calls of one worker in order, whichever threads make them."""

    def __init__(self, client: Client) -> None:
        self.client = client
        self._is_inline = client.spec.is_inline
        #: Held by whoever uses the client.
        self.turn = waits.LongLock()
        #: The submitted calls that are not done yet.
        self.pending: dict[CallFuture[Any], PackedCall] = {}
        self.callbacks = DoneCallbacks()
        self.batcher = batches.Batcher(client)
        self._queue: _Queue = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._thread_lock = locks.rlock()
        self._is_finished = False
        #: Whether it takes no more calls. Those in the queue still run.
        self.is_closed = False
        self.owner_pid = os.getpid()
        Finaliser(self, self._queue.put, None)
        _queues.add(self)

    @property
    def in_callback(self) -> bool:
        """Whether the queue may be waiting for this thread, which must then not wait for the queue."""
        return self.callbacks.is_in_callback or threading.current_thread() is self._thread

    @property
    def in_call(self) -> bool:
        """Whether this thread is in the middle of a call, as a callback, a signal handler or a finaliser may be."""
        client = self.client
        is_in_batch = client.has_begun_follower and threading.current_thread() is self._thread
        return is_in_batch or client.running_thread == threading.get_ident() or client.callbacks.is_in_callback

    def check_open(self) -> None:
        """Raise unless this process may still make calls."""
        if self.is_closed:
            raise RuntimeError(SHUT_DOWN)
        if os.getpid() != self.owner_pid:
            raise RuntimeError("This worker belongs to the parent of this process. Make a new one after a fork.")

    def refuse_to_reenter(self) -> None:
        """Raise if this thread would wait for the call that it is in."""
        if self.client.callbacks.is_in_callback:
            raise RuntimeError(
                "A callback cannot wait for the worker that called it, because that worker is busy and is waiting for "
                "the callback. Pass the callback what it needs as arguments, use another worker, or `submit` the call "
                "and read its result afterwards."
            )
        if self.in_call:
            raise RuntimeError(_IN_CALL)

    def refuse_to_wait_for_itself(self) -> None:
        """Raise if waiting for a pending future on this thread would deadlock."""
        if self.client.running:
            self.refuse_to_reenter()
        if threading.current_thread() is self._thread:
            raise RuntimeError(_IN_CALL)

    def submit(self, call: PackedCall, finish: Callable[[Any], Any]) -> CallFuture[Any]:
        """Put the call at the end of the queue. `finish` turns its result into the future's."""
        if call.site is None:  # Only this thread can see the user's line.
            call = call._replace(site=isolation.call_site())
        if len(self.pending) >= _SHORTEST_BACKLOG and not batches.can_be_batched(call):
            self.client.shrink(call)
        future: CallFuture[Any] = CallFuture(_Pending(self, call, finish))
        self.pending[future] = call
        try:
            self.put(future)
        except BaseException:
            future.cancel()
            raise
        return future

    def put(self, step: CallFuture[Any] | Callable[[], object]) -> None:
        """Have the queue's thread run a future, or call a function that raises nothing, after all that is queued."""
        if self._is_finished:
            raise RuntimeError(SHUT_DOWN)
        if self._thread is None:
            self._start_thread()
        self._queue.put(step)

    def run(self, call: PackedCall) -> Any:
        """Run the call after those that have been submitted, and return its result."""
        client = self.client
        if self._is_inline:
            if not (self.in_call or self.in_callback):
                self.wait_for_pending()
            self.check_open()
            return self.run_in_turn(call)
        if client.running or (self.pending and client.has_begun_follower):  # With none pending there is no batch.
            self.refuse_to_reenter()
        # Going through the queue's thread costs more than the call itself, so do it only to keep the order.
        if self.pending and not self.in_callback:
            return self.submit(call, lambda result: result).result()
        with self.turn:
            if self.is_closed:
                self.check_open()
            return client.run(call)

    def run_in_turn(self, call: PackedCall, followers: Followers = ()) -> Any:
        """Run the call once no other thread is using the client."""
        with self.turn:
            try:
                self.client.restore(call)
                return self.client.run(call, len(self.pending) > 1, followers)
            finally:
                if not self._is_inline:
                    self.keep_turn_for_batch()

    def keep_turn_for_batch(self) -> None:
        """Hold the turn for as long as the worker is at a call of a batch whose reply has not been read."""
        is_in_batch = self.client.has_begun_follower
        if is_in_batch != _this_thread.is_in_batch:
            _this_thread.is_in_batch = is_in_batch
            if is_in_batch:
                self.turn.__enter__()
            else:
                self.turn.__exit__(None, None, None)

    def wait_for_pending(self) -> None:
        """Wait until the calls that have been submitted so far are done."""
        for future in reversed(list(self.pending)):  # The last is usually the only one to wait for.
            future._done.wait()

    def forget(self, future: CallFuture[Any]) -> None:
        """Drop a future that is done or cancelled."""
        self.pending.pop(future).discard()

    def cancel_queued(self) -> None:
        """Cancel the calls that have not begun."""
        for future in list(self.pending):
            future.cancel()

    def stop(self, thread: threading.Thread | None = None) -> None:
        """Cancel the calls of that thread, or of all. Interrupt the one that runs, and kill it if it goes on."""
        chosen = [(future, call) for future, call in list(self.pending.items()) if thread in (None, future.thread)]
        deadline = time.monotonic() + self.client.spec.config.grace
        # The last first, so that none starts while the earlier ones are cancelled.
        begun = [(future, call) for future, call in reversed(chosen) if not future.cancel()]
        if thread is None and (running := self.client.running):
            self._stop(running, lambda: self.client.running is not running, deadline)
        for future, call in begun:
            self._stop(call, future.done, deadline)

    def finish(self, error: BaseException | None) -> None:
        """Take no more calls, and wait for those in the queue. `error` is why this thread gave up, if it did."""
        self._is_finished = True
        try:
            with self.not_waited_for(error):
                self.wait_for_pending()
                self._queue.put(None)
                if self._thread:  # It may be waiting for a callback.
                    waits.join(self._thread)
                with self.turn:  # Another thread may be in a call that it did not submit.
                    pass
        except KeyboardInterrupt:
            self.stop()
            raise

    def finish_at_exit(self, error: BaseException | None) -> None:
        """Wait until the queued calls are done, and their callbacks are due. More may be submitted afterwards."""
        with self.not_waited_for(error):
            self.wait_for_pending()
        has_caught_up = waits.Latch()
        self._queue.put(has_caught_up.set)
        while self._thread and self._thread.is_alive() and not has_caught_up.wait(signals.SLICE_SECONDS):
            pass

    def not_waited_for(self, error: BaseException | None) -> contextlib.AbstractContextManager[None]:
        """Keep the queued calls from waiting on a channel for this thread, while it waits for them.

        That goes too for other workers' calls that these may be waiting for.
        """
        channels = self._channels()
        others = [other._channels() for other in list(_queues)]
        while connected := [each for each in others if each & channels and not each <= channels]:
            channels = channels.union(*connected)
        return transfers.marked_inactive(channels, error)

    def _stop(self, call: PackedCall, has_ended: Callable[[], bool], deadline: float) -> None:
        stop_calls([(self.client, call)], has_ended, grace=deadline - time.monotonic())

    def _channels(self) -> set[bytes]:
        """Return the tokens of the channels that its pending calls may use."""
        calls = list(self.pending.values())
        if not calls:
            return set()
        return {transfer.info.token for call in calls for transfer in call.transfers} | self.client.persistent_channels

    def _start_thread(self) -> None:
        with self._thread_lock:
            if self._thread is None:
                arguments = (self._queue, self.callbacks)
                thread = threading.Thread(target=_run_queue, args=arguments, name="coexist-worker", daemon=True)
                thread.start()
                self._thread = thread


def _run_queue(steps: _Queue, callbacks: DoneCallbacks) -> None:
    _this_thread.callbacks = callbacks
    ahead: deque[_Step] = deque()
    while step := ahead.popleft() if ahead else steps.get():
        while len(ahead) < batches.MAX_FOLLOWERS and not steps.empty():
            ahead.append(steps.get())
        if isinstance(step, CallFuture):
            step.run_in_queue(ahead)
        else:
            step()
        del step  # Or its result would stay until the next.


def _call_back(function: Callable[[Future[T]], object], future: Future[T]) -> None:
    """Run a future's callback on this thread, unless that is a queue's, which a callback must not block."""
    if callbacks := _this_thread.callbacks:
        callbacks.run(functools.partial(function, future), precedes_next_call=not _this_thread.is_in_batch)
    else:
        signals.allow(function, future)


@lifecycle.hook(Phase.FINISH_QUEUES)
@signals.deferred
def _finish_all() -> None:
    """Run what is queued at exit, as any executor does. After Ctrl-C, stop it instead."""
    error = lifecycle.fatal_error()
    for each in list(_queues):
        if isinstance(error, KeyboardInterrupt):
            each.stop()
        else:
            each.finish_at_exit(error)
    if not isinstance(error, KeyboardInterrupt):
        done_callbacks.wait_for_all()


@lifecycle.hook(Phase.FORGET_PARENT)
def _forget_parents_queues() -> None:
    for each in list(_queues):
        while each.pending:
            future, _ = each.pending.popitem()
            future.fail_in_child()
    _queues.clear()
    vars(_this_thread).clear()
