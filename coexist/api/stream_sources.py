"""The sources of a `Stream`: a generator in a worker, one in a task's process, and one that has yet to be opened."""

import contextlib
from collections.abc import Callable
from typing import Any

from coexist.api.base_future import BaseFuture
from coexist.api.futures import CallQueue
from coexist.api.streams import Source, Stream
from coexist.base import log
from coexist.engine.calls import PackedCall
from coexist.engine.inline import for_another_thread
from coexist.engine.task_calls import OpenCall, TaskCall
from coexist.ipc.connection import Payload
from coexist.worker import streams
from coexist.worker.streams import End, Opened


class InWorker(Source):
    """A generator whose steps take their turns among a worker's other calls."""

    def __init__(self, queue: CallQueue, opened: Opened, owner: object, code: Any = None) -> None:
        """`owner` is kept alive, since the worker would end with it. `code` is the user's function, if known."""
        self.name = opened.name
        self._queue = queue
        self._client = queue.client
        self._opened = opened
        self._owner = owner
        self._code = code if opened.has_plain_arguments else None  # Others may depend on any library's settings.
        #: That of `advance`, which is the same for every item.
        self._payload: Payload | None = None
        self._last_step: PackedCall | None = None
        self._awaited: BaseFuture[Any] | None = None

    def take(self) -> Any:
        item = self._queue.run(self._pack(streams.advance))
        return self._finish(item) if type(item) is Opened else item

    async def take_async(self) -> Any:
        try:
            self._awaited = self._submit(streams.advance)
            return await self._awaited
        finally:
            self._awaited = None

    def close(self) -> None:
        # Another reader may be waiting for an item that never comes.
        if awaited := self._awaited:
            awaited.abandon()
        elif (running := self._client.running) and self._last_step and running.payloads is self._last_step.payloads:
            self._client.interrupt(running)
        try:
            if self._is_reachable():
                self._queue.run(self._pack(streams.close))
        except RuntimeError:
            if not self._queue.is_closed:  # A worker that is shut down meanwhile closes its generators itself.
                raise

    def discard(self, error: BaseException | None) -> None:
        if error is not None and self._is_reachable():  # The error may not be the generator's own.
            with contextlib.suppress(RuntimeError):  # The worker has just been shut down.
                self._submit(streams.close)

    def mark_dropped(self) -> bool:
        if not self._client.spec.is_inline:
            self._client.release_object(self._opened.key)  # So that it is closed before any later call.
        return not (self._queue.in_call or self._queue.in_callback)

    def _is_reachable(self) -> bool:
        return self._client.is_warm and not self._queue.is_closed

    def _pack(self, step: Callable[[int], Any]) -> PackedCall:
        self._queue.check_open()
        payload = self._payload if step is streams.advance else None
        call = self._client.packer.repeat(self.name, payload, self._code) if payload else None
        if call is None:
            call = self._client.pack_own(step, (self._opened.key,), self.name)
            self._payload = call.payloads[0] if call.is_cached and step is streams.advance else None
        self._last_step = call._replace(is_counted=False) if self._client.spec.recycle.max_calls else call
        return self._last_step

    def _submit(self, step: Callable[[int], Any]) -> BaseFuture[Any]:
        call = self._pack(step)
        return self._queue.submit(for_another_thread(call) if self._client.spec.is_inline else call, self._finish)

    def _finish(self, item: Any) -> Any:
        return Stream(InWorker(self._queue, item, self._owner)) if type(item) is Opened else item


class InTask(InWorker):
    """A generator that has a task's process to itself. That ends with it."""

    def __init__(self, call: OpenCall) -> None:
        super().__init__(CallQueue(call.client), call.opened, owner=None)
        self._call = call

    def close(self) -> None:
        self._client.lifetime.end_soon()
        try:
            self._queue.stop()
            super().close()
        finally:
            self._end(None, is_exhausted=False)

    def discard(self, error: BaseException | None) -> None:
        self._client.lifetime.end_soon()
        try:
            self._queue.stop()
        finally:
            self._end(error, is_exhausted=error is None)

    def mark_dropped(self) -> bool:
        self._client.lifetime.end_soon()
        return super().mark_dropped()

    def _end(self, error: BaseException | None, *, is_exhausted: bool) -> None:
        self._queue.is_closed = True
        try:
            self._queue.finish(None)
        finally:
            self._call.close(error, is_exhausted=is_exhausted)


class Unopened(Source):
    """The stream that a future will give. `start` is called before the first item, and may be what queues it."""

    def __init__(self, name: str, opening: BaseFuture[Any], start: Callable[[], object] = tuple) -> None:
        self.name = name
        self._opening = opening
        self._start = start

    def take(self) -> Any:
        return next(self._started().result(), End)

    async def take_async(self) -> Any:
        return await anext(await self._started(), End)

    def close(self) -> None:
        if (stream := self._stream()) is None:
            self._opening.abandon()  # If it opens nevertheless, the stream is dropped.
        else:
            stream.close()

    def discard(self, error: BaseException | None) -> None:
        with log.ignoring("closing a stream that has failed", Exception):
            self.close()

    def mark_dropped(self) -> bool:
        return (stream := self._stream()) is None or stream._source is None or stream._source.mark_dropped()

    def _started(self) -> BaseFuture[Any]:
        start, self._start = self._start, tuple
        start()
        return self._opening

    def _stream(self) -> Stream[Any] | None:
        stream: Stream[Any] | None = self._opening._result  # With no lock, for `mark_dropped`.
        return stream


def run_task(call: TaskCall) -> Any:
    """Run a task's call, and return its result, which is a `Stream` for a generator."""
    result = call.run()
    return Stream(InTask(result)) if type(result) is OpenCall else result
