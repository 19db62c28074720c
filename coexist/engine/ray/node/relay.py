"""Passes the requests of a worker on a node to its caller, which must fetch them, and brings the answers back."""

import itertools
import queue
import threading
from collections import deque
from collections.abc import Callable

from coexist.base import waits
from coexist.engine.ray import ray_payloads
from coexist.engine.ray.messages import RelayedRequest
from coexist.errors import TransferError
from coexist.pickling import exceptions
from coexist.protocol.requests import ABANDONED, Answer, AnswerHeader, Request

_CHECK_SECONDS = 0.05


class _Waiting:
    """A request that has not been answered."""

    def __init__(self) -> None:
        self.answer = ABANDONED
        self.is_answered = waits.Latch()

    def finish(self, answer: Answer) -> None:
        self.answer = answer
        self.is_answered.set()


class RequestRelay:
    """Holds one slot's requests. Those of the call's thread go with a poll, and so stay in order with the output."""

    def __init__(self, announce: Callable[[], None]) -> None:
        """`announce` ends the wait of the poll that is under way."""
        self._announce = announce
        self._numbers = itertools.count()
        self._waiting: dict[int, _Waiting] = {}
        self._of_call: deque[RelayedRequest] = deque(maxlen=1)  # An earlier one has been given up.
        self._of_threads: queue.SimpleQueue[RelayedRequest | None] = queue.SimpleQueue()
        self._is_closed = False

    #: The user's code never runs on a node's actor.
    is_in_callback = False

    @property
    def is_busy(self) -> bool:
        """Whether any request is waiting for its answer."""
        return bool(self._waiting)

    def serve(self, request: Request) -> Answer:
        """Wait for the caller's answer, unless the call is stopped or the slot is closed first."""
        try:
            payload = ray_payloads.export_payload(request.payloads.pop(), "a value to the caller")
        except TransferError as error:
            records, packed = exceptions.pack(error, request.pool)
            return Answer(AnswerHeader(records), packed)
        watch = request.watch
        number = next(self._numbers)
        waiting = self._waiting[number] = _Waiting()
        relayed = RelayedRequest(
            number, request.header, payload, threading.get_ident(), bool(watch and watch.has_timeout)
        )
        if watch:
            self._of_call.append(relayed)
            self._announce()
        else:
            self._of_threads.put(relayed)
        while not waiting.is_answered.wait(_CHECK_SECONDS):
            if self._is_closed or (watch and watch.is_stopped()):
                self._waiting.pop(number, None)
                return ABANDONED
        header, payloads = waiting.answer
        return Answer(header, list(map(ray_payloads.ShmImporter(request.pool).import_payload, payloads)))

    def take_for_call(self) -> RelayedRequest | None:
        """Return the request of the call's thread, if there is a new one."""
        request = self._of_call.pop() if self._of_call else None
        return request if request and self.is_waiting(request.number) else None

    def wait_for_threads(self) -> RelayedRequest | None:
        """Return the next request of any other thread, or None once the slot is closed."""
        return self._of_threads.get()

    def is_waiting(self, number: int) -> bool:
        """Return whether the request's answer is still wanted."""
        return number in self._waiting

    def answer(self, number: int, answer: Answer) -> None:
        """Take the caller's answer, whose payloads are in Ray's form."""
        if waiting := self._waiting.pop(number, None):
            waiting.finish(answer)

    def close(self) -> None:
        """Give up every request."""
        self._is_closed = True
        self._of_threads.put(None)
