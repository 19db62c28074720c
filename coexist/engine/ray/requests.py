"""Serves, in the caller, the requests of a worker on a Ray node. node/relay.py is the other end.

the call's thread  -- with a poll ----------------------> the thread that made the call
any other thread   -- `next_request`, always pending ---> a thread "coexist-request" for each
                   <- `answer` --------------------------
"""

import contextvars
import functools
from concurrent.futures import Future
from typing import Any

from coexist.base import log, stoppable
from coexist.engine.base import StopCheck
from coexist.engine.ray import ray_payloads
from coexist.engine.ray.actors import ActorHandle
from coexist.engine.ray.messages import RelayedRequest
from coexist.errors import TransferError, WorkerDied
from coexist.ipc.pool import Pool
from coexist.pickling import exceptions
from coexist.protocol.requests import ABANDONED, Answer, AnswerHeader, CallWatch, Request, Serve, abandon


class RayRequestServer:
    """Runs the requests of one slot, in the context of its latest call."""

    def __init__(self, actor: ActorHandle, slot: int) -> None:
        self._actor = actor
        self._slot = slot
        self._serve: Serve = abandon
        self._context = contextvars.copy_context()
        self._pool = Pool()
        #: By the thread on the node that waits for their answers. Each ends when it is dropped.
        self._threads: dict[int, tuple[stoppable.HelperThread, Pool]] = {}

    def begin_call(self, context: contextvars.Context, serve: Serve | None) -> None:
        """Serve in this context from now on. The first call gives `serve`."""
        self._context = context
        if serve is not None and self._serve is abandon:
            self._serve = serve
            self._listen()

    def serve_for_call(self, request: RelayedRequest, stop: StopCheck) -> None:
        """Serve a request that has come with a poll. No poll is sent meanwhile, so the watch passes `stop` on."""

        def is_stopped() -> bool:
            with log.ignoring("asking a Ray node about a request", WorkerDied):
                return not self._actor.call("is_waiting", self._slot, request.number, stop())
            return True

        self._answer(request, self._pool, CallWatch(is_stopped, request.has_timeout))

    def close(self) -> None:
        """Give up the shared memory that is kept for reuse."""
        self._pool.abandon()

    def _listen(self) -> None:
        self._actor.submit("next_request", self._slot).future().add_done_callback(self._dispatch)

    def _dispatch(self, arrived: Future[Any]) -> None:
        """Pass a thread's request on. Ray's own thread calls this, and must neither wait nor call Ray."""
        request = None if arrived.exception() else arrived.result()
        if request is None:
            self._threads.clear()
            return
        if request.thread not in self._threads:
            self._threads[request.thread] = (stoppable.HelperThread("coexist-request"), Pool())
        thread, pool = self._threads[request.thread]
        thread.submit(functools.partial(self._serve_for_thread, request, pool))

    def _serve_for_thread(self, request: RelayedRequest, pool: Pool) -> None:
        with log.ignoring("serving a request of a worker's thread", BaseException):
            self._listen()
            self._answer(request, pool, None)

    def _answer(self, relayed: RelayedRequest, pool: Pool, watch: CallWatch | None) -> None:
        answer = ABANDONED
        try:
            request = Request(relayed.header, [ray_payloads.import_payload(relayed.payload)], pool, watch)
            answer = _exported(self._context.copy().run(self._serve, request), pool)
        finally:
            with log.ignoring("answering a request from a Ray node", WorkerDied):  # The next poll raises it.
                self._actor.submit("answer", self._slot, relayed.number, answer)


def _exported(answer: Answer, pool: Pool) -> Answer:
    """Convert an answer for Ray or, if it cannot be, return the error that says why."""
    header, packed = answer
    exported: list[Any]
    if header.failure is None:
        try:
            exported = [ray_payloads.export_payload(each, "the caller's answer") for each in packed]
            return Answer(header, exported)
        except TransferError as error:
            records, packed = exceptions.pack(error, pool)
            header = AnswerHeader(records)
    exported = list(map(ray_payloads.export_if_possible, packed))
    return Answer(header, exported)
