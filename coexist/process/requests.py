"""Receives one worker's requests and sends the answers. protocol/requests.py describes the messages."""

from collections.abc import Callable

from coexist.base.waits import Countdown
from coexist.ipc.connection import Connection, Message
from coexist.ipc.pool import Pool
from coexist.ipc.sockets import MessageSocket
from coexist.process.output import OutputForwarder
from coexist.process.request_threads import RequestListener
from coexist.protocol.requests import ABANDONED, Answer, CallWatch, Request, Serve, abandon


class RequestServer:
    """Passes each request on, after the output that came before it and in the context of the latest call."""

    def __init__(
        self, connection: Connection[MessageSocket], requests_socket: MessageSocket, forwarder: OutputForwarder
    ) -> None:
        """`connection` is the one that carries the calls."""
        self._connection = connection
        self._listener = RequestListener(requests_socket)
        self._forwarder = forwarder
        self._pool = Pool()
        self._serve: Serve = abandon
        self._is_answer_due = False

    def start(self, serve: Serve) -> None:
        """Pass the requests to `serve` from now on."""
        self._serve = serve
        self._listener.start(self._pass_on)

    def serve_for_call(self, message: Message, countdown: Countdown | None, is_gone: Callable[[], bool]) -> None:
        """Serve a request that has come on the call's connection. After an exception, call `abandon_unanswered`."""
        header, payloads, _ = message
        if not payloads:  # The worker has stopped waiting for the last answer.
            return

        def is_stopped() -> bool:
            try:
                if countdown:
                    countdown()
            except TimeoutError:
                return True
            # A worker that waits for an answer sends something only to say that it has stopped waiting.
            return is_gone() or (header.waits and self._connection.socket.wait(0))

        self._is_answer_due = header.waits
        answer = self._pass_on(Request(header, payloads, self._pool, CallWatch(is_stopped, countdown is not None)))
        if countdown:
            countdown()  # Before the answer, so that the call is stopped where it stands.
        self._send(answer)

    def abandon_unanswered(self) -> None:
        """Tell the worker that its request has been given up, if it is waiting for an answer."""
        self._send(ABANDONED)

    def close(self) -> None:
        """Serve nothing more."""
        self._listener.close()
        self._serve = abandon
        self._pool.abandon()

    def _pass_on(self, request: Request) -> Answer:
        self._forwarder.drain()
        return self._forwarder.context.copy().run(self._serve, request)

    def _send(self, answer: Answer) -> None:
        if self._is_answer_due:
            self._is_answer_due = False
            self._connection.send(*answer)
