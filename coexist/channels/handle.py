"""One function's hold on a channel, or its maker's: the ticket to the keeper, and the ends that it has claimed."""

import os
from typing import Any, NamedTuple

from coexist.base import locks, signals
from coexist.channels.closing import WRITER, CloseReason
from coexist.channels.ends import End, Reader, Writer
from coexist.ipc.mailbox import Mailbox
from coexist.ipc.slabs import SlabBudget
from coexist.ipc.sockets import MessageSocket


class HandleConfig(NamedTuple):
    name: str
    capacity: int
    #: Those that tensors arrive as.
    frameworks: tuple[str, ...] = ()
    slab_budget: SlabBudget = SlabBudget()
    in_caller: bool = False


class ChannelHandle:
    def __init__(self, ticket: MessageSocket, config: HandleConfig) -> None:
        self.config = config
        self.ends: dict[int, End] = {}
        #: Whether it outlasts the call that brought it.
        self.is_persistent = False
        self._ticket: MessageSocket | None = ticket
        self._lock = locks.rlock()
        self._pid = os.getpid()

    def end(self, role: int) -> End:
        if os.getpid() != self._pid:
            raise RuntimeError("This channel belongs to the parent of this process. Use it there.")
        if role not in self.ends:
            with self._lock:
                if role not in self.ends:
                    self.ends[role] = self._claim(role)
        return self.ends[role]

    def admit(self, name: str, queue: bytes | None) -> MessageSocket:
        """A ticket for another function."""
        return MessageSocket(*self._ask("admit", name, queue))

    def close(self, role: int, ending: CloseReason) -> None:
        """It need not be this hold's own end."""
        with self._lock:
            if self._ticket is not None and os.getpid() == self._pid:
                if role in self.ends:  # First, so that no item follows the ending.
                    self.ends[role].close(ending)
                self._ask("close", role, ending)

    def set_inactive(self, ending: CloseReason | None) -> None:
        """Say that nobody should wait for this holder for now or, with None, that it is back."""
        self._ask("set_inactive", ending)

    def leave(self, ending: CloseReason | None) -> None:
        with self._lock:
            if self._ticket is not None and os.getpid() == self._pid:
                for end in self.ends.values():
                    end.close(ending or CloseReason("left", ""))
                self._ask("leave", ending)
                self._ticket.close()
                self._ticket = None

    def _claim(self, role: int) -> End:
        mailbox, config = Mailbox(*self._ask("claim", role)), self.config
        if role == WRITER:
            return Writer(mailbox, config.capacity, config.slab_budget)
        return Reader(mailbox, config.frameworks, config.in_caller)

    def _ask(self, *request: Any) -> list[int]:
        with self._lock, signals.defer_sigint():
            if self._ticket is None:
                raise RuntimeError(f"{self.config.name} has returned, and no longer holds this channel.")
            try:
                self._ticket.send(request)
                refusal, fds = self._ticket.receive()
            except EOFError:  # The keeper goes with its process, which is taking this one with it.
                return []
        if refusal is not None:
            raise refusal
        return fds
