"""How a process tells the watchdogs above it that one of its frameworks is capped."""

import contextlib
import os
import socket
import struct

from coexist.base import lifecycle, locks

#: Holds the watchdogs' addresses, so that any descendant finds them.
VARIABLE = "COEXIST_WATCHDOGS"

_CREDENTIALS = struct.Struct("iII")  # The sender's pid, uid and gid, as the kernel vouches for them.
_LONGEST_NAME = 200


class Inbox:
    """A watchdog's side. A report outlasts its process, which NVML may list for a while after its exit began."""

    def __init__(self) -> None:
        self.address = f"coexist-{os.urandom(8).hex()}"
        self._capped: set[int] = set()
        self._lock = locks.lock()
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        self._socket.setblocking(False)
        self._socket.bind(f"\0{self.address}")
        lifecycle.close_in_children(self._socket)

    def read(self) -> set[int]:
        """The pids of the processes that have reported a cap so far."""
        with self._lock, contextlib.suppress(OSError):
            while True:
                _, ancillary, _, _ = self._socket.recvmsg(_LONGEST_NAME, socket.CMSG_SPACE(_CREDENTIALS.size))
                pid, uid, _ = _CREDENTIALS.unpack(ancillary[0][2])
                if os.getuid() in (uid, 0):
                    self._capped.add(pid)
        return self._capped

    def close(self) -> None:
        with self._lock:
            self._socket.close()


def variables(address: str) -> dict[str, str]:
    """The environment variable that adds this watchdog to those that this process already has."""
    return {VARIABLE: " ".join(dict.fromkeys([*os.environ.get(VARIABLE, "").split(), address]))}


def send(framework: str) -> None:
    for address in os.environ.get(VARIABLE, "").split():
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            sender.settimeout(1)  # The inbox holds only a few, and is emptied ten times a second.
            sender.sendto(framework.encode(), f"\0{address}")
