"""A connection that carries payloads: pickles, with blocks of shared memory and constants attached.

    sender                                          receiver
    copies an array into a block  -- lease id -->   wraps the block where it lies
    keeps the block alive                           drops the last view of it
    reuses the block              <-- lease id --   with its next message, whatever that is about

A region's descriptor and a constant's bytes are sent once. The receiver caches them by token, until it is told that
the sender's original has been freed.

For speed, a message is made of plain tuples:

    (header, [(payload's data, references to its attachments)], ended leases, updates to the cache)
"""

import functools
import itertools
import os
import pickle
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from coexist.ipc import arenas
from coexist.ipc.arenas import Block, Region
from coexist.ipc.leases import LeaseTable
from coexist.ipc.mailbox import Mailbox
from coexist.ipc.sockets import MessageSocket

#: A pickle of this size goes in a block, where it is copied less often than through a socket.
LARGE_PICKLE_BYTES = 128 << 10

Transport = TypeVar("Transport", MessageSocket, Mailbox)


class Constant:
    """A pickle that never changes, such as a function's code. Each peer receives and loads it only once."""

    def __init__(self, data: bytes, parts: Sequence["Constant"] = ()) -> None:
        """`parts` are the pickle's own attachments."""
        self.token = os.urandom(8)
        self.data = data
        self.parts = parts

    @functools.cached_property
    def value(self) -> Any:
        """The unpickled value."""
        return pickle.loads(self.data, buffers=self.parts)

    def __reduce__(self) -> Any:
        return Constant, (self.data, self.parts)


Attachment = Block | Constant


class Payload(NamedTuple):
    """A packed value, with the blocks and constants that it refers to."""

    #: A pickle, the tuple that the fast path makes, or the length of a large pickle that is in the first attachment.
    data: Any
    attachments: list[Attachment]

    def load(self) -> Any:
        """Unpickle the value. This is not for payloads of the fast path."""
        data, attachments = self._split()
        return pickle.loads(data, buffers=attachments)

    def with_inline_pickle(self) -> "Payload":
        """Return the same payload with its pickle as bytes, however large."""
        data, attachments = self._split()
        return Payload(bytes(data), attachments)

    def _split(self) -> tuple[Any, list[Attachment]]:
        if type(self.data) is int:
            return np.asarray(self.attachments[0]).data[: self.data], self.attachments[1:]
        return self.data, self.attachments


#: `Payload._make` with no Python frame. A warm call makes four payloads.
make_payload: Callable[[tuple[Any, list[Any]]], Payload] = functools.partial(tuple.__new__, Payload)

#: A header, its payloads, and descriptors that the receiver must close.
Message = tuple[Any, list[Payload], list[int]]

#: How a message names an attachment: a constant by its token, one of the receiver's own blocks by its lease id, and
#: any other block by a new lease id, its region's token, its offset and its size.
_Reference = bytes | int | tuple[int, bytes, int, int]
_Cacheable = Region | Constant


class Connection(Generic[Transport]):
    """One end of a connection. One thread at a time may use it, and after any exception it can only be closed."""

    def __init__(self, socket: Transport) -> None:
        self.socket: Transport = socket
        self._lease_ids = itertools.count()
        #: By lease id, the blocks that the peer has not yet returned.
        self._sent_blocks: dict[int, Block] = {}
        self._leases = LeaseTable()
        #: By token, the peer's regions and constants.
        self._cache: dict[bytes, Any] = {}
        #: The tokens in the peer's cache. Each weak reference adds itself to `_expired` when its object is freed.
        self._in_peer_cache: dict[bytes, weakref.ref[Any]] = {}
        self._expired: deque[weakref.KeyedRef[bytes, Any]] = deque()

    def send(
        self, header: object, payloads: Sequence[Payload] = (), fds: Sequence[int] = (), keep: bool = False
    ) -> int:
        """Send a message, and return its length. The payloads lose their attachments, unless told to `keep` them."""
        uncached: list[_Cacheable] = []
        encoded = []
        for data, attachments in payloads:
            references = None
            if attachments:
                references = list(map(self._reference_to, attachments, itertools.repeat(uncached)))
                if not keep:
                    attachments.clear()  # The lease of a block that is the peer's can then end in this very message.
            encoded.append((data, references))
        ended_leases = self._leases.take_released() if self._leases.released else None
        updates = None
        if uncached or self._expired:
            updates = self._cache_updates(uncached)
            region_fds: list[int] = [fd for item in uncached if isinstance(item, Region) for fd in item.fds]
            fds = [*region_fds, *fds]
        return self.socket.send((header, encoded, ended_leases, updates), fds)

    def receive(self) -> Message:
        """Return the next message."""
        (header, encoded, ended_leases, updates), fds = self.socket.receive()
        expired: Sequence[bytes] = ()
        if updates:
            constants, regions, expired = updates
            self._add_to_cache(constants, regions, fds)
        payloads = []
        for data, references in encoded:
            attachments = []
            for reference in references or ():  # This is quicker than `map` or a comprehension.
                attachments.append(self._resolve(reference))
            payloads.append(make_payload((data, attachments)))
        # Nothing is dropped until now, because this very message may have referred to it.
        if ended_leases:
            with arenas.lock:
                for lease_id, is_frozen in ended_leases:
                    if is_frozen:
                        self._sent_blocks[lease_id].arena.freeze()
                    del self._sent_blocks[lease_id]
        for token in expired:
            del self._cache[token]
        return header, payloads, fds

    def close(self, peer_may_hold_blocks: bool = False) -> None:
        """Close this end, and let the blocks that were sent be reused.

        If that may be too soon, pass `peer_may_hold_blocks`, which protects the arrays of `coexist.empty`, and abandon
        the pool of copies first.
        """
        self.socket.close()
        with arenas.lock:
            for block in self._sent_blocks.values():
                if peer_may_hold_blocks and block.arena.shared:
                    block.arena.freeze()
            self._leases.close()
        self._sent_blocks.clear()
        self._cache.clear()
        self._in_peer_cache.clear()

    # Sending

    def _reference_to(self, attachment: Attachment, uncached: list[_Cacheable]) -> _Reference:
        """Return what the message calls this attachment, and append to `uncached` what the peer lacks for it."""
        if isinstance(attachment, Constant):
            if attachment.token not in self._in_peer_cache:
                for part in attachment.parts:
                    self._queue_for_peer(part, uncached)
                self._queue_for_peer(attachment, uncached)
            return attachment.token
        if attachment.lease:
            table, lease_id = attachment.lease
            if table is self._leases:  # The block is the peer's own.
                return lease_id
        if attachment.arena.token not in self._in_peer_cache:
            self._queue_for_peer(attachment.arena, uncached)
        lease_id = next(self._lease_ids)
        self._sent_blocks[lease_id] = attachment
        return lease_id, attachment.arena.token, attachment.offset, attachment.size

    def _queue_for_peer(self, item: _Cacheable, uncached: list[_Cacheable]) -> None:
        """Append the item to `uncached` unless the peer has it, and count it as in the peer's cache from now on."""
        if item.token not in self._in_peer_cache:
            # The callback is native, so that no signal's handler runs in it.
            self._in_peer_cache[item.token] = weakref.KeyedRef(item, self._expired.append, item.token)
            uncached.append(item)

    def _cache_updates(self, uncached: list[_Cacheable]) -> object:
        """Return the constants and the regions for the peer to cache, and the tokens for it to drop."""
        constants = []
        regions = []
        for item in uncached:
            if isinstance(item, Constant):
                constants.append((item.token, item.data, [part.token for part in item.parts]))
            else:
                regions.append((type(item), item.token, item.size, item.metadata))
        expired = [self._expired.popleft().key for _ in range(len(self._expired))]
        for token in expired:
            del self._in_peer_cache[token]
        return constants, regions, expired

    # Receiving

    def _add_to_cache(self, constants: list[Any], regions: list[Any], fds: list[int]) -> None:
        """Cache what the peer's `_cache_updates` described. The regions take their descriptors out of `fds`."""
        try:
            for region_class, token, size, metadata in regions:
                self._cache[token] = region_class.from_peer(token, fds, size, metadata)
        except BaseException:
            for fd in fds:
                os.close(fd)
            raise
        for token, data, part_tokens in constants:
            self._cache[token] = Constant(data, [self._cache[part] for part in part_tokens])

    def _resolve(self, reference: _Reference) -> Any:
        """Return the attachment that the peer's `_reference_to` named."""
        if isinstance(reference, bytes):
            return self._cache[reference]
        if isinstance(reference, int):
            return self._sent_blocks[reference]
        lease_id, token, offset, size = reference
        with arenas.lock:
            return self._leases.add(lease_id, self._cache[token], offset, size)
