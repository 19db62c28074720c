"""Serves the requests of a worker's other threads, and those that it makes between calls.

worker's thread -- requests socket: its connection --> the thread "coexist-requests", which serves all workers
                <========= that connection =========> a thread "coexist-request" of its own, until it ends
"""

import contextlib
import select
import socket
import threading

from coexist.base import lifecycle, locks, log
from coexist.base.lifecycle import Phase
from coexist.ipc.connection import Connection
from coexist.ipc.pool import Pool
from coexist.ipc.sockets import MessageSocket
from coexist.protocol.requests import ABANDONED, Request, Serve, abandon

_lock = locks.rlock()
_listeners: dict[int, "RequestListener"] = {}  # By the descriptor of each open requests socket.
_epoll: "select.epoll | None" = None


class RequestListener:
    """Owns the caller's end of one worker's requests socket, and the connections that arrive on it."""

    def __init__(self, requests_socket: MessageSocket) -> None:
        self._socket = requests_socket
        self._serve: Serve = abandon
        self._connections: set[Connection[MessageSocket]] = set()

    def start(self, serve: Serve) -> None:
        """Begin to pass requests to `serve`."""
        self._serve = serve
        with _lock:
            _running_epoll().register(self._socket, select.EPOLLIN)
            _listeners[self._socket.fileno()] = self

    def close(self) -> None:
        """Close the socket and the idle connections. One whose request is running closes when that ends."""
        with _lock:
            self._stop_listening()
            self._socket.close()
            self._serve = abandon
            connections = list(self._connections)
        for connection in connections:
            connection.socket.shutdown(socket.SHUT_RDWR)

    def accept(self) -> None:
        """Start a thread for the connection that has arrived. Call this under `_lock`."""
        if not self._socket.wait(0):  # The event was for an earlier socket with this number.
            return
        try:
            _, [fd] = self._socket.receive()
        except (EOFError, OSError):
            self._stop_listening()
            self._socket.shutdown(socket.SHUT_RDWR)
            return
        connection = Connection(MessageSocket(fd))
        self._connections.add(connection)
        try:
            threading.Thread(target=self._serve_all, args=(connection,), name="coexist-request", daemon=True).start()
        except RuntimeError:  # The interpreter is exiting.
            self._drop(connection)

    def _serve_all(self, connection: Connection[MessageSocket]) -> None:
        pool = Pool()
        try:
            with contextlib.suppress(EOFError):
                while True:
                    self._serve_one(connection, pool)
        finally:
            pool.abandon()
            self._drop(connection)

    def _serve_one(self, connection: Connection[MessageSocket], pool: Pool) -> None:
        header, payloads, _ = connection.receive()
        if not payloads:  # The worker has stopped waiting for the last answer.
            return
        answer = ABANDONED
        with log.ignoring("serving a request of a worker's thread", BaseException):
            answer = self._serve(Request(header, payloads, pool, None))
        connection.send(*answer)

    def _drop(self, connection: Connection[MessageSocket]) -> None:
        with _lock:
            self._connections.discard(connection)
        connection.close()

    def _stop_listening(self) -> None:
        if _listeners.pop(self._socket.fileno(), None):
            _running_epoll().unregister(self._socket)


def _running_epoll() -> "select.epoll":
    """Return what the listening thread waits on, and start that thread the first time."""
    global _epoll
    if _epoll is None:
        _epoll = select.epoll()
        threading.Thread(target=_listen_forever, args=(_epoll,), name="coexist-requests", daemon=True).start()
    return _epoll


def _listen_forever(epoll: "select.epoll") -> None:
    while True:
        for fd, _events in epoll.poll():
            with _lock:
                if fd in _listeners:
                    _listeners[fd].accept()


@lifecycle.hook(Phase.FORGET_PARENT)
def _forget_parents_listeners() -> None:
    global _epoll
    if _epoll is not None:
        _epoll.close()
    _epoll = None
    _listeners.clear()
