"""Tells whether the user's code is on an event loop, and waits there for a thread.

It uses asyncio only if the program has already imported it.
"""

import contextlib
import inspect
import opcode
import sys
from collections.abc import Callable, Generator
from concurrent.futures import Future
from types import FrameType
from typing import Any

from coexist.base import log

_ASYNC_FLAGS = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")
_CACHE, _JUMP, _GET_AWAITABLE = (opcode.opmap[name] for name in ("CACHE", "JUMP_FORWARD", "GET_AWAITABLE"))


def running_loop() -> Any:
    """Return the event loop that is running on this thread, or None."""
    module = sys.modules.get("_asyncio")
    return module and module._get_running_loop()


def is_in_coroutine() -> bool:
    """Return whether coexist was called from an `async def`. A notebook's plain cell has a loop, but is in none."""
    if running_loop() is None:
        return False
    frame = _users_frame()
    while frame.f_back and frame.f_code.co_name in _COMPREHENSIONS:
        frame = frame.f_back
    return bool(frame.f_code.co_flags & _ASYNC_FLAGS)


def is_awaited() -> bool:
    """Return whether the user's next step is to await what coexist returns, and so cannot be to change an argument."""
    if running_loop() is None:
        return False
    frame = _users_frame()
    if "run_in_executor" in frame.f_code.co_names:  # uvloop's has no frame, and promises the order of submission.
        return False
    code = frame.f_code.co_code
    position = frame.f_lasti + 2
    while position < len(code) and code[position] in (_CACHE, _JUMP):  # A conditional expression ends in a jump.
        position += 2 + 2 * code[position + 1] * (code[position] == _JUMP)
    return position < len(code) and code[position] == _GET_AWAITABLE


class until_done:
    """An awaitable that ends once the future is done. Cancelling it leaves the future alone."""

    def __init__(self, future: Future[Any]) -> None:
        self._future = future

    def __await__(self) -> Generator[Any, None, None]:
        if self._future.done():
            return
        loop = sys.modules["asyncio"].get_running_loop()
        waiter = loop.create_future()
        # Not a subclass's method, which may use another thread.
        Future.add_done_callback(self._future, lambda _: call_on(loop, _set_unless_cancelled, waiter))
        yield from waiter


def call_on(loop: Any, function: Callable[..., object], *args: Any) -> None:
    """Have the loop call a function, unless it has been closed. Any thread may ask."""
    with contextlib.suppress(RuntimeError):
        loop.call_soon_threadsafe(function, *args)


def _set_unless_cancelled(waiter: Any) -> None:
    if not waiter.done():
        waiter.set_result(None)


def _users_frame() -> FrameType:
    frame = sys._getframe(2)
    while frame.f_back and log.is_own_frame(frame):
        frame = frame.f_back
    return frame
