"""Lets inline calls that would run at the same time in workers take turns, without making one wait for ever on another.

Taking turns keeps a debugger on one function, and keeps one function's seeds from another's. But a call that uses a
channel or `by_reference` starts at once, and one that leaves the process idle is taken to be waiting for the others.
"""

import contextlib
import functools
import threading
import time
from collections import deque
from concurrent.futures import Future
from typing import Any, NamedTuple

from coexist.base import waits
from coexist.engine.calls import PackedCall
from coexist.engine.client import Client, stop_calls
from coexist.engine.inline import for_another_thread, is_connected

# The process is idle if it uses less than this share of a core, for this long.
_IDLE_SHARE = 0.1
_IDLE_SECONDS = 0.5


class _Turn(NamedTuple):
    """One call, and the future of its outcome."""

    client: Client
    call: PackedCall
    future: Future[Any]

    def run(self) -> None:
        waits.run_into(self.future, functools.partial(self.client.run, self.call))


class Turns:
    """The inline calls of one launch or pipeline."""

    def __init__(self) -> None:
        self._all: list[_Turn] = []
        self._waiting: deque[_Turn] = deque()

    def add(self, client: Client, call: PackedCall) -> Future[Any]:
        """Return the future of a call that starts now, on a thread, if it `is_connected`, and otherwise in `run`."""
        turn = _Turn(client, for_another_thread(call), Future())
        self._all.append(turn)
        if is_connected(call):
            _start_thread(turn)
        else:
            self._waiting.append(turn)
        return turn.future

    def run(self) -> None:
        """Run the waiting calls in order on this thread, until one fails."""
        has_ended = waits.Latch()
        if len(self._waiting) > 1:
            waits.run_in_thread(functools.partial(self._start_rest_when_idle, has_ended), "coexist-inline")
        try:
            while turn := self._next():
                if any(each.future.done() and each.future.exception() is not None for each in self._all):
                    turn.future.set_result(None)
                else:
                    turn.run()
        finally:
            has_ended.set()

    def stop(self, grace: float) -> list[str]:
        """Interrupt the calls that still run, and return the names of those that go on nevertheless."""
        while turn := self._next():
            turn.future.set_result(None)
        running = [turn for turn in self._all if not turn.future.done()]
        self._all = []  # An exception in a future refers to a frame that refers to this.
        stop_calls([turn[:2] for turn in running], lambda: all(turn.future.done() for turn in running), grace)
        return [turn.call.label for turn in running if not turn.future.done()]

    def _next(self) -> _Turn | None:
        with contextlib.suppress(IndexError):
            return self._waiting.popleft()
        return None

    def _start_rest_when_idle(self, has_ended: waits.Latch) -> None:
        _wait_while_busy(has_ended)
        while not has_ended.is_set and (turn := self._next()):
            _start_thread(turn)


def give_turn(future: Future[Any]) -> None:
    """Wait until a submitted call has ended, or seems to be waiting for this thread."""
    has_ended = waits.Latch()
    # Not the future's own method, in which a signal's handler may raise.
    Future.add_done_callback(future, lambda _: has_ended.set())
    _wait_while_busy(has_ended)


def _wait_while_busy(has_ended: waits.Latch) -> None:
    """Wait until the latch is set, or the process is idle."""
    before = time.process_time()
    while not has_ended.wait(_IDLE_SECONDS) and time.process_time() - before > _IDLE_SHARE * _IDLE_SECONDS:
        before = time.process_time()


def _start_thread(turn: _Turn) -> None:
    threading.Thread(target=turn.run, name=f"coexist-inline {turn.call.label}", daemon=True).start()
