"""Allocates blocks in this process's arenas, and reuses them, since fresh pages cost ten times as much to fill."""

import mmap
import weakref
from collections import deque
from collections.abc import Iterable

from coexist.base import lifecycle, memory, signals
from coexist.base.lifecycle import Phase
from coexist.errors import TransferError
from coexist.ipc import arenas, trimmer
from coexist.ipc.arenas import Arena, Block, Region
from coexist.ipc.free_list import FreeList

_MIN_ARENA_SIZE = 64 << 20
# Asking how much host memory is left is slow, so it is done once for this many fresh bytes.
_MEMORY_CHECK_INTERVAL = 16 << 20
# Where holes cannot be punched, a block of this size gets a dedicated arena, up to this many in a pool.
_MIN_DEDICATED_SIZE = 1 << 20
_MAX_DEDICATED_ARENAS = 32

_pools: weakref.WeakSet["Pool"] = weakref.WeakSet()


class _Space:
    """Which parts of one region are free, and which of those may have memory behind them."""

    def __init__(self, region: Region) -> None:
        self.region = region
        self._free = FreeList(region.size)
        #: Free pages above this offset have no memory behind them.
        self.resident_top = 0
        #: The highest offset that was allocated or released since the last trim.
        self._recent_top = 0

    def take(self, size: int) -> int | None:
        """Allocate from the lowest range that fits, as the likeliest to be resident. Return the offset, or None."""
        start = self._free.take(size)
        if start is not None:
            self._recent_top = max(self._recent_top, start + size)
        return start

    def put(self, start: int, stop: int) -> None:
        """Mark a range as free."""
        self._recent_top = max(self._recent_top, stop)
        self._free.put(start, stop)

    def mark_resident(self, stop: int) -> None:
        """Record that the pages below this offset may have memory behind them."""
        self.resident_top = stop

    def is_unused(self) -> bool:
        """Return whether the whole region is free."""
        return self._free.ranges() == [(0, self.region.size)]

    def trim(self) -> bool:
        """Free the pages above all activity since the last trim, and return whether there was any activity."""
        top = self._recent_top
        self._recent_top = 0
        self.resident_top = min(self.resident_top, top)
        for start, stop in self._free.ranges():
            self.region.free_pages(max(start, top), stop)
        return top > 0


class _DedicatedSpace(_Space):
    """The free list of an arena that is a single block, so that either side can free it by truncating it."""

    def take(self, size: int) -> int | None:
        return super().take(size) if size == self.region.size else None


class Pool(trimmer.Trimmable):
    """An allocator of blocks, which return to it when they are released. Each of its arenas keeps a descriptor open."""

    def __init__(self, shared: bool = False) -> None:
        """With `shared`, both sides of a connection see each other's writes to the blocks."""
        self._shared = shared
        self._bytes_since_check = 0
        #: By their regions' tokens.
        self._spaces: dict[bytes, _Space] = {}
        #: The token, start and stop of each released block. Finalisers append, and `_reclaim` takes them out.
        self._released: deque[tuple[bytes, int, int]] = deque()
        _pools.add(self)

    @signals.atomic
    def allocate(self, size: int, /) -> Block:
        """Return a block of at least `size` bytes. Raise `TransferError` if the host is short of memory."""
        padded = max(1, -(-size // mmap.PAGESIZE)) * mmap.PAGESIZE
        with arenas.lock:
            self._reclaim()
            block = self._take_dedicated(padded, size) or self._take(padded, size, self._spaces.values())
            if block:
                return block
            self._check_host_memory(padded)
            pool_size = sum(space.region.size for space in self._spaces.values() if type(space) is _Space)
            region = self._new_region(padded, pool_size)
            self._spaces[region.token] = _Space(region)
            trimmer.start()
            return self.allocate(size)

    def abandon(self) -> None:
        """Never touch the present regions again. Each lasts until its last block, in any process, is released."""
        with arenas.lock:
            self._spaces.clear()

    def trim(self) -> bool:
        self._reclaim()
        were_active = [space.trim() for space in self._spaces.values()]
        for token, space in list(self._spaces.items()):
            if type(space) is _DedicatedSpace and space.is_unused() and not space.resident_top:
                del self._spaces[token]
        return any(were_active)

    def _take(self, size: int, filled: int, spaces: Iterable[_Space]) -> Block | None:
        """Return a block from the first of these spaces that has room, or None."""
        for space in spaces:
            offset = space.take(size)
            if offset is None:
                continue
            stop = offset + size
            if not space.region.extend_to(stop):
                space.put(offset, stop)
                continue
            # The block comes first, so that its finaliser frees the range if the check raises.
            block = Block(space.region, offset, size, filled)
            block.set_finaliser((self._released.append, (space.region.token, offset, stop)), (trimmer.schedule, self))
            if stop > space.resident_top:
                self._check_host_memory(min(size, stop - space.resident_top))
                space.mark_resident(stop)
            return block
        return None

    def _take_dedicated(self, size: int, filled: int) -> Block | None:
        """Return a block that is a whole arena, where only that kind can always be freed. Otherwise return None."""
        if size < _MIN_DEDICATED_SIZE or arenas.can_punch_holes():
            return None
        step = 1 << (size.bit_length() - 4)  # Rounded up by an eighth at most, so that more can be reused.
        size = -(-size // step) * step
        dedicated = [space for space in self._spaces.values() if type(space) is _DedicatedSpace]
        if block := self._take(size, filled, dedicated):
            return block
        if len(dedicated) >= _MAX_DEDICATED_ARENAS:
            return None
        space = _DedicatedSpace(Arena.create(size, shared=self._shared))
        block = self._take(size, filled, [space])
        self._spaces[space.region.token] = space
        trimmer.start()
        return block

    def _new_region(self, size: int, pool_size: int) -> Region:
        """Create a region with room for a block of `size`, for a pool whose regions add up to `pool_size`."""
        # Doubling keeps the number of arenas, and so of descriptors, logarithmic in the pool's size.
        return Arena.create(max(size, pool_size, _MIN_ARENA_SIZE), shared=self._shared)

    def _drop_unused_regions(self) -> None:
        self._spaces = {token: space for token, space in self._spaces.items() if not space.is_unused()}

    def _check_host_memory(self, size: int) -> None:
        """Raise `TransferError` if filling `size` fresh bytes could get this process killed."""
        self._bytes_since_check += size
        if self._bytes_since_check < _MEMORY_CHECK_INTERVAL:
            return
        available = memory.available()
        if size + _MEMORY_CHECK_INTERVAL > available:
            raise TransferError(
                f"It needs {size:,} more bytes of shared memory, and the machine has {available:,} available. "
                "Send it in parts."
            )
        self._bytes_since_check = 0

    def _reclaim(self) -> None:
        """Drop the frozen regions, and put the ranges of released blocks back on their free lists."""
        for token in [token for token, space in self._spaces.items() if space.region.is_frozen]:
            del self._spaces[token]
        while self._released:
            token, start, stop = self._released.popleft()
            if space := self._spaces.get(token):
                space.put(start, stop)


@lifecycle.hook(Phase.FORGET_PARENT)
def abandon_all() -> None:
    """Abandon every pool. In a forked child, or a worker that is exiting, what is in the arenas belongs to others."""
    for pool in list(_pools):
        pool.abandon()
