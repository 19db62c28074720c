"""A transport on which sending never blocks, however much is unread, and whose messages outlive their sender.

    sender -- appends messages --> two anonymous files, in turn -- reads, truncates --> receiver
           -- wake-ups and descriptors ------> doorbell socket ----------------------->
    creator of the pair -- control messages ------^

A socket holds only a few hundred messages, so they go in files. Each direction has two. The sender switches from a long
one once the other is empty, and the receiver then truncates the one that it has read. That needs no hole punching,
which gVisor lacks.
"""

import contextlib
import io
import os
import pickle
import socket
from collections.abc import Sequence
from typing import Any

from coexist.base import lifecycle, linux, log, signals
from coexist.ipc import sockets
from coexist.ipc.sockets import PREFIX

with contextlib.suppress(ImportError):  # `import coexist` must work on Windows.
    import fcntl
    import termios

#: The packet that only wakes the peer. `sockets.send_fds` sends its descriptors with the same one.
_WAKE_UP = b"\0"
#: The C int by which TIOCOUTQ says that the peer has read every packet.
_NOTHING_QUEUED = bytes(4)
_SEND_FLAGS = sockets.flags("MSG_DONTWAIT", "MSG_NOSIGNAL")
_MAX_PACKET_SIZE = 1 << 16
_READ_AHEAD = 1 << 16
#: The sender switches files after this many bytes, and ends the old one with the marker.
_SWITCH_SIZE = 1 << 17
_SWITCH_MARKER = PREFIX.pack(0, 0)


class MailboxPair:
    """The descriptors of two connected mailboxes, sides 0 and 1, kept by the process that hands them out."""

    def __init__(self) -> None:
        self._doorbells = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._files = [io.FileIO(linux.anonymous_file("coexist-mail")) for _ in range(4)]
        lifecycle.close_in_children(self)

    def fds(self, side: int) -> list[int]:
        """Return the arguments for one side's `Mailbox`."""
        inboxes = self._files[side::2]
        outboxes = self._files[1 - side :: 2]
        return [self._doorbells[side].fileno(), *(file.fileno() for file in inboxes + outboxes)]

    def send_control(self, side: int, message: object) -> None:
        """Set one side's `control_message`, and wake it. This never blocks."""
        with log.ignoring("sending a control message to a channel's end", OSError):
            self._doorbells[1 - side].send(pickle.dumps(message), _SEND_FLAGS)

    def close(self) -> None:
        """Close this process's copies of the descriptors."""
        for doorbell in self._doorbells:
            doorbell.close()
        for file in self._files:
            file.close()


class Mailbox:
    """One side of a `MailboxPair`. It sends and receives as a `MessageSocket` does, but never blocks in either."""

    def __init__(self, doorbell: int, inbox: int, next_inbox: int, outbox: int, next_outbox: int) -> None:
        """Take ownership of the descriptors."""
        self._doorbell = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET, fileno=doorbell)
        self._doorbell.setblocking(True)  # Whatever `socket.setdefaulttimeout` says.
        self._inbox = io.FileIO(inbox, "r+")
        self._next_inbox = io.FileIO(next_inbox, "r+")
        self._outbox = io.FileIO(outbox, "w")
        self._next_outbox = io.FileIO(next_outbox, "w")
        self._poll = sockets.poller([self._doorbell])
        self._inbox_offset = 0
        self._outbox_offset = 0
        #: Bytes that have been read from the inbox, and where the next message starts in them.
        self._buffer = b""
        self._buffer_offset = 0
        #: Descriptors that have arrived for messages that are not yet received.
        self._fds: list[int] = []
        #: The latest from `MailboxPair.send_control`.
        self.control_message: Any = None
        #: Whether the doorbell has reached end of file.
        self.is_disconnected = False
        lifecycle.close_in_children(self)

    def send(self, message: object, fds: Sequence[int] = ()) -> int:
        """Append a message, wake the peer, and return the message's length. A peer that has gone is no error."""
        body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        try:
            if fds:
                sockets.send_fds(self._doorbell, fds)
            self._outbox_offset += PREFIX.size + len(body)
            switches = self._outbox_offset > _SWITCH_SIZE and not os.fstat(self._next_outbox.fileno()).st_size
            marker = _SWITCH_MARKER if switches else b""
            unwritten = memoryview(PREFIX.pack(len(body), len(fds)) + body + marker)
            while unwritten:
                written = self._outbox.write(unwritten)
                unwritten = unwritten[written:]
            if switches:
                self._outbox, self._next_outbox = self._next_outbox, self._outbox
                self._outbox_offset = self._outbox.seek(0)
            # One unread wake-up is enough, and more would fill the socket.
            if fcntl.ioctl(self._doorbell.fileno(), termios.TIOCOUTQ, _NOTHING_QUEUED) == _NOTHING_QUEUED:
                self._doorbell.send(_WAKE_UP, _SEND_FLAGS)
        except (ConnectionError, BlockingIOError):
            pass
        return len(body)

    def wait(self, timeout: float) -> None:
        """Wait for the doorbell for at most `timeout` seconds. This may return early."""
        self._poll(min(timeout, signals.SLICE_SECONDS) * 1000)

    def drain_doorbell(self) -> None:
        """Read the doorbell's packets. Look for messages after this, and never only before it, or miss a wake-up."""
        while not self.is_disconnected and self._poll(0):
            try:
                packet, fds = sockets.receive_packet(self._doorbell, _MAX_PACKET_SIZE)
            except ConnectionResetError:  # What was sent before can still be read.
                continue
            self._fds += fds
            if not packet:
                self.is_disconnected = True
            elif packet != _WAKE_UP:
                self.control_message = pickle.loads(packet)

    def has_message(self) -> bool:
        """Return whether a whole message has arrived. A sender that was killed may have left part of one."""
        while True:
            if self._buffer.startswith(_SWITCH_MARKER, self._buffer_offset):
                self._switch_inbox()
            missing = PREFIX.size - (len(self._buffer) - self._buffer_offset)
            if missing <= 0:
                length, _ = PREFIX.unpack_from(self._buffer, self._buffer_offset)
                missing += length
                if missing <= 0:
                    return True
            more = os.pread(self._inbox.fileno(), max(missing, _READ_AHEAD), self._inbox_offset)
            if not more:
                return False
            self._buffer = self._buffer[self._buffer_offset :] + more
            self._buffer_offset = 0
            self._inbox_offset += len(more)

    def receive(self) -> tuple[Any, list[int]]:
        """Return the next message and its descriptors. Call this only once `has_message` has returned True."""
        length, fd_count = PREFIX.unpack_from(self._buffer, self._buffer_offset)
        message = pickle.loads(memoryview(self._buffer)[self._buffer_offset + PREFIX.size :])
        self._buffer_offset += PREFIX.size + length
        if self._buffer_offset == len(self._buffer):
            self._buffer = b""
            self._buffer_offset = 0
        if fd_count > len(self._fds):
            self.drain_doorbell()
        fds = self._fds[:fd_count]
        del self._fds[:fd_count]
        if length > _SWITCH_SIZE:
            self.has_message()  # So that its file is truncated now, and not at the next message.
        return message, fds

    def wake(self) -> None:
        """Wake a thread that is in `wait`, which then finds the mailbox disconnected. Any thread may call this."""
        with contextlib.suppress(OSError):  # It is already closed.
            self._doorbell.shutdown(socket.SHUT_RD)

    def close(self) -> None:
        """Close the descriptors, and drop what was not received."""
        for file in (self._doorbell, self._inbox, self._next_inbox, self._outbox, self._next_outbox):
            file.close()
        self._buffer = b""
        self._buffer_offset = 0
        while self._fds:
            os.close(self._fds.pop())

    def _switch_inbox(self) -> None:
        """Follow the sender to the other file, and empty this one so that the sender may switch back."""
        self._inbox.truncate(0)
        self._inbox, self._next_inbox = self._next_inbox, self._inbox
        self._inbox_offset = 0
        self._buffer = b""
        self._buffer_offset = 0
