"""One function's hold on a channel, or its maker's: the ticket to the keeper, and the ends that it has claimed."""

import os
from typing import Any, NamedTuple

from coexist.base import locks, signals
from coexist.channels.closing import WRITER, Ending
from coexist.channels.ends import End, Reader, Writer
from coexist.ipc.mailbox import Mailbox
from coexist.ipc.slabs import SlabAllowance
from coexist.ipc.sockets import Wire


class Terms(NamedTuple):
    name: str
    capacity: int
    #: Those that tensors arrive as.
    frameworks: tuple[str, ...] = ()
    slab_allowance: SlabAllowance = SlabAllowance()
    in_caller: bool = False


class Hold:
    def __init__(self, ticket: Wire, terms: Terms) -> None:
        self.terms = terms
        self.ends: dict[int, End] = {}
        #: Whether it outlasts the call that brought it.
        self.is_kept = False
        self._ticket: Wire | None = ticket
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

    def admit(self, name: str, queue: bytes | None) -> Wire:
        """A ticket for another function."""
        return Wire(*self._ask("admit", name, queue))

    def close(self, role: int, ending: Ending) -> None:
        """It need not be this hold's own end."""
        with self._lock:
            if self._ticket is not None and os.getpid() == self._pid:
                if role in self.ends:  # First, so that no item follows the ending.
                    self.ends[role].close(ending)
                self._ask("close", role, ending)

    def step_away(self, ending: Ending | None) -> None:
        """Say that nobody should wait for this holder for now or, with None, that it is back."""
        self._ask("step_away", ending)

    def leave(self, ending: Ending | None) -> None:
        with self._lock:
            if self._ticket is not None and os.getpid() == self._pid:
                for end in self.ends.values():
                    end.close(ending or Ending("left", ""))
                self._ask("leave", ending)
                self._ticket.close()
                self._ticket = None

    def _claim(self, role: int) -> End:
        mailbox, terms = Mailbox(*self._ask("claim", role)), self.terms
        if role == WRITER:
            return Writer(mailbox, terms.capacity, terms.slab_allowance)
        return Reader(mailbox, terms.frameworks, terms.in_caller)

    def _ask(self, *request: Any) -> list[int]:
        with self._lock, signals.Up():
            if self._ticket is None:
                raise RuntimeError(f"{self.terms.name} has returned, and no longer holds this channel.")
            try:
                self._ticket.send(request)
                refusal, fds = self._ticket.receive()
            except EOFError:  # The keeper goes with its process, which is taking this one with it.
                return []
        if refusal is not None:
            raise refusal
        return fds
