"""Keeps one copy of what a worker's queued calls have in common, such as a large global.

Each call is packed when it is submitted, with blocks of its own. A block that is nearly the same as the one in its
place in an earlier call is kept as the pages in which it differs, and is put together again just before its call runs.
"""

import mmap
import weakref
from typing import Any, NamedTuple

import numpy as np

from coexist.adapter import Array
from coexist.base import locks
from coexist.ipc.arenas import Block
from coexist.ipc.connection import Payload
from coexist.ipc.pool import Pool

# A block is kept whole if more than one page in this many differs.
_PAGES_PER_CHANGE = 4


class _Base:
    """A block that queued calls share. Nobody writes to it until the last of them takes it."""

    def __init__(self, block: Block) -> None:
        self.block = block
        self.users = 0


class _Delta(NamedTuple):
    """Takes the place of a block among a queued call's attachments."""

    base: _Base
    #: The block's `filled`, which may differ from the base's.
    size: int
    #: The indices of the pages that differ from the base's, and their contents.
    indices: Array
    pages: Array


class Backlog:
    """Shrinks the payloads of one worker's queued calls. Any thread may use it."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self._lock = locks.rlock()
        # The latest base for each place among a call's blocks, and each order of size.
        self._bases: weakref.WeakValueDictionary[tuple[int, int], _Base] = weakref.WeakValueDictionary()

    def shrink(self, payload: Payload) -> None:
        """Replace the payload's copied blocks, until `restore`."""
        attachments: list[Any] = payload.attachments
        indices = [index for index, each in enumerate(attachments) if type(each) is Block and not each.arena.shared]
        for place, index in enumerate(indices):
            with self._lock:
                attachments[index] = self._delta_for(attachments[index], place)

    def restore(self, payload: Payload) -> None:
        """Give the payload blocks of its own again, since the worker may write to them."""
        attachments: list[Any] = payload.attachments
        for index, each in enumerate(attachments):
            if type(each) is _Delta:
                with self._lock:
                    attachments[index] = self._block_for(each)

    def _delta_for(self, block: Block, place: int) -> _Delta:
        key = (place, block.filled.bit_length())
        base = self._bases.get(key)
        changed = _changed_pages(block, base.block) if base and base.users else None
        if base is None or changed is None:
            base = self._bases[key] = _Base(block)
            changed = np.empty(0, int)
        base.users += 1
        return _Delta(base, block.filled, changed, _pages(block)[changed])

    def _block_for(self, delta: _Delta) -> Block:
        block = delta.base.block
        if delta.base.users > 1 or delta.size != block.filled:
            block = _copy_block(block, delta.size, self.pool)
        delta.base.users -= 1
        _pages(block)[delta.indices] = delta.pages
        return block


def copy(payload: Payload, pool: Pool) -> Payload:
    """Return a payload with blocks of its own from this pool. The given one, shrunk or not, stays as it is."""

    def copy_of(attachment: Any) -> Any:
        if type(attachment) is _Delta:
            block = _copy_block(attachment.base.block, attachment.size, pool)
            _pages(block)[attachment.indices] = attachment.pages
            return block
        if type(attachment) is Block and not attachment.arena.shared:
            return _copy_block(attachment, attachment.filled, pool)
        return attachment

    return Payload(payload.data, list(map(copy_of, payload.attachments)))


def _copy_block(source: Block, size: int, pool: Pool) -> Block:
    block = pool.allocate(size)
    np.copyto(*_common_pages(block, source))
    return block


def _changed_pages(block: Block, base: Block) -> Array | None:
    """Return the indices of the pages that differ or that the base lacks, or None if those are too many."""
    count = len(_pages(block))
    most = count // _PAGES_PER_CHANGE
    new, old = _common_pages(block, base)
    if np.count_nonzero(new[:, 0] != old[:, 0]) > most:  # Unrelated data shows at once.
        return None
    changed = np.append(np.flatnonzero((new != old).any(axis=1)), np.arange(len(new), count))
    return changed if len(changed) <= most else None


def _common_pages(block: Block, base: Block) -> tuple[Array, Array]:
    new, old = _pages(block), _pages(base)
    return new[: len(old)], old[: len(new)]


def _pages(block: Block) -> Array:
    """View the filled part of a block as words, with a row for each page."""
    return block.view((-(-block.filled // mmap.PAGESIZE), mmap.PAGESIZE // 8), np.uint64)
