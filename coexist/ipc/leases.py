"""The receiver's record of the blocks that have come over one connection, until it returns them to their sender."""

import weakref
from collections import defaultdict, deque
from typing import NamedTuple

from coexist.ipc import arenas, trimmer
from coexist.ipc.arenas import Block, Region

# Where memory is freed by truncating, the sender must first free what lies above a block. This is time enough for that.
_MAX_TRIM_ATTEMPTS = 5


class _Lease(NamedTuple):
    """Where a received block lies, and the block while it is in use."""

    region: Region
    start: int
    stop: int
    block: weakref.ref[Block]


class LeaseTable(trimmer.Trimmable):
    """The peer's blocks that this side is using, and those that it has released but not yet returned."""

    def __init__(self) -> None:
        #: The lease ids of released blocks. Finalisers append, and `take_released` takes them out.
        self.released: deque[int] = deque()
        self._by_id: dict[int, _Lease] = {}
        #: The released blocks that the last trim saw and did not free, and those whose pages have been freed.
        self._idle: set[int] = set()
        self._trimmed: set[int] = set()
        self._trim_attempts_left = 0

    def add(self, lease_id: int, region: Region, offset: int, size: int) -> Block:
        """Record a lease, and return its block. Call this under `arenas.lock`."""
        trimmer.start()
        block = Block(region, offset, size, size, (self, lease_id))
        self._by_id[lease_id] = _Lease(region, offset, offset + size, block.protect_from_forks())
        block.set_finaliser((self.released.append, lease_id), (trimmer.schedule, self))
        return block

    def take_released(self) -> list[tuple[int, bool]]:
        """End the leases of released blocks, once no queued work can read them.

        Return each lease id, with whether its region is frozen.
        """
        ended = []
        regions = set()
        with arenas.lock:
            while self.released:
                lease_id = self.released.popleft()
                region = self._by_id.pop(lease_id).region
                regions.add(region)
                ended.append((lease_id, region.is_frozen))
            self._trimmed.clear()
        for region in regions:
            region.synchronize()
        return ended

    def trim(self) -> bool:
        # On an idle connection no message returns these blocks, so their memory is this side's to free.
        untrimmed = set(self.released.copy()) - self._trimmed
        due = untrimmed & self._idle & self._by_id.keys()
        # The highest goes first, since an arena is truncated from its end.
        for lease_id in sorted(due, key=lambda lease_id: self._by_id[lease_id].start, reverse=True):
            region, start, stop, _ = self._by_id[lease_id]
            if region.shared or region.free_pages(start, stop):
                self._trimmed.add(lease_id)
        if untrimmed - self._idle:
            self._trim_attempts_left = _MAX_TRIM_ATTEMPTS
        else:
            self._trim_attempts_left -= 1
        self._idle = untrimmed - self._trimmed
        return bool(self._idle) and self._trim_attempts_left > 0

    def close(self) -> None:
        """Free the sender's memory around the blocks that are in use, and have each of those free its own.

        Call this under `arenas.lock`.
        """
        in_use: dict[Region, list[tuple[int, int]]] = defaultdict(list)
        for region, start, stop, reference in self._by_id.values():
            if not (block := reference()):
                continue
            if region.shared:
                block.set_finaliser()  # Others may still use its pages, so it frees nothing.
            else:
                block.set_finaliser(*region.calls_to_free_pages(start, stop))
                in_use[region].append((start, stop))
        for region, ranges in in_use.items():
            region.mark_orphaned()
            gap_start = 0
            for start, stop in sorted(ranges):
                region.free_pages(gap_start, start)
                gap_start = stop
            region.free_pages(gap_start, region.size)
        self.released.clear()
        self._by_id.clear()
