"""Asks the shim's sleep layer in a process to sleep or to wake. shim/sleep/control.c answers, on a native thread."""

import contextlib
import socket
import struct
from typing import NamedTuple

from coexist.base import cuda, lifecycle, locks

#: The status with which a sleep is refused while a thread is in a long call of the driver, or is capturing a graph.
BUSY = 600
OUT_OF_MEMORY = 2

_QUERY, _SLEEP, _WAKE = range(3)
_REQUEST = struct.Struct("2Q")
_REPLY = struct.Struct("7Q")
_QUERY_SECONDS = 0.02


class SleepState(NamedTuple):
    """The layer's answer to a request."""

    #: CUDA's status for the sleep or the wake.
    status: int = 0
    is_asleep: bool = False
    #: How many threads are waiting for the wake.
    waiting_threads: int = 0
    #: When any thread last used the GPU, by `time.monotonic`.
    last_use: float = 0.0
    movable_bytes: int = 0
    host_bytes: int = 0


class SleepControl:
    """One end of a socket whose other end is for `serve`. A request raises `EOFError` once the process has gone."""

    def __init__(self) -> None:
        self._socket, self.other_end = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        lifecycle.close_in_children(self._socket)
        lifecycle.close_in_children(self.other_end)
        self._lock = locks.lock()
        self._number = 0
        self._is_answered = True
        #: The latest answer.
        self.state = SleepState()
        #: Whether the process is known to have gone.
        self.has_ended = False

    def refresh(self) -> None:
        """Update `state`, unless that would mean a wait of more than a moment."""
        if self._lock.acquire(False):
            try:
                with contextlib.suppress(TimeoutError, EOFError):
                    if self._is_answered:  # Otherwise a stopped process would collect them.
                        self._send(_QUERY)
                    self._receive(_QUERY_SECONDS)
            finally:
                self._lock.release()

    def query(self) -> SleepState:
        """Return the present state."""
        return self._ask(_QUERY)

    def sleep(self) -> SleepState:
        """Move the process's memory to the host, or as the status says, leave it all as it was."""
        return self._ask(_SLEEP)

    def wake(self) -> SleepState:
        """Move it back, or as the status says, leave it all asleep."""
        return self._ask(_WAKE)

    def close(self, *, wait: bool = True) -> None:
        """End any request, and close the socket. A finaliser may call this with `wait=False`."""
        self.other_end.close()
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        if self._lock.acquire(wait):
            try:
                self._socket.close()
            finally:
                self._lock.release()

    def _ask(self, action: int) -> SleepState:
        with self._lock:
            self._send(action)
            self._receive(None)
            return self.state

    def _send(self, action: int) -> None:
        self._number += 1
        self._is_answered = False
        try:
            self._socket.send(_REQUEST.pack(self._number, action), socket.MSG_NOSIGNAL)
        except OSError:
            self.has_ended = True
            raise EOFError from None

    def _receive(self, timeout: float | None) -> None:
        """Read replies up to that of the latest request."""
        number = 0
        while number != self._number:
            try:
                self._socket.settimeout(timeout)
                number, status, is_asleep, waiting, last_use, *sizes = _REPLY.unpack(self._socket.recv(_REPLY.size))
            except TimeoutError:
                raise
            except (OSError, struct.error):
                self.has_ended = True
                raise EOFError from None
            self.state = SleepState(status, bool(is_asleep), waiting, last_use / 1000, *sizes)
        self._is_answered = True


def serve(fd: int) -> None:
    """Have the sleep layer of this process answer on the socket. Call this before anything allocates."""
    if error := cuda.library().coexist_serve_sleep(fd):
        raise OSError(error, "The thread that puts the process to sleep cannot start")
