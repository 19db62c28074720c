"""Lets a worker's children, such as a DataLoader's, reach its caller by `relay`. So their logs pass its filters.

They share the worker's requests socket, on which each of their threads sends the caller a connection of its own. A
forked child inherits that socket, and `multiprocessing` passes it to a spawned one.
"""

import fcntl
from collections.abc import Sequence
from typing import Any, cast

from coexist.base import linux
from coexist.ipc.connection import Connection
from coexist.ipc.sockets import MessageSocket
from coexist.worker.requests import Requester

# The descriptors of this process's `SharedSocket`, and of its lock.
_shared_fds: list[int] = []


class SharedSocket(MessageSocket):
    """A socket on which several processes can send."""

    def __init__(self, fd: int, lock_fd: int | None = None) -> None:
        super().__init__(fd)
        self._lock_fd = linux.anonymous_file("requests-lock") if lock_fd is None else lock_fd
        _shared_fds[:] = fd, self._lock_fd

    def send(self, message: object, fds: Sequence[int] = ()) -> int:
        """Send a message, while no other process does."""
        fcntl.lockf(self._lock_fd, fcntl.LOCK_EX)
        try:
            return super().send(message, fds)
        finally:
            fcntl.lockf(self._lock_fd, fcntl.LOCK_UN)

    def close(self) -> None:
        """Stay open, since only a fork would call this. The caller learns of the worker's death in another way."""


class Inheritance:
    """Unpickles, in a child that is being spawned, as a list of the arguments for `make_requester`."""

    def __init__(self, reduction: Any) -> None:
        """`reduction` is that module of `multiprocessing`, or of the fork of it that spawns the child."""
        self._reduction = reduction

    def __reduce__(self) -> tuple[Any, ...]:
        is_spawning = self._reduction.context.get_spawning_popen() is not None
        return list, ([self._reduction.DupFd(fd) for fd in _shared_fds if is_spawning],)


def make_requester(socket: Any, lock: Any) -> Requester:
    """Return the requester of a spawned child."""
    unused, _ = MessageSocket.pair()  # It runs no calls, and so needs neither their connection nor their interrupts.
    requester = Requester(Connection(unused), SharedSocket(socket.detach(), lock.detach()), cast(Any, None), tuple)
    requester.forget_parents_threads()
    return requester
