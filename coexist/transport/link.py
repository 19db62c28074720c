"""A connection that carries parcels: pickles, with blocks of shared memory and constants attached.

    lender                                       borrower
    copies an array into a block  -- ticket -->  wraps the block where it lies
    keeps the block alive                        the last view dies
    reuses the block              <-- ticket --  on its next message, whatever that is about

An arena's descriptor and a constant's bytes cross once, and are forgotten when the original dies.
"""

import functools
import itertools
import os
import pickle
import weakref
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from coexist.transport import arenas, janitor
from coexist.transport.arenas import Arena, Block
from coexist.transport.wire import Wire


class Constant:
    """A pickle that never changes, such as a function's code: each peer gets and loads it once."""

    def __init__(self, data: bytes) -> None:
        self.token = os.urandom(8)
        self.data = data

    @functools.cached_property
    def value(self) -> Any:
        return pickle.loads(self.data)


Attachment = Block | Constant


class Parcel(NamedTuple):
    data: bytes
    attachments: list[Attachment]

    def open(self) -> Any:
        return pickle.loads(self.data, buffers=self.attachments)


class _Borrowings(janitor.Tidied):
    """The peer's blocks that this side holds, and those that it is about to return."""

    def __init__(self) -> None:
        self._held: dict[int, tuple[Arena, int, int]] = {}
        self._dead: deque[int] = deque()
        self._cold: set[int] = set()
        self._given_back: set[int] = set()
        self._lender_gone = False

    def borrow(self, ticket: int, arena: Arena, offset: int, size: int) -> Block:
        janitor.start()
        self._held[ticket] = (arena, offset, offset + size)
        block = Block(arena, offset, size, self._bury)
        block.loan = (self, ticket)
        block.protect_from_forks()
        return block

    def take_returns(self) -> list[tuple[int, bool]]:
        """The tickets of dead blocks, each with whether a fork froze its arena."""
        tickets = [self._dead.popleft() for _ in range(len(self._dead))]
        self._given_back.clear()
        return [(ticket, self._held.pop(ticket)[0].frozen) for ticket in tickets]

    def tidy(self) -> bool:
        # On a silent link the lender never hears of these, so their memory is this side's to free.
        dead = set(self._dead.copy()) - self._given_back
        for ticket in dead & self._cold & self._held.keys():
            arena, start, stop = self._held[ticket]
            if not arena.shared:
                arena.give_back(start, stop)
        self._given_back |= dead & self._cold
        self._cold = dead - self._cold
        return bool(self._cold)

    def close(self) -> None:
        """Free all of the lender's memory but the blocks that are still in use."""
        self._lender_gone = True
        self.take_returns()
        in_use: dict[Arena, list[int]] = defaultdict(list)
        for arena, start, stop in self._held.values():
            if not arena.shared:
                in_use[arena] += [start, stop]
        for arena, edges in in_use.items():
            gaps = [0, *sorted(edges), arena.size]
            for start, stop in zip(gaps[::2], gaps[1::2], strict=True):
                arena.give_back(start, stop)
        self._held.clear()

    def _bury(self, block: Block) -> None:
        assert block.loan is not None
        if not self._lender_gone:
            self._dead.append(block.loan[1])
            self.schedule_tidy()
        elif not block.arena.shared:
            block.arena.give_back(block.offset, block.offset + block.size)


class Link:
    """One end. One thread at a time may use it, and after any exception it can only be closed."""

    def __init__(self, wire: Wire) -> None:
        self.wire = wire
        self._tickets = itertools.count()
        self._lent: dict[int, Block] = {}
        self._borrowed = _Borrowings()
        self._peer_knows: dict[bytes, weakref.ref[Any]] = {}
        self._expired: deque[bytes] = deque()
        self._known: dict[bytes, Any] = {}

    def send(self, note: object, parcels: Sequence[Parcel] = ()) -> None:
        """Empties the parcels."""
        news: list[Arena | Constant] = []
        packed = [(data, [self._describe(item, news) for item in items]) for data, items in parcels]
        for parcel in parcels:
            parcel.attachments.clear()  # A block that is going home can then be returned in this very message.
        constants = [(new.token, new.data) for new in news if isinstance(new, Constant)]
        mapped = [new for new in news if isinstance(new, Arena)]
        expired = [self._expired.popleft() for _ in range(len(self._expired))]
        for token in expired:
            del self._peer_knows[token]
        with arenas.lock:
            returns = self._borrowed.take_returns()
        shapes = [(arena.token, arena.size, arena.shared) for arena in mapped]
        self.wire.send((note, packed, constants, shapes, returns, expired), [arena.fd for arena in mapped])

    def receive(self) -> tuple[Any, list[Parcel]]:
        (note, packed, constants, shapes, returns, expired), fds = self.wire.receive()
        try:
            for token, size, shared in shapes:
                self._known[token] = Arena.receive(token, fds.pop(0), size, shared)
        finally:
            for fd in fds:
                os.close(fd)
        for token, data in constants:
            self._known[token] = Constant(data)
        with arenas.lock:
            parcels = [Parcel(data, [self._resolve(item) for item in items]) for data, items in packed]
            # Only now, because this very message may have named these blocks.
            for ticket, frozen in returns:
                self._lent[ticket].arena.frozen |= frozen
                del self._lent[ticket]
        for token in expired:
            del self._known[token]
        return note, parcels

    def close(self) -> None:
        """Call this only once the peer's process is gone, for what it borrowed will be reused."""
        self.wire.close()
        with arenas.lock:
            self._borrowed.close()
        self._lent.clear()
        self._known.clear()
        self._peer_knows.clear()

    def _describe(self, item: Attachment, news: list[Arena | Constant]) -> Any:
        if isinstance(item, Constant):
            self._introduce(item, news)
            return item.token
        if item.loan and item.loan[0] is self._borrowed:
            return item.loan[1]  # It is going home, where its ticket finds it.
        self._introduce(item.arena, news)
        ticket = next(self._tickets)
        self._lent[ticket] = item
        return ticket, item.arena.token, item.offset, item.size

    def _resolve(self, described: Any) -> Any:
        if isinstance(described, bytes):
            return self._known[described]
        if isinstance(described, int):
            return self._lent[described]
        ticket, token, offset, size = described
        return self._borrowed.borrow(ticket, self._known[token], offset, size)

    def _introduce(self, item: Arena | Constant, news: list[Arena | Constant]) -> None:
        token, expired = item.token, self._expired
        if token not in self._peer_knows:
            self._peer_knows[token] = weakref.ref(item, lambda _: expired.append(token))
            news.append(item)
