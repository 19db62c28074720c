"""Messages of plain data, and file descriptors, over a Unix socket."""

import array
import contextlib
import math
import os
import pickle
import select
import socket
import struct
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol, Self, TypeVar

from coexist.base import lifecycle, signals

HEADER = struct.Struct("<QI")  # The body's length, and the number of descriptors after it.
# A message is padded to this, so that a short one takes a single read, which never runs into what follows it.
_SHORTEST = 512
_EAGER_SECONDS, _MOST_WAITS_OF_REST = 500e-6, 100
_MOST_FDS = 250  # The kernel takes at most 253 at once.


def flags(*names: str) -> int:
    """As a plain number, which is quicker than an enum. Other systems lack some."""
    return sum(int(getattr(socket, name, 0)) for name in names)


_NO_SIGNAL, _WAIT_ALL, _CLOSE_ON_EXEC, _CUT_SHORT = map(
    flags, ("MSG_NOSIGNAL", "MSG_WAITALL", "MSG_CMSG_CLOEXEC", "MSG_CTRUNC")
)


class _File(Protocol):
    def fileno(self) -> int: ...


F = TypeVar("F", bound=_File)


class MessageSocket:
    """One end of a connection. A peer that has gone is an `EOFError`, whether sending or receiving."""

    def __init__(self, fd: int) -> None:
        os.set_inheritable(fd, False)
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, fileno=fd)
        self._socket.setblocking(True)  # Whatever `socket.setdefaulttimeout` says.
        lifecycle.close_in_children(self)

    @classmethod
    def pair(cls) -> tuple[Self, Self]:
        left, right = socket.socketpair()
        return cls(left.detach()), cls(right.detach())

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, message: object, fds: Sequence[int] = ()) -> int:
        """Returns the message's length."""
        body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        try:
            self._socket.sendall((HEADER.pack(len(body), len(fds)) + body).ljust(_SHORTEST), _NO_SIGNAL)
            if fds:
                send_fds(self._socket, fds)
        except ConnectionError:
            raise EOFError from None
        return len(body)

    def receive(self) -> tuple[Any, list[int]]:
        """The next message and its descriptors, which the caller must close."""
        try:
            data = self._socket.recv(_SHORTEST, _WAIT_ALL)
            if len(data) < _SHORTEST:
                data += self._read(_SHORTEST - len(data))
            length, count = HEADER.unpack_from(data)
            if HEADER.size + length > _SHORTEST:
                data += self._read(HEADER.size + length - _SHORTEST)
            return pickle.loads(memoryview(data)[HEADER.size :]), self._read_fds(count) if count else []
        except ConnectionError:
            raise EOFError from None

    def wait(self, timeout: float) -> bool:
        """Whether a message, or the end, came within `timeout` seconds."""
        return bool(readable([self._socket], timeout))

    def has_room(self) -> bool:
        """Whether a short message can be sent without waiting."""
        poller = select.poll()
        poller.register(self._socket, select.POLLOUT)
        return bool(poller.poll(0))

    def shutdown(self, how: int) -> None:
        """Unlike `close`, this is safe while another thread uses the wire, and wakes it."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(how)

    def close(self) -> None:
        self._socket.close()

    def _read(self, length: int) -> bytes:
        chunks = [self._socket.recv(length, _WAIT_ALL)]
        while length := length - len(chunks[-1]):
            if not chunks[-1]:
                raise EOFError
            chunks.append(self._socket.recv(length, _WAIT_ALL))
        return b"".join(chunks)

    def _read_fds(self, count: int) -> list[int]:
        fds: list[int] = []
        try:
            while len(fds) < count:
                marker, more = receive_packet(self._socket, 1)
                if not marker:
                    raise EOFError
                fds += more
        except BaseException:
            for fd in fds:
                os.close(fd)
            raise
        return fds


def poller(files: Sequence[_File]) -> Callable[[float], list[tuple[int, int]]]:
    """Waits that many milliseconds at most, and gives descriptors with their events. For one thread at a time."""
    made = select.poll()
    for file in files:
        made.register(file, select.POLLIN)
    return made.poll


class SpinPoller:
    """Looks again and again for a moment before it sleeps, since waking up costs more than a short call does."""

    def __init__(self, files: Sequence[_File]) -> None:
        self._poll = poller(files)
        self._rest = self._last_rest = 0

    def wait(self, milliseconds: float) -> list[tuple[int, int]]:
        """As a `poller` does."""
        if self._rest:
            self._rest -= 1
            return self._poll(milliseconds)
        deadline = time.monotonic() + _EAGER_SECONDS
        while not (ready := self._poll(0)):
            if time.monotonic() > deadline:  # The calls are long, or the peer needs this core.
                self._rest = self._last_rest = min(2 * self._last_rest + 1, _MOST_WAITS_OF_REST)
                return self._poll(milliseconds)
        self._last_rest = 0
        return ready


def readable(files: Sequence[F], timeout: float = math.inf) -> list[F]:
    """Those that have data or have ended, as soon as any does. Empty after `timeout` seconds."""
    poll = poller(files)
    for nap in signals.wait_slices(timeout):
        if ready := dict(poll(nap * 1000)):
            return [file for file in files if file.fileno() in ready]
    return []


def send_fds(connection: socket.socket, fds: Sequence[int]) -> None:
    """Each batch rides on one zero byte."""
    for start in range(0, len(fds), _MOST_FDS):
        rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds[start : start + _MOST_FDS]))
        connection.sendmsg([b"\0"], [rights], socket.MSG_NOSIGNAL)


def receive_packet(connection: socket.socket, size: int) -> tuple[bytes, list[int]]:
    fds = array.array("i")
    data, rights, outcome, _ = connection.recvmsg(size, socket.CMSG_SPACE(_MOST_FDS * fds.itemsize), _CLOSE_ON_EXEC)
    for _level, _kind, packed in rights:
        fds.frombytes(packed)
    if outcome & _CUT_SHORT:
        for fd in fds:
            os.close(fd)
        raise OSError("Too many open files to receive a message. Raise `ulimit -n`.")
    return data, list(fds)
