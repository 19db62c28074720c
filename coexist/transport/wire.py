"""Messages of plain data, and file descriptors, over a Unix socket."""

import array
import contextlib
import os
import pickle
import select
import socket
import struct
import weakref
from collections.abc import Sequence
from typing import Any, Self

_HEADER = struct.Struct("<QI")  # The body's length, and the number of descriptors after it.
_MOST_FDS = 250  # The kernel takes at most 253 at once.
_LONGEST_POLL = 86_400.0  # poll() counts milliseconds in a C int.

_wires: weakref.WeakSet["Wire"] = weakref.WeakSet()


class Wire:
    """One end of a connection. A peer that has gone is an `EOFError`, whether sending or receiving."""

    def __init__(self, fd: int) -> None:
        os.set_inheritable(fd, False)
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, fileno=fd)
        self._socket.setblocking(True)  # Whatever `socket.setdefaulttimeout` says.
        _wires.add(self)

    @classmethod
    def pair(cls) -> tuple[Self, Self]:
        left, right = socket.socketpair()
        return cls(left.detach()), cls(right.detach())

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, message: object, fds: Sequence[int] = ()) -> None:
        body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        try:
            self._socket.sendall(_HEADER.pack(len(body), len(fds)) + body, socket.MSG_NOSIGNAL)
            for start in range(0, len(fds), _MOST_FDS):
                rights = (
                    socket.SOL_SOCKET,
                    socket.SCM_RIGHTS,
                    array.array("i", fds[start : start + _MOST_FDS]),
                )
                self._socket.sendmsg([b"\0"], [rights], socket.MSG_NOSIGNAL)
        except ConnectionError:
            raise EOFError from None

    def receive(self) -> tuple[Any, list[int]]:
        """The next message and its descriptors, which the caller must close."""
        try:
            length, count = _HEADER.unpack(self._read(_HEADER.size))
            return pickle.loads(self._read(length)), self._read_fds(count)
        except ConnectionError:
            raise EOFError from None

    def wait(self, timeout: float) -> bool:
        """Whether a message, or the end, came within `timeout` seconds."""
        poller = select.poll()
        poller.register(self._socket, select.POLLIN)
        while timeout > _LONGEST_POLL:
            if poller.poll(_LONGEST_POLL * 1000):
                return True
            timeout -= _LONGEST_POLL
        return bool(poller.poll(timeout * 1000))

    def shutdown(self, how: int) -> None:
        """Unlike `close`, this is safe while another thread uses the wire, and wakes it."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(how)

    def close(self) -> None:
        self._socket.close()

    def _read(self, length: int) -> bytes:
        chunks = []
        while length:
            chunks.append(self._socket.recv(length, socket.MSG_WAITALL))
            if not chunks[-1]:
                raise EOFError
            length -= len(chunks[-1])
        return b"".join(chunks)

    def _read_fds(self, count: int) -> list[int]:
        fds = array.array("i")
        while len(fds) < count:
            room = socket.CMSG_SPACE(_MOST_FDS * fds.itemsize)
            marker, rights, flags, _ = self._socket.recvmsg(1, room, socket.MSG_CMSG_CLOEXEC)
            for _level, _kind, data in rights:
                fds.frombytes(data)
            if not marker or flags & socket.MSG_CTRUNC:
                for fd in fds:
                    os.close(fd)
                raise (OSError("Too many open files to receive a message. Raise `ulimit -n`.") if marker else EOFError)
        return list(fds)


def _close_all() -> None:
    # A forked child that kept these open would hide its parent's death from the peer.
    for wire in list(_wires):
        wire.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_all)
