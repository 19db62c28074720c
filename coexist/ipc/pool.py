"""Hands out blocks of this process's arenas, and reuses them: fresh pages cost ten times as much to fill."""

import bisect
import mmap
import weakref
from collections import deque
from collections.abc import Iterable

from coexist.base import lifecycle, memory
from coexist.base.lifecycle import Phase
from coexist.errors import TransferError
from coexist.ipc import arenas, trimmer
from coexist.ipc.arenas import Arena, Block, Region

SMALLEST_ARENA = 64 << 20
# Asking how much memory is left is slow, so it is done once for this many fresh bytes.
_CHECKED_AT_ONCE = 16 << 20
# Where holes cannot be punched, a block of this size gets an arena of its own, while there are fewer than so many.
_SMALLEST_SOLE_BLOCK, _MOST_SOLE_ARENAS = 1 << 20, 32

_pools: weakref.WeakSet["Pool"] = weakref.WeakSet()


class _Space:
    """The free ranges of one arena, in order. The lowest that fits is taken, as it is likeliest to be warm."""

    def __init__(self, arena: Region) -> None:
        self.arena = arena
        self.free = [(0, arena.size)]
        self.recent_top = 0
        #: Free pages above this have no memory behind them.
        self.warm_top = 0

    def take(self, size: int) -> int | None:
        for index, (start, stop) in enumerate(self.free):
            if stop - start >= size:
                self.free[index : index + 1] = [(start + size, stop)] if stop - start > size else []
                self.recent_top = max(self.recent_top, start + size)
                return start
        return None

    def put(self, start: int, stop: int) -> None:
        self.recent_top = max(self.recent_top, stop)
        first = last = bisect.bisect(self.free, (start, stop))
        if first and self.free[first - 1][1] == start:
            first -= 1
            start = self.free[first][0]
        if last < len(self.free) and self.free[last][0] == stop:
            stop = self.free[last][1]
            last += 1
        self.free[first:last] = [(start, stop)]

    def give_back_idle(self) -> bool:
        """Free the pages above all recent activity, and say whether there was any."""
        top, self.recent_top = self.recent_top, 0
        self.warm_top = min(self.warm_top, top)
        for start, stop in self.free:
            self.arena.give_back(max(start, top), stop)
        return top > 0


class _SoleSpace(_Space):
    """An arena that is lent whole, so that either side can free it by truncating it."""

    def take(self, size: int) -> int | None:
        return super().take(size) if size == self.arena.size else None


class Pool(trimmer.Tidied):
    """Owns arenas, with one descriptor each. A block returns to the pool when it dies."""

    def __init__(self, shared: bool = False) -> None:
        self._shared = shared
        self._unchecked = 0
        self._spaces: dict[bytes, _Space] = {}
        self._dead: deque[tuple[bytes, int, int]] = deque()
        _pools.add(self)

    def allocate(self, size: int) -> Block:
        pages = max(1, -(-size // mmap.PAGESIZE)) * mmap.PAGESIZE
        with arenas.lock:
            self._collect()
            if block := self._take_sole(pages) or self._take(pages, self._spaces.values()):
                block.filled = size
                return block
            self._check_room(pages)
            held = sum(space.arena.size for space in self._spaces.values() if type(space) is _Space)
            region = self._new_region(pages, held)
            self._spaces[region.token] = _Space(region)
            trimmer.start()
            return self.allocate(size)

    def abandon(self) -> None:
        """Never touch the present arenas again. Each lasts until its last block, in any process, dies."""
        with arenas.lock:
            self._spaces.clear()

    def tidy(self) -> bool:
        self._collect()
        active = [space.give_back_idle() for space in self._spaces.values()]
        for token, space in list(self._spaces.items()):
            if type(space) is _SoleSpace and space.free and not space.warm_top:
                del self._spaces[token]
        return any(active)

    def _take_sole(self, size: int) -> Block | None:
        """A block that is a whole arena, where that is the only kind whose memory can always be given back."""
        if size < _SMALLEST_SOLE_BLOCK or arenas.can_punch_holes():
            return None
        step = 1 << (size.bit_length() - 4)  # Rounded up by an eighth at most, so that more can be reused.
        size = -(-size // step) * step
        sole = [space for space in self._spaces.values() if type(space) is _SoleSpace]
        if block := self._take(size, sole):
            return block
        if len(sole) >= _MOST_SOLE_ARENAS:
            return None
        space = _SoleSpace(Arena.create(size, self._shared))
        block = self._take(size, [space])
        self._spaces[space.arena.token] = space
        trimmer.start()
        return block

    def _take(self, size: int, spaces: Iterable[_Space]) -> Block | None:
        for space in spaces:
            if (offset := space.take(size)) is not None:
                if not space.arena.extend_to(offset + size):
                    space.put(offset, offset + size)
                    continue
                block = Block(space.arena, offset, size, self._bury)
                if offset + size > space.warm_top:
                    self._check_room(min(size, offset + size - space.warm_top))
                    space.warm_top = offset + size
                return block
        return None

    def _drop_empty_regions(self) -> None:
        self._spaces = {token: each for token, each in self._spaces.items() if each.free != [(0, each.arena.size)]}

    def _check_room(self, size: int) -> None:
        self._unchecked += size
        if self._unchecked < _CHECKED_AT_ONCE:
            return
        if size + _CHECKED_AT_ONCE > (available := memory.available()):
            raise TransferError(
                f"It needs {size:,} more bytes of shared memory, and the machine has {available:,} available. "
                "Send it in parts."
            )
        self._unchecked = 0

    def _new_region(self, size: int, held: int) -> Region:
        # Doubling keeps the number of arenas, and so of descriptors, logarithmic in the bytes held.
        return Arena.create(max(size, held, SMALLEST_ARENA), self._shared)

    def _bury(self, block: Block) -> None:
        if block.arena.token in self._spaces:
            self._dead.append((block.arena.token, block.offset, block.offset + block.size))
            self.schedule_tidy()

    def _collect(self) -> None:
        for token in [token for token, space in self._spaces.items() if space.arena.frozen]:
            del self._spaces[token]
        while self._dead:
            token, start, stop = self._dead.popleft()
            if space := self._spaces.get(token):
                space.put(start, stop)


@lifecycle.hook(Phase.FORGET_PARENT)
def abandon_all() -> None:
    """For a forked child, and for a worker that exits: what is in the arenas now belongs to others."""
    for pool in list(_pools):
        pool.abandon()
        pool._scheduled = False
