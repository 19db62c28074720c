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
from typing import Any, Generic, NamedTuple, TypeVar

from coexist.ipc import arenas, trimmer
from coexist.ipc.arenas import Block, Region
from coexist.ipc.mailbox import Mailbox
from coexist.ipc.sockets import MessageSocket

W = TypeVar("W", MessageSocket, Mailbox)

# Enough for the lender to have freed what lies above a dead block, where that must come first.
_MOST_VISITS = 5


class Constant:
    """A pickle that never changes, such as a function's code: each peer gets and loads it once."""

    def __init__(self, data: bytes, parts: Sequence["Constant"] = ()) -> None:
        """`parts` are the pickle's own attachments."""
        self.token = os.urandom(8)
        self.data, self.parts = data, parts

    @functools.cached_property
    def value(self) -> Any:
        return pickle.loads(self.data, buffers=self.parts)

    def __reduce__(self) -> Any:
        return Constant, (self.data, self.parts)


Attachment = Block | Constant


class Payload(NamedTuple):
    #: A pickle, or the tuple that `flat` makes.
    data: Any
    attachments: list[Attachment]

    def open(self) -> Any:
        return pickle.loads(self.data, buffers=self.attachments)


#: A note, its parcels, and descriptors that the receiver must close.
Message = tuple[Any, list[Payload], list[int]]


class _Borrowings(trimmer.Tidied):
    """The peer's blocks that this side holds, and those that it is about to return."""

    def __init__(self) -> None:
        self._held: dict[int, tuple[Region, int, int]] = {}
        self.dead: deque[int] = deque()
        self._cold: set[int] = set()
        self._given_back: set[int] = set()
        self._visits_left = 0
        self._lender_gone = False

    def borrow(self, ticket: int, arena: Region, offset: int, size: int) -> Block:
        trimmer.start()
        self._held[ticket] = (arena, offset, offset + size)
        block = Block(arena, offset, size, self._bury)
        block.loan = (self, ticket)
        block.protect_from_forks()
        return block

    def take_returns(self) -> list[tuple[int, bool]]:
        """The tickets of dead blocks, each with whether its arena is frozen. No work on them is still queued."""
        returns, regions = [], set()
        with arenas.lock:
            while self.dead:
                ticket = self.dead.popleft()
                regions.add(arena := self._held.pop(ticket)[0])
                returns.append((ticket, arena.frozen))
            self._given_back.clear()
        for arena in regions:
            arena.finish_work()
        return returns

    def tidy(self) -> bool:
        # On a silent link the lender never hears of these, so their memory is this side's to free.
        dead = set(self.dead.copy()) - self._given_back
        cold = dead & self._cold & self._held.keys()
        for ticket in sorted(cold, key=lambda ticket: -self._held[ticket][1]):  # An arena is truncated from its top.
            arena, start, stop = self._held[ticket]
            if arena.shared or arena.give_back(start, stop):
                self._given_back.add(ticket)
        self._visits_left = _MOST_VISITS if dead - self._cold else self._visits_left - 1
        self._cold = dead - self._given_back
        return bool(self._cold) and self._visits_left > 0

    def close(self) -> None:
        """Free all of the lender's memory but the blocks that are still in use."""
        self._lender_gone = True
        while self.dead:
            del self._held[self.dead.popleft()]
        in_use: dict[Region, list[int]] = defaultdict(list)
        for arena, start, stop in self._held.values():
            if not arena.shared:
                in_use[arena] += [start, stop]
        for arena, edges in in_use.items():
            arena.orphan()
            gaps = [0, *sorted(edges), arena.size]
            for start, stop in zip(gaps[::2], gaps[1::2], strict=True):
                arena.give_back(start, stop)
        self._held.clear()

    def _bury(self, block: Block) -> None:
        assert block.loan is not None
        if not self._lender_gone:
            self.dead.append(block.loan[1])
            self.schedule_tidy()
        elif not block.arena.shared:
            block.arena.give_back(block.offset, block.offset + block.size)


class Connection(Generic[W]):
    """One end. One thread at a time may use it, and after any exception it can only be closed."""

    def __init__(self, socket: W) -> None:
        self.socket: W = socket
        self._tickets = itertools.count()
        self._lent: dict[int, Block] = {}
        self._borrowed = _Borrowings()
        self._peer_knows: dict[bytes, weakref.ref[Any]] = {}
        self._expired: deque[bytes] = deque()
        self._known: dict[bytes, Any] = {}

    def send(self, note: object, payloads: Sequence[Payload] = (), fds: Sequence[int] = (), keep: bool = False) -> int:
        """Empties the parcels, unless told to `keep` them. Returns the message's length."""
        news: list[Region | Constant] = []
        packed = []
        for data, items in payloads:
            packed.append((data, list(map(self._describe, items, itertools.repeat(news))) if items else None))
            if not keep:
                items.clear()  # A block that is going home can then be returned in this very message.
        returns = self._borrowed.dead and self._borrowed.take_returns()
        if not (news or self._expired):
            return self.socket.send((note, packed, returns or None, None), fds)
        constants = [
            (new.token, new.data, [part.token for part in new.parts]) for new in news if isinstance(new, Constant)
        ]
        mapped: list[Region] = [new for new in news if isinstance(new, Region)]
        shapes = [(type(arena), arena.token, arena.size, arena.detail) for arena in mapped]
        expired = [self._expired.popleft() for _ in range(len(self._expired))]
        for token in expired:
            del self._peer_knows[token]
        message = (note, packed, returns or None, (constants, shapes, expired))
        return self.socket.send(message, [*(fd for arena in mapped for fd in arena.fds), *fds])

    def receive(self) -> Message:
        (note, packed, returns, news), fds = self.socket.receive()
        if news:
            self._learn(news[0], news[1], fds)
        payloads = []
        for data, items in packed:
            payloads.append(Payload(data, list(map(self._resolve, items)) if items else []))
        # Only now, because this very message may have named what these let go of.
        if returns:
            with arenas.lock:
                for ticket, frozen in returns:
                    self._lent[ticket].arena.frozen |= frozen
                    del self._lent[ticket]
        for token in news[2] if news else ():
            del self._known[token]
        return note, payloads, fds

    def close(self, peer_may_hold_blocks: bool = False) -> None:
        """What the peer borrowed will be reused. If that may be too soon, abandon the pool of copies first."""
        self.socket.close()
        with arenas.lock:
            for block in self._lent.values():
                block.arena.frozen |= peer_may_hold_blocks and block.arena.shared
            self._borrowed.close()
        self._lent.clear()
        self._known.clear()
        self._peer_knows.clear()

    def _learn(self, constants: list[Any], shapes: list[Any], fds: list[int]) -> None:
        try:
            for kind, token, size, detail in shapes:
                self._known[token] = kind.receive(token, fds, size, detail)
        except BaseException:
            for fd in fds:
                os.close(fd)
            raise
        for token, data, parts in constants:
            self._known[token] = Constant(data, [self._known[part] for part in parts])

    def _describe(self, item: Attachment, news: list[Region | Constant]) -> Any:
        if isinstance(item, Constant):
            if item.token not in self._peer_knows:
                for part in item.parts:
                    self._introduce(part, news)
                self._introduce(item, news)
            return item.token
        if item.loan and item.loan[0] is self._borrowed:
            return item.loan[1]  # It is going home, where its ticket finds it.
        if item.arena.token not in self._peer_knows:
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
        with arenas.lock:
            return self._borrowed.borrow(ticket, self._known[token], offset, size)

    def _introduce(self, item: Region | Constant, news: list[Region | Constant]) -> None:
        token, expired = item.token, self._expired
        if token not in self._peer_knows:
            self._peer_knows[token] = weakref.ref(item, lambda _: expired.append(token))
            news.append(item)
