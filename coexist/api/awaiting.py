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
from coexist.worker.objects import Kind

T = TypeVar("T")

# Copying this takes about as long as starting a thread.
_SMALL_BYTES = 1 << 20


def gives_future(kind: Kind) -> bool:
    """Return whether the user, who is calling a function of this kind, expects something to await."""
    if kind is Kind.COROUTINE:
        return coroutines.is_in_coroutine()
    return kind is Kind.WRAPPED_COROUTINE and coroutines.is_awaited()


def are_small(arguments: Iterable[Any]) -> bool:
    """Return whether these arguments are quick to pack."""
    parts = tuple(arguments)
    if not fastpath.may_accept(parts):
        return False
    return sum(len(each) if type(each) in (str, bytes) else getattr(each, "nbytes", 0) for each in parts) < _SMALL_BYTES


def submit_on_thread(submit: Callable[[], BaseFuture[T]]) -> BaseFuture[T]:
    """Pack and submit a call on a thread, as if on this one, and return a future for its outcome at once."""
    context = contextvars.copy_context()
    context.run(isolation.site_elsewhere.set, isolation.call_site())
    with_settings = functools.partial(thread_settings.run_with, thread_settings.read(), submit)
    return _SubmittedLater(waits.run_in_thread(functools.partial(context.run, with_settings), "coexist-submit"))


async def on_thread(function: Callable[[], T]) -> T:
    """Call a function that blocks, on a thread. If the await is cancelled, the function still runs to its end."""
    future = waits.run_in_thread(function, "coexist-await")
    await coroutines.until_done(future)
    return future.result()


class _SubmittedLater(BaseFuture[T]):
    """Follows the future that a thread is about to make."""

    def __init__(self, submission: Future[BaseFuture[T]]) -> None:
        super().__init__()
        self._submission: Future[BaseFuture[T]] | None = submission
        submission.add_done_callback(self._follow)

    def abandon(self) -> None:
        self.cancel()

    def _wait(self, timeout: float | None) -> None:
        self._done.wait(timeout)

    def _on_done(self) -> None:
        submission, self._submission = self._submission, None
        if submission and self.cancelled():
            submission.add_done_callback(_abandon)

    def _follow(self, submission: Future[BaseFuture[T]]) -> None:
        followed: Future[Any] = submission.result() if submission.exception() is None else submission
        Future.add_done_callback(followed, self._copy)

    def _copy(self, done: Future[Any]) -> None:
        if done.cancelled():
            self.cancel()
        if not self.set_running_or_notify_cancel():
            return
        if (error := Future.exception(done)) is None:
            self.set_result(done.result())
        else:
            self.set_exception(error)


def _abandon(submission: Future[BaseFuture[T]]) -> None:
    if submission.exception() is None:
        submission.result().abandon()
