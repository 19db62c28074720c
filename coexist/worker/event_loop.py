"""The event loop on which a worker runs `async def` functions. It lasts from the first until the worker ends.

It runs on the calls' own thread, so a coroutine has the same thread-local settings as a function. Tasks that a call
leaves behind go on while the worker is idle, and during later asynchronous calls.
"""

import contextlib
import contextvars
import functools
import threading
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator
from types import AsyncGeneratorType, CoroutineType
from typing import TYPE_CHECKING, Any

from coexist.base import coroutines, waits
from coexist.ipc.sockets import MessageSocket

if TYPE_CHECKING:
    import asyncio

_this_thread = threading.local()


class EventLoop:
    """A loop that runs only when it is asked to, for one thread at a time."""

    def __init__(self) -> None:
        self.is_started = False
        #: That of the present call.
        self._task: asyncio.Task[Any] | None = None

    def run(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        """Run the coroutine, and return its result."""
        task = self._start(coroutine)
        try:
            self._run_until(task, bool)
            return task.result()
        finally:
            del task, coroutine  # An exception refers to this frame.

    def iterate(self, source: AsyncGenerator[Any, Any]) -> Generator[Any, None, None]:
        """Yield the source's items. One task makes them all, since a cancel scope or a context may span a `yield`."""
        loop = self._runner.get_loop()
        made: list[tuple[Any, asyncio.Future[bool]]] = []

        async def make_items() -> None:
            async with contextlib.aclosing(source):
                async for item in source:
                    made.append((item, is_wanted := loop.create_future()))
                    del item
                    loop.stop()
                    if not await is_wanted:
                        return

        task = self._start(make_items())
        while self._run_until(task, made.__len__):
            is_wanted = made[0][1]
            try:
                yield made.pop()[0]
            except GeneratorExit:
                _answer(is_wanted, False)
                self._run_until(task, bool)
                break
            _answer(is_wanted, True)
        task.result()

    def run_while_idle(self, socket: MessageSocket) -> None:
        """Run the tasks that calls have left, until the socket has input."""
        loop = self._runner.get_loop()
        loop.add_reader(socket.fileno(), loop.stop)
        while not socket.wait(0):
            with contextlib.suppress(SystemExit, KeyboardInterrupt):  # It has ended its task, and need not end more.
                loop.run_forever()
        loop.remove_reader(socket.fileno())

    def cancel_call(self) -> bool:
        """Cancel the call's coroutine if it is suspended, and return whether it was. A signal handler may call this."""
        task = self._task
        if task is None or getattr(task.get_coro(), "cr_running", False):
            return False
        task.get_loop().call_soon_threadsafe(task.cancel)
        return True

    def close(self) -> None:
        """Cancel the tasks that are left, and close the loop, as `asyncio.run` does at its end."""
        if self.is_started:
            self.is_started = False
            _outside_any_loop(vars(self).pop("_runner").close)

    @functools.cached_property
    def _runner(self) -> "asyncio.Runner":
        import asyncio

        self.is_started = True
        return asyncio.Runner(loop_factory=asyncio.new_event_loop)

    def _start(self, coroutine: Coroutine[Any, Any, Any]) -> "asyncio.Task[Any]":
        loop = self._runner.get_loop()
        task = loop.create_task(coroutine)
        task.add_done_callback(lambda _: loop.stop())
        return task

    def _run_until(self, task: "asyncio.Task[Any]", is_ready: Callable[[], object]) -> bool:
        """Run the loop until `is_ready()`, and return True, or until the task is done."""
        try:
            self._task = task
            while not (task.done() or is_ready()):
                _outside_any_loop(task.get_loop().run_forever)
        except BaseException:
            if not (task.cancel() or task.cancelled()):
                task.exception()  # It is the one that is being raised, so asyncio need not log it.
            raise
        finally:
            self._task = None
        return bool(is_ready())


def current() -> EventLoop:
    """Return this thread's loop."""
    loop: EventLoop = vars(_this_thread).get("loop") or vars(_this_thread).setdefault("loop", EventLoop())
    return loop


def call_with(loop: EventLoop, function: Callable[[], Any]) -> Any:
    """Call the function with this as the thread's loop, and `complete` its result."""
    outer, _this_thread.loop = current(), loop
    try:
        return complete(function())
    finally:
        _this_thread.loop = outer


def complete(result: Any) -> Any:
    """Return what a function has returned, but run a coroutine, and make an asynchronous generator a plain one."""
    if type(result) is CoroutineType:
        result = current().run(result)
    if type(result) is not AsyncGeneratorType:
        return result
    generator: Any = current().iterate(result)
    generator.__qualname__ = result.__qualname__
    return generator


def _answer(question: "asyncio.Future[bool]", answer: bool) -> None:
    if not question.done():  # A timeout in the generator may have cancelled it.
        question.set_result(answer)


def _outside_any_loop(function: Callable[[], object]) -> None:
    """Call the function on another thread if this one is running a loop, as an inline call's may be."""
    if coroutines.running_loop() is None:
        function()
    else:
        waits.run_in_thread(functools.partial(contextvars.copy_context().run, function), "coexist-loop").result()
