"""A handle on a channel: one function's socket to the coordinator, and the ends that the function has claimed."""

import os
from typing import NamedTuple

from coexist.base import locks, signals
from coexist.channels import coordinator
from coexist.channels.closing import ROLE_NAMES, WRITER, CloseReason
from coexist.channels.ends import End, Reader, Writer
from coexist.errors import WorkerDied
from coexist.ipc.mailbox import Mailbox
from coexist.ipc.slabs import SlabBudget
from coexist.ipc.sockets import MessageSocket


class HandleConfig(NamedTuple):
    """What a handle needs in order to build either end."""

    #: The function's name, for messages.
    name: str
    capacity: int
    #: The function's frameworks, as one of whose tensors each tensor arrives.
    frameworks: tuple[str, ...] = ()
    slab_budget: SlabBudget = SlabBudget()
    in_caller: bool = False


class ChannelHandle:
    """One function's access to a channel. The channel's creator has a handle too. Any thread may use it."""

    def __init__(self, socket: MessageSocket, config: HandleConfig) -> None:
        self.config = config
        #: By role, the ends that it has claimed.
        self.ends: dict[int, End] = {}
        #: Whether it outlasts the call that it came with.
        self.is_persistent = False
        #: None once it has left.
        self._socket: MessageSocket | None = socket
        self._lock = locks.rlock()
        self._pid = os.getpid()

    def __repr__(self) -> str:
        roles = [ROLE_NAMES[role] for role in self.ends]
        return f"<ChannelHandle of {self.config.name} ends={roles} has_left={self._socket is None}>"

    def end(self, role: int) -> End:
        """Return the end with this role, which is claimed from the coordinator the first time."""
        self._check_not_inherited()
        if role not in self.ends:
            with self._lock:
                if role not in self.ends:
                    self.ends[role] = self._claim(role)
        return self.ends[role]

    def admit(self, name: str, queue_id: bytes | None) -> MessageSocket:
        """Register another function with the coordinator, and return the socket for its handle."""
        self._check_not_inherited()
        return MessageSocket(*self._request(coordinator.Admit(name, queue_id)))

    def make_persistent(self) -> None:
        """Record that the handle stays after its call has returned, as for an object from `Worker.create`."""
        self.is_persistent = True

    def set_inactive(self, reason: CloseReason | None) -> None:
        """Say why nobody should wait for this handle for now or, with None, that it is active again."""
        self._request(coordinator.SetInactive(reason))

    def close(self, role: int, reason: CloseReason) -> None:
        """Close one end of the channel, which need not be this handle's own. In a forked child, do nothing."""
        with self._lock:
            if self._socket is not None and os.getpid() == self._pid:
                if role in self.ends:  # First, so that no item follows the reason.
                    self.ends[role].close(reason)
                self._request(coordinator.Close(role, reason))

    def leave(self, reason: CloseReason | None) -> None:
        """Close this handle and its ends. With no reason, it is as if the handle had never existed."""
        with self._lock:
            if self._socket is not None and os.getpid() == self._pid:
                for end in self.ends.values():
                    end.close(reason or CloseReason("left", ""))
                self._request(coordinator.Leave(reason))
                self._socket.close()
                self._socket = None

    def _check_not_inherited(self) -> None:
        if os.getpid() != self._pid:
            raise RuntimeError("This channel belongs to the parent of this process. Use it there.")

    def _claim(self, role: int) -> End:
        mailbox = Mailbox(*self._request(coordinator.Claim(role)))
        if role == WRITER:
            return Writer(mailbox, self.config.capacity, self.config.slab_budget)
        return Reader(mailbox, self.config.frameworks, in_caller=self.config.in_caller)

    @signals.deferred
    def _request(self, request: coordinator.Request) -> list[int]:
        """Send a request to the coordinator, and return the descriptors in its reply or raise its error."""
        with self._lock:
            if self._socket is None:
                raise RuntimeError(f"{self.config.name} has returned, and no longer holds this channel.")
            try:
                self._socket.send(request)
                error, fds = self._socket.receive()
            except EOFError:
                if isinstance(request, coordinator.Admit | coordinator.Claim):
                    raise WorkerDied("The process that made this channel has gone.") from None
                return []
        if error is not None:
            raise error
        return fds
