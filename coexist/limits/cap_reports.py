"""Lets a process tell the watchdogs in its ancestors that one of its frameworks is capped, and what its pool held.

watchdog: `Inbox` --- its address, in an environment variable ---> any descendant
                  <-- a datagram, with the sender's pid ---------- `send`
"""

import contextlib
import os
import re
import socket
import struct
from collections import deque
from typing import NamedTuple

from coexist.base import lifecycle, locks, log

#: The environment variable that holds the watchdogs' addresses, with spaces between them.
VARIABLE = "COEXIST_WATCHDOGS"

_CREDENTIALS = struct.Struct("iII")  # The sender's pid, uid and gid, which the kernel supplies.
_MAX_REPORT_BYTES = 200
_SEND_SECONDS = 1  # An inbox holds only a few reports, and is emptied ten times a second.
_POOL_REPORT = re.compile(rb"pool ([0-9]{1,18}) ([0-9]{1,18})")
_MOST_POOLS = 1000


class PoolUse(NamedTuple):
    """What a process's caching pools held at its exit, and the most that their tensors had needed, in bytes."""

    held: int
    needed: int


class Inbox:
    """Receives the reports for one watchdog.

    A report outlasts its process, which NVML may list for a while after its exit has begun.
    """

    def __init__(self) -> None:
        #: The socket's name in the abstract namespace.
        self.address = f"coexist-{os.urandom(8).hex()}"
        #: From the processes that have exited under a learned budget.
        self.pools: deque[PoolUse] = deque(maxlen=_MOST_POOLS)
        self._capped_pids: set[int] = set()
        self._lock = locks.lock()
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        self._socket.setblocking(False)
        self._socket.bind(f"\0{self.address}")
        lifecycle.close_in_children(self._socket)

    def read(self) -> set[int]:
        """Return the pids of all processes that have reported a cap. Only root accepts other users' reports."""
        with self._lock, contextlib.suppress(OSError):  # No report is left, or the inbox is closed.
            while True:
                report, ancillary, _, _ = self._socket.recvmsg(_MAX_REPORT_BYTES, socket.CMSG_SPACE(_CREDENTIALS.size))
                _level, _kind, credentials = ancillary[0]
                pid, uid, _gid = _CREDENTIALS.unpack(credentials)
                if os.getuid() in (uid, 0):
                    self._capped_pids.add(pid)
                    if pool := _POOL_REPORT.fullmatch(report):
                        self.pools.append(PoolUse(*map(int, pool.groups())))
        return self._capped_pids

    def close(self) -> None:
        """Stop receiving. The reports that have been read are kept."""
        with self._lock:
            self._socket.close()


def variables(address: str) -> dict[str, str]:
    """Return the environment variable that adds this watchdog to those that this process already reports to."""
    without_repeats = dict.fromkeys([*_addresses(), address])
    return {VARIABLE: " ".join(without_repeats)}


def send(framework: str) -> None:
    """Tell each watchdog that the framework is capped in this process."""
    _send(framework)


def send_pool_use(use: PoolUse) -> None:
    """Tell each watchdog what this process's capped pools held."""
    _send(f"pool {use.held} {use.needed}")


def _send(report: str) -> None:
    for address in _addresses():
        with (
            log.ignoring(f"sending a watchdog the report {report!r}", OSError),
            socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender,
        ):
            sender.settimeout(_SEND_SECONDS)
            sender.sendto(report.encode(), f"\0{address}")


def _addresses() -> list[str]:
    return os.environ.get(VARIABLE, "").split()
