"""Keeps the slow parts of a call off the event loop: its packing, and waits that have no future."""

import contextvars
import functools
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any, TypeVar

from coexist.api.base_future import BaseFuture
from coexist.base import coroutines, isolation, waits
from coexist.pickling import fastpath
from coexist.state import thread_settings

T = TypeVar("T")

# Copying this takes about as long as starting a thread.
_SMALL_BYTES = 1 << 20


def are_small(arguments: Iterable[Any]) -> bool:
    """Return whether these arguments are quick to pack."""
    parts = tuple(arguments)
    if not fastpath.may_accept(parts):
        return False
    return sum(len(each) if type(each) in (str, bytes) else getattr(each, "nbytes", 0) for each in parts) < _SMALL_BYTES


def submit_on_thread(submit: Callable[[], BaseFuture[T]]) -> Any:
    """Return an awaitable that packs and submits a call on a thread, as if on this one, and then awaits it."""
    context = contextvars.copy_context()
    context.run(isolation.site_elsewhere.set, isolation.call_site())
    with_settings = functools.partial(thread_settings.run_with, thread_settings.read(), submit)
    return _await_submitted(waits.run_in_thread(functools.partial(context.run, with_settings), "coexist-submit"))


async def on_thread(function: Callable[[], T]) -> T:
    """Call a function that blocks, on a thread. If the await is cancelled, the function still runs to its end."""
    future = waits.run_in_thread(function, "coexist-await")
    await coroutines.until_done(future)
    return future.result()


async def _await_submitted(submission: Future[BaseFuture[T]]) -> T:
    try:
        try:
            await coroutines.until_done(submission)
        except BaseException:
            submission.add_done_callback(_abandon)
            raise
        return await submission.result()
    finally:
        del submission  # An exception refers to this frame.


def _abandon(submission: Future[BaseFuture[T]]) -> None:
    if submission.exception() is None:
        submission.result().abandon()
