"""Sends pickled messages and file descriptors over a Unix socket, and waits for them.

| body's length, number of descriptors | body | padding |, then one byte for each batch of descriptors
"""

import array
import contextlib
import errno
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

#: Starts each message: the body's length, and the number of descriptors that go with it.
PREFIX = struct.Struct("<QI")
# A message is padded to this, so that a short one takes a single read, which never runs into what follows it.
_MIN_MESSAGE_SIZE = 512
_MAX_READ_SIZE = 1 << 20
_MAX_FDS_PER_BATCH = 250  # The kernel takes at most 253.
_SPIN_SECONDS = 500e-6
_MAX_BACKOFF_WAITS = 100


def flags(*names: str) -> int:
    """Combine flags of `socket` into a plain int, which is quicker than an enum. Those that are missing count as 0."""
    return sum(int(getattr(socket, name, 0)) for name in names)


_MSG_NOSIGNAL = flags("MSG_NOSIGNAL")
_MSG_WAITALL = flags("MSG_WAITALL")
_MSG_CMSG_CLOEXEC = flags("MSG_CMSG_CLOEXEC")
_MSG_CTRUNC = flags("MSG_CTRUNC")


class _HasFileno(Protocol):
    def fileno(self) -> int: ...


T = TypeVar("T")
F = TypeVar("F", bound=_HasFileno)


class MessageSocket:
    """One end of a socket that carries messages. If the peer has gone, sending and receiving raise `EOFError`."""

    def __init__(self, fd: int) -> None:
        """Take ownership of `fd`."""
        os.set_inheritable(fd, False)
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, fileno=fd)
        self._socket.setblocking(True)  # Whatever `socket.setdefaulttimeout` says.
        self._on_stall: Callable[[float], None] = _keep_waiting
        lifecycle.close_in_children(self)

    def __repr__(self) -> str:
        return f"<MessageSocket fd={self.fileno()}>"

    @classmethod
    def pair(cls) -> tuple[Self, Self]:
        """Create two ends that are connected to each other."""
        left, right = socket.socketpair()
        return cls(left.detach()), cls(right.detach())

    def fileno(self) -> int:
        """Return the descriptor, or -1 once it is closed."""
        return self._socket.fileno()

    def watch_stalls(self, on_stall: Callable[[float], None]) -> None:
        """While the peer takes or gives no more of a message, keep calling `on_stall` with the seconds of that so far.

        It may raise to end the wait, which leaves part of a message in the socket.
        """
        self._on_stall = on_stall
        self._socket.setblocking(False)

    def send(self, message: object, fds: Sequence[int] = ()) -> int:
        """Send a message with copies of these descriptors, and return the message's length."""
        body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        frame = (PREFIX.pack(len(body), len(fds)) + body).ljust(_MIN_MESSAGE_SIZE)
        try:
            try:  # The first try is made here, to save a call.
                sent = self._socket.send(frame, _MSG_NOSIGNAL)
            except BlockingIOError:
                sent = 0
            while sent < len(frame):
                sent += self._when_ready(select.POLLOUT, self._socket.send, memoryview(frame)[sent:], _MSG_NOSIGNAL)
            if fds:
                for batch in _batches(fds):
                    self._when_ready(select.POLLOUT, send_fds, self._socket, batch)
        except ConnectionError:
            raise EOFError from None
        return len(body)

    def receive(self) -> tuple[Any, list[int]]:
        """Wait for the next message, and return it with its descriptors, which the caller must close."""
        try:
            try:
                frame = self._socket.recv(_MIN_MESSAGE_SIZE, _MSG_WAITALL)
            except BlockingIOError:
                frame = b""
            if len(frame) < _MIN_MESSAGE_SIZE:
                frame += self._read(_MIN_MESSAGE_SIZE - len(frame))
            length, fd_count = PREFIX.unpack_from(frame)
            if PREFIX.size + length > _MIN_MESSAGE_SIZE:
                frame += self._read(PREFIX.size + length - _MIN_MESSAGE_SIZE)
            message = pickle.loads(memoryview(frame)[PREFIX.size :])
            fds = self._read_fds(fd_count) if fd_count else []
        except ConnectionError:
            raise EOFError from None
        return message, fds

    def wait(self, timeout: float) -> bool:
        """Wait at most `timeout` seconds for a message or end of file, and return whether either came."""
        return bool(readable([self._socket], timeout))

    def has_room(self) -> bool:
        """Return whether a short message can be sent without waiting."""
        poll = select.poll()
        poll.register(self._socket, select.POLLOUT)
        return bool(poll.poll(0))

    def shutdown(self, how: int) -> None:
        """Shut the socket down. Unlike `close`, this is safe while another thread uses it, and wakes that thread."""
        with contextlib.suppress(OSError):  # It is already closed.
            self._socket.shutdown(how)

    def close(self) -> None:
        """Close this end. It may be closed more than once."""
        self._on_stall = _keep_waiting  # It may refer to this socket's owner.
        self._socket.close()

    def _when_ready(self, event: int, operation: Callable[..., T], *args: Any) -> T:
        """Return the result of a send or a read. Only a socket whose stalls are watched ever has to try again."""
        stalled = 0.0
        while True:
            try:
                return operation(*args)
            except BlockingIOError:
                poll = select.poll()
            poll.register(self._socket, event)
            if not poll.poll(signals.SLICE_SECONDS * 1000):
                stalled += signals.SLICE_SECONDS
                self._on_stall(stalled)

    def _read(self, length: int) -> bytes:
        """Read exactly this many bytes."""
        chunks = []
        while length:
            chunk = self._when_ready(select.POLLIN, self._socket.recv, min(length, _MAX_READ_SIZE), _MSG_WAITALL)
            if not chunk:
                raise EOFError
            chunks.append(chunk)
            length -= len(chunk)
        return b"".join(chunks)

    def _read_fds(self, count: int) -> list[int]:
        fds: list[int] = []
        try:
            while len(fds) < count:
                marker, batch = self._when_ready(select.POLLIN, receive_packet, self._socket, 1)
                if not marker:
                    raise EOFError
                fds += batch
        except BaseException:
            for fd in fds:
                os.close(fd)
            raise
        return fds


def _keep_waiting(_seconds: float) -> None:
    """Let a stall go on."""


# Descriptors


def send_fds(connection: socket.socket, fds: Sequence[int]) -> None:
    """Send descriptors in batches, each attached to one zero byte."""
    for batch in _batches(fds):
        rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", batch))
        connection.sendmsg([b"\0"], [rights], socket.MSG_NOSIGNAL)


def _batches(fds: Sequence[int]) -> list[Sequence[int]]:
    return [fds[start : start + _MAX_FDS_PER_BATCH] for start in range(0, len(fds), _MAX_FDS_PER_BATCH)]


def receive_packet(connection: socket.socket, size: int) -> tuple[bytes, list[int]]:
    """Receive at most `size` bytes, and return them with the descriptors that were attached."""
    fds = array.array("i")
    ancillary_size = socket.CMSG_SPACE(_MAX_FDS_PER_BATCH * fds.itemsize)
    data, ancillary, result_flags, _ = connection.recvmsg(size, ancillary_size, _MSG_CMSG_CLOEXEC)
    for _level, _kind, packed_fds in ancillary:
        fds.frombytes(packed_fds)
    if result_flags & _MSG_CTRUNC:
        for fd in fds:
            os.close(fd)
        raise OSError(errno.EMFILE, "Too many open files to receive a message. Raise `ulimit -n`.")
    return data, list(fds)


# Waiting


def poller(files: Sequence[_HasFileno]) -> Callable[[float], list[tuple[int, int]]]:
    """Return the `poll` method of a `select.poll` that watches these files for input.

    It takes a timeout in milliseconds, and returns descriptors with their events. One thread at a time may call it.
    """
    poll = select.poll()
    for file in files:
        poll.register(file, select.POLLIN)
    return poll.poll


def readable(files: Sequence[F], timeout: float = math.inf) -> list[F]:
    """Wait until any of the files has data or has ended, and return those. After `timeout` seconds, return none."""
    poll = poller(files)
    for seconds in signals.wait_slices(timeout):
        if ready := dict(poll(seconds * 1000)):
            return [file for file in files if file.fileno() in ready]
    return []


class SpinPoller:
    """A `poller` that spins for a moment before it sleeps, since waking up costs more than a short call does.

    When spinning finds nothing, the calls are long or the peer needs this core, so it backs off exponentially.
    """

    def __init__(self, files: Sequence[_HasFileno]) -> None:
        self._poll = poller(files)
        #: How many waits do not spin after the latest failure, and how many of those are still to come.
        self._backoff = 0
        self._backoff_left = 0

    def wait(self, milliseconds: float) -> list[tuple[int, int]]:
        """Wait for input, and return the descriptors that have any, with their events."""
        if self._backoff_left:
            self._backoff_left -= 1
            return self._poll(milliseconds)
        deadline = time.monotonic() + _SPIN_SECONDS
        while not (ready := self._poll(0)):
            if time.monotonic() > deadline:
                self._backoff = min(2 * self._backoff + 1, _MAX_BACKOFF_WAITS)
                self._backoff_left = self._backoff
                return self._poll(milliseconds)
        self._backoff = 0
        return ready
