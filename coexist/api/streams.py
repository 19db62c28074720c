"""`Stream`: the iterator that a generator in a worker gives in the caller. worker/streams.py has the other side."""

import abc
import functools
import os
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, Literal, Self, TypeVar

from coexist.api import awaiting
from coexist.base import coroutines, log, signals, waits
from coexist.base.finalisers import Finaliser
from coexist.base.tracebacks import hide_own_frames
from coexist.errors import TransferError
from coexist.worker.streams import End

T = TypeVar("T", covariant=True)

# How long dropping a stream waits for its generator's `finally`. Another thread's call may be ahead of that.
_DROP_SECONDS = 5.0


class Source(abc.ABC):
    """Where a stream's items come from."""

    name: str

    @abc.abstractmethod
    def take(self) -> Any:
        """Wait for the next item, and return it or `End`."""

    @abc.abstractmethod
    async def take_async(self) -> Any:
        """Like `take`, without blocking the loop."""

    @abc.abstractmethod
    def close(self) -> None:
        """Close the generator, wait for that, and raise what its `finally` raises."""

    @abc.abstractmethod
    def discard(self, error: BaseException | None) -> None:
        """Let go of all that it holds, after `take` has raised this error or, with None, has returned `End`."""

    @abc.abstractmethod
    def mark_dropped(self) -> bool:
        """Prepare for `close` on another thread, and return whether this one may wait for that. It takes no lock."""


class Stream(Iterator[T], AsyncIterator[T]):
    """The items of a generator that runs in a worker, for `for` and `async for`.

    Each is made when it is asked for. As with a generator, an exception ends it, and closing or dropping it runs the
    generator's `finally`. It is also a context manager, of both kinds.
    """

    def __init__(self, source: Source) -> None:
        self._name = source.name
        self._source: Source | None = source
        self._pid = os.getpid()
        self._finaliser = Finaliser(self, _close_dropped, source, self._pid)

    @hide_own_frames
    @signals.deferred
    def __next__(self) -> T:
        if (source := self._open_source()) is None:
            raise StopIteration
        try:
            item: T = source.take()
        except BaseException as error:
            if self._was_closed_meanwhile(error):
                raise StopIteration from None
            self._ending("discard", error)()
            raise
        if item is End:
            self._ending("discard", None)()
            raise StopIteration
        return item

    async def __anext__(self) -> T:
        if (source := self._open_source()) is None:
            raise StopAsyncIteration
        try:
            item: T = await source.take_async()
        except GeneratorExit:  # The task that awaits this is being collected, and so is the stream.
            raise
        except BaseException as error:
            if self._was_closed_meanwhile(error):
                raise StopAsyncIteration from None
            discard = self._ending("discard", error)
            if isinstance(error, sys.modules["asyncio"].CancelledError):
                waits.run_in_thread(discard, "coexist-stop")
            else:
                await awaiting.on_thread(discard)
            del discard  # It refers to the exception, which refers to this frame.
            raise
        if item is End:
            await awaiting.on_thread(self._ending("discard", None))
            raise StopAsyncIteration
        return item

    @hide_own_frames
    @signals.deferred
    def close(self) -> None:
        """Close the generator, and return once its `finally` has run."""
        self._ending("close")()

    async def aclose(self) -> None:
        """Like `close`, without blocking the loop."""
        if self._source is not None:
            await awaiting.on_thread(self._ending("close"))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def __reduce__(self) -> Any:
        raise TransferError("A stream can be read only in the process that opened it. Send `list(stream)`.")

    def __repr__(self) -> str:
        return f"<coexist stream of {self._name}, {'closed' if self._source is None else 'open'}>"

    def _open_source(self) -> Source | None:
        if os.getpid() != self._pid:
            raise RuntimeError("This stream belongs to the parent of this process. Read it there.")
        return self._source

    def _was_closed_meanwhile(self, error: BaseException) -> bool:
        """Return whether a reader's error only means that some other code has closed the stream."""
        if self._source is not None or isinstance(error, Exception):
            return self._source is None
        asyncio = sys.modules.get("asyncio")
        return bool(asyncio and isinstance(error, asyncio.CancelledError) and not asyncio.current_task().cancelling())

    def _ending(self, method: Literal["close", "discard"], *arguments: Any) -> Callable[[], object]:
        """Mark it as closed. Return a function that calls this method of its source, if this is the first time."""
        source, self._source = self._source, None
        self._finaliser.detach()
        return functools.partial(getattr(source, method), *arguments) if source and os.getpid() == self._pid else tuple


def _close_dropped(source: Source, pid: int) -> None:
    if os.getpid() == pid:
        may_wait = source.mark_dropped() and coroutines.running_loop() is None
        waits.run_from_finaliser(functools.partial(_close_quietly, source), _DROP_SECONDS if may_wait else 0)


def _close_quietly(source: Source) -> None:
    with log.ignoring("closing a stream that was dropped", Exception):
        source.close()
