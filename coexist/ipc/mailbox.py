"""A connection on which sending never blocks, however much is unread, and which outlives its sender.

A socket holds a few hundred messages. So these are appended to an anonymous file, and the socket is only a bell:
it wakes the peer, and carries descriptors and a third party's notices.

Each direction has two files, which take turns: the sender moves on from a long one once the other is empty, and the
receiver then truncates the one that it has read. That needs no hole punching, which gVisor refuses.
"""

import contextlib
import io
import os
import pickle
import socket
from collections.abc import Sequence
from typing import Any

from coexist.base import lifecycle, linux, signals
from coexist.ipc import sockets
from coexist.ipc.sockets import HEADER

with contextlib.suppress(ImportError):  # `import coexist` must work on Windows.
    import fcntl
    import termios

_RING = b"\0"
_NONE_UNHEARD = bytes(4)
_AT_ONCE = sockets.flags("MSG_DONTWAIT", "MSG_NOSIGNAL")
_LONGEST_PACKET = _READ_AHEAD = 1 << 16
_LONG_FILE = 1 << 17
_MOVED_ON = HEADER.pack(0, 0)


class Post:
    """Both ends of a connection, in the hands of the third party that gives them out."""

    def __init__(self) -> None:
        self._bells = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._files = [open(linux.anonymous_file("coexist-mail"), "rb", 0) for _ in range(4)]  # noqa: SIM115
        lifecycle.close_in_children(self)

    def end(self, side: int) -> list[int]:
        """The descriptors for a `Mailbox`."""
        inboxes, outboxes = self._files[side::2], self._files[1 - side :: 2]
        return [self._bells[side].fileno(), *(file.fileno() for file in inboxes + outboxes)]

    def notify(self, side: int, notice: object) -> None:
        with contextlib.suppress(OSError):
            self._bells[1 - side].send(pickle.dumps(notice), _AT_ONCE)

    def close(self) -> None:
        for bell in self._bells:
            bell.close()
        for file in self._files:
            file.close()


class Mailbox:
    """One end. It has `MessageSocket`'s `send` and `receive`, but receive only once `has_message`."""

    def __init__(self, bell: int, inbox: int, next_inbox: int, outbox: int, next_outbox: int) -> None:
        self._bell = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET, fileno=bell)
        self._bell.setblocking(True)
        self._inbox, self._next_inbox = io.FileIO(inbox, "r+"), io.FileIO(next_inbox, "r+")
        self._outbox, self._next_outbox = io.FileIO(outbox, "w"), io.FileIO(next_outbox, "w")
        self._poll = sockets.poller([self._bell])
        #: What has been read of the inbox, and how much of that has been taken.
        self._unread, self._taken = b"", 0
        self._read = self._written = 0
        self._fds: list[int] = []
        #: The third party's latest.
        self.notice: Any = None
        self.hung_up = False
        lifecycle.close_in_children(self)

    def send(self, message: object, fds: Sequence[int] = ()) -> int:
        body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        try:
            if fds:
                sockets.send_fds(self._bell, fds)
            self._written += HEADER.size + len(body)
            moves_on = self._written > _LONG_FILE and not os.fstat(self._next_outbox.fileno()).st_size
            unwritten = memoryview(HEADER.pack(len(body), len(fds)) + body + (_MOVED_ON if moves_on else b""))
            while unwritten:
                unwritten = unwritten[self._outbox.write(unwritten) :]
            if moves_on:
                self._outbox, self._next_outbox = self._next_outbox, self._outbox
                self._written = self._outbox.seek(0)
            # One unheard ring is enough, and more would fill the socket.
            if fcntl.ioctl(self._bell.fileno(), termios.TIOCOUTQ, _NONE_UNHEARD) == _NONE_UNHEARD:
                self._bell.send(_RING, _AT_ONCE)
        except (ConnectionError, BlockingIOError):
            pass
        return len(body)

    def wait(self, timeout: float) -> None:
        """It may return early."""
        self._poll(min(timeout, signals.SLICE_SECONDS) * 1000)

    def listen(self) -> None:
        """Take in what the bell has brought. Look for messages after this, never only before it."""
        while not self.hung_up and self._poll(0):
            try:
                packet, fds = sockets.receive_packet(self._bell, _LONGEST_PACKET)
            except ConnectionResetError:  # What was sent before can still be read.
                continue
            self._fds += fds
            self.hung_up = not packet
            if packet and packet != _RING:
                self.notice = pickle.loads(packet)

    def has_message(self) -> bool:
        """A sender that was killed may have left half of one."""
        while True:
            if self._unread.startswith(_MOVED_ON, self._taken):
                self._inbox.truncate(0)
                self._inbox, self._next_inbox = self._next_inbox, self._inbox
                self._unread, self._taken, self._read = b"", 0, 0
            wanted = HEADER.size - (len(self._unread) - self._taken)
            if wanted <= 0 and (wanted := wanted + HEADER.unpack_from(self._unread, self._taken)[0]) <= 0:
                return True
            if not (more := os.pread(self._inbox.fileno(), max(wanted, _READ_AHEAD), self._read)):
                return False
            self._unread, self._taken = self._unread[self._taken :] + more, 0
            self._read += len(more)

    def receive(self) -> tuple[Any, list[int]]:
        length, count = HEADER.unpack_from(self._unread, self._taken)
        message = pickle.loads(memoryview(self._unread)[self._taken + HEADER.size :])
        self._taken += HEADER.size + length
        if self._taken == len(self._unread):
            self._unread, self._taken = b"", 0
        if count > len(self._fds):
            self.listen()
        fds, self._fds = self._fds[:count], self._fds[count:]
        if length > _LONG_FILE:
            self.has_message()  # So that its file is truncated now, and not at the next message.
        return message, fds

    def wake(self) -> None:
        """Safe while another thread listens, which then finds the line hung up."""
        with contextlib.suppress(OSError):
            self._bell.shutdown(socket.SHUT_RD)

    def close(self) -> None:
        for each in (self._bell, self._inbox, self._next_inbox, self._outbox, self._next_outbox):
            each.close()
        self._unread, self._taken = b"", 0
        while self._fds:
            os.close(self._fds.pop())
